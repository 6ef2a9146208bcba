"""Other ways to say the same thing get the same verdict."""

import sys

import pytest
from harness import ASYNCIO, needs


def test_pools_timers_generators_and_markers(suite):
    outcome = suite(
        """
        import doctest
        from multiprocessing.pool import ThreadPool

        @pytest.fixture(scope="module")
        def pool():
            with ThreadPool(1) as pool:
                yield pool

        def test_job_given_by_keyword(pool):
            pool.apply_async(func=lambda: leak()).get()

        def test_deadline_of_a_finished_task():
            loop = asyncio.new_event_loop()
            KEPT.append(future := loop.create_future())
            loop.call_later(600, future.cancel)
            future.set_result(1)
            loop.close()

        async def guarded():
            try:
                yield
            except (ValueError, GeneratorExit):
                await asyncio.sleep(0)
                raise

        async def catches_all():
            try:
                yield
            except:
                await asyncio.sleep(0)
                raise

        @pytest.mark.parametrize("function", [guarded, catches_all])
        async def test_generator(function):
            await anext(function())

        def test_generator_dropped_after_its_loop():
            async def begin(generator): await anext(generator)
            loop = asyncio.new_event_loop()
            loop.run_until_complete(begin(generator := guarded()))
            loop.close()
            del generator

        def test_bad_marker_added_late(request):
            request.applymarker(pytest.mark.threadguard(severity="loud"))
            leak()

        def test_runs_a_doctest():
            example = doctest.DocTestParser().get_doctest(">>> _ = leak()", globals(), "example", None, 0)
            doctest.DocTestRunner().run(example, clear_globs=False)
        """,
        *ASYNCIO,
        "--threadguard-enable=unclosed",
    )
    assert outcome.blamed() == [
        ("thread", "test_bad_marker_added_late"),
        ("thread", "test_job_given_by_keyword"),
        ("thread", "test_runs_a_doctest"),
        ("unclosed", "test_generator[catches_all]"),
        ("unclosed", "test_generator[guarded]"),
        ("unclosed", "test_generator_dropped_after_its_loop"),
    ]
    assert "unknown level 'loud'" in outcome.text


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_long_lists_are_cut(suite):
    starts = "".join(f"\n    threading.Thread(target=stop.wait, name='t{number}').start()" for number in range(10))
    source = f"""
def test_family():
    command = "exec 3<&0; " + "cat <&3 & " * 6 + "echo; wait"
    child = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    KEPT.append(child)
    child.stdout.readline()

def test_leaks():
    stop = NEVER{starts}

def test_fails(request):
    stop = threading.Event()
    request.addfinalizer(stop.set){starts}
    NEVER.set()
    for thread in threading.enumerate()[1:11]:
        thread.join()
    assert False
"""
    outcome = suite(source, level="warn", grace="0")
    outcome.result.stdout.fnmatch_lines(["... and 5 more causes", "... and 2 more causes", "*and 2 more"])


@pytest.mark.parametrize("binding", ["PySide6", "PyQt6"])
def test_a_qt_job_that_was_refused_or_taken_back_is_no_leak(suite, binding):
    needs(binding)
    suite(f"""
        from {binding}.QtCore import QRunnable, QThreadPool

        POOL, BUSY = QThreadPool(), threading.Event()
        POOL.setMaxThreadCount(1)

        class Job(QRunnable):
            def run(self): pass

        @pytest.fixture(scope="module")
        def busy():
            POOL.start(lambda: None)
            POOL.waitForDone()
            POOL.start(lambda: BUSY.wait())
            yield
            BUSY.set()
            POOL.waitForDone()

        def test_refused(busy):
            KEPT.append(job := Job())
            job.setAutoDelete(False)
            assert not POOL.tryStart(job)

        def test_taken_back(busy):
            KEPT.append(job := Job())
            job.setAutoDelete(False)
            POOL.start(job)
            assert POOL.tryTake(job)
    """).assert_clean()
