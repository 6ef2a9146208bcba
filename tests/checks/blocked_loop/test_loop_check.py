"""What `no_loop_blocking` says of loops and callbacks that it cannot see into, tried in this process."""

import asyncio
import contextlib
import sys
import threading
import time
from types import ModuleType

import pytest
from fake_run import FakeRun

from pytest_threadguard.checks.blocked_loop.plugin import BlockingLimits, LoopBlockingCheck
from pytest_threadguard.runtime.cpython import has_gil


@contextlib.contextmanager
def checking(run, threshold, running_loops=()):
    check = LoopBlockingCheck(run, run.begin(), BlockingLimits(threshold=threshold), running_loops)
    check.start()
    try:
        yield check
    finally:
        check.stop()
    check.report()


def test_a_running_loop_of_another_make_and_an_unknown_trio_are_unchecked(monkeypatch):
    monkeypatch.setitem(sys.modules, "trio._core._run", ModuleType("trio._core._run"))
    with checking(run := FakeRun(), 30, [type("Loop", (), {"__module__": "other.loop"})()]):
        pass
    assert [each.reason.split()[3] for each in run.queue.drain()[1]] == ["other", "trio"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a wait may not be told from work")
def test_a_callback_in_c_that_follows_a_nested_one_is_still_timed():
    def outer():
        asyncio.Handle(int, (), loop)._run()  # Libraries that make a loop reentrant do this.
        stopwatches.extend(check._running.values())

    lock, stopwatches = threading.Lock(), []
    with contextlib.closing(asyncio.new_event_loop()) as loop, checking(run := FakeRun(), 0.002) as check:
        loop.call_soon(outer)
        loop.call_soon(lock.acquire)
        loop.stop()
        thread = threading.Thread(target=loop.run_forever)
        with lock:
            thread.start()
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                if any(each.waited > 0.002 and each not in stopwatches for each in check._running.copy().values()):
                    break
                time.sleep(0.002)
        thread.join()
    assert len(stopwatches) == 1
    (finding,) = (each for each in run.ownership.test.lifetime.findings if "acquire" in each.name)
    assert ("no Python code of the callback's" if has_gil() else "not seen") in str(finding.notes)
