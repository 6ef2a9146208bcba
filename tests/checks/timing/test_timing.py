"""Suites that rely on timing, and their sound twins. Only a real delay may blame, so the inner suites do sleep."""

import re
import shlex
import sys
import textwrap

import pytest
from harness import ASYNCIO, XDIST, needs

TIMING = "--threadguard-timing=0.4"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="children cannot be stopped there")

BRIEFLY = """
    from pytest_threadguard.checks.timing import search
    search._HALVINGS, search._FAILURES_NEEDED = 0, 1
"""
"""This halves the extra runs. test_timing_search.py tries the whole rule for blame, as does the test under xdist."""
SLEEPS = """
    def test_sleeps():
        sent = []
        thread = threading.Thread(target=sent.append, args=(1,), name="outbox")
        thread.start()
        time.sleep(0.15)  # origin
        assert sent, "nothing was sent"
        thread.join()
"""


def briefly(source):
    return textwrap.dedent(BRIEFLY) + textwrap.dedent(source)


def assert_blames_fragile(outcome):
    fragile = [case.get("name") for case in outcome.junit if case.get("name").startswith("test_fragile")]
    assert fragile
    outcome.assert_blames(*(("timing", name) for name in set(fragile)))
    assert outcome.report["unchecked"] == []


def test_threads_pools_and_clocks(suite):
    suite.file(
        "site-packages/ttl.py",
        """
        from time import monotonic

        class Cache:
            def __init__(self, ttl, clock=monotonic):
                self.clock, self.until = clock, clock() + ttl

            def is_fresh(self):
                return self.clock() < self.until
        """,
    )
    suite.file("conftest.py", "import time\n\ndef nap(seconds, sleep=time.sleep):\n    sleep(seconds)  # origin")
    source = """
        import conftest, datetime, queue
        sys.path.append("site-packages")
        import ttl

        @pytest.fixture
        def started():
            ready = []
            thread = threading.Thread(target=ready.append, args=(1,))
            thread.start()
            conftest.nap(0.15)
            yield ready
            thread.join()

        def test_fragile_fixture(started):
            assert started

        def test_fragile_timer_has_not_fired():
            fired = []
            timer = threading.Timer(0.15, fired.append, (1,))
            timer.start()  # origin
            assert not fired
            timer.join()

        def test_fragile_expiry_in_library():
            cache = ttl.Cache(0.15)  # origin
            assert cache.is_fresh()

        def test_fragile_elapsed():
            began = time.monotonic()  # origin
            together(int)
            time.sleep(0.01)
            assert time.monotonic() - began < 0.2

        def test_fragile_timeout_in_c():
            done = queue.SimpleQueue()
            with ThreadPoolExecutor() as pool:
                pool.submit(done.put, 1)  # origin
                done.get(timeout=0.15)

        def test_fragile_wait_must_run_out_first():
            with ThreadPoolExecutor() as pool:
                job = pool.submit(time.sleep, 0.2)  # origin
                with pytest.raises(TimeoutError):
                    job.result(0.01)  # origin

        def test_fragile_rivals():
            order, threads = [], []
            for number in range(2):
                threads.append(threading.Thread(target=order.append, args=(number,)))
                threads[-1].start()
                time.sleep(0.1)  # origin
            for thread in threads:
                thread.join()
            assert order == [0, 1]

        def test_fragile_ready_is_not_done():
            ready, sent = threading.Event(), []
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: (ready.set(), sent.append(1)))
                ready.wait()
                time.sleep(0.1)  # origin
                assert sent

        def test_fragile_age_of_a_file(tmp_path):
            (tmp_path / "new").touch()
            assert time.time() - (tmp_path / "new").stat().st_mtime < 0.3  # origin

        def stamp():
            return time.time()

        def test_fragile_between_time_stamps():
            sent = [stamp()]
            thread = threading.Thread(target=sent.clear)
            thread.start()
            time.sleep(0.1)  # origin
            stamp()
            assert not sent

        def test_fragile_poll_that_gives_up():
            done = []
            threading.Thread(target=done.append, args=(1,)).start()
            for _ in range(20):
                time.sleep(0.01)  # origin
                if done:
                    break
            assert done

        def test_stalls_do_not_add_up():
            began = time.monotonic()
            for _ in range(20):
                together(int)
            assert time.monotonic() - began < 5

        def test_sleep_stands_for_work():
            with ThreadPoolExecutor() as pool:
                assert pool.submit(time.sleep, 0.01).result(30) is None

        def test_lower_bound():
            began = datetime.datetime.now()
            time.sleep(0.03)
            assert datetime.datetime.now() - began >= datetime.timedelta(seconds=0.01)
    """
    assert_blames_fragile(suite(briefly(source), TIMING))


def test_loops_and_a_wider_fixtures_server(suite):
    source = """
        import queue, socket

        @pytest.fixture(scope="module")
        def server():
            ours, theirs = socket.socketpair()
            received = queue.Queue()

            def serve():
                while data := theirs.recv(1):
                    received.put(data)

            thread = threading.Thread(target=serve)
            thread.start()
            yield ours, received
            ours.close()
            thread.join()
            theirs.close()

        @pytest.fixture
        def client(server):
            yield server
            server[0].sendall(b".")
            while server[1].get() != b".":
                pass

        def test_fragile_quick_server(client):
            client[0].sendall(b"a")
            assert client[1].get(timeout=0.15) == b"a"  # origin

        def test_patient_client(client):
            client[0].sendall(b"a")
            time.sleep(0.01)
            assert client[1].get(timeout=30) == b"a"

        async def test_fragile_deadline():
            async def work():
                for _ in range(5):
                    await asyncio.sleep(0)

            await asyncio.wait_for(work(), 0.15)  # origin

        async def test_fragile_ticks():
            ticks = []

            async def tick():
                while True:
                    await asyncio.sleep(0.005)
                    ticks.append(1)

            task = asyncio.create_task(tick())
            await asyncio.sleep(0.15)  # origin
            task.cancel()
            assert len(ticks) >= 3

        async def test_expects_the_deadline():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.Event().wait(), 0.01)
    """
    assert_blames_fragile(suite(briefly(source), TIMING, *ASYNCIO))


@posix_only
def test_children_and_the_pools_of_multiprocessing(suite):
    source = """
        import os
        from multiprocessing.pool import ThreadPool

        def test_fragile_fork(tmp_path):
            if (pid := os.fork()) == 0:
                (tmp_path / "done").touch()
                os._exit(0)
            time.sleep(0.2)  # origin
            is_done = (tmp_path / "done").exists()
            os.waitpid(pid, 0)
            assert is_done

        def test_fragile_still_running():
            with subprocess.Popen(["sleep", "0.2"]) as child:  # origin
                assert child.poll() is None

        def test_fragile_timeout():
            subprocess.run(["sleep", "0.03"], timeout=0.25)  # origin

        def test_fragile_pool():
            with ThreadPool(1) as pool:
                pool.apply(int)
                pool.apply_async(int).get(0.2)  # origin
    """
    assert_blames_fragile(suite(briefly(source), TIMING))


@posix_only
def test_extra_runs_leave_nothing_although_the_test_skips_its_clean_up(suite):
    source = """
        import os, socket, psutil

        def beat(stop):
            while not stop.wait(0.01):
                pass

        def test_fragile():
            child = subprocess.Popen("sleep 60 & wait", shell=True, start_new_session=True)
            bare = os.posix_spawnp("sleep", ["sleep", "60"], os.environ)
            stop, sent, pool = threading.Event(), [], ThreadPoolExecutor()
            KEPT.append(pool)
            pool.submit(int).result()
            ours, theirs = socket.socketpair()
            jobs = [lambda: beat(stop), stop.wait, lambda: theirs.recv(1), lambda: sent.append(1)]
            threads = [threading.Thread(target=job) for job in jobs]
            for thread in threads:
                thread.start()
            time.sleep(0.15)  # origin
            assert sent
            stop.set()
            ours.close()
            for thread in threads:
                thread.join()
            theirs.close()
            pool.shutdown()
            os.killpg(child.pid, 9)
            child.wait()
            os.kill(bare, 9)
            os.waitpid(bare, 0)

        def test_nothing_is_left():
            assert threading.active_count() == 1
            assert psutil.Process().children(recursive=True) == []
    """
    outcome = suite(briefly(source), TIMING, "-W", "error", grace="5")
    assert_blames_fragile(outcome)
    assert "Warning" not in outcome.text


@posix_only
def test_ctrl_c_continues_a_stopped_child(suite):
    source = """
        import os, signal, psutil

        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
                yield psutil.Process(child.pid)
                open("status", "w").write(psutil.Process(child.pid).status())
                child.kill()

        @pytest.fixture
        def worker():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
            thread = leak(until=(stop := threading.Event()))
            yield
            open("worker", "w").write(str(thread.is_alive()))
            stop.set()
            thread.join()

        def test_is_interrupted(server, worker):
            time.sleep(0.1)
            if server.status() == "stopped":
                KEPT.append(leak(daemon=False))
                time.sleep(1)  # This is long enough to be taken for a hang, but the extra runs are our own time.
                os.kill(os.getpid(), signal.SIGINT)
    """
    outcome = suite(source, "--threadguard-timing=2")
    assert outcome.status == pytest.ExitCode.INTERRUPTED
    assert (suite.path / "status").read_text() != "stopped"
    assert (suite.path / "worker").read_text() == "True"
    assert outcome.findings == []


def test_what_runs_once_what_cannot_be_repeated_and_what_leaks(suite):
    source = """
        RUNS, NEXT_RUN = [], threading.Event()

        def test_has_nothing_to_stall():
            RUNS.append(1)
            together(int)
            leak(until=(done := threading.Event()))
            done.set()

        def test_it_ran_once():
            assert RUNS == [1]

        def test_passes_once():
            time.sleep(0.01)
            KEPT.append(1)
            assert KEPT == [1]

        def test_leaks_and_sleeps():
            leak()
            began = time.time()  # origin
            assert time.time() - began < 0.2

        def test_leak_ends_meanwhile():
            if "earlier" in globals():
                NEXT_RUN.set()
                earlier.join()
            globals()["earlier"] = leak("brief", until=NEXT_RUN)
            time.sleep(0.01)

        def test_meets_what_extra_runs_wrote():
            assert KEPT == [1]

        @pytest.fixture(scope="module")
        def slow():
            time.sleep(0.01)

        def test_uses_slow(slow):
            pass

        def test_under_a_debugger():
            sys.modules["pydevd"] = sys
            sys.settrace(sys.gettrace() or (lambda *args: None))
            time.sleep(0)
    """
    outcome = suite(briefly(source), TIMING)
    leaks, meets = "test_leaks_and_sleeps", "test_meets_what_extra_runs_wrote"
    outcome.assert_blames(("thread", leaks), ("timing", leaks), failed=[leaks, meets])
    assert outcome.text.count("threadguard: earlier tests were run again") == 1
    reasons = {each["test"].partition("::")[2]: each["reason"] for each in outcome.report["unchecked"]}
    assert reasons.keys() == {"test_passes_once", "test_uses_slow", "test_leak_ends_meanwhile", "test_under_a_debugger"}
    assert reasons["test_under_a_debugger"] == "inconclusive: a debugger is attached"
    assert reasons["test_leak_ends_meanwhile"].startswith("thread 'brief' outlived the test")
    assert reasons["test_passes_once"].startswith("inconclusive")
    assert "2 tests stalled (1 with a finding), 2 inconclusive, 3 with nothing to stall" in outcome.text


def test_xdist_order_replay_rules_baseline_and_other_checks(suite):
    source = """
    def test_a_roomy():
        began = time.time()  # origin
        assert time.time() - began < 0.35
    """
    outcome = suite(source + SLEEPS, TIMING, *XDIST)
    outcome.assert_blames(("timing", "test_a_roomy"), ("timing", "test_sleeps"))
    summary = outcome.text.partition("2 findings, 2 causes")[2]
    assert re.findall(r"error: timing: test_it.py::(\w+)", summary)[:2] == ["test_sleeps", "test_a_roomy"]
    assert "2 tests stalled (2 with a finding)" in outcome.text

    command = shlex.split(re.search(r"replay +pytest (.*test_sleeps.*)", summary)[1])
    replay = suite.run(*command, "test_it.py::test_a_roomy")
    assert "1 failed, 1 passed" in replay.text
    assert "AssertionError: nothing was sent" in replay.text

    suite.write(briefly(source + SLEEPS))
    options = (TIMING, "--threadguard-baseline=known.json", "--threadguard-ignore=kind=timing target=*.test_a_roomy")
    suite.run(*options, "--threadguard-write-baseline", "-k", "test_sleeps")
    known = suite.run(*options, "--threadguard-explore=3", "--threadguard-timeout=2")
    assert known.status == 0
    assert [(each["name"], each["baselined"]) for each in known.findings] == [("test_sleeps", True)]
    assert "test_a_roomy: ignored: fails under a stall" in known.text
    assert "2 tests stalled (1 with a finding)" in known.text


@pytest.mark.parametrize("library", ["freezegun", "time_machine"])
def test_fake_clocks_still_work(suite, library):
    needs(library)
    suite.file("conftest.py", f"import {library}\nfrom time import time as early")
    travel = {"freezegun": "freeze_time", "time_machine": "travel"}[library]
    source = f"""
        import conftest, {library}
        from time import time as late

        def test_is_in_2001():
            with {library}.{travel}("2001-09-10"):
                assert all(1e9 < clock() < 1.1e9 for clock in (time.time, late, conftest.early))
            assert time.time() > 1.1e9
    """
    suite(source, "--threadguard-timing=0.02").assert_clean()
    suite.run("--threadguard-timing=0.02", "-p", library).assert_clean()  # As a plugin it is imported before us.


@pytest.mark.parametrize("option", ["timing=soon", "timing=0", "timing=500", "replay=stall-start-500ms-1-2-1-00"])
def test_a_bad_value_is_a_usage_error(suite, option):
    result = suite.pytester.runpytest_subprocess("-p", "threadguard", f"--threadguard-{option}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"--threadguard-{option.partition('=')[0]}: " in result.stderr.str()
