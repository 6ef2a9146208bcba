"""What a test can observe stays as it is, and what it did not do is not held against it."""

import json
import signal
import sys

import pytest
from harness import needs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and subreapers")
TOKEN = "Zq81mmTTx0aa93KKd7wPl4"


def test_frames_locals_and_memory_are_as_without_the_plugin(suite):
    suite.file("conftest.py", "import sys, types\nsys.modules['uvloop'] = types.ModuleType('uvloop')")
    suite("""
        import gc

        class Client:
            def search(self, text):
                query = locals()
                KEPT.append(leak(until=self.closed))
                return sorted(query)

        @pytest.fixture(scope="module")
        def client():
            client = Client()
            client.closed = threading.Event()
            yield client
            client.closed.set()
            KEPT[0].join()

        def test_locals(client):
            assert client.search("tea") == ["self", "text"]

        def test_handlers_and_filters_find_their_caller():
            def note(record):
                frame = sys._getframe(1)
                while frame.f_globals["__name__"] == "logging":
                    frame = frame.f_back
                return callers.append(frame.f_code.co_name) or True

            callers, logger, handler = [], logging.getLogger("shop"), logging.Handler()
            handler.emit = note
            logger.addHandler(handler), logger.addFilter(note)
            logger.warning("placed")
            assert callers == ["test_handlers_and_filters_find_their_caller"] * 2

        def records():
            gc.collect()
            return sum(type(each).__name__.endswith("Record") for each in gc.get_objects())

        def test_finished_work_is_forgotten():
            async def crawl(group, left):
                group.create_task(crawl(group, left - 1)) if left else counts.append(records())

            async def main():
                async with asyncio.TaskGroup() as group:
                    await crawl(group, 500)

            counts = []
            for _ in range(500):
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(int)
            asyncio.run(main())
            assert counts[0] < 100
    """).assert_clean()


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="there is no SIGALRM")
def test_an_exception_from_a_signal_handler_reaches_the_test(suite):
    suite("""
        import signal
        from pytest_threadguard.recorder.recorder import Recorder

        def ring(*arguments):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            raise TimeoutError

        @pytest.mark.parametrize("start", [leak, lambda: subprocess.run(["true"]), asyncio.new_event_loop])
        def test_interrupted_inside_the_plugin(start):
            def trace(frame, event, argument):
                if frame.f_code is Recorder.fill.__code__:
                    signal.raise_signal(signal.SIGALRM)

            signal.signal(signal.SIGALRM, ring)
            sys.setprofile(trace)
            with pytest.raises(TimeoutError):
                start()
    """).assert_clean()


def test_judging_a_leak_keeps_none_of_its_objects(suite):
    source = """
        import gc, weakref

        gc.disable()

        class Service:
            def open(self):
                self.stop = threading.Event()
                self.thread = leak(until=self.stop)
                return self

        def test_leaks():
            KEPT.append(Service().open())

        def test_freed_at_once():
            KEPT[0].stop.set()
            KEPT[0].thread.join()
            refs = [weakref.ref(KEPT[0].thread), weakref.ref(KEPT.pop())]
            assert [ref() for ref in refs] == [None, None]
    """
    suite(source).assert_blames(("thread", "test_leaks"))


def test_work_that_is_not_the_tests_own_is_not_blamed(suite):
    outcome = suite("""
        import gc, multiprocessing

        class Garbage:
            def __del__(self):
                leak("flush")

        def test_drops_a_cycle():
            gc.disable()
            garbage = Garbage()
            garbage.cycle = garbage

        def test_collects():
            gc.collect()

        def test_drops_its_own():
            Garbage()

        def test_sends_a_connection():
            (near, far), (reader, writer) = multiprocessing.Pipe(), multiprocessing.Pipe()
            near.send(writer)
            far.recv().close()

        def get_event_loop():
            KEPT.append(asyncio.new_event_loop())
            return KEPT[-1]

        def test_own_getter():
            get_event_loop().run_until_complete(to_thread())

        async def to_thread():
            await asyncio.to_thread(int)  # origin

        async def ping(running):
            running.set()
            await asyncio.sleep(60)

        def test_thread_with_a_loop():
            body = ping(running := threading.Event())
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_until_complete, args=(body,), daemon=True).start()  # origin
            running.wait()
    """)
    blamed = ("test_drops_its_own", "test_own_getter", "test_thread_with_a_loop")
    outcome.assert_blames(*(("thread", name) for name in blamed))
    assert outcome.errors[1]["created"][-1]["source"] == "get_event_loop().run_until_complete(to_thread())"


def test_the_threads_of_a_program_that_calls_pytest_are_its_own(suite):
    suite.write("def test_nothing(): pass")
    program = """
        import pytest, threading
        threading.Thread(target=(stop := threading.Event()).wait).start()
        pytest.main(["-p", "threadguard", "--threadguard-grace=600", "--threadguard-json=report.json"])
        stop.set()
    """
    suite.file("program.py", program)
    assert "exiting" not in suite.pytester.run(sys.executable, "program.py", timeout=120).stdout.str()
    assert [each["severity"] for each in json.loads((suite.path / "report.json").read_text())["findings"]] == ["info"]


def test_eventlets_main_thread_is_no_leak(suite):
    needs("eventlet")
    suite.file("conftest.py", "import eventlet\neventlet.monkey_patch()")
    outcome = suite("def test_leaks(): leak()", "-v")
    assert outcome.blamed() == [("thread", "test_leaks")]
    assert "MainThread" not in outcome.text


@linux_only
def test_orphans_limits_and_program_names(suite):
    suite.file("conftest.py", "import ctypes\nPR_SET_CHILD_SUBREAPER = 36\nctypes.CDLL(None).prctl(36, 1, 0, 0, 0)")
    outcome = suite("""
        import os, pathlib
        from subprocess import PIPE

        READ, WRITE = os.pipe()

        def test_launcher():
            command = ["sh", "-c", f"cat /dev/fd/{READ} >/dev/null & echo; read line"]
            KEPT.append(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, pass_fds=[READ]))  # origin
            KEPT[0].stdout.readline()

        def test_adopts_the_orphan():
            KEPT[0].communicate(b"\\n")

        def test_space(tmp_path):
            (program := tmp_path / "my tools" / "indexer").parent.mkdir()
            program.write_text("#!/bin/sh\\nread line")
            program.chmod(0o755)
            KEPT.append(subprocess.Popen([program, "--serve"], stdin=PIPE))  # origin

        def test_a_librarys_copy_of_a_helper():
            command = "open(0).read() # from billiard.semaphore_tracker import main"
            KEPT.append(subprocess.Popen([sys.executable, "-c", command], stdin=PIPE))

        @pytest.mark.threadguard(severity="off")
        def test_limits():
            limits = "/proc/self/limits"
            assert subprocess.check_output(["cat", limits], text=True) == pathlib.Path(limits).read_text()
    """)
    outcome.assert_blames(("process", "test_launcher"), ("process", "test_space"))
    assert (outcome.errors[1]["name"], outcome.errors[1]["target"]) == ("indexer --serve", "indexer")


@linux_only
def test_the_rule_for_a_child_whose_start_was_not_seen_hides_no_other(suite):
    [unseen, _] = suite("""
        import os

        READ, WRITE = os.pipe()

        def test_unseen():
            actions = [(os.POSIX_SPAWN_DUP2, READ, 0)]
            os.posix_spawn(sys.executable, [sys.executable, "-c", "open(0).read()"], {}, file_actions=actions)

        def test_other():
            KEPT.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=READ))  # origin
    """).errors
    suite.run(f"--threadguard-ignore={unseen['allow']}").assert_blames(("process", "test_other"))


def test_secrets_are_masked_in_all_that_is_printed_or_stored(suite, monkeypatch):
    monkeypatch.setenv("SECRET", TOKEN)
    outcome = suite(
        f"""
        import os
        SECRET = os.environ["SECRET"]

        def test_thread():
            leak(f"poll amqp://guest:{{SECRET}}@broker", daemon=False)

        def test_task():
            async def main():
                KEPT.append(asyncio.create_task(asyncio.sleep(60), name=f"sync token={{SECRET}}"))
            asyncio.run(main())

        def test_source_line():
            work = lambda password: NEVER.wait()
            threading.Thread(target=work, kwargs={{"password": "{TOKEN}"}}, daemon=True).start()

        def test_process():
            command = [sys.executable, "-c", "open(0).read()", "--token", SECRET]
            KEPT.append(subprocess.Popen(command, stdin=subprocess.PIPE))

        def test_lost_error(monkeypatch):
            monkeypatch.setenv("MAIL_PASSWORD", SECRET[::-1])
            with ThreadPoolExecutor() as pool:
                pool.submit(int, f"{{SECRET[::-1]}} and {{SECRET}}")

        def test_fails():
            assert False
        """,
        "-v",
        "--threadguard-force-exit",
        "--threadguard-baseline=known.json",
        "--threadguard-write-baseline",
    )
    assert len(outcome.findings) == 5
    assert TOKEN[::-1] not in outcome.text + str(outcome.report)
    stored = [(suite.path / name).read_text() for name in ("report.json", "known.json", "junit.xml")]
    assert [line for text in (outcome.text, *stored) for line in text.splitlines() if TOKEN in line] == []
