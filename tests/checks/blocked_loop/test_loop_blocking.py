import asyncio
import sys
import sysconfig

import pytest
from harness import ASYNCIO, XDIST, needs

from pytest_threadguard.checks.blocked_loop.stopwatch import Spins
from pytest_threadguard.introspection.stacks import Stacks
from pytest_threadguard.recorder.code_info import CodeTable
from pytest_threadguard.runtime import cpython

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def assert_catches_the_blocking(outcome):
    names = {case.get("name") for case in outcome.junit if case.get("name").startswith("test_blocks")}
    assert names
    outcome.assert_blames(*(("blocked-loop", name) for name in names))


def test_every_way_to_hold_a_loop_is_reported_with_its_line(suite):
    source = """
        import freezegun, re, socket, unittest
        pytestmark = pytest.mark.no_loop_blocking(threshold=0.05)

        async def block():
            time.sleep(0.6)  # origin

        def compute():
            end = time.thread_time() + 0.15
            while time.thread_time() < end: sum(range(1000))  # origin

        async def test_blocks_asleep(): await block()
        async def test_blocks_computing(): compute()
        async def test_blocks_in_a_task(): await asyncio.create_task(block())
        def test_blocks_under_asyncio_run(): asyncio.run(block())

        async def test_blocks_in_a_plain_callback():
            asyncio.get_running_loop().call_soon(compute)
            await asyncio.sleep(0)

        async def test_blocks_in_short_naps():
            for _ in range(200): time.sleep(0.002)  # origin

        if getattr(sys, "_is_gil_enabled", lambda: True)():
            async def test_blocks_holding_the_gil():
                re.match("(a+)+b", "a" * 23)  # origin

        async def test_blocks_on_a_socket():
            ours, theirs = socket.socketpair()
            with ours, theirs, pytest.raises(TimeoutError):
                ours.settimeout(0.3)
                ours.recv(1)  # origin

        async def test_blocks_in_a_library():
            threading.Event().wait(0.3)  # origin

        def test_blocks_in_another_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, block()).result()

        def test_blocks_under_a_frozen_clock():
            with freezegun.freeze_time():
                asyncio.run(block())

        class TestUnit(unittest.IsolatedAsyncioTestCase):
            async def test_blocks_in_unittest(self): await block()
            async def test_unittest_bystander(self): await asyncio.sleep(0)

        async def test_awaits(): await asyncio.gather(asyncio.sleep(0.1), asyncio.to_thread(time.sleep, 0.1))
        def test_without_a_loop(): time.sleep(0.1)
    """
    outcome = suite(source, *ASYNCIO)
    assert_catches_the_blocking(outcome)
    assert outcome.report["unchecked"] == []
    assert "time.sleep(0.6)" in outcome.text


@linux_only
def test_time_that_is_not_the_callbacks_own_is_not_blamed(suite):
    source = """
        import gc, os, slow_disk
        pytestmark = pytest.mark.no_loop_blocking(threshold=0.1)

        def compute(seconds):
            end = time.thread_time() + seconds
            while time.thread_time() < end: pass

        async def test_waits_for_the_gil():
            go = threading.Event()
            def hog():
                go.wait()
                sum(range(20_000_000))
            thread = threading.Thread(target=hog)
            thread.start()
            await asyncio.sleep(0)
            go.set()
            compute(0.03)
            await asyncio.to_thread(thread.join)

        async def test_collects_garbage():
            class Slow:
                def __del__(self): compute(0.15), time.sleep(0.15)
            cycle = Slow()
            cycle.itself = cycle
            del cycle
            gc.collect()

        def test_is_stopped_by_the_system():
            script = f"read go; kill -STOP {os.getpid()}; sleep 0.3; kill -CONT {os.getpid()}"
            with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE) as stopper:
                async def work():
                    os.write(stopper.stdin.fileno(), b"\\n")
                    compute(0.04)
                asyncio.run(work())

        @pytest.mark.threadguard(grace=0.3)
        async def test_waits_in_our_own_grace_period(threadguard):
            before, stop = threadguard.snapshot(), threading.Event()
            thread = leak(until=stop)
            assert threadguard.leaks_since(before)
            stop.set()
            await asyncio.to_thread(thread.join)

        def test_makes_a_future_in_debug_mode(monkeypatch):
            async def work():
                with monkeypatch.context() as patch:
                    patch.setattr("linecache.checkcache", slow_disk.checkcache)
                    asyncio.get_running_loop().create_future()
            asyncio.run(work(), debug=True)

        @pytest.fixture(scope="module")
        def slow_to_start():
            async def start(): time.sleep(0.2)
            asyncio.run(start())

        def test_comes_first_in_its_module(slow_to_start): pass
    """
    suite.file("site-packages/slow_disk.py", "import time\ndef checkcache(file): time.sleep(0.04)")
    suite(source, *ASYNCIO, "-o", "pythonpath=site-packages").assert_clean()


def test_a_loop_that_an_earlier_test_left_is_not_this_tests(suite):
    source = """
        LOOP, done = [], threading.Event()

        @pytest.mark.allow_leak
        def test_leaves_a_loop():
            LOOP.append(asyncio.new_event_loop())
            threading.Thread(target=LOOP[0].run_forever, daemon=True).start()
            def poll():
                if len(LOOP) == 1: return LOOP[0].call_later(0.01, poll)
                time.sleep(0.2)
                LOOP[0].call_soon(done.set)
            LOOP[0].call_soon_threadsafe(poll)

        @pytest.mark.no_loop_blocking(threshold=0.05)
        def test_bystander():
            LOOP.append("go")
            done.wait()

        @pytest.fixture(scope="module")
        def runner():
            with asyncio.Runner() as shared: yield shared

        @pytest.mark.allow_leak
        def test_leaves_a_task_and_a_timer(runner):
            async def later():
                await KEPT[0].wait()
                time.sleep(0.2)
                KEPT[1].set()
            def poll():
                if not KEPT[0].is_set(): return runner.get_loop().call_later(0.001, poll)
                time.sleep(0.2)
                KEPT[2].set()
            async def start():
                KEPT.extend([asyncio.Event(), asyncio.Event(), asyncio.Event(), asyncio.create_task(later())])
                poll()
            runner.run(start())

        @pytest.mark.no_loop_blocking(threshold=0.05)
        def test_shares_that_loop(runner):
            async def wait():
                KEPT[0].set()
                await KEPT[1].wait(), await KEPT[2].wait()
            runner.run(wait())
    """
    suite(source).assert_clean()


@linux_only
def test_the_watchdog_is_invisible_and_ends_with_its_test(suite):
    source = """
        import os, warnings
        def threads(): return len(os.listdir("/proc/self/task"))
        BEFORE = threads(), threading.enumerate()

        @pytest.mark.no_loop_blocking(threshold=30)
        async def test_marked(threadguard):
            assert (threads(), threading.enumerate()) == (BEFORE[0] + 1, BEFORE[1])
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if not (child := os.fork()): os._exit(0)
            os.waitpid(child, 0)
            assert caught == []
            assert threads() == BEFORE[0] + 1

        async def test_unmarked(): assert threads() == BEFORE[0]
    """
    outcome = suite(source, *ASYNCIO)
    outcome.assert_clean()
    assert outcome.findings == []


def test_other_loops_are_said_to_be_unchecked(suite):
    needs("uvloop")
    source = """
        import trio, uvloop
        pytestmark = pytest.mark.no_loop_blocking(threshold=0.05)

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio"])
        async def test_blocks(anyio_backend):
            time.sleep(0.3)  # origin

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["trio"])
        async def test_anyio(anyio_backend): pass

        def test_trio(): trio.run(trio.sleep, 0)
        def test_uvloop(): uvloop.run(asyncio.sleep(0))
        def test_asyncio(): asyncio.run(asyncio.sleep(0))
    """
    outcome = suite(source, "-p", "anyio", *XDIST)
    assert_catches_the_blocking(outcome)
    unchecked = {each["test"].split("::")[-1]: each["reason"].split()[3] for each in outcome.report["unchecked"]}
    assert unchecked == {"test_anyio[trio]": "trio", "test_trio": "trio", "test_uvloop": "uvloop"}


def test_a_fixture_is_named_and_a_baseline_holds(suite):
    source = """
        @pytest.fixture
        async def client():
            time.sleep(0.3)  # origin

        @pytest.mark.no_loop_blocking(0.05)
        async def test_it(client): pass
    """
    baseline = "--threadguard-baseline=known.json"
    suite(source, *ASYNCIO, baseline, "--threadguard-write-baseline")
    outcome = suite.run(*ASYNCIO, baseline)
    outcome.assert_clean()
    assert outcome.blamed("info") == [("blocked-loop", "client")]


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        ("while clock.monotonic() < 5: look()", 3),
        ("while clock.monotonic() < 5 and look: look()", 0),
        ("for _ in range(1):\n        while clock.monotonic() < 5: look()", 0),
        ("for _ in range(5): look()", 0),
    ],
)
def test_only_a_loop_that_ends_by_the_clock_counts_by_wall_time(tmp_path, body, seconds):
    file = tmp_path / "spin.py"
    file.write_text(f"def spin():\n    {body}\nspin()\n")
    sites, trail = Stacks(CodeTable(str(tmp_path))), []

    class Clock:
        def monotonic(self):
            return len(trail)

    def look():
        trail.append((len(trail), sites.capture(sys._getframe(1), 2)))

    exec(compile(file.read_text(), str(file), "exec"), {"clock": Clock(), "look": look})
    assert Spins().longest(trail) == seconds


def test_the_private_names_of_handles_and_the_gil():
    loop = asyncio.new_event_loop()
    try:
        assert cpython.handle_callback(loop.call_soon(print)) is print
    finally:
        loop.close()
    assert cpython.has_gil() or sysconfig.get_config_var("Py_GIL_DISABLED")
    assert sys.version_info < (3, 13) or cpython.has_gil() == sys._is_gil_enabled()


def test_reading_stacks_survives_a_collection_of_thread_locals(suite):
    source = """
        import faulthandler, gc
        from pytest_threadguard.runtime import cpython

        def look(): return len(cpython.current_frames())

        def test_it():
            faulthandler.dump_traceback_later(30, exit=True, file=sys.__stderr__)
            for threshold in range(1, 40):
                gc.collect(0)
                gc.set_threshold(threshold)
                cycle = [threading.local()]
                cycle.append(cycle)
                del cycle
                assert look() and gc.isenabled()
            gc.disable()
            assert look() and not gc.isenabled()
    """
    suite(source).assert_clean()
