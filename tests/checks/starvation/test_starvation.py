import asyncio
import queue
import textwrap

import pytest
from harness import ASYNCIO, XDIST

from pytest_threadguard.checks.starvation import payloads
from pytest_threadguard.runtime import cpython

HELPERS = """
import dataclasses, enum, gc, heapq, itertools, queue, typing, unittest, weakref

count = itertools.count(1).__next__


class Job:
    def __init__(self, name):
        self.name = name


@dataclasses.dataclass(order=True)
class Entry:
    rank: int
    number: int
    payload: object = dataclasses.field(compare=False)


def in_tuple(rank, payload):
    return (rank, count(), payload)


def retry(pending, times=30, make=Job, pack=in_tuple, unpack=lambda item: item[-1]):
    pending.put_nowait(pack(9, make("victim")))  # origin
    pending.put_nowait(pack(1, make("hog")))
    for _ in range(times):
        pending.put_nowait(pack(1, unpack(pending.get_nowait())))
    return pending

"""
MARKED = HELPERS + "pytestmark = pytest.mark.no_starvation\n"


def starved(*tests):
    return [("starvation", test) for test in tests]


def assert_catches_the_starving(outcome):
    names = [case.get("name") for case in outcome.junit if case.get("name").startswith("test_starves")]
    assert names
    outcome.assert_blames(*starved(*set(names)))


def test_retries_starve_in_every_kind_of_queue_and_item(suite):
    source = """
        AT_IMPORT = queue.PriorityQueue()

        class Slotted:
            __slots__ = ("name",)
            def __init__(self, name): self.name = name

        class Hostile(Job):
            def refuse(self, *args): pytest.exit("our method was called")
            __repr__ = __eq__ = __hash__ = __bool__ = __len__ = __getattr__ = refuse

        class Delegating(queue.PriorityQueue):
            def _put(self, item): super()._put(item)

        class OwnHeap(queue.Queue):
            def _init(self, size): self.queue = []
            def _put(self, item): heapq.heappush(self.queue, (item[:2], item))
            def _get(self): return heapq.heappop(self.queue)[1]

        @dataclasses.dataclass
        class Holder:
            pending: object = dataclasses.field(default_factory=queue.PriorityQueue[tuple])

        QUEUES = [queue.PriorityQueue, queue.LifoQueue, asyncio.PriorityQueue, asyncio.LifoQueue, Delegating, OwnHeap]

        @pytest.mark.parametrize("kind", [*QUEUES, lambda: AT_IMPORT, lambda: Holder().pending])
        def test_starves_in(kind): retry(kind())

        def in_dict(name): return {"name": name}
        def in_list(name): return [name]
        def dict_with_object(name): return {"name": name, "done": threading.Event()}
        def closure(name): return lambda: name
        def method(name): return Job(name).__init__

        @pytest.mark.parametrize("make", [Slotted, Hostile, in_dict, in_list, dict_with_object, closure, method])
        def test_starves_with(make): retry(queue.PriorityQueue(), make=make)

        def test_starves_in_a_dataclass():
            retry(queue.PriorityQueue(), pack=lambda rank, job: Entry(rank, count(), job), unpack=lambda e: e.payload)

        def test_starves_beside_shared_context():
            context = Job("context")
            retry(queue.PriorityQueue(), pack=lambda rank, job: ((rank, count()), context, job))

        def test_starves_behind_the_same_tuple():
            pending = queue.PriorityQueue()
            pending.put((9, "victim"))  # origin
            pending.put((1, "hog"))
            for _ in range(30):
                pending.put(pending.get())

        def test_starves_in_a_local_subclass():
            class Local(asyncio.PriorityQueue):
                def _get(self): return heapq.heappop(self._queue)
            retry(Local())

        @pytest.fixture(scope="module")
        def wide(): return queue.LifoQueue()

        def test_starves_in_a_fixtures_queue(wide): retry(wide)
        def test_leftovers_are_not_the_next_tests(wide): wide.get()

        def test_starves_in_a_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(retry, queue.PriorityQueue()).result()

        class TestUnit(unittest.TestCase):
            def test_starves_in_unittest(self): retry(queue.PriorityQueue())
    """
    outcome = suite(MARKED + textwrap.dedent(source))
    assert_catches_the_starving(outcome)
    assert outcome.report["unchecked"] == []
    assert "Job(name='victim')) was never served" in outcome.text
    assert "re-queued items overtook it 29 times" in outcome.text
    assert "Job(name='hog')), 29 times" in outcome.text


def test_healthy_queues_stay_silent(suite):
    source = """
        Level = enum.Enum("Level", "HIGH LOW")
        CONFIG = Job("config")

        STREAMS = {
            "objects": lambda n: (1, n, Job("same")),
            "equal dicts": lambda n: (1, n, {"name": "same"}),
            "strings": lambda n: (1, n, "same"),
            "enum": lambda n: (1, n, Level.HIGH),
            "constant": lambda n: (1, 0, "tick"),
            "constant payload": lambda n: (1, n, ("tick", 1)),
            "context": lambda n: (1, n, Job("new"), CONFIG),
            "context and name": lambda n: (1, n, f"job-{n}", CONFIG),
            "handler": lambda n: (1, n, retry, n),
        }

        @pytest.mark.parametrize("stream", STREAMS)
        def test_a_stream_of_new_work(stream):
            pending = queue.PriorityQueue()
            pending.put((9, 0, "low"))
            def put(number): pending.put(STREAMS[stream](number) if stream != "constant" else (1, 0, "tick"))
            for number in range(60):
                if stream == "constant payload":
                    pending.put((1, number, ("tick", 1)))
                else:
                    put(number)
                pending.get()

        def test_new_work_that_shares_an_object_with_the_waiting_item():
            pending = queue.PriorityQueue()
            pending.put(Entry(9, 0, CONFIG))
            for number in range(60):
                pending.put(Entry(1, number, CONFIG))
                pending.get()

        def test_a_burst_of_one_object():
            pending = queue.LifoQueue()
            pending.put("low")
            for _ in range(100): pending.put(CONFIG)
            for _ in range(90): pending.get()

        def test_too_few_retries(): retry(queue.PriorityQueue(), times=20)
        def test_first_in_first_out(): retry(queue.Queue())

        def test_bounded_retries():
            pending = retry(queue.PriorityQueue())
            pending.get(), pending.get()

        def test_an_item_that_came_after_the_retries():
            pending = retry(queue.PriorityQueue())
            pending.get(), pending.get()
            pending.put((9, 0, Job("late")))

        @pytest.fixture
        def drained():
            pending = queue.PriorityQueue()
            yield pending
            while not pending.empty(): pending.get()

        def test_served_in_teardown(drained): retry(drained)

        def test_a_cancelled_item():
            pending = queue.PriorityQueue()
            pending.put((99, 0, Job("cancelled")))
            pending.queue.clear()
            retry(pending).get(), pending.get()

        def test_a_subclass_that_drops_items():
            class Picky(queue.PriorityQueue):
                def _put(self, item):
                    if item[0] < 9: super()._put(item)
            retry(Picky())

        @pytest.mark.parametrize("pack", [lambda job: job, lambda job: (1, job), lambda job: {"job": [job]}])
        def test_nothing_is_kept_alive(pack):
            pending, job = queue.LifoQueue(), Job("short-lived")
            refs = weakref.ref(job), weakref.ref(pending)
            pending.put(pack(job))
            pending.get()
            del job
            assert refs[0]() is None
            del pending
            assert refs[1]() is None
    """
    outcome = suite(MARKED + textwrap.dedent(source))
    outcome.assert_clean()
    assert outcome.report["unchecked"] == []


def test_a_librarys_queue_is_checked_only_when_included(suite):
    library = """
        import queue

        class Pool:
            def __init__(self):
                self.idle = queue.LifoQueue()
                for _ in range(3): self.idle.put(Pool.__new__(Pool))

            def request(self): self.idle.put(self.idle.get())

        SHARED = Pool()
    """
    suite.file("site-packages/pooling/__init__.py", "")
    suite.file("site-packages/pooling/http.py", library)
    source = """
        from pooling import http
        pytestmark = pytest.mark.no_starvation

        def use(pool):
            for _ in range(30): pool.request()

        def test_default(): use(http.Pool()), use(http.SHARED)

        @pytest.mark.no_starvation(include="pool")
        def test_another_package(): use(http.Pool())

        @pytest.mark.no_starvation(include=["pooling"])
        def test_starves(): use(http.Pool())  # origin
    """
    suite.file("pytest.ini", "[pytest]\npythonpath = site-packages")
    assert_catches_the_starving(suite(source))


def test_max_wait(suite):
    source = """
        import freezegun, queue
        pytestmark = pytest.mark.no_starvation(max_wait=0.02)

        @pytest.mark.parametrize("kind", [queue.Queue, asyncio.Queue, queue.PriorityQueue])
        @pytest.mark.parametrize("served", [True, False])
        def test_starves(kind, served):
            pending = kind()
            pending.put_nowait("slow")  # origin
            time.sleep(0.05)
            if served: pending.get_nowait()

        def test_cleared():
            pending = queue.Queue()
            pending.put("dropped")
            pending.queue.clear()
            time.sleep(0.05)

        @pytest.mark.no_starvation(max_wait="1min")
        def test_the_clock_is_real():
            pending = queue.Queue()
            with freezegun.freeze_time() as clock:
                pending.put("quick")
                clock.tick(3600)
                pending.get()
    """
    outcome = suite(source)
    assert_catches_the_starving(outcome)
    assert "before it was served" in outcome.text


def test_markers_apply_where_they_stand_and_under_xdist(suite):
    source = """
        PUT = queue.PriorityQueue._put

        def test_unmarked():
            retry(queue.PriorityQueue())
            assert queue.PriorityQueue._put is PUT

        @pytest.mark.no_starvation(overtakes=5)
        class TestFew:
            async def test_starves_at_the_limit(self): retry(asyncio.PriorityQueue(), times=6)
            def test_below_it(self): retry(queue.PriorityQueue(), times=5)

            @pytest.mark.no_starvation(severity="warn")
            def test_warns(self): retry(queue.PriorityQueue(), times=6)

            @pytest.mark.allow_leak(kind="starvation")
            def test_allowed(self): retry(queue.PriorityQueue())

        @pytest.fixture
        def marking(request): request.applymarker(pytest.mark.no_starvation)

        def test_starves_when_a_fixture_marks_it(marking): retry(queue.PriorityQueue())
        def test_unmarked_again(): test_unmarked()
    """
    outcome = suite(HELPERS + textwrap.dedent(source), *ASYNCIO, *XDIST, level="off")
    assert_catches_the_starving(outcome)
    assert outcome.blamed("warn") == starved("test_warns")


def test_a_queue_that_replaces_its_items_is_unchecked(suite):
    source = """
        class Unwrapping(queue.PriorityQueue):
            def _get(self): return list(super()._get())

        def test_it(): retry(Unwrapping())
    """
    outcome = suite(MARKED + textwrap.dedent(source))
    outcome.assert_clean()
    assert "lost track of the items of a test_it.Unwrapping" in outcome.text


def test_bad_arguments_fail_only_their_test(suite):
    source = """
        @pytest.mark.no_starvation(overtakes=0)
        def test_count(): pass

        @pytest.mark.no_starvation(include=[3])
        def test_include(): pass

        @pytest.mark.no_starvation(maxwait=1)
        def test_name(): pass

        @pytest.mark.no_loop_blocking(threshold=0)
        def test_threshold(): pass

        def test_bystander(): pass
    """
    outcome = suite(source)
    assert outcome.failed == {"test_count", "test_include", "test_name", "test_threshold"}
    for text in ("overtakes: 0 is not a count", "3 is not a package", "Did you mean 'max_wait'?", "more than zero"):
        assert text in outcome.text


def test_a_get_does_no_more_work_in_a_long_queue(suite):
    source = """
        def lines_run_by_gets(length):
            pending, lines = queue.LifoQueue(), []
            for number in range(length): pending.put((number, Job("waiting")))
            def trace(frame, event, argument):
                lines.append(event)
                return trace
            previous = sys.gettrace()
            gc.disable()
            sys.settrace(trace)
            for _ in range(10): pending.get()
            sys.settrace(previous)
            gc.enable()
            return len(lines)

        def test_it(): assert lines_run_by_gets(3000) == lines_run_by_gets(20)
    """
    suite(MARKED + textwrap.dedent(source)).assert_clean()


@pytest.mark.parametrize("module", [queue, asyncio])
@pytest.mark.parametrize("name", ["Queue", "LifoQueue", "PriorityQueue"])
def test_the_private_names_of_queues(module, name):
    pending = getattr(module, name)()
    getattr(pending, cpython.QUEUE_PUT)("item")
    assert list(cpython.queue_storage(pending)) == ["item"]
    assert getattr(pending, cpython.QUEUE_GET)() == "item"
    assert pending.empty()


def test_odd_queues_and_items(suite):
    source = """
        import collections

        EARLY = queue.PriorityQueue()
        EARLY.put((9, 0, Job("early")))

        class Hidden(queue.Queue):
            def _init(self, size): self.items = []
            def _qsize(self): return len(self.items)
            def _put(self, item): heapq.heappush(self.items, item)
            def _get(self): return heapq.heappop(self.items)

        class Static(queue.Queue):
            _get = staticmethod(lambda: "always")

        def test_starves_behind_many():
            for name in "abcde":
                EARLY.put(in_tuple(1, Job(name)))
            for _ in range(30):
                EARLY.put(in_tuple(1, EARLY.get()[-1]))  # origin

        def test_starves_where_we_cannot_count():
            retry(Hidden())

        def test_unwatched_method_and_code_as_an_item():
            static, pending = Static(), queue.PriorityQueue()
            static.put(1)
            pending.put(sys)
            assert (static.get(), pending.get()) == ("always", sys)

        def test_a_collection_frees_what_was_served():
            pending, marker = queue.PriorityQueue(), str(time.time())
            pending.put([marker])
            pending.get()
            held = sys.getrefcount(marker)
            gc.collect()
            assert sys.getrefcount(marker) == held - 1
    """
    outcome = suite(MARKED + textwrap.dedent(source))
    assert_catches_the_starving(outcome)
    outcome.result.stdout.fnmatch_lines(["*and 2 more", "  note      it was put before the check began*"])


def test_an_item_that_changes_while_it_is_read_has_no_fields(monkeypatch):
    def changing(obj):
        raise RuntimeError("dictionary changed size during iteration")

    monkeypatch.setattr(payloads, "own_attributes", changing)
    assert payloads.sketch(queue.Queue()) == "<Queue>"
