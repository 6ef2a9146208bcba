"""What `watch` reports, and that it leaves the object and the process as they were."""

from harness import XDIST

RACY = """
class Counter:
    def __init__(self):
        self.count = 0
        self.lock = threading.Lock()

    def locked(self):
        with self.lock:
            self.count = 1

    def bare(self):
        return self.count


def race(counter):
    threads = [threading.Thread(target=getattr(counter, name), name=name) for name in ("locked", "bare")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


def test_a_finding_shows_both_accesses(suite):
    outcome = suite(
        RACY + "def test_it(threadguard):\n    race(threadguard.watch(Counter()))  # origin\n", *XDIST, level="off"
    )
    outcome.assert_blames(("race", "test_it"))
    assert "locked writes Counter.count, holding Counter.lock taken at test_it.py:" in outcome.text
    assert "bare reads Counter.count, holding no lock" in outcome.text
    sources = {note["frames"][0]["source"] for note in outcome.errors[0]["notes"]}
    assert sources == {"self.count = 1", "return self.count"}


def test_severity_rules_and_wide_fixtures_apply(suite):
    outcome = suite(
        RACY
        + """
@pytest.fixture(scope="module")
def shared(threadguard):
    return threadguard.watch(Counter())  # origin

def test_shared(shared):
    race(shared)

def test_warned(threadguard):
    race(threadguard.watch(Counter(), severity="warn"))

@pytest.mark.allow_leak(kind="race", target="*.Counter.count")
def test_allowed(threadguard):
    race(threadguard.watch(Counter()))

def test_another_instance_is_not_watched(threadguard):
    threadguard.watch(Counter())
    race(Counter())
"""
    )
    outcome.assert_blames(("race", "shared"))
    assert outcome.blamed("warn") == [("race", "test_warned")]


def test_watched_objects_behave_the_same_and_are_restored(suite):
    suite("""
        import collections, copy, dataclasses, json, pickle, queue

        @dataclasses.dataclass(frozen=True)
        class State:
            table: dict
            order: list
            counts: object
            recent: object
            tally: object

        class Slotted:
            __slots__ = ("first", "second", "unset")

        def make():
            nested = {"a": [1, {"b": {2}}]}
            counts, recent = collections.defaultdict(list, x=[1]), collections.OrderedDict(p=1, q=2)
            return State(nested, [3, 1], counts, recent, collections.Counter("aab"))

        def use(state):
            state.table["a"][1]["b"] |= {5}
            state.table.setdefault("c", []).append(1)
            mine = state.table["d"] = []
            state.table["d"].append("aliased")
            state.order.sort()
            state.order[1:] = [7, 8]
            state.counts["y"].append(2)
            state.recent.move_to_end("p")
            state.recent.update(r=3)
            state.tally.update("bc")
            with pytest.raises(KeyError):
                state.table["missing"]
            with pytest.raises(IndexError):
                state.order[9]
            return [
                repr(state), mine, dataclasses.asdict(State(state.table, state.order, 0, 0, 0)),
                json.dumps([state.order, state.recent]), state.table.keys() & {"a"}, repr(state.recent.items()),
                state.tally["z"], state.tally.most_common(1), state.recent.popitem(last=False), state.table | {},
                list(reversed(state.recent)), state.counts.get("z"), {**state.counts}, state.order * 2,
                [type(each(state.counts)) for each in (copy.copy, copy.deepcopy)], pickle.loads(pickle.dumps(state)),
            ]

        STATE, SLOTTED, METHODS = make(), Slotted(), dict(vars(State))
        SLOTTED.first = SLOTTED.second = []
        PATCHED = [type(threading.Lock()), type(threading.RLock()), threading.Condition, queue.SimpleQueue, queue.Queue]
        BEFORE = [dict(vars(cls)) for cls in PATCHED]

        def test_during(threadguard):
            assert threadguard.watch(STATE) is threadguard.watch(STATE) is STATE
            assert STATE == make() and type(STATE) is State and isinstance(STATE.table, dict)
            assert use(STATE) == use(make())
            threadguard.watch(SLOTTED)
            assert SLOTTED.first is SLOTTED.second and type(SLOTTED.first) is not list

        def test_after():
            expected = make()
            use(expected)
            assert STATE == expected
            assert [type(value) for value in vars(STATE).values()] == [type(each) for each in vars(expected).values()]
            assert type(STATE.table["a"][1]["b"]) is set
            assert SLOTTED.first is SLOTTED.second and type(SLOTTED.first) is list
            assert vars(State).keys() - {"__slotnames__"} == METHODS.keys()
            assert vars(State)["__setattr__"] is METHODS["__setattr__"]
            assert [dict(vars(cls)) for cls in PATCHED] == BEFORE
    """).assert_clean()


def test_what_cannot_be_watched_is_listed(suite):
    outcome = suite("""
        class Holder:
            registry = {}

            def __init__(self, shared):
                self.shared = shared
                self.own = []

        def test_it(threadguard):
            shared = {}
            holder = threadguard.watch(Holder(shared))
            holder.shared["key"] = 1
            assert shared == {"key": 1}
            assert holder.registry is Holder.registry
            assert threadguard.watch(3) == 3

        def test_bare_container(threadguard):
            original = {"inner": [1]}
            copy = threadguard.watch(original)
            copy["inner"].append(2)
            assert (copy, original) == ({"inner": [1, 2]}, {"inner": [1]})
    """)
    outcome.assert_clean()
    assert sorted(each["reason"] for each in outcome.report["unchecked"]) == [
        "Holder.registry is not watched for races: it belongs to the class",
        "Holder.shared is not watched for races: something else refers to it too",
        "the int is not watched for races: int is a built-in type",
    ]


def test_a_watch_keeps_nothing_alive_and_threads_can_be_watched(suite):
    suite("""
        import weakref

        class Worker(threading.Thread):
            def run(self):
                self.result = 1

        def test_it(threadguard):
            worker = threadguard.watch(Worker())
            worker.start()
            worker.join()
            assert worker.result == 1
            unused = weakref.ref(threadguard.watch(Worker()))
            assert unused() is None
    """).assert_clean()


def test_a_container_is_watched_whichever_thread_reaches_its_parent_first(suite):
    outcome = suite("""
        @pytest.mark.parametrize("attempt", range(40))
        def test_it(threadguard, attempt):
            table = threadguard.watch({})
            table["outer"] = {"inner": [0]}
            def write():
                table["outer"]["inner"][0] = 1
            together(write, write)
    """)
    assert len(outcome.errors) == 40
