import functools
import threading

from fake_run import FakeRun

from pytest_threadguard.model.severity import Severity
from pytest_threadguard.ownership.records import Rating


class Client:
    def __init__(self, run):
        self.run = run

    def send(self):
        return self.run.start()


def test_it_is_the_innermost_owners_in_the_foreground():
    run = FakeRun()
    assert run.start().creation.owner is run.ownership.session
    test, fixture = run.begin(), run.wide_fixture()
    run.recorder.foreground.append(fixture)
    assert run.start().creation.owner is fixture
    run.recorder.leave(fixture)
    assert run.start().creation.owner is test


def test_a_fixture_that_never_left_does_not_own_the_next_test():
    run = FakeRun()
    run.begin()
    run.recorder.foreground.append(run.wide_fixture())
    test = run.begin("test_b")
    assert run.ownership.foreground() == [run.ownership.session, test]


def test_the_creating_line_is_recorded():
    run = FakeRun()
    record = run.start()  # here
    assert run.stacks.origin(record.creation.stack).source.endswith("# here")


def test_background_work_passes_its_owner_on():
    run = FakeRun(rules=["name=ignored"])
    first = run.begin()
    # With two ratings in one test, a child cannot get the right one from its owner alone.
    parents = [run.start("ignored"), run.start("reported")]
    run.end_test()
    run.begin("test_b")
    for parent, severity in zip(parents, (Severity.OFF, Severity.ERROR), strict=True):
        run.recorder.act_as(parent.creation.note)
        child = run.start().creation
        assert (child.owner, child.during, child.parent) == (first, "test_b", parent.creation.serial)
        assert child.rating == Rating(severity)


def test_a_callback_of_an_owner_that_was_clean_blames_nobody():
    run = FakeRun()
    callback = run.ownership.creation_for(run.begin())
    run.end_test()
    run.begin("test_b")
    run.recorder.act_as(callback.note)
    assert run.start().creation.owner is run.ownership.session


def test_an_unknown_thread_acts_for_the_session():
    run, records = FakeRun(), []
    run.begin()
    thread = threading.Thread(target=lambda: records.append(run.start()))
    thread.start()
    thread.join()
    assert records[0].creation.owner is run.ownership.session


def test_a_wide_fixture_owns_what_its_own_object_starts_until_it_ends():
    run = FakeRun()
    test, shared = run.begin(), Client(run)
    fixture = run.wide_fixture(returns=shared)
    assert shared.send().creation.owner is fixture
    assert Client(run).send().creation.owner is test
    run.recorder.fixture_values.withdraw(fixture)
    assert shared.send().creation.owner is test


def test_a_fixture_still_owns_it_after_many_creations_from_the_same_line():
    run = FakeRun()
    test, shared = run.begin(), Client(run)
    fixture = run.wide_fixture(returns=shared)
    owners = [client.send().creation.owner for client in [*(Client(run) for _ in range(50)), shared]]
    assert owners == [*[test] * 50, fixture]


@functools.cache
def cached_start(run):
    return run.start()


def test_what_a_cached_function_starts_is_the_sessions():
    run = FakeRun()
    run.begin()
    assert cached_start(run).creation.owner is run.ownership.session
