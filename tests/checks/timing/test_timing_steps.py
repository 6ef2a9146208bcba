"""Which stalls the steps of a run lead to, and how rarer ones are made and told, tried in this process."""

import asyncio
import os
import select
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from fake_run import FakeRun

from pytest_threadguard.checks import progress
from pytest_threadguard.checks.timing import plugin, probes, steps
from pytest_threadguard.checks.timing.candidates import Chooser, TimeStamps
from pytest_threadguard.checks.timing.children import CAN_STOP, Children
from pytest_threadguard.checks.timing.origins import relied_on
from pytest_threadguard.checks.timing.search import Verdict
from pytest_threadguard.checks.timing.stalls import How, Staller, Token
from pytest_threadguard.checks.timing.steps import Action, Trace
from pytest_threadguard.runtime.process_table import open_table

LIBRARY = {"__name__": "library", "asyncio": asyncio, "time": time}
SOURCE = """
def stamp():
    return time.time()

async def rest():
    loop = asyncio.get_running_loop()
    loop.call_at(loop.time() + 60, int).cancel()
"""
exec(compile(SOURCE, os.path.join(os.sep, "site-packages", "library.py"), "exec"), LIBRARY)


class Watcher:
    def __init__(self):
        self.run, self.probes = FakeRun(), probes.Probes()
        self.owner = self.run.begin()
        self.probes.install(self.run.queue.guard("the probes"))

    def trace(self, body, stall=None):
        trace = Trace(self.run.recorder, self.owner)
        self.staller = stall and Staller(stall, trace, None)
        self.probes.watch(trace, self.staller)
        try:
            body()
        finally:
            self.probes.watch(None)
        trace.ended = time.monotonic()
        return trace

    def choose(self, body, stamps=None, parameters=()):
        """The limit is so long that a busy machine changes nothing."""
        return Chooser(self.trace(body), body.__code__, parameters, 10, False).choose(stamps or TimeStamps())


@pytest.fixture
def watcher():
    watcher = Watcher()
    yield watcher
    watcher.probes.remove()
    watcher.probes.clock_patcher.undo()
    assert watcher.run.queue.drain() == ([], [])


@pytest.mark.parametrize("has_failed_once", [False, True])
def test_a_librarys_reading_that_never_matters_is_taken_for_a_time_stamp(watcher, has_failed_once):
    def body():
        LIBRARY["stamp"](), LIBRARY["stamp"]()

    stamps = TimeStamps()
    for has_failed in has_failed_once, False, False, False:
        for candidate in watcher.choose(body, stamps):
            stamps.note(candidate.step, has_failed)
    assert bool(watcher.choose(body, stamps)) == has_failed_once


def test_a_reading_that_only_sets_a_timer_is_not_stalled(watcher):
    async def main():
        await LIBRARY["rest"]()

    def body():
        asyncio.run(main())
        LIBRARY["stamp"]()

    assert [step.action for step in watcher.trace(body).steps].count(Action.CLOCK) == 2
    assert watcher.choose(body) == []


@pytest.mark.parametrize(("action", "is_stalled"), [(Action.WAIT, True), (Action.SLEEP, False)])
def test_a_wider_fixtures_deadline_makes_a_test_timed_but_its_sleep_does_not(watcher, action, is_stalled):
    trace = watcher.trace(int)
    step = trace.add(action, sys._getframe())
    step.timeout, step.ended, step.is_own, step.is_on_loop = 1, step.began, False, True
    assert bool(Chooser(trace, Watcher.trace.__code__, (), 10, False).choose(TimeStamps())) == is_stalled


def test_a_start_that_nothing_waits_for_is_not_stalled(watcher):
    def body():
        time.sleep(0)
        watcher.probes.step(Action.START, sys._getframe())

    assert Action.START not in {each.step.action for each in watcher.choose(body)}


def test_a_hand_over_is_stalled_if_the_test_hints_at_a_timeout_that_we_cannot_see(watcher):
    trace = watcher.trace(lambda: threading.Event().set())
    for parameters, expected in ([], []), ([0.5], [How.WAKE]):
        chosen = Chooser(trace, Watcher.trace.__code__, parameters, 10, has_children=True).choose(TimeStamps())
        assert [each.how for each in chosen] == expected


def test_a_wait_can_be_stalled_before_it_begins(watcher):
    def body():
        select.select([near], [], [], 0)
        time.monotonic()

    near, far = socket.socketpair()
    with near, far:
        stall = None
        for _ in range(2):  # A site is known by its callers, so both runs begin on one line.
            trace = watcher.trace(body, stall)
            chosen = Chooser(trace, body.__code__, (), 10, False).choose(TimeStamps())
            (stall,) = (each.stall(0.001) for each in chosen if each.how is How.BEFORE)
    assert trace.steps[0].began >= watcher.staller.closes
    assert watcher.staller.late_until(None) is None


def test_a_loop_can_be_stalled_as_a_sleep_ends(watcher):
    async def main():
        assert await asyncio.sleep(0.001, "result") == "result"

    def body():
        asyncio.run(main())

    (stall,) = (each.stall(0.001) for each in watcher.choose(body, parameters=[0.5]) if each.how is How.FIRE)
    watcher.trace(body, stall)
    assert [each.subject for each in watcher.staller.held] == ["its event loop"]


def test_a_sleep_after_the_last_reading_is_what_the_test_relies_on(watcher):
    def body():
        watcher.probes.step(Action.START, sys._getframe())
        time.monotonic()
        time.monotonic()
        time.sleep(0)

    trace = watcher.trace(body)
    start, *_, sleep = trace.steps
    staller = SimpleNamespace(opens=start.began, closes=trace.ended, stall=SimpleNamespace(how=How.START))
    assert relied_on(trace, staller, start, trace, body.__code__) is sleep


def test_of_a_busy_loop_only_the_first_steps_and_the_last_are_kept(watcher, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_STEPS_A_SITE", 2)
    trace = watcher.trace(lambda: [time.monotonic() for _ in range(9)])
    assert sorted(step.number for step in trace.steps) == [1, 2, 9]


def test_a_call_with_only_the_standard_library_on_its_stack_is_no_step(watcher):
    def body():
        thread = threading.Thread(target=threading.Event().wait, args=[0])
        thread.start()
        thread.join()

    assert watcher.trace(body).steps == []


def test_an_extra_run_sleeps_in_parts_and_for_no_less(watcher, monkeypatch):
    parts = []
    clock = SimpleNamespace(monotonic=lambda: sum(parts), get_ident=threading.get_ident)
    monkeypatch.setattr(probes, "Real", clock)
    watcher.probes.is_extra_run = True
    watcher.probes._sleep(parts.append)(0.625)
    assert parts == [0.25, 0.25, 0.125]


def test_a_fault_in_a_probe_does_not_reach_the_test(watcher, monkeypatch):
    monkeypatch.setattr(Trace, "add", lambda *args: 1 / 0)
    watcher.trace(lambda: time.sleep(0))
    assert [each.crash for each in watcher.run.queue.drain()[1]] == [True]


@pytest.mark.skipif(not CAN_STOP, reason="children cannot be stopped there")
def test_a_child_that_the_test_has_stopped_is_left_stopped():
    table = open_table()
    with subprocess.Popen(["sleep", "60"]) as child:
        try:
            assert Children(table).stop(child.pid, is_new=True)
            os.waitpid(child.pid, os.WUNTRACED)
            (children := Children(table)).stop(child.pid, is_new=False)
            children.resume_all()
            assert table.is_stopped(child.pid)
        finally:
            child.kill()


@pytest.fixture
def check():
    run = FakeRun()
    run.begin()
    return mock.Mock(run=run, token=None, limit=0.5, guard=run.queue.guard("the timing check"))


@pytest.fixture
def timed(check, request):
    timed = plugin.TimedTest(check, request.node, check.run.ownership.test)
    yield timed
    timed.close()


def unchecked(check):
    return [each.reason for each in check.run.queue.drain()[1]]


def test_stalls_that_were_not_tried_are_owned_up_to(check, timed):
    timed._conclude(Verdict(), 31, "its cost")
    check.progress.tell.assert_called_once_with(progress.PASSED, "still passes under a stall of 0.5 s (its cost)")
    assert unchecked(check) == ["timing: only the 30 likeliest stalls were tried"]


def test_a_replay_that_passes_or_fits_no_test_is_inconclusive(check, timed, request):
    check.token = Token(plugin.key_of(request.node) + 1, None)
    timed._conclude(Verdict(), 1, "its cost")
    assert "it passes under the replayed stall" in check.give_up.call_args.args[0]
    plugin.Timing.pytest_collection_finish(check, SimpleNamespace(items=[request.node]))
    assert unchecked(check) == ["inconclusive: the replay token fits none of the selected tests"]


def test_a_fault_among_the_extra_runs_is_a_crash_but_pytest_may_exit(check, timed):
    with mock.patch.object(timed, "_stall", side_effect=[ZeroDivisionError, pytest.exit.Exception("enough")]):
        timed.end_and_stall(int, {})
        with pytest.raises(pytest.exit.Exception):
            timed.end_and_stall(int, {})
    assert ["ZeroDivisionError" in each for each in unchecked(check)] == [True]
