"""Threads, timers, pools and jobs: each leak beside its clean twin."""

from harness import PATIENT


def test_a_leaked_thread_is_shown_with_both_stacks(suite):
    outcome = suite("""
        def poll(started):
            started.set()
            NEVER.wait(60)

        def test_leaks():
            started = threading.Event()
            threading.Thread(target=poll, args=(started,), name="poller", daemon=True).start()  # origin
            started.wait()

        def test_joins():
            stop = threading.Event()
            thread = leak(until=stop)
            stop.set()
            thread.join()
    """)
    outcome.assert_blames(("thread", "test_leaks"))
    outcome.result.stdout.fnmatch_lines(
        [
            "*= threadguard =*",
            "error: thread 'poller' outlived test_it.py::test_leaks by over 0.1 s",
            "  started   test_it.py:* in test_leaks    threading.Thread(target=poll*",
            "  now at    test_it.py:* in poll    NEVER.wait(60)",
            "  fix       signal it to stop*",
            "  allow     kind=thread target=test_it.poll",
        ]
    )
    (finding,) = outcome.findings
    assert finding["test"] == finding["during"] == "test_it.py::test_leaks"
    assert not [frame for frame in finding["created"] if "pytest" in frame["file"] or "pluggy" in frame["file"]]


def test_timers(suite):
    outcome = suite("""
        def heartbeat():
            timer = threading.Timer(0.002, heartbeat)
            timer.daemon = True
            timer.start()  # origin

        def test_forgets():
            timer = threading.Timer(600, int)
            timer.daemon = True
            timer.start()  # origin

        @pytest.mark.threadguard(grace=30)
        def test_cancels():
            timer = threading.Timer(600, int)
            timer.start()
            timer.cancel()

        def test_rearms():
            heartbeat()

        def test_bystander():
            pass
    """)
    outcome.assert_blames(("thread", "test_forgets"), ("thread", "test_rearms"))
    assert "a threading.Timer that nobody cancelled" in outcome.text


def test_a_failed_or_skipped_test_is_judged_too(suite):
    suite("""
        def test_fails():
            leak()
            assert False

        def test_skips():
            leak()
            pytest.skip()
    """).assert_blames(("thread", "test_fails"), ("thread", "test_skips"))


def test_a_threads_own_methods_are_never_called(suite):
    suite("""
        CALLS = []

        class Odd(threading.Thread):
            def run(self):
                NEVER.wait()
            def join(self, timeout=None):
                CALLS.append("join")
            def is_alive(self):
                CALLS.append("is_alive")
            def __repr__(self):
                CALLS.append("repr")
            def _stop(self, unexpected):
                CALLS.append("_stop")

        def test_leaks():
            Odd(daemon=True).start()  # origin

        def test_nothing_was_called():
            assert CALLS == []
    """).assert_blames(("thread", "test_leaks"))


def test_a_start_that_bypasses_the_patch_is_still_found(suite):
    outcome = suite("""
        def test_leaks():
            thread = threading.Thread(target=NEVER.wait, daemon=True)
            thread._bootstrap = thread._bootstrap
            thread.start()

        def test_bystander():
            pass
    """)
    assert outcome.blamed() == [("thread", "test_leaks")]
    assert outcome.errors[0]["origin"] is None


def test_a_finished_foreign_thread_is_no_leak(suite):
    suite("""
        import _thread

        def test_callback():
            done = threading.Event()
            _thread.start_new_thread(lambda: (threading.current_thread(), done.set()), ())
            done.wait()
    """).assert_clean()


def test_a_pool_is_one_finding_from_where_it_was_made(suite):
    outcome = suite("""
        from multiprocessing.pool import ThreadPool

        def test_executor():
            KEPT.append(ThreadPoolExecutor(3, thread_name_prefix="io"))  # origin
            barrier = threading.Barrier(3)
            list(KEPT[-1].map(lambda _: barrier.wait(), range(3)))

        def test_thread_pool():
            KEPT.append(ThreadPool(3))  # origin
            KEPT[-1].apply_async(NEVER.wait)

        @pytest.mark.threadguard(grace=30)
        def test_both_shut_down():
            with ThreadPoolExecutor() as executor, ThreadPool(2) as pool:
                assert executor.submit(abs, -1).result() == pool.apply(abs, (-1,))
                assert list(pool.imap(abs, [-1, -2], chunksize=2)) == pool.map(abs, [1, 2])
    """)
    outcome.assert_blames(("thread", "test_executor"), ("thread", "test_thread_pool"))
    assert outcome.errors[0]["name"] == "io_0"


def test_a_pool_that_only_a_later_collection_would_end_is_a_warning_too(suite):
    outcome = suite(
        """
        import gc

        def test_leaks():
            gc.disable()
            pool = ThreadPoolExecutor(1)
            pool.cycle = pool
            KEPT.append(pool.submit(threading.current_thread).result())

        def test_collects():
            gc.collect()
            KEPT[0].join()
        """,
        level="warn",
    )
    assert outcome.blamed("warn") == [("thread", "test_leaks")]


def test_judging_a_leak_starts_no_collection_that_would_end_it(suite):
    source = """
        import gc

        @pytest.fixture
        def service():
            yield
            gc.collect()
            cycle = [ThreadPoolExecutor()]  # origin
            cycle[0].submit(int).result()
            cycle.append(cycle)

        def test_first(service): ...
        def test_collector_is_on_again(): assert gc.isenabled()
    """
    suite(source).assert_blames(("thread", "service"))


def test_jobs_on_a_shared_pool_belong_to_their_submitter(suite):
    outcome = suite("""
        from multiprocessing.pool import ThreadPool

        @pytest.fixture(scope="module")
        def pools():
            with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
                yield executor, pool
                NEVER.set()

        def test_executor_job(pools):
            pools[0].submit(NEVER.wait)  # origin

        def test_pool_job(pools):
            pools[1].apply_async(NEVER.wait)  # origin

        def test_job_starts_thread(pools):
            pools[0].submit(leak).result()

        def test_pool_job_starts_thread(pools):
            pools[1].apply(leak)

        def test_callback_starts_thread(pools):
            pools[1].apply_async(str, callback=leak).wait()

        @pytest.mark.threadguard(grace=30)
        def test_waits(pools):
            assert pools[0].submit(abs, -1).result() == pools[1].apply(abs, (-1,))

        @pytest.mark.threadguard(grace=30)
        def test_last(pools):
            pass
    """)
    assert not [each for each in outcome.errors if each["kind"] == "job" and "cancel" in each["fix"]]
    outcome.assert_blames(
        ("job", "test_executor_job"),
        ("job", "test_pool_job"),
        ("thread", "test_job_starts_thread"),
        ("thread", "test_pool_job_starts_thread"),
        ("thread", "test_callback_starts_thread"),
    )


def test_a_job_that_cannot_be_called_fails_only_its_future(suite):
    suite("""
        @pytest.mark.parametrize("job", [None, (), (1, 2), "text"])
        def test_it(job):
            with ThreadPoolExecutor() as pool:
                assert isinstance(pool.submit(job).exception(), TypeError)
    """).assert_clean()


def test_nothing_is_kept_alive(suite):
    suite(
        """
        import gc, weakref

        class Thing:
            pass

        class Client:
            def connect(self):
                thing = Thing()
                ref = weakref.ref(thing)
                thread = threading.Thread(target=int)
                thread.start()
                thread.join()
                del thing
                return ref()

        @pytest.fixture(scope="module")
        def client():
            gc.disable()
            return Client()

        def test_local_of_a_method(client):
            assert client.connect() is None

        def test_dropped_pool(client):
            pool = ThreadPoolExecutor(1)
            worker = pool.submit(threading.current_thread).result()
            del pool
            worker.join(30)
            assert not worker.is_alive()

        def test_failed_job(client):
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(int, "x")
            assert future.exception()
            ref = weakref.ref(future)
            del future
            assert ref() is None
        """,
        PATIENT,
    ).assert_clean()


def test_a_deep_call_still_shows_the_tests_own_line(suite):
    outcome = suite("""
        def deep(levels):
            return deep(levels - 1) if levels else leak()

        def test_leaks():
            deep(60)
    """)
    outcome.result.stdout.fnmatch_lines(
        ["  started * in leak *", "* in deep *", "* in deep *", "* in test_leaks *deep(60)"]
    )


def test_a_successor_started_just_before_the_verdict_is_the_same_leak(suite):
    suite.file(
        "conftest.py",
        """
        import sys
        from pytest_threadguard.judging.grace import GracePeriod

        finding = GracePeriod.finding

        def replace_the_leak_meanwhile(*args):
            test = sys.modules["test_it"]
            test.HAND_OVER.set()
            test.HANDED_OVER.wait()
            return finding(*args)

        GracePeriod.finding = replace_the_leak_meanwhile
        """,
    )
    suite("""
        HAND_OVER, HANDED_OVER = threading.Event(), threading.Event()

        def first():
            HAND_OVER.wait()
            leak("successor", daemon=False)
            HANDED_OVER.set()

        def test_leaks():
            threading.Thread(target=first).start()  # origin
    """).assert_blames(("thread", "test_leaks"))


def test_a_pool_that_was_shut_down_is_told_to_wait(suite):
    outcome = suite("""
        from multiprocessing.pool import ThreadPool

        def test_executor():
            KEPT.append(pool := ThreadPoolExecutor())  # origin
            pool.submit(NEVER.wait)
            pool.shutdown(wait=False)

        def test_pool():
            KEPT.append(pool := ThreadPool(1))  # origin
            pool.apply_async(NEVER.wait)
            pool.close()

        def test_lets_them_end():
            NEVER.set()
    """)
    outcome.assert_blames(("thread", "test_executor"), ("thread", "test_pool"))
    fixes = [each["fix"].removeprefix("let its jobs finish, and ") for each in outcome.errors]
    assert fixes == ["wait for it to shut down", "call join()"]
