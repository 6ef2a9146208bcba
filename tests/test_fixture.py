"""snapshot, leaks_since and no_leaks."""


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
    """).assert_clean()
