"""Ownership is right for suites that are generated from a seed. THREADGUARD_TEST_SEEDS=50 tries fifty seeds."""

import os

import pytest
from scenarios import draw, wrong_verdicts


@pytest.mark.parametrize("seed", range(int(os.environ.get("THREADGUARD_TEST_SEEDS", "1"))))
def test_each_scenario_gets_the_verdict_that_it_was_built_for(suite, seed):
    assert wrong_verdicts(suite, draw(seed)) == []
