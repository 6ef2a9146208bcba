"""A failure says what of its own was still running, and which earlier test changed its event loop."""

import re

import pytest
from harness import ASYNCIO, XDIST, needs

RUNNING = "threadguard: still running when it failed"
CHANGED = "threadguard: an earlier test changed the event loop"


def run(suite, source, *args):
    """There is no report option, so the judge is loaded by the failure."""
    suite.write(source)
    return suite.pytester.runpytest_subprocess("-p", "threadguard", "--threadguard-grace=0", "--tb=short", *args)


def sections(result, title):
    pattern = r"^_+ (?:ERROR at setup of )?(?:\w+\.)?(test_\w+) _+$(.*?)(?=^_+ |^=+ )"
    return {name: text.partition(title)[2] for name, text in re.findall(pattern, result.stdout.str(), re.M | re.S)}


HOLDS = """
    def hold(began, release):
        began.set()
        release.wait(60) or dict(password="hunter2-secret")  # waits

    def start(name, cleanup):
        began, release = threading.Event(), threading.Event()
        thread = threading.Thread(target=hold, args=(began, release), name=name, daemon=True)
        thread.start()
        cleanup(lambda: (release.set(), thread.join()))
        began.wait()
        while sys._current_frames()[thread.ident].f_code.co_name != "wait":
            time.sleep(0.001)
"""


def test_a_failure_lists_its_own_work_as_it_was_at_that_instant(suite):
    source = """
    import unittest

    @pytest.fixture(scope="module", autouse=True)
    def wide(request):
        start("stranger", request.addfinalizer)

    @pytest.fixture
    def server(request):
        start("server", request.addfinalizer)

    @pytest.fixture
    def broken(server):
        raise OSError

    def test_ends_while_the_report_is_made():
        stops = []
        start("late", stops.append)
        class Error(Exception):
            def __str__(self):
                return str(stops[0]())
        raise Error

    def test_fixture(server):
        assert False

    def test_setup(broken):
        pass

    class Case(unittest.TestCase):
        def test_unittest(self):
            start("cleaned-up", self.addCleanup)
            self.fail()

    class AsyncCase(unittest.IsolatedAsyncioTestCase):
        async def test_cancelled_by_its_clean_up(self):
            self.addCleanup(asyncio.create_task(listen()).cancel)
            await asyncio.sleep(0)
            self.fail()

    def test_jobs(request):
        pool, began, release = ThreadPoolExecutor(1), threading.Event(), threading.Event()
        request.addfinalizer(lambda: (release.set(), pool.shutdown()))
        for _ in range(4):
            pool.submit(hold, began, release)
        began.wait()
        assert False

    def test_idle_pool_and_ended_child(request):
        pool = ThreadPoolExecutor(1)
        request.addfinalizer(pool.shutdown)
        pool.submit(int).result()
        subprocess.run([sys.executable, "-c", ""])
        assert False

    def test_child(request):
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        request.addfinalizer(lambda: child.communicate(b"\\n"))
        assert False

    async def listen():
        await asyncio.Event().wait()  # listens

    async def leave_a_task(fails):
        KEPT.append(asyncio.create_task(listen()))
        await asyncio.sleep(0)
        assert not fails

    def test_inside_asyncio_run():
        asyncio.run(leave_a_task(True))

    def test_after_asyncio_run():
        asyncio.run(leave_a_task(False))
        assert False

    async def test_task():
        await leave_a_task(True)
    """
    found = sections(run(suite, HOLDS + source, *ASYNCIO, "-p", "timeout", "-o", "timeout=60"), RUNNING)
    assert {name for name, text in found.items() if not text} == {
        "test_idle_pool_and_ended_child",
        "test_after_asyncio_run",
    }
    late = found["test_ends_while_the_report_is_made"]
    assert "thread 'late'" in late and "# waits" in late and "ended just after the failure" in late
    assert "thread 'server'" in found["test_fixture"] and "thread 'server'" in found["test_setup"]
    assert "thread 'cleaned-up'" in found["test_unittest"]
    assert "job 'hold', and 2 more like it" in found["test_jobs"] and "queued" in found["test_jobs"]
    assert "task 'listen'" in found["test_cancelled_by_its_clean_up"]
    assert "pid " in found["test_child"]
    assert "# listens" in found["test_task"] and "# listens" in found["test_inside_asyncio_run"]
    assert not [text for text in found.values() if "stranger" in text or "hunter2" in text]


@pytest.mark.parametrize("options", [(), XDIST], ids=["alone", "xdist"])
def test_it_is_kept_when_a_rerun_passes(suite, options):
    needs("pytest_rerunfailures")
    source = """
    def test_flaky(request):
        KEPT.append(None)
        if len(KEPT) == 1:
            start("late", request.addfinalizer)
            assert False
    """
    result = run(suite, HOLDS + source, "-p", "rerunfailures", "--reruns=1", *options)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["test_it.py::test_flaky failed, and then passed *", f"  {RUNNING}", "  thread 'late'"])


def test_a_subtest_that_passes_after_one_that_failed_is_no_rerun(suite):
    source = """
    def test_parts(request, subtests):
        start("late", request.addfinalizer)
        with subtests.test():
            assert False
    """
    if not hasattr(pytest, "Subtests"):
        pytest.skip("pytest has subtests from 9.0")
    suite.file("conftest.py", "def pytest_runtest_logreport(report): print(*vars(report))")
    text = run(suite, HOLDS + source).stdout.str()
    assert RUNNING in text and "threadguard_failed_before" not in text


def test_a_failure_with_nothing_to_explain_loads_no_judge(suite):
    suite.file("conftest.py", "import sys\ndef pytest_unconfigure(): print(*sys.modules, sep='\\n')")
    result = run(suite, "def test_fails():\n    together(int)\n    assert False")
    assert "pytest_threadguard.session.failures" in result.outlines
    assert "pytest_threadguard.judge" not in result.outlines


def test_the_test_that_changed_the_loop_is_named(suite):
    source = """
    QUEUE, LOOP = asyncio.Queue(), asyncio.new_event_loop()

    async def take():
        asyncio.get_running_loop().call_soon(QUEUE.put_nowait, 1)
        await QUEUE.get()  # binds

    def test_sets():
        asyncio.set_event_loop(LOOP)

    def test_unsets():
        asyncio.run(take())  # unsets

    def test_finds_none_and_leaves_none():
        asyncio.run(asyncio.sleep(0))

    def test_no_loop():
        asyncio.get_event_loop()

    def test_own_fault():
        asyncio.run(asyncio.sleep(0))
        asyncio.get_event_loop()

    def test_bound():
        async def main():
            async with asyncio.TaskGroup() as group:
                group.create_task(take())
        asyncio.run(main())

    def test_closes():
        LOOP.close()  # closes

    def test_closed():
        try:
            LOOP.call_soon(int)
        except RuntimeError as error:
            raise OSError from error

    def test_closed_by_itself():
        loop = asyncio.new_event_loop()
        loop.close()
        loop.call_soon(int)

    class Client:
        async def connect(self):
            self.reply = asyncio.get_running_loop().create_future()
            return self

        async def ask(self):
            await self.reply

    def test_connects():
        KEPT.append(asyncio.run(Client().connect()))  # connects

    def test_attached():
        asyncio.run(KEPT[0].ask())

    def test_attached_by_itself():
        asyncio.run(asyncio.run(Client().connect()).ask())

    def test_unrelated():
        raise RuntimeError("no")
    """
    found = {name: text for name, text in sections(run(suite, source), CHANGED).items() if text}
    assert set(found) == {"test_no_loop", "test_bound", "test_closed", "test_attached"}
    assert "test_connects made the event loop" in found["test_attached"] and "# connects" in found["test_attached"]
    assert "test_unsets left no current event loop" in found["test_no_loop"] and "# unsets" in found["test_no_loop"]
    assert "test_unsets bound this Queue" in found["test_bound"] and "# binds" in found["test_bound"]
    assert "test_closes closed this event loop" in found["test_closed"] and "# closes" in found["test_closed"]
    assert "pytest test_it.py::test_closes test_it.py::test_closed" in found["test_closed"]
