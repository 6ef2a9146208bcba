"""Without a report file, the judge is loaded only when there is first something to judge. Other tests ask for one."""

import re
import sys

import pytest
from harness import ASYNCIO, HAS_LOOP_SCOPE

LISTS_MODULES = "import sys\ndef pytest_unconfigure(): print(*sys.modules, sep='\\n')"


def run(suite, source, *args):
    suite.write(source)
    options = ["--threadguard=error", "--threadguard-grace=0.1"]
    return suite.pytester.runpytest_subprocess("-p", "threadguard", *options, *args, timeout=120)


@pytest.mark.skipif(not HAS_LOOP_SCOPE, reason="an old pytest-asyncio does not wait for its loop's executor")
def test_a_clean_run_loads_no_judge(suite):
    suite.file("conftest.py", LISTS_MODULES)
    result = run(
        suite,
        """
        @pytest.fixture(scope="module")
        def settings():
            yield {}

        def test_threads():
            together(int, int)

        def test_an_error_that_is_read():
            with ThreadPoolExecutor() as pool, pytest.raises(ValueError):
                pool.submit(int, "x").result()

        def test_a_wider_fixture(settings):
            pass

        async def test_tasks():
            await asyncio.wait_for(asyncio.gather(asyncio.sleep(0), asyncio.to_thread(int)), 30)
        """,
        *ASYNCIO,
    )
    result.assert_outcomes(passed=4)
    folders = {name.split(".")[1] for name in result.outlines if name.startswith("pytest_threadguard.")}
    assert folders.isdisjoint({"judge", "judging", "ownership", "detectors", "reports", "shutdown", "introspection"})
    assert "recorder" in folders


FIRST_SURVIVORS = {
    "thread": ("leak()", "thread 'leaked'"),
    "timer": ("timer = threading.Timer(99, int); timer.daemon = True; timer.start()", "thread"),
    "pool": ("KEPT.append(ThreadPoolExecutor()); KEPT[0].submit(int).result()", "ThreadPoolExecutor"),
    "child": ("KEPT.append(subprocess.Popen([sys.executable, '-c', 'input()'], stdin=subprocess.PIPE))", "process"),
    "task": ("asyncio.run(leaves_a_task())", "task"),
    "task in a thread": ("together(lambda: asyncio.run(leaves_a_task()))", "task"),
    "thread's error": ("together(lambda: 1 / 0)", "ZeroDivisionError"),
    "job's error": ("with ThreadPoolExecutor() as pool: pool.submit(divmod, 1, 0)", "ZeroDivisionError"),
    "under mocks": ("leak(); mocked.start()", "thread 'leaked'"),
}


@pytest.mark.parametrize(("body", "said"), FIRST_SURVIVORS.values(), ids=FIRST_SURVIVORS)
def test_the_first_survivor_is_found(suite, body, said):
    result = run(
        suite,
        f"""
        from unittest import mock

        mocked = mock.patch.multiple("time", monotonic=None, sleep=None)

        async def leaves_a_task():
            KEPT.append(asyncio.create_task(asyncio.Event().wait()))
            await asyncio.sleep(0)

        def test_before():
            together(int)

        def test_guilty():
            {body}

        def test_after():
            mock.patch.stopall()
        """,
    )
    assert result.ret == 1
    assert set(re.findall(r"^(?:ERROR|FAILED) test_it.py::(\w+)", result.stdout.str(), re.M)) == {"test_guilty"}
    result.stdout.re_match_lines([f"error: .*{said}"])


LOADING_MOMENTS = {
    "a wider fixture ends": ("wide", "pass"),
    "a loop ends with a task": ("", "asyncio.run(leaves_a_task())"),
}


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="needs the collector's three generations")
@pytest.mark.parametrize(("fixtures", "then"), LOADING_MOMENTS.values(), ids=LOADING_MOMENTS)
def test_loading_the_judge_does_not_collect_a_leak(suite, fixtures, then):
    result = run(
        suite,
        f"""
        import gc

        @pytest.fixture(scope="module")
        def wide():
            yield threading.Event()

        async def leaves_a_task():
            KEPT.append(asyncio.create_task(asyncio.Event().wait()))

        def test_guilty({fixtures}):
            gc.collect()
            gc.set_threshold(700, 5)
            cycle = [ThreadPoolExecutor()]
            cycle[0].submit(int).result()
            cycle.append(cycle)
            gc.collect(0)  # It now takes several collections to reach the cycle.
            del cycle
            {then}
        """,
    )
    result.stdout.re_match_lines(["error: thread .* outlived test_it.py::test_guilty"])


def test_what_an_import_left_is_found_without_any_test_leaking(suite):
    result = run(suite, "leak()\ndef test_clean(): pass", "-v")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["info: thread 'leaked'*"])


def test_a_leaked_exit_cannot_end_the_run_green(suite):
    source = """
        import os

        def test_exits():
            together(lambda: os._exit(0))
    """
    assert run(suite, source).ret != 0


def test_ctrl_c_says_what_was_not_checked(suite):
    result = run(suite, "def test_interrupted():\n    leak()\n    raise KeyboardInterrupt")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["unchecked: test_it.py::test_interrupted: *"])
