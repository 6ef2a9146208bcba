import asyncio

import pytest
from profiles import BrokenProfiles, FixedProfiles

pytestmark = pytest.mark.no_loop_blocking(threshold=0.1)


def test_broken():
    assert asyncio.run(BrokenProfiles().fetch("ada")) == {"user": "ada"}


def test_fixed():
    assert asyncio.run(FixedProfiles().fetch("ada")) == {"user": "ada"}
