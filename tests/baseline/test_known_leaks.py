"""How long a run waits for what the baseline covers, on a fake clock."""

import pytest
from fake_run import FakeRun

from pytest_threadguard.baseline.known_leaks import KnownLeaks
from pytest_threadguard.model.baseline import Entry, Leak


def writing(**policy):
    known = KnownLeaks({}, writing=True)
    return FakeRun(known=known, **policy), known


def leaking_test(run, name="test_a", **resource):
    run.begin(name)
    run.start(**resource)
    run.end_test()


def test_writing_waits_out_one_grace_period_for_all():
    run, _ = writing(grace=5)
    for number in range(100):
        leaking_test(run, f"test_{number}")
    run.checker.finish()
    assert len(run.found()) == 100
    assert 5 <= run.time < 6


@pytest.mark.parametrize(
    ("lasts", "later_tests_take", "is_recorded"),
    [(0.05, 9, False), (0.5, 0, False), (0.5, 0.6, True), (3, 9, True)],
    ids=["just ending", "ends with no test running", "a test may have ended it", "may have outlasted its grace"],
)
def test_what_is_not_seen_to_end_by_itself_is_recorded(lasts, later_tests_take, is_recorded):
    run, known = writing()
    leaking_test(run, lasts=lasts)
    run.advance(later_tests_take)
    run.checker.finish()
    assert (run.found(), len(known.not_seen_to_end)) == ([], is_recorded)


def test_an_entry_that_is_in_use_leaves_no_room_for_a_similar_leak():
    entry = Entry("test_a.py::test_a", "test", "process", "app.py", "start", "indexer")
    similar = Leak(entry._replace(target="mailer"), None)
    assert KnownLeaks({entry: 1}).covers(similar)
    known = KnownLeaks({entry: 1})
    assert (known.covers(Leak(entry, None)), known.covers(similar)) == (True, False)
