"""Each leak here stands beside an innocent twin that differs only in the evidence."""

from harness import ASYNCIO, PATIENT

LIBRARY = """
    import asyncio

    async def _watch():
        await asyncio.Event().wait()

    WATCHERS = []

    def respond():
        WATCHERS.append(asyncio.create_task(_watch()))

    def _expire():
        pass

    def set_deadline():
        asyncio.get_running_loop().call_later(99, _expire)

    def call_later(callback):
        asyncio.get_running_loop().call_later(99, callback)

    class Client:
        def connect(self):
            self.reader = asyncio.create_task(self._read())

        async def _read(self):
            await asyncio.Event().wait()

        def close(self):
            self.reader.cancel()

    def when_done(future, callback):
        future.add_done_callback(lambda future: callback())
"""


def test_a_librarys_private_work_is_a_leak_only_if_the_user_could_stop_it(suite):
    suite.file("site-packages/library.py", LIBRARY)
    source = """
        import library

        async def test_private_task():
            library.respond()
            await asyncio.sleep(0)

        async def test_private_deadline():
            library.set_deadline()

        async def test_client_with_close():
            KEPT.append(client := library.Client())
            client.connect()  # origin
            await asyncio.sleep(0)

        def ring():
            pass

        async def test_own_callback():
            library.call_later(ring)  # origin
    """
    outcome = suite(source, *ASYNCIO, "-o", "pythonpath=site-packages")
    outcome.assert_blames(("task", "test_client_with_close"), ("loop-timer", "test_own_callback"))
    assert outcome.at("warn") == []


def test_a_done_callback_that_a_library_added_fails_the_test_whose_job_it_followed(suite):
    suite.file("site-packages/library.py", LIBRARY)
    source = """
        import library

        def test_it():
            go = threading.Event()
            with ThreadPoolExecutor() as pool:
                library.when_done(pool.submit(go.wait), lambda: 1 / 0)
                go.set()
    """
    assert suite(source, "-o", "pythonpath=site-packages").blamed() == [("lost-error", "test_it")]


def test_a_fixture_does_not_adopt_the_callers_of_a_function_that_it_refers_to(suite):
    suite("""
        import functools, types

        def traced(function):
            @functools.wraps(function)
            def inner():
                function()
            return inner

        @traced
        def decorated():
            leak("decorated")

        @pytest.fixture(scope="module", autouse=True)
        def registry():
            return types.SimpleNamespace(plain=leak, decorated=decorated)

        def test_plain():
            leak()

        def test_decorated():
            decorated()
    """).assert_blames(("thread", "test_plain"), ("thread", "test_decorated"))


def test_what_a_cache_held_is_the_tests_once_the_cache_is_cleared(suite):
    suite("""
        import functools

        @functools.cache
        def kept():
            return leak("kept")

        @functools.cache
        def cleared():
            return leak("cleared")

        def test_kept():
            kept()

        def test_cleared(request):
            request.addfinalizer(cleared.cache_clear)
            cleared()
    """).assert_blames(("thread", "test_cleared"))


def test_a_loop_timer_that_grace_waits_out_is_a_warning(suite):
    source = """
        @pytest.fixture(scope="module")
        def loop():
            loop = asyncio.new_event_loop()
            (thread := threading.Thread(target=loop.run_forever)).start()
            yield loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

        async def arm():
            return asyncio.get_running_loop().call_later(1, int)

        def test_armed(loop):
            asyncio.run_coroutine_threadsafe(arm(), loop).result()

        def test_cancelled(loop):
            loop.call_soon_threadsafe(asyncio.run_coroutine_threadsafe(arm(), loop).result().cancel)
    """
    outcome = suite(source, PATIENT)
    assert (outcome.blamed(), outcome.blamed("warn")) == ([], [("loop-timer", "test_armed")])
