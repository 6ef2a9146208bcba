"""must_stop and register."""

import pytest
from harness import ASYNCIO

SERVICE = """
        class Service:
            def stop(self):
                pass
"""
SHAPES = {
    "slots": "class Thing:\n    __slots__ = ()\n    def stop(self): pass",
    "frozen": "@dataclass(frozen=True)\nclass Thing:\n    size: int = 1\n    def stop(self): pass",
    "equal": "@dataclass\nclass Thing:\n    size: int = 1\n    def stop(self): pass",
    "slots dataclass": "@dataclass(slots=True)\nclass Thing:\n    size: int = 1\n    def stop(self): pass",
    "only new": (
        "class Base:\n    def __new__(cls, size): return super().__new__(cls)\n    def stop(self): pass\n"
        "class Thing(Base):\n    pass\nmake = lambda: Thing(1)  # origin"
    ),
    "hostile": (
        "class Thing:\n    def stop(self): pass\n    def __repr__(self): 1 / 0\n"
        "    def __eq__(self, other): 1 / 0\n    def __hash__(self): 1 / 0\n    def __bool__(self): 1 / 0"
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_class(suite, shape):
    suite(f"""
from dataclasses import dataclass
make = lambda: Thing()  # origin
{SHAPES[shape]}
BEFORE = dict(vars(Thing))

@pytest.mark.must_stop([Thing])
def test_stops_one_of_two():
    first, second = make(), make()
    first.stop()

@pytest.mark.must_stop([Thing])
def test_stops_both():
    first, second = make(), make()
    first.stop(), second.stop()

def test_class_is_as_it_was():
    assert dict(vars(Thing)) == BEFORE
    make()
""").assert_blames(("resource", "test_stops_one_of_two"))


def test_aliases_with_blocks_and_subclasses(suite):
    suite("""
        from dataclasses import dataclass

        class Service:
            def stop(self, *reasons):
                pass
            halt = __exit__ = stop
            def __enter__(self):
                return self

        class SkipsSuper(Service):
            def __init__(self):
                pass
            def stop(self):
                pass

        class Mixin:
            def __init__(self, size):
                self.size = size

        class Mixed(Service, Mixin):
            pass

        class Fails(Service):
            def __init__(self):
                raise ValueError

        pytestmark = pytest.mark.must_stop([Service])

        def test_clean():
            Service().halt()
            with Service():
                pass
            SkipsSuper().stop()
            mixed = Mixed(3)
            assert mixed.size == 3
            mixed.stop()
            with pytest.raises(ValueError):
                Fails()
            with pytest.raises(TypeError):
                Service(1)

        def test_skips_super():
            SkipsSuper()  # origin

        def test_defined_in_the_test():
            class Late(Service):
                def __init__(self):
                    pass
            Late()  # origin

        def test_dataclass_defined_in_the_test():
            @dataclass
            class Late(Service):
                size: int
            assert Late(3).size == 3  # origin
    """).assert_blames(
        ("resource", "test_skips_super"),
        ("resource", "test_defined_in_the_test"),
        ("resource", "test_dataclass_defined_in_the_test"),
    )


def test_a_with_block_counts_if_it_does_what_stop_does(suite):
    suite("""
        import contextlib, io
        from multiprocessing.pool import ThreadPool

        class Base(contextlib.AbstractContextManager):
            def __init__(self):
                self.stream, self.is_closed = io.StringIO(), False
            def close(self):
                self.is_closed = True
                self.stream.close()

        class RepeatsIt(Base):
            def __exit__(self, *error):
                self.stream.close()
                self.is_closed = True

        class SharesAHelper(contextlib.AbstractAsyncContextManager):
            def __init__(self):
                self.stream = io.StringIO()
            async def aclose(self):
                self._release()
            async def __aexit__(self, *error):
                self._release()
            def _release(self):
                self.stream.close()

        class Delegates(contextlib.AbstractContextManager):
            def __init__(self):
                self.stack = contextlib.ExitStack()
            def close(self):
                self.stack.close()
            def __exit__(self, *error):
                self.stack.__exit__(*error)

        class Transaction(Base):
            def __exit__(self, *error):
                self.stream.flush()

        class ClosesOnError(Base):
            def __exit__(self, kind, *error):
                if kind:
                    self.close()

        class LeavesItsThread(RepeatsIt):
            def __enter__(self):
                leak()

        pytestmark = pytest.mark.must_stop([Base, SharesAHelper, Delegates, RepeatsIt, ThreadPool])

        @pytest.mark.threadguard(grace=30)
        def test_clean():
            async def use():
                async with SharesAHelper():
                    pass
            asyncio.run(use())
            with RepeatsIt(), Delegates(), ThreadPool(1):
                pass

        def test_transaction():
            with Transaction():  # origin
                pass

        def test_closes_on_error():
            with ClosesOnError():  # origin
                pass

        def test_leaves_its_thread():
            with LeavesItsThread():  # origin
                pass
    """).assert_blames(
        ("resource", "test_transaction"), ("resource", "test_closes_on_error"), ("resource", "test_leaves_its_thread")
    )


def test_collected_instances(suite):
    suite(f"""{SERVICE}
        import gc, weakref

        class StopsItself(Service):
            def __del__(self):
                self.stop()

        pytestmark = pytest.mark.must_stop([Service])

        def test_dropped():
            assert weakref.ref(Service())() is None  # origin

        def test_del_stops_it_even_in_a_cycle():
            service = StopsItself()
            service.cycle = service
            del service
            gc.collect()
    """).assert_blames(("resource", "test_dropped"))


def test_start_async_stop_and_fixtures(suite):
    suite(
        f"""{SERVICE}
        import inspect

        class Server(Service):
            def start(self, port=0):
                assert port >= 0

        class Feed:
            async def aclose(self):
                pass

        @pytest.fixture
        def forgets():
            return Service()  # origin

        @pytest.fixture(scope="module")
        def wide():
            service = Service()
            yield service
            service.stop()

        @pytest.mark.must_stop([Server], start="start")
        def test_never_started():
            Server()
            with pytest.raises(AssertionError):
                Server().start(-1)

        @pytest.mark.must_stop([Server], start="start")
        def test_restarted():
            server = Server()  # origin
            server.start(), server.stop(), server.start()

        @pytest.mark.must_stop(["test_it.Feed"])
        async def test_awaited():
            assert inspect.iscoroutinefunction(Feed.aclose)
            await Feed().aclose()

        @pytest.mark.must_stop([Feed])
        async def test_not_awaited():
            Feed().aclose().close()  # origin

        @pytest.mark.must_stop([Service])
        def test_fixtures(forgets, wide):
            pass

        def test_last(wide):
            pass
        """,
        *ASYNCIO,
        level="warn",
    ).assert_blames(("resource", "test_restarted"), ("resource", "test_not_awaited"), ("resource", "forgets"))


def test_a_broken_link_is_one_finding_with_its_survivors(suite):
    outcome = suite(
        """
        class Context:
            def __init__(self, reaches_thread=True):
                self.stopping, self.reaches_thread = threading.Event(), reaches_thread
                self.thread = leak("tracker", self.stopping)
                leak("allowed")
            def stop(self):
                if self.reaches_thread:
                    self.stopping.set(), self.thread.join()

        class Shim:
            def __init__(self, reaches_context=True, reaches_thread=True):
                self.reaches_context = reaches_context
                self.context = Context(reaches_thread)  # origin
            def stop(self):
                if self.reaches_context:
                    self.context.stop()

        pytestmark = [pytest.mark.must_stop([Shim, Context]), pytest.mark.allow_leak(name="allowed")]

        def test_misses_context():
            Shim(reaches_context=False).stop()  # origin

        def test_misses_thread():
            Shim(reaches_thread=False).stop()

        def test_whole_chain():
            Shim().stop()
        """,
        level="off",
    )
    outcome.assert_blames(("resource", "test_misses_context"), ("resource", "test_misses_thread"))
    outcome.result.stdout.fnmatch_lines(
        [
            "error: Shim.stop() ran, but the Context that it made at test_it.py:* was never stopped*",
            "  chain     Shim, made at *: stop() ran",
            "            `- Context, made at *: never stopped",
            "               `- thread 'tracker', started at *: still there",
            "error: Context.stop() ran, but the thread 'tracker' that it started at * is still there*",
        ]
    )


def test_the_suite_wide_setting_follows_the_runs_level(suite):
    suite.file("pytest.ini", "[pytest]\nthreadguard_must_stop =\n  test_it.Service\n  test_it.Lease:release")
    source = f"""{SERVICE}
        class Lease:
            def release(self):
                pass

        @pytest.fixture(scope="module")
        def wide():
            return Lease()  # origin

        def test_leaks(wide):
            Service()  # origin

        def test_clean():
            Service().stop(), Lease().release()
    """
    suite(source).assert_blames(("resource", "test_leaks"), ("resource", "wide"))
    assert len(suite.run(level="warn").at("warn")) == 2


@pytest.mark.parametrize("args", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
def test_a_suite_wide_name_that_does_not_import_is_a_usage_error(suite, args):
    outcome = suite("def test_it(): open('ran', 'w')", "-o", "threadguard_must_stop=nowhere.Thing", *args)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "cannot import 'nowhere.Thing'" in outcome.text
    assert not (suite.path / "ran").exists()


def test_bad_arguments_say_what_to_do(suite):
    outcome = suite(f"""{SERVICE}
        import sqlite3

        @pytest.mark.must_stop(Service)
        def test_lone_class(): pass

        @pytest.mark.must_stop
        def test_bare(): pass

        @pytest.mark.must_stop
        class TestBare:
            def test_it(self): pass

        @pytest.mark.must_stop(["nowhere.Thing"])
        def test_no_import(): pass

        @pytest.mark.must_stop([leak])
        def test_no_class(): pass

        @pytest.mark.must_stop([threading.Event])
        def test_no_stop(): pass

        @pytest.mark.must_stop([Service], stop="halt")
        def test_wrong_stop(): pass

        @pytest.mark.must_stop([sqlite3.Connection])
        def test_c_type(): pass

        @pytest.mark.must_stop([])
        def test_empty(): pass
    """)
    outcome.result.assert_outcomes(errors=9)
    for advice in (
        "the list is empty",
        "give a list, even for one class: @pytest.mark.must_stop([Service])",
        "give the classes as one list",
        "Write it as package.module.Class",
        "is not a class. For a single object, use threadguard.register(obj)",
        "Event has no stop, close, shutdown or aclose method. Name the one that stops it",
        "Service has no method 'halt'. For stop=, choose from: stop",
        "Connection is a C type, which cannot be patched. Track each one with threadguard.register",
    ):
        assert advice in outcome.text


def test_register(suite):
    outcome = suite(
        """
        import collections, sqlite3

        class Lease:
            def release(self):
                pass

        @pytest.fixture(scope="module")
        def lease(threadguard):
            held = threadguard.register(Lease(), stop="release")
            yield held
            held.release()

        def test_wide_fixture_keeps_its_lease(lease):
            Lease()

        def test_forgets(threadguard):
            threadguard.register(Lease(), stop="release")  # origin
            for lease in [Lease() for _ in range(1000)]:  # one of them takes its place in memory
                lease.release()

        def test_database_left_open(threadguard):
            KEPT.append(threadguard.register(sqlite3.connect(":memory:")))  # origin

        def test_c_types_closed(threadguard):
            file = threadguard.register(open(__file__, "rb"))
            assert file in threadguard.snapshot().resources
            file.close()
            threadguard.register(sqlite3.connect(":memory:"), stop="close").close()

        def test_predicate(threadguard):
            threadguard.register([1], stopped=lambda items: not items)  # origin
            threadguard.register([1], stopped=lambda items: not items).clear()

        def test_predicate_raises(threadguard):
            threadguard.register(Lease(), stopped=lambda lease: 1 / 0)

        def test_c_type_needs_a_predicate(threadguard):
            with pytest.raises(ValueError, match="stopped=lambda"):
                threadguard.register(collections.deque(), stop="clear")
        """,
        level="off",
    )
    outcome.assert_blames(*(("resource", f"test_{name}") for name in ("forgets", "database_left_open", "predicate")))
    assert "unchecked: test_it.py::test_predicate_raises: the stopped= predicate" in outcome.text


def test_what_a_library_makes_for_itself_is_not_the_tests_to_stop(suite):
    suite.file(
        "site-packages/database.py",
        """
        class Connection:
            def __init__(self, probe=True):
                if probe:
                    Connection(probe=False)
            def branch(self):
                return Connection(probe=False)
            def close(self):
                pass
        """,
    )
    suite("""
        sys.path.append("site-packages")
        from database import Connection

        LOOP = asyncio.new_event_loop()
        pytestmark = pytest.mark.must_stop([Connection, ThreadPoolExecutor])

        def test_probe():
            Connection().close()

        def test_default_executor():
            LOOP.run_until_complete(asyncio.to_thread(int))

        def test_drops_what_it_was_given():
            connection = Connection()  # origin
            connection.branch()
            connection.close()
    """).assert_blames(("resource", "test_drops_what_it_was_given"))


def test_a_class_without_an_init_keeps_its_signature(suite):
    suite("""
        import inspect

        class Service:
            def stop(self):
                pass

        @pytest.mark.must_stop([Service])
        def test_it():
            assert str(inspect.signature(Service)) == "()"
    """).assert_clean()


def test_markers_that_overlap_on_a_family_of_classes(suite):
    suite("""
        class Base:
            def __init__(self): self.is_open = True
            def stop(self): pass
            def halt(self): pass

        class Heir(Base):
            def __init__(self): super().__init__()

        pytestmark = pytest.mark.must_stop([Base])

        def test_one_instance_is_one_finding():
            KEPT.append(Base.__new__(Heir))
            Base.__init__(KEPT[-1])  # origin
            KEPT[-1].__init__()

        @pytest.mark.must_stop([Base], stop="halt")
        def test_the_nearest_marker_names_the_method():
            Heir().halt()

        @pytest.mark.must_stop([Heir], severity="off")
        def test_a_subclass_is_excused():
            KEPT.append(Heir())
    """).assert_blames(("resource", "test_one_instance_is_one_finding"))
