"""Child processes. The leaked ones read standard input, so they end when their pytest does."""

import multiprocessing
import subprocess
import sys

import psutil
import pytest
from harness import ASYNCIO, PATIENT, needs

from pytest_threadguard.runtime import process_table

CHILD = """
        import multiprocessing, os

        WAITS = [sys.executable, "-c", "import sys; sys.stdin.read()"]

        def wait_for_parent():
            multiprocessing.parent_process().join()
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc, /bin/sh or Linux's limits")
has_zombies = pytest.mark.skipif(sys.platform == "win32", reason="a child that has exited leaves nothing to reap there")


def test_a_child_is_shown_with_pid_and_masked_command_and_is_left_alone(suite):
    outcome = suite(f"""{CHILD}
        def test_leaks():
            KEPT.append(subprocess.Popen([*WAITS, "--password", "hunter2"], stdin=subprocess.PIPE))  # origin
            open("pid", "w").write(str(KEPT[0].pid))

        def test_still_running():
            assert KEPT[0].poll() is None
    """)
    outcome.assert_blames(("process", "test_leaks"))
    pid = (suite.path / "pid").read_text()
    outcome.result.stdout.fnmatch_lines([f"  running   pid {pid}: * --password [*][*][*]"])
    assert "hunter2" not in outcome.text + str(outcome.report) + (suite.path / "junit.xml").read_text()


@has_zombies
def test_an_exited_child_is_info_and_keeps_its_status(suite):
    outcome = suite(
        """
        def test_never_waits():
            KEPT.append(subprocess.Popen([sys.executable, "-c", "raise SystemExit(3)"]))

        def test_status_is_intact():
            assert KEPT[0].wait() == 3
        """,
        PATIENT,
    )
    outcome.assert_clean()
    assert outcome.blamed("info") == [("process", "test_never_waits")]


@has_zombies
def test_a_child_that_exits_while_it_is_assessed_is_info(suite):
    outcome = suite(
        """
        import os
        from pytest_threadguard.judging.rating import Rater

        def is_ignored(rater, problem):
            KEPT[0].stdin.close()
            os.waitid(os.P_PID, KEPT[0].pid, os.WEXITED | os.WNOWAIT)
            return False

        def test_never_waits():
            KEPT.append(subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE))
            Rater.is_ignored = is_ignored

        def test_waits():
            KEPT[0].wait()
        """,
        PATIENT,
    )
    outcome.assert_clean()
    [finding] = outcome.at("info")
    assert finding["message"].endswith("was never waited for by test_it.py::test_never_waits")


def test_a_child_that_is_gone_by_the_time_it_is_described(suite):
    outcome = suite(f"""{CHILD}
        from pytest_threadguard.detectors.processes.detector import ProcessRecord

        def test_leaks():
            child, describe = subprocess.Popen(WAITS, stdin=subprocess.PIPE), ProcessRecord.describe  # origin
            ProcessRecord.describe = lambda *arguments: child.communicate() and describe(*arguments)
    """)
    outcome.assert_blames(("process", "test_leaks"))
    outcome.result.stdout.fnmatch_lines(["error: process * outlived *", "  ended     just after the grace period"])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method(suite, method):
    outcome = suite(f"""{CHILD}
        CONTEXT = multiprocessing.get_context("{method}")

        @pytest.mark.threadguard(grace=30)
        def test_joins():
            process = CONTEXT.Process(target=int)
            process.start()
            process.join()

        def test_leaks():
            CONTEXT.Process(target=wait_for_parent).start()  # origin
    """)
    outcome.assert_blames(("process", "test_leaks"))
    assert len(outcome.findings) == 1


def test_pools_managers_and_queues(suite):
    suite(f"""{CHILD}
        from concurrent.futures import ProcessPoolExecutor

        CONTEXT = multiprocessing.get_context("spawn")

        @pytest.mark.threadguard(grace=30)
        def test_tidy():
            with ProcessPoolExecutor(1, CONTEXT) as executor, CONTEXT.Pool(1) as pool, CONTEXT.Manager() as manager:
                assert executor.submit(abs, -1).result() == pool.apply(abs, (-1,)) == len(manager.list([0]))

        def test_executor():
            KEPT.append(ProcessPoolExecutor(1, CONTEXT))  # origin
            KEPT[-1].submit(int).result()

        def test_pool():
            KEPT.append(CONTEXT.Pool(1))  # origin

        def test_manager():
            KEPT.append(CONTEXT.Manager())  # origin

        SHARED = CONTEXT.Queue()

        def test_first_to_use_a_shared_queue():
            SHARED.put(1)

        def test_queue():
            KEPT.append(CONTEXT.Queue())
            KEPT[-1].put(1)  # origin
    """).assert_blames(
        ("process", "test_executor"), ("process", "test_pool"), ("process", "test_manager"), ("thread", "test_queue")
    )


def test_asyncio_children(suite):
    suite(
        f"""{CHILD}
        async def test_waits():
            await (await asyncio.create_subprocess_exec(sys.executable, "-c", "")).wait()

        async def test_leaks():
            KEPT.append(await asyncio.create_subprocess_exec(*WAITS, stdin=subprocess.PIPE))  # origin
        """,
        *ASYNCIO,
    ).assert_blames(("process", "test_leaks"))


@linux_only
def test_fork_uvloop_and_posix_spawn(suite):
    needs("uvloop")
    outcome = suite(f"""{CHILD}
        import uvloop

        READ, WRITE = os.pipe()

        @pytest.fixture(scope="module", autouse=True)
        def holds_none():
            return {{"proxy": None}}

        def fork():
            pid = os.fork()  # origin
            if not pid:
                os.close(WRITE), os.read(READ, 1), os._exit(0)
            return pid

        def test_waits():
            pid = fork()
            os.write(WRITE, b"x"), os.waitpid(pid, 0)

        def test_fork():
            fork()

        def test_posix_spawn():
            os.posix_spawn(WAITS[0], WAITS, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, READ, 0)])

        def test_uvloop():
            KEPT.append(uvloop.new_event_loop())
            KEPT.append(KEPT[0].run_until_complete(asyncio.create_subprocess_exec(*WAITS, stdin=READ)))
    """)
    assert outcome.blamed() == [("process", name) for name in ("test_fork", "test_posix_spawn", "test_uvloop")]
    assert outcome.errors[0]["origin"]["function"] == "fork"


@linux_only
@pytest.mark.parametrize("options", ["", "env={}, start_new_session=True"])
def test_an_orphan_is_traced_to_its_launch(suite, options):
    outcome = suite(f"""{CHILD}
        import resource

        READ, WRITE = os.pipe()
        LAUNCHER = ["/bin/sh", "-c", "exec 3<&0; /bin/cat <&3 >/dev/null & echo ready; wait"]
        LIMIT = resource.getrlimit(10)

        def test_terminates_only_the_launcher():
            with subprocess.Popen(LAUNCHER, stdin=READ, stdout=subprocess.PIPE, {options}) as launcher:  # origin
                launcher.stdout.readline()
                launcher.terminate()

        def test_bystander():
            subprocess.run(["true"])
            assert resource.getrlimit(10) == LIMIT
    """)
    outcome.assert_blames(("process", "test_terminates_only_the_launcher"))
    outcome.result.stdout.fnmatch_lines(["  orphaned  pid *: /bin/cat"])


@linux_only
def test_the_linux_table_agrees_with_psutil():
    table = process_table.open_table()
    with subprocess.Popen([sys.executable, "-c", "print(); input()"], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        assert table.command(child.pid) == psutil.Process(child.pid).cmdline()
        assert table.info(child.pid).parent == psutil.Process(child.pid).ppid()
        assert child.pid in table.children()
        child.communicate(b"\n")
    assert table.info(child.pid) is None


@pytest.mark.skipif(sys.platform == "win32", reason="the commands are for sh")
def test_what_os_system_leaves_is_found_and_a_rule_may_name_hidden_arguments(suite):
    suite("""
        import os, pickle

        def test_background():
            assert os.system("sleep 5 >/dev/null 2>&1 &") == 0  # origin

        def test_waits():
            assert os.system("true & wait; exit 3") == 3 << 8
            assert pickle.loads(pickle.dumps(os.system)) is os.system

        @pytest.mark.allow_leak(name="sh -c * indexer")
        def test_allowed():
            KEPT.append(subprocess.Popen(["sh", "-c", "read line", "indexer"], stdin=subprocess.PIPE))
    """).assert_blames(("process", "test_background"))
