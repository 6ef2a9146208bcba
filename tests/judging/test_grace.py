import pytest
from fake_run import FakeRecord, FakeRun

from pytest_threadguard import Severity
from pytest_threadguard.ownership.records import Description, State
from pytest_threadguard.recorder.notes import FIRST_PRUNING


def test_a_leak_is_waited_for_as_long_as_grace_and_no_longer():
    run = FakeRun(grace=2)
    run.begin()
    run.start()
    run.end_test()
    assert run.found() == [("error", "worker", "test_a")]
    assert run.time == pytest.approx(2)


def test_the_wait_ends_with_the_resource():
    run = FakeRun(grace=60)
    run.begin()
    run.start(lasts=0.5)
    run.end_test()
    assert run.found() == []
    assert 0.5 <= run.time < 0.53


@pytest.mark.parametrize("settings", [{"rules": ["name=worker"]}, {"level": Severity.WARN}])
def test_nothing_that_cannot_fail_the_run_is_waited_for(settings):
    run = FakeRun(**settings)
    run.begin()
    run.start()
    run.end_test()
    assert (run.time, run.found()) == (0, [])


def test_a_warning_gets_its_grace_while_later_tests_run():
    run = FakeRun(Severity.WARN)
    first = run.begin()
    run.start("slow", lasts=0.5), run.start("leak")
    run.end_test()
    assert run.checker.is_in_grace(first)
    run.begin("test_b")
    run.advance(1.5)
    run.end_test()
    assert run.found() == [("warn", "leak", "test_a")]
    assert not run.checker.is_in_grace(first)


def test_open_periods_share_one_wait_at_the_end():
    run = FakeRun(Severity.WARN)
    for name in "abc":
        run.begin(name)
        run.start()
        run.end_test()
    run.checker.finish()
    assert [owner for _, _, owner in run.found()] == ["a", "b", "c"]
    assert run.time == pytest.approx(1)


def test_what_cannot_end_by_itself_is_waited_for_only_beside_something_that_runs():
    run = FakeRun()
    run.begin()
    run.start("socket", state=State.WAITING)
    run.end_test()
    assert (run.time, run.found()) == (0, [("error", "socket", "test_a")])
    run.begin("test_b")
    run.start("socket", lasts=0.2, state=State.WAITING), run.start("closer", lasts=0.2)
    run.end_test()
    assert run.found() == []


def test_the_parts_of_a_whole_are_one_finding():
    run = FakeRun()
    run.begin()
    pool = run.start("pool")
    run.start("job", whole=pool), run.start("job", whole=pool)
    run.end_test()
    assert [(each.name, each.fix) for each in run.queue.drain()[0]] == [("pool", "stop it and 2 more")]


def test_a_stalled_machine_still_gets_a_few_looks():
    run = FakeRun()
    run.begin()
    run.start()
    pauses = run.checker.since(run.checker.now()._replace(serial=0), None).pauses()
    next(pauses)
    run.advance(60)
    assert len(list(pauses)) == 2


def test_a_test_that_was_cut_short_is_unchecked_and_not_blamed():
    run = FakeRun()
    run.begin()
    run.start()
    run.checker.finish()
    findings, unchecked = run.queue.drain()
    assert (findings, [each.test for each in unchecked]) == ([], ["test_a"])


def test_a_wide_fixture_is_judged_only_after_the_others_have_had_their_turn():
    run = FakeRun(grace=0)
    run.begin()
    run.recorder.foreground.append(fixture := run.wide_fixture())
    run.start(lasts=1)
    run.recorder.leave(fixture)
    run.recorder.end(fixture)
    run.advance(1)  # another fixture's teardown stops it
    run.end_test()
    assert run.found() == []


def test_a_check_sees_only_what_is_newer_than_its_moment():
    run = FakeRun()
    run.begin()
    run.start("old")
    moment = run.checker.now()
    run.start("new")
    check = run.checker.since(moment, 0)
    assert list(check.pauses()) == []
    assert [finding.name for _, finding in check.leaks()] == ["new"]


@pytest.mark.parametrize("level", [Severity.ERROR, Severity.WARN])
@pytest.mark.parametrize(("fired_at", "found"), [(0.5, [("warn", "timer", "test_a")]), (0.05, []), (None, [])])
def test_a_timer_that_fires_late_in_its_grace_is_a_warning(level, fired_at, found):
    run = FakeRun(level)
    run.begin()
    for _ in range(2):  # One that rearms itself is one finding.
        run.start("timer", lasts=0.5).fired_at = lambda: fired_at
    run.end_test()
    run.checker.finish()
    assert run.found() == found


def test_a_check_counts_what_owners_that_ended_since_its_moment_have_left():
    run = FakeRun(grace=0)
    run.begin()
    moment = run.checker.now()
    run.advance(1)
    for name in "ended", "running":
        run.recorder.foreground.append(fixture := run.wide_fixture(name))
        run.start(name)
        run.recorder.leave(fixture)
        if name == "ended":
            run.recorder.end(fixture)
    assert [finding.name for _, finding in run.checker.since(moment, 0).wait()] == ["ended"]


def test_a_check_reports_what_an_older_instance_starts_as_itself():
    run = FakeRun()
    run.begin()
    maker, moment = run.start("service"), run.checker.now()
    run.start("worker").creation.maker = maker
    assert [finding.name for _, finding in run.checker.since(moment, 0).wait()] == ["worker"]


def test_a_long_lived_owner_keeps_no_record_of_what_is_over():
    run = FakeRun()
    kept = run.start()
    for _ in range(3 * FIRST_PRUNING):
        run.start().is_over = lambda: True
    assert kept in run.inventory.records()
    assert len(list(run.inventory.records())) <= FIRST_PRUNING + 10


def test_a_record_that_cannot_describe_itself_is_still_reported():
    run = FakeRun(grace=0)
    run.begin()
    run.start().describe = lambda parts: 1 / 0
    run.end_test()
    findings, unchecked = run.queue.drain()
    assert ([each.name for each in findings], [each.crash for each in unchecked]) == (["worker"], [True])


def test_a_crash_in_the_search_for_holders_leaves_the_leak_with_its_test():
    run = FakeRun(grace=0)
    run.begin()
    run.start().starting_calls = lambda: [None]
    run.end_test()
    findings, [crash] = run.queue.drain()
    assert ([each.test for each in findings], "search for holders" in crash.reason) == (["test_a"], True)


def test_a_successor_that_starts_while_its_leak_is_described_shares_its_rating():
    run = FakeRun(grace=0)
    test, first, successors = run.begin(), run.start(), []

    def describe(parts):
        successors.append(FakeRecord(run, run.ownership.creation_for(test), "successor"))
        run.inventory.add(successors[0])
        successors[0].creation.parent = first.creation.serial
        return Description()

    first.describe = describe
    run.end_test()
    assert successors[0].creation.rating.severity == "error"
    assert successors[0] in run.inventory.records()


def test_a_forked_child_leaves_the_parents_resources_to_the_parent():
    run = FakeRun()
    run.start()
    run.inventory.continue_in_fork()
    assert list(run.inventory.records()) == []
