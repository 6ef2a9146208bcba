"""The five ownership rules."""

import pytest
from harness import PATIENT

STOPPING = """
        def worker():
            stop = threading.Event()
            thread = leak(until=stop)
            yield thread
            stop.set()
            thread.join()
"""


def test_imports_and_singletons_belong_to_the_session(suite):
    suite.write("leak('on import')", "metrics.py")
    outcome = suite("""
        import functools

        POOL = ThreadPoolExecutor(1)

        @functools.cache
        def cached():
            leak("cached")

        class Registry:
            @classmethod
            @functools.lru_cache(maxsize=1)
            def instance(cls):
                leak("cached method")

        class Client:
            def __init__(self):
                leak("client")

        get_client = functools.cache(Client)

        def test_singletons():
            import metrics
            cached(), Registry.instance(), get_client()
            POOL.submit(int).result()

        def test_own_client():
            Client()
    """)
    outcome.assert_blames(("thread", "test_own_client"))
    assert outcome.blamed("info") == [("thread", "session")] * 5
    assert {each["during"] for each in outcome.at("info")} == {None, "test_it.py::test_singletons"}


@pytest.mark.parametrize("scope", ["function", "class", "module", "package", "session"])
def test_a_fixture_of_any_scope_answers_for_its_own(suite, scope):
    outcome = suite(f"""{STOPPING}
        @pytest.fixture(scope="{scope}")
        def tidy():
            yield from worker()

        @pytest.fixture(scope="{scope}")
        def leaky():
            leak()

        @pytest.fixture(scope="{scope}")
        def leaks_in_teardown():
            yield
            leak()

        class TestIt:
            def test_first(self, request, leaky, leaks_in_teardown):
                request.getfixturevalue("tidy")

            def test_second(self, tidy):
                pass
    """)
    failed = ["test_first"] if scope == "function" else []
    outcome.assert_blames(("thread", "leaky"), ("thread", "leaks_in_teardown"), failed=failed)
    assert {each["owner"]["scope"] for each in outcome.errors} == {scope}


def test_each_instance_of_a_parametrized_fixture_is_judged_and_no_test_fails(suite):
    outcome = suite("""
        @pytest.fixture(scope="module", params=["tcp", "unix"])
        def broker():
            leak()

        @pytest.fixture
        def widened(request):
            leak()

        def test_publish(broker):
            pass

        @pytest.mark.parametrize("widened", [1], indirect=True, scope="module")
        def test_indirect(widened):
            pass
    """)
    outcome.assert_blames(("thread", "broker"), ("thread", "broker"), ("thread", "widened"))
    assert outcome.result.outlines[-1].strip("= ") == "threadguard failed this run: 3 errors"


def test_a_wider_fixture_adopts_what_its_factory_and_objects_start(suite):
    suite("""
        class Client:
            __slots__ = ("closing", "threads")
            def __init__(self):
                self.closing, self.threads = threading.Event(), []
            def query(self):
                self.threads.append(leak(until=self.closing))
            def close(self):
                self.closing.set()
                for thread in self.threads:
                    thread.join()

        class App:
            pass

        def make_factory(request):
            def factory():
                client = Client()
                request.addfinalizer(client.close)
                client.query()
            return factory

        @pytest.fixture(scope="session")
        def app():
            app = App()
            app.client = Client()
            yield app
            app.client.close()

        @pytest.fixture(scope="module")
        def wide_factory(request):
            return make_factory(request)

        @pytest.fixture(scope="module")
        def unstarted():
            stop = threading.Event()
            thread = threading.Thread(target=stop.wait)
            yield thread
            stop.set()
            thread.join()

        def test_lazy_client(app):
            app.client.query()

        def test_factory(wide_factory):
            wide_factory()

        def test_starts_the_fixtures_thread(unstarted):
            unstarted.start()

        def test_own_client(app, wide_factory):
            Client().query()

        def test_last(app):
            pass
    """).assert_blames(("thread", "test_own_client"))


def test_a_lazy_proxy_from_a_wider_fixture_is_not_woken(suite):
    suite(
        """
        class Lazy:
            woken = False
            @property
            def __dict__(self):
                Lazy.woken = True
                return {}

        @pytest.fixture(scope="module")
        def lazy():
            return Lazy()

        def test_it(lazy):
            leak(until=(done := threading.Event()))
            done.set()
            assert not Lazy.woken
    """,
        PATIENT,
    ).assert_clean()


def test_a_finalizer_added_late_acts_for_its_fixture(suite):
    suite("""
        @pytest.fixture(scope="module")
        def factory(request):
            return lambda: request.addfinalizer(leak)

        def test_uses_it(factory):
            factory()
    """).assert_blames(("thread", "factory"))


def test_a_thread_passes_its_owner_on(suite):
    suite("""
        import queue

        @pytest.fixture(scope="module")
        def server():
            requests, replies = queue.SimpleQueue(), queue.SimpleQueue()
            closing, handlers = threading.Event(), []

            def serve():
                for _ in iter(requests.get, None):
                    handlers.append(leak(until=closing))
                    replies.put("ok")

            thread = threading.Thread(target=serve)
            thread.start()
            yield requests, replies
            requests.put(None), closing.set()
            for each in (thread, *handlers):
                each.join()

        def test_request(server):
            server[0].put("hello")
            server[1].get()

        def test_grandchild(server):
            parent = threading.Thread(target=leak)
            parent.start()
            parent.join()
    """).assert_blames(("thread", "test_grandchild"))


def test_a_worker_that_runs_the_tests_body_is_not_background(suite):
    suite.file(
        "conftest.py",
        """
        import queue, threading

        bodies = queue.Queue()

        def run_bodies():
            while True:
                bodies.get()()
                bodies.task_done()

        def pytest_sessionstart():
            threading.Thread(target=run_bodies, daemon=True).start()

        def pytest_pyfunc_call(pyfuncitem):
            bodies.put(pyfuncitem.obj)
            bodies.join()
            return True
        """,
    )
    suite("""
        def test_leaks():
            leak()
    """).assert_blames(("thread", "test_leaks"))


def test_unittest_classes(suite):
    suite(
        """
        import unittest

        class Client:
            def __init__(self):
                self.closing = threading.Event()
            def query(self):
                self.thread = leak(until=self.closing)
            def close(self):
                self.closing.set()
                self.thread.join()

        class Shared(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.client = Client()
                cls.addClassCleanup(cls.client.close)

            def test_a_lazy_client_of_the_class(self):
                self.client.query()

            def test_b_cleanup(self):
                client = Client()
                self.addCleanup(client.close)
                client.query()

            def test_c_leaks(self):
                Client().query()
        """
    ).assert_blames(("thread", "test_c_leaks"))


def test_doctests(suite):
    suite.file(
        "documented.py",
        '''
        def leaks():
            """
            >>> import threading
            >>> threading.Thread(target=threading.Event().wait, daemon=True).start()  # origin
            """

        def tidy():
            """
            >>> import threading
            >>> thread = threading.Thread(target=int); thread.start(); thread.join()
            """
        ''',
    )
    outcome = suite.run("--doctest-modules")
    outcome.assert_blames(("thread", "documented.leaks"))
    assert outcome.errors[0]["origin"]["file"] == "documented.py"


def test_what_is_torn_down_together_is_judged_together(suite):
    suite(
        """
        @pytest.fixture(scope="module")
        def closing():
            event = threading.Event()
            yield event
            event.set()

        @pytest.fixture(scope="module")
        def listener(closing):
            leak(until=closing)

        def test_it(listener):
            pass
        """,
        PATIENT,
    ).assert_clean()


def test_fixtures_that_end_after_the_run_stopped_are_judged_but_the_stopped_test_is_not(suite):
    outcome = suite("""
        @pytest.fixture(scope="session")
        def leaky():
            leak()

        def test_stops(leaky):
            leak()
            pytest.exit("enough")
    """)
    assert outcome.blamed() == [("thread", "leaky")]
    assert [each["test"] for each in outcome.report["unchecked"]] == ["test_it.py::test_stops"]


def test_adoption_goes_by_the_very_object(suite):
    suite.file(
        "site-packages/database.py",
        """
        import threading

        class Engine:
            def __init__(self):
                self.closing = threading.Event()

        class Connection:
            def __init__(self, engine):
                self.engine = engine
            def open(self):
                threading.Thread(target=self.engine.closing.wait, daemon=True).start()
        """,
    )
    suite(
        """
        import functools, database

        def connect(self):
            leak(until=self.closing)

        class Client:
            assigned = connect
            def __init__(self):
                self.closing, self.inner = threading.Event(), None
            def starred(*args):
                leak(until=args[0].closing)

        class Part:
            def start(self, until):
                return leak(until=until)

        @pytest.fixture(scope="module", autouse=True)
        def client():
            yield (client := Client())
            client.closing.set()

        @pytest.fixture(scope="module", autouse=True)
        def spawn(client):
            return functools.partial(leak, "bound", client.closing)

        @pytest.fixture(scope="module")
        def engine():
            yield (engine := database.Engine())
            engine.closing.set()

        def test_unusual_methods(client, spawn):
            client.assigned(), client.starred(), spawn()

        def test_attached_after_its_class_was_seen(client):
            done = threading.Event()
            done.set()
            Part().start(done).join()
            client.inner = Part()
            client.inner.start(client.closing)

        def test_a_librarys_handle(engine):
            database.Connection(engine).open()

        @pytest.mark.threadguard(grace=0)
        def test_the_partials_function_with_other_arguments():
            leak("mine")

        @pytest.mark.threadguard(grace=0)
        def test_a_handle_on_its_own_engine(engine):
            database.Connection(database.Engine()).open()  # origin
        """,
        "--override-ini=pythonpath=site-packages",
        PATIENT,
    ).assert_blames(
        ("thread", "test_the_partials_function_with_other_arguments"), ("thread", "test_a_handle_on_its_own_engine")
    )


def test_less_usual_caches_are_singletons_too(suite):
    suite("""
        import functools

        def without_wraps(function):
            return lambda: function()

        @without_wraps
        @functools.cache
        def decorated():
            leak()

        class Registry:
            @functools.cache
            def __private(self):
                leak()
            def get(self):
                self.__private()

        REGISTRY = Registry()

        def test_it():
            decorated(), REGISTRY.get()
    """).assert_clean()


@pytest.mark.parametrize("start", ["leak(until=done)", "LOOP.create_task(wait(done))"])
def test_many_births_from_one_place_do_not_decide_the_next(suite, start):
    outcome = suite(
        f"""
        LOOP = asyncio.new_event_loop()
        FINISHED = threading.Event()
        FINISHED.set()

        async def wait(done):
            if not done.is_set():
                await asyncio.Event().wait()

        def spawn(done, depth=0):
            if depth:
                return spawn(done, depth - 1)
            KEPT.append({start})  # origin

        def spawn_many(depth=0):
            for _ in range(120):
                spawn(FINISHED, depth)
            LOOP.run_until_complete(asyncio.sleep(0))

        class Client:
            def connect(self, done, depth=0):
                spawn(done, depth)

        @pytest.fixture(scope="module")
        def client():
            return Client()

        def test_near(client):
            spawn_many()
            client.connect(NEVER)

        def test_same_method_of_another_object(client):
            for each in [Client()] * 120 + [client]:
                each.connect(NEVER if each is client else FINISHED)
            spawn_many()

        def test_far_once_it_has_adopted(client):
            client.connect(FINISHED, depth=10)
            spawn_many(depth=10)
            client.connect(NEVER, depth=10)

        def test_far_behind_a_class_that_a_fixture_has(client):
            for each in [Client()] * 120 + [client]:
                each.connect(NEVER if each is client else FINISHED, depth=10)
            spawn_many()

        def test_leaks_the_last():
            for done in [FINISHED] * 120 + [NEVER]:
                spawn(done)
            spawn_many()
    """,
        grace="0.5",
    )
    kind = "task" if "task" in start else "thread"
    outcome.assert_blames(*[(kind, "client")] * 4, (kind, "test_leaks_the_last"))


def test_a_coroutine_that_often_ran_alone_is_still_adopted_inside_a_fixtures_method(suite):
    outcome = suite(
        """
        LOOP = asyncio.new_event_loop()

        async def spawn(seconds):
            KEPT.append(asyncio.create_task(asyncio.sleep(seconds)))  # origin

        class Client:
            async def connect(self):
                await spawn(600)

        @pytest.fixture(scope="module")
        def client():
            return Client()

        def test_connects(client):
            LOOP.run_until_complete(connect(client))

        async def connect(client):
            await asyncio.gather(*(spawn(0) for _ in range(120)))
            await asyncio.gather(*KEPT)
            await client.connect()
        """
    )
    outcome.assert_blames(("task", "client"))


def test_a_class_is_a_factory_only_for_the_fixture_that_defines_it(suite):
    suite("""
        class Plain:
            def __init__(self):
                leak()

        @pytest.fixture(scope="module")
        def defined():
            class Server:
                def __init__(self):
                    leak()
            return Server

        @pytest.fixture(scope="module", params=[Plain])
        def given(request):
            return request.param

        def test_defined(defined):
            defined()

        def test_given(given):
            given()
    """).assert_blames(("thread", "defined"), ("thread", "test_given[Plain]"))
