"""Each leak here stands beside an innocent twin that differs only in the evidence."""

from harness import ASYNCIO, PATIENT, needs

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

        @pytest.mark.asyncio(loop_scope="module")
        async def test_private_task_on_a_shared_loop():
            library.respond()
            await asyncio.sleep(0)

        @pytest.mark.asyncio(loop_scope="module")
        async def test_next_on_that_loop():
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


CLIENT = """
        import functools, types

        class Client:
            def __init__(self):
                self.closing, self.worker = threading.Event(), None
            def send(self):
                self.worker = self.worker or leak(until=self.closing)
            def start(self):
                self.worker = leak("started by name")
"""


def test_a_fixture_owns_what_a_deeper_part_of_its_value_starts_on_first_use(suite):
    source = """
        @pytest.fixture(scope="module")
        def app():
            mail, regional, hidden, other = clients = [Client() for _ in range(4)]
            services = types.SimpleNamespace(mail=mail, other=other)
            yield types.SimpleNamespace(services=services, regions={"eu": [regional]}, get=lambda: hidden)
            for each in clients:
                each.closing.set()

        def test_attribute(app): app.services.mail.send()
        def test_containers(app): app.regions["eu"][0].send()
        def test_getter(app): app.get().send()
        def test_starts_a_part(app): app.services.other.start()
        def test_own_client(app):
            app.regions["eu"].append(client := Client())
            client.send()
    """
    suite(CLIENT + source, grace="1").assert_blames(("thread", "test_starts_a_part"), ("thread", "test_own_client"))


def test_what_is_kept_on_the_config_is_the_sessions(suite):
    source = """
        KEY = pytest.StashKey()

        def test_stash(pytestconfig):
            pytestconfig.stash.setdefault(KEY, Client()).send()

        def test_attribute(pytestconfig):
            pytestconfig.worker = leak()

        def test_list_of_leaks(pytestconfig):
            pytestconfig.workers = [leak("listed")]
    """
    suite(CLIENT + source).assert_blames(("thread", "test_list_of_leaks"))


def test_what_a_cache_has_dropped_is_a_warning(suite):
    outcome = suite("""
        import functools

        @functools.lru_cache(maxsize=1)
        def get(name):
            return leak(name)

        def test_first(): get("evicted")
        def test_second(): get("kept")
    """)
    assert (outcome.status, [each["name"] for each in outcome.at("warn")]) == (0, ["evicted"])
    assert outcome.at("warn")[0]["fix"].startswith("stop it when its holder drops it")


def test_a_cache_that_is_cleared_before_each_test_hides_nothing(suite):
    outcome = suite("""
        import functools

        get = functools.cache(lambda: leak())

        @pytest.mark.parametrize("number", range(2))
        def test_it(number):
            get.cache_clear()
            get()
    """)
    assert [each["during"] for each in outcome.at("warn")] == ["test_it.py::test_it[0]"]


def test_a_crash_in_the_sessions_worker_fails_the_run_and_no_test(suite):
    outcome = suite("""
        go = threading.Event()

        def work():
            go.wait()
            assert False

        (worker := threading.Thread(target=work)).start()

        def test_bystander():
            go.set()
            worker.join()
    """)
    assert (outcome.status, outcome.blamed(), outcome.failed) == (1, [("lost-error", "session")], set())


def test_a_task_on_a_fixtures_portal_is_the_tests_and_has_the_users_target(suite):
    needs("anyio")
    outcome = suite("""
        import anyio.from_thread

        @pytest.fixture(scope="module")
        def portal():
            with anyio.from_thread.start_blocking_portal() as portal:
                yield portal
                portal.call(portal.stop, True)

        async def poll(began):
            began.set()
            await anyio.sleep_forever()

        def test_leaks(portal):
            portal.start_task_soon(poll, began := threading.Event())  # origin
            began.wait()

        def test_calls(portal):
            portal.call(anyio.sleep, 0)
    """)
    outcome.assert_blames(("task", "test_leaks"))
    assert outcome.errors[0]["allow"] == "kind=task target=test_it.poll"


def test_a_crash_in_a_librarys_own_thread_is_an_error_only_in_the_users_code(suite):
    library = "import threading\ndef crash(): 1 / 0\ndef run(job=crash):\n"
    library += "    thread = threading.Thread(target=job)\n    thread.start()\n    thread.join()\n"
    suite.file("site-packages/library.py", library)
    source = """
        import library

        def as_cython_builds(file):
            variables = {"__name__": "built", "__file__": file}
            exec(compile("def crash(): 1 / 0", "src/built.pyx", "exec"), variables)
            return variables["crash"]

        def test_librarys_own(): library.run()
        def test_librarys_binary(): library.run(as_cython_builds(library.__file__ + "d"))
        def test_users_binary(): library.run(as_cython_builds(__file__.replace(".py", ".so")))
        def test_users_code(): library.run(lambda: 1 / 0)
        def test_users_thread(): together(library.crash)
    """
    outcome = suite(source, "-o", "pythonpath=site-packages")
    assert outcome.blamed() == [("lost-error", f"test_users_{name}") for name in ("binary", "code", "thread")]
    assert outcome.blamed("warn") == [("lost-error", "test_librarys_binary"), ("lost-error", "test_librarys_own")]


def test_a_fixture_owns_the_work_of_what_its_factory_keeps(suite):
    suite("""
        import contextlib

        class Client:
            def __init__(self): self.closing = threading.Event()
            def send(self): self.worker = leak(until=self.closing)
            def close(self): self.closing.set(), self.worker.join()

        class Maker:
            def __init__(self): self.made = {}
            def make(self, name): return self.made.setdefault(name, Client())

        @pytest.fixture(scope="module")
        def make():
            made = []
            yield lambda: made.append(Client()) or made[-1]
            for each in made:
                each.close()

        @pytest.fixture(scope="module")
        def maker():
            yield (helper := Maker())
            helper.made["a"].close()

        @pytest.fixture(scope="module")
        def stack():
            with contextlib.ExitStack() as stack:
                yield stack

        @pytest.fixture(scope="module")
        def make_and_forget():
            return lambda: Client()

        def test_closure(make): make().send()
        def test_helper(maker): maker.make("a").send()
        def test_stack(stack): stack.enter_context(ThreadPoolExecutor()).submit(int).result()
        def test_own(make, maker, stack): Client().send()
        def test_not_kept(make_and_forget): make_and_forget().send()
    """).assert_blames(("thread", "test_own"), ("thread", "test_not_kept"))
