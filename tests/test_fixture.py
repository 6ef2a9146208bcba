"""snapshot, leaks_since and no_leaks."""

from harness import needs


def test_snapshot_and_leaks_since(suite):
    suite(
        """
        def test_it(threadguard):
            stop = threading.Event()
            older = leak("older", stop)
            before = threadguard.snapshot()
            assert older in before.threads
            assert threadguard.leaks_since(before) == []
            newer = leak("newer", stop)
            assert [(each.kind, each.name) for each in threadguard.leaks_since(before)] == [("thread", "newer")]
            stop.set()
            assert threadguard.leaks_since(before, grace=30) == []
            older.join()
        """,
        level="off",
    ).assert_clean()


def test_no_leaks_fails_the_test_once(suite):
    outcome = suite("""
        from pytest_threadguard import LeakError

        def test_raises(threadguard):
            with threadguard.no_leaks():
                leak()

        def test_caught_and_cleaned(threadguard):
            stop = threading.Event()
            with pytest.raises(LeakError, match="thread 'leaked'") as raised, threadguard.no_leaks():
                thread = leak(until=stop)
            assert isinstance(raised.value, AssertionError) and len(raised.value.findings) == 1
            stop.set()
            thread.join()

        def test_own_error_wins(threadguard):
            stop = threading.Event()
            with pytest.raises(KeyError), threadguard.no_leaks():
                thread = leak(until=stop)
                raise KeyError
            stop.set()
            thread.join()

        def test_only_warns(threadguard):
            with threadguard.no_leaks(severity="warn"):
                leak()
    """)
    outcome.assert_blames(("thread", "test_raises"))
    outcome.result.assert_outcomes(passed=3, failed=1)
    assert outcome.blamed("warn") == [("thread", "test_only_warns")]


def test_it_works_in_a_wide_fixture_and_leaves_out_what_others_own(suite):
    suite("""
        @pytest.fixture(scope="module")
        def pool(threadguard):
            with threadguard.no_leaks(), ThreadPoolExecutor() as executor:
                yield executor

        def test_first_worker(pool, request):
            with request.getfixturevalue("threadguard").no_leaks():
                pool.submit(int).result()
    """).assert_clean()


def test_bad_arguments_are_named(suite):
    suite("""
        def test_it(threadguard):
            with pytest.raises(ValueError, match="grace: -1 is not a duration"):
                threadguard.no_leaks(grace=-1)
            with pytest.raises(TypeError, match="result of snapshot"):
                threadguard.leaks_since(None)
            with pytest.raises(TypeError, match="makes a new list, not one"):
                threadguard.check_lifecycle([])
            with pytest.raises(TypeError, match="list has no stop or close or shutdown or aclose method"):
                threadguard.check_lifecycle(list)
            with pytest.raises(RuntimeError, match="needs a running asyncio loop"):
                threadguard.acheck_lifecycle(list).send(None)
            with pytest.raises(TypeError, match="stopped= takes a function"):
                threadguard.register([], stopped=True)
            with pytest.raises(ValueError, match="stop: 3 is not the name of a method"):
                threadguard.register([], stop=3)
            with pytest.raises(ValueError, match="Thread.daemon is not an instance method"):
                threadguard.register(threading.current_thread(), stop="daemon")
    """).assert_clean()


def test_no_leaks_lets_trios_tasks_run_while_it_waits(suite):
    needs("trio")
    suite("""
        import trio

        def test_it(threadguard):
            async def stop_later(stop):
                stop.set()

            async def main():
                async with trio.open_nursery() as nursery, threadguard.no_leaks(grace=30):
                    nursery.start_soon(stop_later, stop := threading.Event())
                    leak(until=stop)

            trio.run(main)
    """).assert_clean()
