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
IMPATIENT = "from pytest_threadguard.shutdown import forced_exit; forced_exit.SECONDS_TO_FINISH = 0.5"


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
    suite.file("conftest.py", IMPATIENT)
    outcome = suite("""
        def heartbeat():
            threading.Timer(0.02, heartbeat).start()  # origin

        def test_leaks():
            heartbeat()
    """)
    # These releases refuse to start a thread while the exit waits for the others.
    is_refused = (3, 12) <= sys.version_info < (3, 12, 3) and "can't create new thread" in outcome.text
    outcome.assert_blames(("thread", "test_leaks"), *[("lost-error", "test_leaks")] * is_refused)


@pytest.mark.parametrize(
    ("start", "args"),
    [
        ("threading.Thread(target=write).start()", ()),
        ("KEPT.append(ThreadPoolExecutor().submit(write))", ("-p", "xdist", "-n1")),
        ("multiprocessing.get_context('spawn').Process(target=write).start()", ()),
        ("threading.Thread(target=lambda: (WOKEN.wait(), DONE.touch())).start(); wake_from_a_daemon()", ()),
    ],
    ids=["thread", "job in a worker", "child", "woken"],
)
def test_what_can_end_by_itself_is_given_time(suite, start, args):
    source = f"""
        import multiprocessing, pathlib

        DONE, WOKEN = pathlib.Path("done").absolute(), threading.Event()

        def until_told_of_the_wait():
            while "waiting up to" not in DONE.with_name("stderr").read_text():  # pytester's copy of the stream
                time.sleep(0.01)

        def write():
            until_told_of_the_wait()
            DONE.touch()

        def wake_from_a_daemon():
            threading.Thread(target=lambda: (until_told_of_the_wait(), WOKEN.set()), daemon=True).start()

        def test_leaks():
            leak("stuck", daemon=False)
            {start}
    """
    outcome = suite(source, *args)
    assert (outcome.status, (suite.path / "done").exists()) == (1, True)
    assert "cuts off" not in outcome.text


def test_what_goes_on_running_is_cut_off_and_named(suite):
    suite.file("conftest.py", IMPATIENT)
    outcome = suite("""
        def poll():
            while True:
                time.sleep(0.01)

        def test_leaks():
            threading.Thread(target=poll, name="poller").start()
    """)
    assert outcome.status == 1
    outcome.result.stderr.fnmatch_lines(["*cuts off what has not finished:", "  thread 'poller' of *test_leaks"])


def test_what_waits_for_good_is_not_waited_for(suite):
    outcome = suite("""
        import multiprocessing, queue
        from concurrent.futures import ProcessPoolExecutor

        def test_leaks():
            stuck = leak(daemon=False)
            for wait in (stuck.join, queue.Queue().get, asyncio.new_event_loop().run_forever):
                threading.Thread(target=wait).start()
            threading.Timer(600, int).start()
            KEPT.append(ThreadPoolExecutor().submit(NEVER.wait))

        @pytest.mark.skipif(sys.platform != "linux", reason="only there can we see into C calls and children")
        def test_leaks_what_only_the_kernel_sees():
            spawn = multiprocessing.get_context("spawn")
            KEPT.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for wait in (KEPT[-1].stdout.read, queue.SimpleQueue().get, lambda: time.sleep(600)):
                threading.Thread(target=wait).start()
            spawn.Process(target=time.sleep, args=(600,)).start()
            KEPT.append(ProcessPoolExecutor(1, spawn).submit(time.sleep, 600))
    """)
    assert outcome.status == 1
    assert "cuts off" not in outcome.text


@pytest.mark.parametrize(
    ("conftest", "status"),
    [
        ("def pytest_configure(config): config.add_cleanup(lambda: 1 / 0)", 1),
        ("def pytest_unconfigure(): 1 / 0", 1),
        ("@pytest.hookimpl(wrapper=True)\ndef pytest_cmdline_main():\n    yield\n    return 9", 9),
    ],
    ids=["cleanup", "unconfigure", "changed status"],
)
def test_a_forced_exit_keeps_a_failure_that_comes_late(suite, conftest, status):
    suite.write(conftest, "conftest.py")
    assert suite(HANGS, "--threadguard-force-exit", level="warn").status == status


@pytest.mark.parametrize("args", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
def test_only_what_outlives_unconfigure_is_said_to_block_the_exit(suite, args):
    plugin = """
        DONE = threading.Event()

        def pytest_sessionstart():
            leak("stopped", until=DONE, daemon=False)

        def pytest_collection_modifyitems():
            leak("forgotten", daemon=False)

        def pytest_unconfigure():
            DONE.set()
    """
    suite.write(plugin, "conftest.py")
    outcome = suite("def test_nothing(): pass", "--threadguard-force-exit", *args, grace="1")
    assert outcome.status == 0
    assert "warn: thread 'forgotten'" in outcome.text
    assert "'stopped'" not in outcome.text
    if not args:
        assert ([each["name"] for each in outcome.findings], outcome.report["complete"]) == (["forgotten"], True)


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


@pytest.mark.parametrize(
    ("level", "rest", "status"), [("error", "", 1), ("error", "leak(daemon=False)", 1), ("warn", "", 0)]
)
def test_what_fails_while_the_exit_waits_is_a_lost_error(suite, level, rest, status):
    source = f"""
        import atexit

        def fail():
            threading.main_thread().join()
            assert False

        def test_leaks():
            atexit.register(print, "the handler ran")
            threading.Thread(target=fail).start()
            {rest}
    """
    outcome = suite(source, "--threadguard-force-exit", "-o", "threadguard_kind_severity=thread=warn", level=level)
    assert (outcome.status, outcome.text.count("the handler ran")) == (status, 1)
    assert [each["severity"] for each in outcome.findings if each["kind"] == "lost-error"] == [level]


def test_a_raw_thread_may_yet_wake_a_writer(suite):
    suite("""
        import _thread, pathlib

        def test_leaks():
            go, path = threading.Event(), pathlib.Path("written").absolute()
            _thread.start_new_thread(lambda: (time.sleep(2), go.set()), ())
            threading.Thread(target=lambda: (go.wait(), path.touch())).start()
    """)
    assert (suite.path / "written").exists()


def test_the_sessions_thread_that_fails_while_a_plugin_stops_it_fails_the_run(suite):
    suite.file("conftest.py", "def pytest_unconfigure():\n import test_it; test_it.NEVER.set(); test_it.THREAD.join()")
    outcome = suite("""
        def serve():
            NEVER.wait()
            raise ValueError("at the very end")

        THREAD = threading.Thread(target=serve)
        THREAD.start()

        def test_it(): pass
    """)
    assert (outcome.status, outcome.blamed()) == (1, [("lost-error", "session")])
