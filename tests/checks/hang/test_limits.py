"""What the time limit covers, what it leaves alone, and how a stuck test is ended."""

import os
import sys

import pytest
from harness import ASYNCIO, needs

posix = pytest.mark.skipif(os.name != "posix", reason="it needs signals and fork")
SOONER_LAST_RESORT = """
    from pytest_threadguard.checks.hang import last_resort
    last_resort._LEAST_DELAY, last_resort._MOST_DELAY = 1.5, 2
"""


def test_every_phase_has_the_limit_and_the_run_goes_on(suite):
    needs("freezegun")
    outcome = suite(
        """
        import freezegun, unittest
        TORN_DOWN = []

        @pytest.fixture
        def before():
            NEVER.wait()

        @pytest.fixture
        def outer():
            yield
            TORN_DOWN.append(True)

        @pytest.fixture
        def after(outer):
            yield
            NEVER.wait()

        @pytest.fixture(scope="class")
        def wide():
            yield
            NEVER.wait()

        def test_setup(before): pass
        def test_teardown(after): pass

        class TestWide:
            def test_last_user(self, wide): pass

        class TestCase(unittest.TestCase):
            def test_busy(self):
                while True:
                    pass

            @unittest.expectedFailure
            def test_expected_failure(self):
                NEVER.wait()

        @pytest.mark.xfail
        @pytest.mark.allow_leak
        def test_xfail_on_a_frozen_clock():
            with freezegun.freeze_time("2020-01-01"):
                NEVER.wait()

        def test_swallows():
            try:
                NEVER.wait()
            except BaseException:
                pass

        def test_afterwards():
            assert TORN_DOWN
        """,
        "--threadguard-timeout=0.5",
    )
    stuck = ["test_busy", "test_expected_failure", "test_swallows", "test_xfail_on_a_frozen_clock"]
    assert outcome.blamed() == sorted(("hang", name) for name in ["before", "after", "wide", *stuck])
    assert outcome.failed == {"test_setup", "test_teardown", "test_last_user", *stuck}
    assert outcome.report["complete"]
    assert "XFailed" not in outcome.text


def test_a_marker_limits_one_test_and_leaves_its_leaks_at_the_runs_level(suite):
    outcome = suite(
        """
        import signal

        @pytest.mark.threadguard(timeout="300ms")
        def test_stuck():
            NEVER.wait()

        def test_unlimited():
            assert len(sys._current_frames()) == 1
            assert not callable(signal.getsignal(getattr(signal, "SIGURG", signal.SIGTERM)))

        @pytest.mark.threadguard(timeout=60)
        def test_only_a_limit():
            leak()

        @pytest.mark.threadguard(timeout=60, severity="error")
        def test_limit_and_level():
            leak()

        @pytest.mark.threadguard(timeout="soon")
        def test_bad():
            pass
        """,
        level="warn",
    )
    assert outcome.blamed() == [("hang", "test_stuck"), ("thread", "test_limit_and_level")]
    assert outcome.blamed("warn") == [("thread", "test_only_a_limit")]
    assert outcome.failed == {"test_stuck", "test_limit_and_level", "test_bad"}
    assert "timeout: 'soon' is not a duration" in outcome.text


def test_grace_a_debugger_and_a_limit_of_zero_stop_the_clock(suite):
    outcome = suite(
        """
        import pdb

        def test_grace_in_a_block(threadguard):
            with threadguard.no_leaks(grace=30):
                threading.Timer(1.3, int).start()

        def test_at_a_prompt():
            class SlowTypist:
                def readline(self):
                    time.sleep(1.3)
                    return "continue"
            debugger = pdb.Pdb(stdin=SlowTypist(), nosigint=True, readrc=False)
            debugger.use_rawinput = False
            debugger.set_trace()
            assert debugger

        @pytest.mark.threadguard(timeout=0)
        def test_unlimited():
            time.sleep(1.3)
        """,
        "-o",
        "threadguard_timeout=1",
    )
    outcome.assert_clean()


def test_a_stuck_task_does_not_wake_in_a_later_test(suite):
    outcome = suite(
        """
        pytestmark = pytest.mark.asyncio(loop_scope="module")
        GO = asyncio.Event()

        async def test_stuck():
            await GO.wait()
            KEPT.append("woke")

        async def test_later():
            GO.set()
            await asyncio.sleep(0)
            assert not KEPT
        """,
        *ASYNCIO,
        "--threadguard-timeout=0.5",
    )
    assert (outcome.blamed(), outcome.failed) == ([("hang", "test_stuck")], {"test_stuck"})


@posix
def test_other_loops_and_greenlets_are_interrupted(suite):
    for library in ("anyio", "uvloop", "gevent"):
        needs(library)
    outcome = suite(
        """
        import gevent, uvloop
        from pytest_threadguard.checks.hang import watchdog
        watchdog._INTERRUPTS_AFTER = (0, 0.5, 2, 2.4, 2.7, 3)

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio"

        @pytest.fixture(scope="module")
        async def shared():
            yield

        @pytest.mark.anyio
        class TestAnyio:
            async def test_anyio(self, shared):
                await asyncio.Event().wait()

            async def test_same_runner(self, shared):
                pass

        def test_uvloop():
            uvloop.run(asyncio.Event().wait())

        def test_greenlet():
            gevent.sleep(100)
        """,
        *("-p", "anyio", "--threadguard-timeout=0.5"),
    )
    assert (outcome.failed, outcome.report["complete"]) == ({"test_anyio", "test_uvloop", "test_greenlet"}, True)


@posix
def test_a_fork_sees_nothing_of_ours_and_the_limit_survives_it(suite):
    outcome = suite(
        """
        import os, signal, warnings

        def test_forks_then_hangs():
            time.sleep(0.4)  # by now SIGTERM is trapped
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if not (pid := os.fork()):
                    time.sleep(30)
                    os._exit(0)
            os.kill(pid, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
            assert not caught
            NEVER.wait()

        def test_own_sigterm_handler():
            time.sleep(0.4)
            assert signal.signal(signal.SIGTERM, lambda *_: KEPT.append(1)) == signal.SIG_DFL

        def test_handler_is_kept():
            time.sleep(0.4)
            signal.raise_signal(signal.SIGTERM)
            assert KEPT
        """,
        "--threadguard-timeout=1.5",
    )
    assert outcome.failed == {"test_forks_then_hangs"}
    assert "waits for an Event" in outcome.errors[0]["message"]


UNENDING = """
    from pytest_threadguard.checks.hang import watchdog
    watchdog._GIVE_UP_AFTER = 0.3

    def test_leaks():
        leak()

    def test_unending():
        while True:
            try:
                NEVER.wait()
            except BaseException:
                pass

    def test_later():
        pass
"""


def test_a_test_that_cannot_be_interrupted_ends_the_run_with_its_reports(suite):
    outcome = suite(UNENDING, "--threadguard-timeout=0.3", "-o", "faulthandler_timeout=0.1", level="warn")
    assert (outcome.status, outcome.report["complete"]) == (1, False)
    assert (outcome.blamed(), outcome.blamed("warn")) == ([("hang", "test_unending")], [("thread", "test_leaks")])
    assert outcome.failed == {"test_unending"}
    assert "the run was cut short by a hang that could not be interrupted" in outcome.text
    assert "Timeout (0:00:00.100000)!" in outcome.text


def test_under_xdist_it_costs_only_the_worker(suite):
    outcome = suite(UNENDING, "--threadguard-timeout=0.3", "-p", "xdist", "-n", "1")
    assert outcome.blamed() == [("hang", "test_unending"), ("thread", "test_leaks")]
    assert outcome.failed == {"test_leaks", "test_unending"}
    assert "test_later" in {case.get("name") for case in outcome.junit}
    assert not outcome.report["complete"]


def test_c_code_that_keeps_the_gil_is_ended_with_its_stack(suite):
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.skip("there is no GIL")
    suite.file("conftest.py", SOONER_LAST_RESORT)
    outcome = suite("def test_sums():\n    sum(range(10**15))", "--threadguard-timeout=0.1")
    assert (outcome.status, outcome.report["complete"]) == (1, False)
    assert " in test_sums" in outcome.text


def test_the_exit_has_the_limit(suite):
    outcome = suite("def test_it():\n    leak(daemon=False)", "--threadguard-timeout=0.5", level="info")
    assert (outcome.status, outcome.blamed(), outcome.report["complete"]) == (1, [("hang", "session")], False)
    assert "which test_it.py::test_it left running" in outcome.text
    assert [case.get("name") for case in outcome.junit if case.find("failure") is not None] == [
        "threadguard-1[hang of the session]"
    ]


@posix
def test_an_unreached_limit_changes_nothing(suite):
    source = """
        import contextlib, os, signal, weakref
        from unittest import mock

        def test_locals_are_freed():
            def use():
                kept = threading.Event()
                time.sleep(0.4)
                return weakref.ref(kept)
            assert use()() is None

        def test_mocks_are_not_called():
            names = ("signal.getsignal", "faulthandler.register", "sys._current_frames", "gc.disable")
            with contextlib.ExitStack() as stack:
                mocks = [stack.enter_context(mock.patch(name, side_effect=OSError)) for name in names]
                time.sleep(0.4)
            assert not any(each.called for each in mocks)

        def test_a_blocked_signal_stays_pending():
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.1)
            assert signal.sigwait({signal.SIGUSR1})

        @pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the last resort is faulthandler's timer")
        def test_suspended():
            subprocess.run(f"kill -STOP {os.getpid()}; sleep 4.2; kill -CONT {os.getpid()}", shell=True)
            time.sleep(0.3)
    """
    suite.file("conftest.py", SOONER_LAST_RESORT)
    suite(source, "--threadguard-timeout=2").assert_clean()


def test_a_body_outside_its_phase_fails_alone(suite):
    plugin = """
        import asyncio, pytest

        async def together(items):
            return await asyncio.gather(*(item.obj(**item.callspec.params) for item in items), return_exceptions=True)

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtestloop(session):
            asyncio.run(together(session.items))
            for item in session.items:
                item.runtest = tuple
    """
    suite.file("conftest.py", plugin)
    source = "@pytest.mark.parametrize('seconds', [0, 600])\nasync def test_it(seconds): await asyncio.sleep(seconds)"
    outcome = suite(source, "--threadguard-timeout=0.5")
    assert (outcome.blamed(), outcome.failed) == ([("hang", "test_it[600]")], {"test_it[600]"})
    assert outcome.report["complete"]


def test_tests_that_overlap_keep_their_own_limits(suite):
    plugin = """
        from _pytest.runner import call_and_report

        def pytest_runtestloop(session):
            for phase in ("setup", "call"):
                for item in session.items:
                    session._setupstate.stack.clear()
                    call_and_report(item, phase)
            return True
    """
    source = """
        @pytest.mark.threadguard(timeout=0)
        def test_unlimited():
            time.sleep(0.8)

        def test_stuck():
            NEVER.wait()

        @pytest.mark.threadguard(timeout=0)
        def test_set_up_last():
            pass
    """
    suite.file("conftest.py", plugin)
    text = suite(source, "--threadguard-timeout=0.3").text
    assert "FAILED test_it.py::test_stuck" in text and "1 failed, 2 passed" in text


@posix
def test_a_c_librarys_sigterm_handler_is_kept(suite):
    source = """
        import ctypes, signal
        libc = ctypes.CDLL(None)

        def test_sets_it_over_our_trap():
            time.sleep(0.4)
            libc.signal(signal.SIGTERM, libc.getpid)

        def test_survives_the_signal():
            time.sleep(0.4)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)
    """
    suite(source, "--threadguard-timeout=30").assert_clean()
