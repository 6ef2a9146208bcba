import pytest
from fake_run import FakeRun

from pytest_threadguard.ownership.records import Description, Event


def report(run, owner):
    run.queue.report(Event("race", "counter", run.ownership.creation_for(owner)), Description())


def test_an_event_is_held_until_its_owner_ends():
    run = FakeRun()
    report(run, run.begin())
    assert run.queue.is_empty()
    run.end_test()
    assert run.found() == [("error", "counter", "test_a")]
    assert run.queue.is_empty()


def test_an_event_of_an_owner_that_has_ended_is_queued_at_once():
    run = FakeRun()
    first = run.begin()
    run.end_test()
    run.begin("test_b")
    report(run, first)
    assert run.found() == [("error", "counter", "test_a")]


def test_an_ignored_event_is_dropped():
    run = FakeRun(rules=["kind=race"])
    report(run, run.begin())
    run.end_test()
    assert run.found() == []


def test_a_crash_is_reported_once_and_a_repeat_keeps_only_crashes():
    run = FakeRun()
    run.begin()
    run.queue.cannot_check("first run")
    with run.queue.only_crashes():
        run.queue.cannot_check("repeat")
        for _ in range(2):
            with run.queue.guard("the socket detector"):
                raise ValueError("boom")
    first, crash = run.queue.drain()[1]
    assert first == ("test_a", "first run", False)
    assert crash.crash
    assert crash.reason.startswith(
        "the socket detector crashed with ValueError: boom at judging/test_finding_queue.py:"
    )


def test_a_guard_lets_an_interrupt_pass():
    with pytest.raises(KeyboardInterrupt), FakeRun().queue.guard("a detector"):
        raise KeyboardInterrupt


def test_a_record_that_crashes_blames_nobody():
    run = FakeRun()
    run.begin()
    run.start().state = lambda: 1 / 0
    run.end_test()
    findings, [crash] = run.queue.drain()
    assert (findings, crash.crash) == ([], True)


def test_a_crash_costs_one_look_and_not_the_detector():
    run, looks = FakeRun(), []

    def look():
        looks.append(len(looks))
        return 1 / looks[-1]

    run.inventory.listen("sweep", look, run.queue.guard("a detector"))
    for _ in range(2):
        run.inventory.notify("sweep")
    assert looks == [0, 1]
