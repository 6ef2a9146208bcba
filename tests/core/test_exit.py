"""A leaked non-daemon thread must not hang a failing job."""

import sys

import pytest
from harness import XDIST, needs

HANGS = """
        import atexit, pathlib

        def test_leaks():
            atexit.register(pathlib.Path("atexit-ran").absolute().touch)
            leak("stuck", daemon=False)
"""


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_errors_end_the_process_after_its_exit_handlers(suite, args):
    outcome = suite(HANGS, *args)
    outcome.assert_blames(("thread", "test_leaks"))
    outcome.result.stdout.fnmatch_lines(["*threadguard will end the process:", "  thread 'stuck' of *test_leaks"])
    assert (suite.path / "atexit-ran").exists()


def test_a_stuck_job_and_a_handler_that_joins(suite):
    suite("""
        import atexit

        POOL = ThreadPoolExecutor()

        def test_leaks():
            atexit.register(POOL.submit(NEVER.wait).result)  # origin
    """).assert_blames(("job", "test_leaks"))


def test_a_warning_ends_the_process_only_when_forced(suite):
    assert suite(HANGS, "--threadguard-force-exit", level="warn").status == 0
    outcome = suite(
        """
        import pathlib

        def outlive():
            threading.main_thread().join()
            NEVER.wait(1)
            pathlib.Path("finished").touch()

        @pytest.mark.threadguard
        def test_fails_the_run():
            leak("stuck", daemon=False)

        def test_only_warns():
            threading.Thread(target=outlive).start()
        """,
        level="warn",
    )
    assert "--threadguard-force-exit" in outcome.text
    assert (suite.path / "finished").exists()


def test_what_the_session_owns_is_a_warning_if_it_would_hang(suite):
    outcome = suite("leak(daemon=False)\ndef test_nothing(): pass", "--threadguard-force-exit")
    assert (outcome.status, outcome.blamed("warn")) == (0, [("thread", "session")])


def test_an_embedding_program_keeps_its_process_and_gets_its_patches_back(suite):
    suite.write(HANGS)
    suite.file(
        "embed.py",
        """
        import asyncio, logging, subprocess, sys, threading, pytest

        def patchable():
            holders = (threading.Thread, asyncio.BaseEventLoop, asyncio.Handle, subprocess.Popen, logging.Logger)
            return [dict(vars(holder)) for holder in holders], list(sys.meta_path)

        before = patchable()
        status = pytest.main(["-p", "threadguard", "--threadguard=error", "--threadguard-force-exit"])
        assert status == 1 and patchable() == before
        assert [thread.name for thread in threading.enumerate()] == ["MainThread", "stuck"]
        sys.modules["test_it"].NEVER.set()
        sys.exit(7)
        """,
    )
    assert suite.pytester.run(sys.executable, "embed.py", timeout=60).ret == 7


def test_coverage_data_survives(suite):
    needs("coverage")
    suite.write(HANGS)
    command = ["-m", "coverage", "run", "-m", "pytest", "-p", "threadguard", "--threadguard=error"]
    assert suite.pytester.run(sys.executable, *command, timeout=60).ret == 1
    assert "test_it.py" in suite.pytester.run(sys.executable, "-m", "coverage", "report").stdout.str()


def test_a_timer_that_keeps_replacing_itself(suite):
    outcome = suite("""
        def heartbeat():
            threading.Timer(0.02, heartbeat).start()  # origin

        def test_leaks():
            heartbeat()
    """)
    outcome.assert_blames(*outcome.once_or_more(("thread", "test_leaks")))


def test_a_queue_that_nobody_reads(suite):
    suite("""
        import multiprocessing

        def test_leaks():
            KEPT.append(multiprocessing.Queue())
            KEPT[0].put(b"x" * 2**21)  # origin
    """).assert_blames(("thread", "test_leaks"))


@pytest.mark.skipif(sys.platform != "linux", reason="only there can we see a child's signal handlers")
def test_a_daemon_child_that_ignores_sigterm(suite):
    outcome = suite("""
        import multiprocessing, signal

        def stubborn(ready):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready.set()
            multiprocessing.parent_process().join()

        def test_leaks():
            ready = multiprocessing.Event()
            multiprocessing.Process(target=stubborn, args=(ready,), daemon=True).start()  # origin
            ready.wait()
    """)
    outcome.assert_blames(("process", "test_leaks"))
    assert "exiting, unless an exit handler stops them; threadguard will end the process" in outcome.text
