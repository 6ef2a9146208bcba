"""The rule by which a test is blamed, tried on made-up tests, and the names that the probes patch."""

import functools
import importlib
import inspect
import itertools
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pytest_threadguard.checks.timing import probes
from pytest_threadguard.checks.timing.search import search
from pytest_threadguard.checks.timing.stalls import How, Stall, Token
from pytest_threadguard.runtime import cpython

STALLS = [Stall(How.START, site, 1, 0.5) for site in (1, 2, 3)]


def verdict_on(fails, was_stalled=True):
    def run(stall):
        return SimpleNamespace(failure="it broke" if fails(stall) else None, has_hung=False, was_stalled=was_stalled)

    return search(STALLS, run)


def test_the_margin_is_the_shortest_stall_that_was_seen_to_fail():
    verdict = verdict_on(lambda stall: stall and stall.site == 2 and stall.seconds > 0.2)
    assert (verdict.stall, verdict.margin) == (STALLS[1], 0.21875)


def test_a_failure_before_the_stall_was_made_blames_nobody():
    verdict = verdict_on(bool, was_stalled=False)
    assert verdict.stall is None
    assert verdict.doubt


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_a_test_that_fails_in_a_cycle_is_not_blamed(period):
    for rare, offset in itertools.product([True, False], range(period)):
        runs = itertools.count(offset)
        assert verdict_on(lambda _, runs=runs, rare=rare: (next(runs) % period == 0) == rare).stall is None


def test_a_token_names_its_stall():
    token = Token(0xABC, Stall(How.WAKE, 0xDEF, 3, 0.25))
    assert Token.parse(str(token)) == token


def test_an_idle_worker_of_a_pool_is_known_by_its_frame():
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: cpython.current_frames()[threading.get_ident()]).result()
    frames = [frame for frame, _ in traceback.walk_stack(busy)]
    assert not cpython.is_idle_pool_worker(busy)
    assert any(map(cpython.is_idle_pool_worker, frames))


def test_each_patched_name_exists():
    assert sys.platform == "win32" or callable(getattr(subprocess, cpython.FORK_EXEC))
    for table in probes.TIMED_WAITS, probes.HAND_OVERS, probes.SOCKET_WAITS:
        for module, paths in table.items():
            for path in paths.split():
                function = functools.reduce(getattr, path.split("."), importlib.import_module(module))
                assert table is not probes.TIMED_WAITS or "timeout" in inspect.signature(function).parameters
