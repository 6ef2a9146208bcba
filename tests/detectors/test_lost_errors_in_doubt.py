"""What excuses a lost error, and what does not. No report is asked for, so the judge is loaded only by the failure."""

import re

import pytest

HELPERS = """
    import _thread, concurrent.futures as futures, contextlib, io, logging.handlers, queue, warnings

    def fail():
        raise KeyError("gone")

    async def fail_soon():
        await asyncio.sleep(0)
        fail()

    async def beside(start):
        start()
        for _ in range(9):
            await asyncio.sleep(0)

    def raw(function):
        began = threading.Event()
        _thread.start_new_thread(lambda: (began.set(), function()), ())
        began.wait()

    def fail_in_a_done_callback():
        (job := futures.Future()).add_done_callback(lambda job: fail())
        job.set_result(1)
"""
SOURCES = {
    "thread": "together(fail)",
    "raw thread": "raw(fail)",
    "job": "with ThreadPoolExecutor() as pool: pool.submit(fail)",
    "initializer": "with ThreadPoolExecutor(initializer=fail) as pool: pool.submit(int)",
    "done callback": "fail_in_a_done_callback()",
    "task": "asyncio.run(beside(lambda: asyncio.create_task(fail_soon())))",
    "loop callback": "asyncio.run(beside(lambda: asyncio.get_running_loop().call_soon(fail)))",
    "coroutine": "fail_soon()",
}


def assert_verdicts_follow_names(suite, source, *options):
    suite.write(HELPERS + source)
    options = ("-p", "threadguard", "--threadguard=error", "--threadguard-grace=30", *options)
    result = suite.pytester.runpytest_subprocess(*options, timeout=120)
    found = re.findall(r"(error|warn)\w*: lost-error: .*?::(test_\w+)", result.stdout.str())
    expected = re.findall(r"def (test_(lost|doubt)\w*)", source)
    assert set(found) == {("error" if verdict == "lost" else "warn", name) for name, verdict in expected}
    result.assert_outcomes(passed=source.count("def test_"), errors=source.count("def test_lost"))


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_wakes_the_judge_past_a_wide_filter(suite, source):
    test = f"\n    def test_lost():\n        {SOURCES[source]}\n"
    assert_verdicts_follow_names(suite, test, "-o", "filterwarnings=ignore::UserWarning", "-Wignore")


def test_filters_hooks_and_onlookers(suite):
    """The summary folds findings of one cause, so each thread has a line of its own."""
    source = """
    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_doubt_its_own_filter():
        (thread := threading.Thread(target=fail)).start(), thread.join()

    @pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
    def test_raw_filtered():
        raw(fail)

    def test_raw_exit():
        raw(sys.exit)

    def test_raw_with_its_own_hook(monkeypatch):
        monkeypatch.setattr(sys, "unraisablehook", (seen := queue.Queue()).put)
        _thread.start_new_thread(fail, ())
        assert seen.get().exc_type is KeyError

    def test_lost_past_two_forwarding_hooks(monkeypatch):
        for _ in range(2):
            monkeypatch.setattr(threading, "excepthook", lambda args, old=threading.excepthook: old(args))
        (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_lost_past_a_hook_that_forwards_to_the_default(monkeypatch):
        monkeypatch.setattr(threading, "excepthook", lambda args: threading.__excepthook__(args))
        (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_doubt_a_hook_that_also_records(monkeypatch):
        old = threading.excepthook
        monkeypatch.setattr(threading, "excepthook", lambda args: (old(args), KEPT.append(args.exc_type)))
        (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_doubt_capsys(monkeypatch, capsys):
        monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
        (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_doubt_redirected(monkeypatch):
        monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
        with contextlib.redirect_stderr(io.StringIO()):
            (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_lost_since_capsys_does_not_get_it(capsys):
        (thread := threading.Thread(target=fail)).start(), thread.join()

    def test_doubt_own_handler(monkeypatch):
        monkeypatch.setattr(logging.getLogger("concurrent"), "handlers", [logging.handlers.BufferingHandler(9)])
        fail_in_a_done_callback()

    def test_doubt_a_dropped_task_in_the_log(caplog):
        asyncio.run(beside(lambda: asyncio.create_task(fail_soon())))
        assert "never retrieved" in caplog.text

    def test_doubt_handed_over():
        def work():
            try:
                fail()
            except KeyError as error:
                KEPT.append(error)
                raise
        together(work)

    def test_lost_though_logged():
        def work():
            try:
                fail()
            except KeyError as error:
                logging.getLogger("app").error("failed: %s", error)
                raise
        together(work)

    def test_lost_under_other_warns():
        with pytest.warns(DeprecationWarning), pytest.warns(RuntimeWarning, match="old"):
            warnings.warn("old", DeprecationWarning), warnings.warn("old", RuntimeWarning)
            fail_soon()

    def test_expected_by_the_outer_warns():
        with pytest.warns(RuntimeWarning), pytest.warns(DeprecationWarning):
            warnings.warn("old", DeprecationWarning)
            fail_soon()

    def test_doubt_awaited_long_after_its_callback():
        async def main():
            (task := asyncio.create_task(fail_soon())).add_done_callback(lambda task: task.result())
            await beside(int)
            await task
        pytest.raises(KeyError, asyncio.run, main())

    def test_doubt_dropped_shield():
        asyncio.run(beside(lambda: asyncio.shield(fail_soon())))

    def test_awaited_shield():
        async def main():
            await asyncio.shield(fail_soon())
        pytest.raises(KeyError, asyncio.run, main())

    async def gather_after(error, second):
        async def first():
            raise error
        with pytest.raises(error):
            await asyncio.gather(first(), second())
        await beside(int)

    async def fail_later():
        await asyncio.sleep(0)
        await fail_soon()

    def test_doubt_second_error_of_a_gather():
        asyncio.run(gather_after(OSError, fail_later))

    def test_second_error_like_the_first():
        asyncio.run(gather_after(KeyError, fail_later))

    def test_doubt_partly_read_map():
        with ThreadPoolExecutor() as pool:
            results = pool.map(int, "1x")
        assert next(results) == 1
    """
    assert_verdicts_follow_names(suite, source, "-Wignore::UserWarning")
