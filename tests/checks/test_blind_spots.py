"""A check that cannot work in a run says so, and changes nothing."""

import sys

import pytest
from harness import ASYNCIO, needs


def reasons(outcome):
    return "\n".join(each["reason"] for each in outcome.report["unchecked"])


def test_green_threads(suite):
    needs("gevent")
    suite.file("conftest.py", "from gevent import monkey\nmonkey.patch_all()")
    source = """
        @pytest.mark.explore_schedules
        @pytest.mark.no_loop_blocking
        @pytest.mark.no_starvation
        def test_it():
            together(int, int)
    """
    outcome = suite(source, "--threadguard-enable=lock-order", "--threadguard-timing=0.1")
    assert (outcome.status, outcome.findings) == (0, [])
    said = ["inconclusive: gevent", "the order of locks is not checked", "among the green threads", "queues of gevent"]
    assert [each for each in said if each not in reasons(outcome)] == []


def test_a_loop_of_another_make_and_a_callback_that_never_returns(suite):
    outcome = suite(
        """
        class Foreign(asyncio.AbstractEventLoop):
            def run_forever(self): pass

        pytestmark = pytest.mark.no_loop_blocking(threshold=0.05)

        def test_foreign():
            Foreign().run_forever()

        async def test_repeats():
            for _ in range(2):
                time.sleep(0.3)
                await asyncio.sleep(0)

        @pytest.mark.allow_leak(kind="thread")
        @pytest.mark.allow_leak(kind="task")
        def test_still_held():
            loop, held = asyncio.new_event_loop(), threading.Event()
            loop.call_soon(lambda: (held.set(), NEVER.wait()))
            threading.Thread(target=loop.run_forever, daemon=True).start()
            held.wait()
            time.sleep(0.4)
        """,
        *ASYNCIO,
    )
    assert outcome.blamed() == [("blocked-loop", "test_repeats"), ("blocked-loop", "test_still_held")]
    assert "2 times; this was the longest" in outcome.text
    assert "cannot see test_it loops" in reasons(outcome)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--threadguard-replay=nonsense", "is not a replay token"),
        ("--override-ini=threadguard_explore_defaults=seed", "write one name=value a line"),
    ],
)
def test_what_exploring_cannot_read_is_a_usage_error(suite, option, message):
    outcome = suite("def test_it(): pass", "--threadguard-explore=1", option)
    assert (outcome.status, message in outcome.text) == (pytest.ExitCode.USAGE_ERROR, True)


def test_exploring_lets_unusual_uses_of_threads_through(suite):
    outcome = suite(
        """
        import _thread, os, queue
        from unittest import mock

        pytestmark = pytest.mark.explore_schedules(count=8, seed=3)
        OLDER = leak("older")

        def test_raw_threads_lose_an_update():
            counter, done = {"value": 0}, queue.SimpleQueue()
            is_normal_run = not KEPT
            KEPT.append(1)
            def bump(step):
                seen = counter["value"]
                counter["value"] = seen + step
                done.put_nowait(1)
            _thread.start_new_thread(bump, (1,))
            is_normal_run and done.put(done.get())
            _thread.start_new_thread(bump, (), {"step": 1})
            done.get(), done.get()
            assert counter["value"] == 2

        def test_refused_starts_and_an_older_thread():
            with pytest.raises(TypeError):
                _thread.start_new_thread(None, ())
            with pytest.raises(RuntimeError, match="only be started once"):
                OLDER.start()
            thread = threading.Thread()
            thread.start()
            with pytest.raises(RuntimeError, match="only be started once"):
                thread.start()
            thread.join()
            OLDER.join(0.001)
            assert OLDER.is_alive() and {os.open, os.stat} >= os.supports_dir_fd & {os.open, os.stat}

        def test_a_condition_may_be_mocked():
            condition = threading.Condition()
            with mock.patch.object(condition, "acquire", return_value="mocked"):
                assert condition.acquire() == "mocked"
            del condition.release
            assert not hasattr(condition, "release")
            with pytest.raises(AttributeError):
                del condition.release
            together(int, int)
        """,
        grace="30",
    )
    assert outcome.blamed() == [("interleaving", "test_raw_threads_lose_an_update")]
    assert outcome.failed == {"test_raw_threads_lose_an_update"}


def test_what_exploring_can_and_cannot_conclude(suite):
    source = """
        import itertools, os
        from unittest import mock

        pytestmark = pytest.mark.explore_schedules(count=12, time_limit=90)
        # The state of a counter is not put back before a schedule, as that of a dict would be.
        SKIPPED, ONCE, SUBTEST = (itertools.count() for _ in range(3))

        def two_workers():
            done = []
            together(lambda: done.append(1), lambda: done.append(2))
            return done

        def test_skipped_when_repeated():
            two_workers()
            if next(SKIPPED):
                pytest.skip()

        def test_fails_once():
            two_workers()
            assert next(ONCE) != 3

        def test_subtest_fails_when_repeated(subtests):
            two_workers()
            with subtests.test():
                assert not next(SUBTEST)

        def test_needs_real_time():
            two_workers()
            for _ in range(4):  # A busy machine can make one virtual sleep last long enough.
                began = time.clock_gettime(time.CLOCK_MONOTONIC)
                time.sleep(0.02)
                assert time.clock_gettime(time.CLOCK_MONOTONIC) - began > 0.015

        class Lazy:
            @classmethod
            def get(cls):
                if not hasattr(cls, "made"):
                    cls.made = object()
                return cls.made

        @pytest.mark.explore_schedules(count=100)
        def test_class_attribute_made_on_first_use():
            made = []
            together(lambda: made.append(Lazy.get()), lambda: made.append(Lazy.get()))
            assert made[0] is made[1]

        def test_start_refused_by_the_system():
            thread = threading.Thread()
            starter = "_start_joinable_thread" if sys.version_info >= (3, 13) else "_start_new_thread"
            with mock.patch.object(threading, starter, side_effect=RuntimeError), pytest.raises(RuntimeError):
                thread.start()
            two_workers()

        @pytest.mark.filterwarnings("ignore:.*fork")
        def test_forks():
            two_workers()
            if not (child := os.fork()):
                os._exit(len(two_workers()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2

        def test_under_a_debugger(request):
            request.config.hook.pytest_enter_pdb(config=request.config, pdb=None)
            sys.settrace(lambda *args: None)
    """
    if sys.platform == "win32" or pytest.version_tuple < (9,):
        pytest.skip("it needs fork and subtests")
    outcome = suite(source, "-p", "timeout", "--timeout=100", grace="30")
    said = {each["test"].split("::")[1]: each["reason"] for each in outcome.report["unchecked"]}
    assert outcome.blamed() == [("interleaving", "test_class_attribute_made_on_first_use")]
    assert "it is skipped when it runs again" in said.pop("test_skipped_when_repeated")
    assert "the same schedule did not do that again" in said.pop("test_fails_once")
    assert "cannot be repeated" in said.pop("test_subtest_fails_when_repeated")
    assert "a debugger is attached" in said.pop("test_under_a_debugger")
    assert said == {}
