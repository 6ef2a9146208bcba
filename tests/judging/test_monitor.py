import asyncio
import inspect
import math
import sqlite3
import sys

import pytest
from fake_run import FakeRun

from pytest_threadguard import Detector, Resource, Severity
from pytest_threadguard.judging.monitor import DetectorMonitor
from pytest_threadguard.model.rules import Rule
from pytest_threadguard.recorder.observing import Observer
from pytest_threadguard.runtime.patching import Patcher


class Lease:
    is_open = True

    def renew(self, seconds):
        if seconds < 0:
            raise ValueError(seconds)
        return sys._getframe(2).f_code.co_name

    @classmethod
    def make(cls):
        return cls()

    async def take(self):
        return "taken"


class Leases(Detector):
    kind, fix = "lease", "return it"

    def start_monitoring(self, monitor):
        pass

    def describe(self, lease):
        return Resource(key=id(lease), name="lease") if lease.is_open else None


@pytest.fixture
def run():
    return FakeRun(grace=0)


@pytest.fixture
def start(run):
    def start(detector):
        observer = Observer(patcher, run.queue.guard(detector.kind))
        monitor = DetectorMonitor(detector, run.parts, observer)
        monitor.start()
        return monitor

    patcher = Patcher()
    yield start
    patcher.undo()


@pytest.fixture
def monitor(start):
    return start(Leases())


def test_a_generator_sees_the_result_or_is_closed(monitor):
    seen = []

    def on_renew(lease, seconds):
        try:
            seen.append((seconds, (yield)))
        finally:
            seen.append("done")

    monitor.observe(f"{__name__}:Lease.renew", on_renew)
    caller = Lease().renew(seconds=1)
    with pytest.raises(ValueError, match="-1"):
        Lease().renew(-1)
    assert caller == "test_a_generator_sees_the_result_or_is_closed"  # so exactly one frame of ours is between
    assert seen == [(1, caller), "done", "done"]


def test_class_methods_and_coroutines_stay_what_they_are(monitor):
    seen = []

    def on_call(first):
        seen.append((yield))

    monitor.observe(f"{__name__}:Lease.make", on_call)
    monitor.observe(f"{__name__}:Lease.take", on_call)
    lease = Lease.make()
    assert inspect.iscoroutinefunction(Lease.take)
    assert seen == [lease, asyncio.run(lease.take())]


def test_a_callback_that_crashes_changes_nothing_and_is_reported_once(run, monitor):
    monitor.observe(f"{__name__}:Lease.make", lambda cls: 1 / 0)
    assert [type(Lease.make()) for _ in range(2)] == [Lease, Lease]
    [crash] = run.queue.drain()[1]
    assert "ZeroDivisionError" in crash.reason


@pytest.mark.parametrize(
    "attempt",
    [
        lambda monitor: monitor.observe(f"{sqlite3.__name__}:Connection.close", print),
        lambda monitor: monitor.observe(f"{__name__}:Lease.missing", print),
        lambda monitor: monitor.observe(f"{__name__}:Lease.is_open", print),
        lambda monitor: monitor.observe("socket.socket.close", print),
        lambda monitor: monitor.track([]),
        lambda monitor: monitor.report(None, "late", name="lease"),
    ],
)
def test_what_cannot_work_is_the_detectors_crash(run, monitor, attempt):
    attempt(monitor)
    assert [each.crash for each in run.queue.drain()[1]] == [True]


def test_a_tracked_object_has_its_line_and_is_held_weakly(run, monitor):
    def on_make(cls):
        monitor.track((yield))

    monitor.observe(f"{__name__}:Lease.make", on_make)
    run.begin()
    Lease.make()
    kept = Lease.make()  # here
    returned = Lease.make()
    returned.is_open = False
    monitor.track(kept)
    run.end_test()
    [finding] = run.queue.drain()[0]
    assert (finding.kind, finding.fix, finding.origin.source[-6:]) == ("lease", "return it", "# here")


def test_from_a_listener_the_line_is_the_one_that_called_it(run, monitor):
    def listener(lease):
        monitor.track(lease)

    run.begin()
    listener(kept := Lease())  # here
    run.end_test()
    assert kept.is_open
    assert run.queue.drain()[0][0].origin.source.endswith("# here")


def test_a_record_of_the_detectors_own_stands_for_an_object(run, start):
    class Numbers(Leases):
        def describe(self, lease):
            return Resource(key=lease.number, name=f"lease {lease.number}", fix="free it", part_of=lease.whole)

    def take(number, whole=None):
        lease = Lease()
        lease.number, lease.whole = number, whole
        [caller, *_] = monitor.calls(monitor.track(lease, stands_for=lambda: number))
        assert (caller.module, caller.code.co_name[:13], caller.is_users) == (__name__, "test_a_record", True)
        return lease

    monitor = start(Numbers())
    run.begin()
    leases = [take(1), take(2, whole=1)]
    assert [each.subject() for each in run.inventory.records()] == [each.number for each in leases]
    run.end_test()
    assert [(each.name, each.fix) for each in run.queue.drain()[0]] == [("lease 1", "free it")]


def test_a_scan_adds_only_what_was_not_tracked(run, start):
    class Scanning(Leases):
        def scan(self):
            return [Resource(key=id(lease), name="scanned") for lease in leases]

    leases = []
    monitor = start(Scanning())
    run.begin()
    leases += [Lease(), Lease()]
    monitor.track(leases[0])
    run.end_test()
    assert [name for _, name, _ in run.found()] == ["lease", "scanned"]


def test_an_event_of_background_work_goes_to_its_owner(run, monitor):
    run.begin()
    assert monitor.running() is None
    creation = monitor.track(Lease())
    assert creation.seconds_since_owner_ended is None
    run.end_test()
    run.begin("test_b")
    run.recorder.act_as(creation.note)
    assert monitor.running().seconds_since_owner_ended is not None
    monitor.report(monitor.running(), "renewed too late", name="lease")
    assert run.found() == [("error", "lease", "test_a")]


def test_an_object_that_is_tracked_again_is_its_new_owners(run, monitor):
    lease = Lease()
    for test in "test_a", "test_b":
        run.begin(test)
        monitor.track(lease)
        run.end_test()
    assert run.found() == [("error", "lease", "test_a"), ("error", "lease", "test_b")]
    assert [each.creation.owner.name for each in run.inventory.records()] == ["test_b"]


def test_a_tracked_object_is_named_after_its_class_by_default(run, start):
    class Plain(Leases):
        describe = Detector.describe

    run.begin()
    start(Plain()).track(lease := Lease())
    run.end_test()
    assert run.found() == [("error", type(lease).__name__, "test_a")]


@pytest.mark.parametrize(
    ("methods", "reason"),
    [({}, "must define scan() or start_monitoring()"), ({"scan": lambda self: ["lease"]}, "must give Resource")],
)
def test_a_detector_that_sees_nothing_usable_is_told_what_to_define(run, start, methods, reason):
    start(type("Blind", (Detector,), {"kind": "lease", **methods})())
    [crash] = run.queue.drain()[1]
    assert reason in crash.reason


class Echoes(Leases):
    kind, reports_aftermath = "echo", True


@pytest.mark.parametrize(
    ("rules", "levels", "kinds"),
    [([], {}, ["thread", "echo"]), (["name=worker"], {}, []), ([], {"echo": Severity.OFF}, ["thread"])],
)
def test_what_a_leak_does_later_is_reported_once_unless_either_is_ignored(run, start, rules, levels, kinds):
    run.rater.add_library_rules(Rule.parse(rule, ()) for rule in rules)
    monitor = start(Echoes())
    run.begin(kind_levels=levels, late_log_after=-math.inf)
    leak = run.start()
    run.end_test()
    for _ in range(2):
        monitor.report(leak.creation, "echo: it spoke", name="worker")
        run.checker.judge()
    run.checker.finish()
    assert [each.kind for each in run.queue.drain()[0]] == kinds


def test_a_generator_is_closed_when_a_coroutine_raises(monitor):
    seen = []

    def on_take(lease, *wrong):
        try:
            yield
        finally:
            seen.append("closed")

    monitor.observe(f"{__name__}:Lease.take", on_take)
    with pytest.raises(TypeError):
        asyncio.run(Lease().take("one too many"))
    assert seen == ["closed"]
