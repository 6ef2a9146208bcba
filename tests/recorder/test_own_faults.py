"""A fault in the recorder is reported as a crash, and never reaches the user's call."""

import sys
from unittest import mock

import pytest

from pytest_threadguard.checks.lifecycles.resources import Resources
from pytest_threadguard.checks.lock_order.graph import OrderWatch
from pytest_threadguard.detectors.interference import Interference
from pytest_threadguard.recorder.guard import CrashGuard

SOURCE = """
    from unittest import mock
    from pytest_threadguard.recorder.recorder import Recorder

    def fault(*args, **kwargs):
        raise ZeroDivisionError("ours")

    async def main():
        loop, fired = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(0, fired.set)
        await asyncio.create_task(fired.wait())
        return await asyncio.to_thread(int, "7")

    def test_it(monkeypatch):
        monkeypatch.setattr(Recorder, "%s", fault)
        assert asyncio.run(main()) == 7
        with ThreadPoolExecutor() as pool, mock.patch("time.altzone", 0):
            pool.submit(int).add_done_callback(KEPT.append)
            together(int)
        assert subprocess.run([sys.executable, "-c", ""]).returncode == 0
        assert len(KEPT) == 1
"""


@pytest.mark.parametrize("method", ["fill", "keep", "trace"])
def test_the_test_passes_and_the_run_fails(suite, method):
    outcome = suite(SOURCE % method)
    assert (outcome.failed, outcome.status) == (set(), 1)
    assert {each["crash"] and "ZeroDivisionError" in each["reason"] for each in outcome.report["unchecked"]} == {True}


@pytest.mark.parametrize(
    ("observer", "arguments"),
    [(OrderWatch.acquired, [sys._getframe(), True]), (Interference._on_audit, [()]), (Resources._made, [None])],
)
def test_an_observer_inside_the_users_call_keeps_its_fault_to_itself(observer, arguments):
    guard = CrashGuard("the check", (crashes := []).append)
    lacks_all_else = mock.Mock(spec=[], guard=guard, _guard=guard)
    assert not observer(lacks_all_else, "subject", *arguments)
    assert [error.partition(":")[0] for _, error, _, _ in crashes] == ["AttributeError"]
