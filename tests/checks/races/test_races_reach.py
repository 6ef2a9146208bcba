"""What `watch` follows, and the flags that it leaves alone. Each test is a bug beside its fix."""

import json

from pytest_threadguard.checks.races.module_globals import _uses_in

SHOP = """
import contextlib, sys, threading
from queue import Queue

hits, table, stopping = 0, {}, False
LOCK = threading.Lock()

def guard(safe):
    return LOCK if safe else contextlib.nullcontext()

def count(safe):
    global hits
    with guard(safe):
        hits += 1

def store(safe):
    with guard(safe):
        table["key"] = 1

def watch_and_count(watch, safe):
    global hits
    watch(sys.modules[__name__])
    (thread := threading.Thread(target=count, args=[safe])).start()
    with guard(safe):
        hits += 1
    thread.join()

def stop():
    global stopping
    stopping = True

def poll():
    while True:
        if stopping:
            break

class Registry:
    total = 0
    names = {}

    @classmethod
    def add(cls, safe):
        with guard(safe):
            cls.total += 1

    def name(self, safe):
        with guard(safe):
            self.names["key"] = 1

class Stats:
    def __init__(self):
        self.sales = 0

    def sell(self, safe):
        with guard(safe):
            self.sales += 1

class Till:
    def __init__(self):
        self.stats, self.by_day = Stats(), {"monday": [Stats()]}
        self.done, self.result, self.client, self.state = False, None, None, "open"
"""

TESTS = """
import shop, types
pytestmark = pytest.mark.parametrize("safe", [False, True], ids=["bug", "fix"])

def twice(function, *arguments):
    together(*[lambda: function(*arguments)] * 2)

@pytest.fixture
def till(threadguard):
    return threadguard.watch(shop.Till())

def test_inner_object(till, safe):
    twice(till.stats.sell, safe)

def test_inner_object_in_containers(till, safe):
    twice(till.by_day["monday"][0].sell, safe)

def test_inner_object_stored_later(till, safe):
    till.stats = shop.Stats()
    twice(till.stats.sell, safe)

def test_class_attribute(threadguard, safe):
    for _ in range(100):  # the interpreter has specialised it
        shop.Registry.add(safe)
    assert threadguard.watch(shop.Registry) is shop.Registry
    twice(shop.Registry.add, safe)

def test_class_container(threadguard, safe):
    threadguard.watch(shop.Registry)
    twice(shop.Registry().name, safe)

def test_global(threadguard, safe):
    threadguard.watch(shop)
    twice(shop.count, safe)

def test_global_in_the_function_that_watches(threadguard, safe):
    shop.watch_and_count(threadguard.watch, safe)

def test_global_container(threadguard, safe):
    threadguard.watch(shop)
    twice(shop.store, safe)

def test_global_from_outside(threadguard, safe):
    threadguard.watch(shop)
    together(shop.poll, shop.stop, lambda: shop.count(True), lambda: safe or setattr(shop, "hits", 0))

def test_class_of_a_module(threadguard, safe):
    threadguard.watch(shop)
    assert type(shop.Queue) is type
    twice(shop.Registry.add, safe)

def test_flag_hands_over_what_came_before(till, safe):
    def produce():
        for name in ("result", "done") if safe else ("done", "result"):
            setattr(till, name, True if name == "done" else 42)
    def consume():
        while not till.done:
            time.sleep(0.001)
        return till.result
    together(consume, produce)

def test_flag_that_each_may_set(till, safe):
    def start():
        if not till.done:
            till.done = True
    together(start, (lambda: till.done) if safe else start)

def test_polled_state(till, safe):
    def poll():
        while till.state == "open":
            time.sleep(0.001)
    together(poll, lambda: setattr(till, "state", "closed"), lambda: safe or till.state.upper())

def test_tested_level(till, safe):
    def test():
        if till.state == "open":
            return True
    def test_and_use():
        if till.state == "open":
            return till.state
    together(test if safe else test_and_use, lambda: setattr(till, "state", "closed"))

def test_checked_again_under_the_lock(till, safe):
    def connect():
        if till.client is None:
            with shop.LOCK:
                if not safe or till.client is None:
                    till.client = object()
    twice(connect)

def test_all_is_put_back(safe):
    assert (type(shop), type(shop.Registry)) == (types.ModuleType, type)
    assert type(shop.table) is type(shop.Registry.names) is dict
    assert "__setattr__" not in vars(shop.Stats)
    assert "threadguard" not in repr([sys.gettrace(), threading.gettrace()])
"""

RACES = {
    "inner_object": "shop.Stats.sales",
    "inner_object_in_containers": "shop.Stats.sales",
    "inner_object_stored_later": "shop.Stats.sales",
    "class_attribute": "shop.Registry.total",
    "class_container": "shop.Registry.names",
    "global": "shop.hits",
    "global_in_the_function_that_watches": "shop.hits",
    "global_container": "shop.table",
    "global_from_outside": "shop.hits",
    "class_of_a_module": "shop.Registry.total",
    "flag_hands_over_what_came_before": "shop.Till.result",
    "flag_that_each_may_set": "shop.Till.done",
    "polled_state": "shop.Till.state",
    "tested_level": "shop.Till.state",
    "checked_again_under_the_lock": "shop.Till.client",
}


def test_each_race_is_found_beside_coverage_and_no_fix_is_blamed(suite):
    suite.file("shop.py", SHOP)
    outcome = suite(TESTS, "-p", "pytest_cov", "--cov=shop", "--cov-report=json")
    found = sorted((each["test"].split("::")[-1], each["target"]) for each in outcome.findings)
    assert found == sorted((f"test_{name}[bug]", target) for name, target in RACES.items())
    assert outcome.failed == {test for test, _ in found}
    assert outcome.report["unchecked"] == []
    assert json.loads((suite.path / "coverage.json").read_text())["files"]["shop.py"]["missing_lines"] == []


def test_a_global_with_a_long_argument_is_known_at_its_prefix_too():
    function = eval(f"lambda: ({', '.join(f'name{number}' for number in range(200))})")
    names = [use.name for use in _uses_in(function.__code__).values()]
    assert (names.count("name0"), names.count("name199")) == (1, 2)
