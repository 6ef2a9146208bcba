"""`lock-order` reports the cycles that can deadlock, and only once it is named."""

import itertools
import random
from unittest import mock

from harness import XDIST

from pytest_threadguard.checks.lock_order import plugin
from pytest_threadguard.checks.lock_order.levels import Levels, Ranked

SOURCE = """
import contextlib, queue
from threading import Lock, RLock

SHARED = Lock(), Lock()

def take(*locks):
    with contextlib.ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)

def forward(first, second):
    with first:
        with second:  # forward
            pass

def backward(first, second):
    with second:
        with first:  # backward
            pass

def in_turn(*calls):
    for function, *arguments in calls:
        together(lambda: function(*arguments))

@pytest.fixture
def pair():
    return Lock(), RLock()

def test_bug_opposite_orders():
    for _ in range(3):
        pair = Lock(), RLock()
        in_turn((forward, *pair), (backward, *pair))

def test_bug_three_threads(pair):
    first, second, third = *pair, threading.Condition()
    in_turn((forward, first, second), (forward, second, third), (forward, third, first))

def test_bug_waiting_under_an_inner_lock():
    condition, lock = threading.Condition(), Lock()
    def wait():
        with condition, lock:
            condition.wait(0)
    in_turn((forward, condition, lock), (wait,))

def test_bug_locks_that_died_while_held_hide_nothing(pair):
    def abandon_many_between(first, second):
        with first:
            for _ in range(20):
                Lock().acquire()
            with second:
                pass
    in_turn((abandon_many_between, *pair), (backward, *pair))

def test_bug_a_semaphore_with_room_is_no_guard(pair):
    gate = threading.Semaphore(2)
    in_turn((take, gate, *pair), (take, gate, *pair[::-1]))

@pytest.mark.xdist_group("shared")
def test_one_order_of_shared_locks():
    in_turn((forward, *SHARED))

@pytest.mark.xdist_group("shared")
def test_bug_completes_the_cycle():
    in_turn((backward, *SHARED))

@pytest.mark.xdist_group("shared")
def test_the_same_cycle_again():
    in_turn((backward, *SHARED), (forward, *SHARED))

@pytest.mark.parametrize("make", [Lock, RLock, threading.Semaphore, threading.BoundedSemaphore])
def test_common_guard(pair, make):
    gate = make()
    in_turn((take, gate, *pair), (take, gate, *pair[::-1]))

class Readers:
    def __init__(self):
        self.counting, self.writing, self.count = Lock(), Lock(), 0

    def __enter__(self):
        with self.counting:
            self.count += 1
            if self.count == 1:
                self.writing.acquire()

    def __exit__(self, *error):
        with self.counting:
            self.count -= 1
            if self.count == 0:
                self.writing.release()

def test_readers_and_a_writer():
    lock = Readers()
    in_turn((take, lock), (take, lock.writing), (take, lock), (take, lock, Lock()))

def test_bug_a_reader_and_a_writer_with_another_lock():
    lock, other = Readers(), Lock()
    in_turn((take, lock, other), (forward, other, lock.writing))

def test_bug_two_wait_under_an_inner_lock():
    condition, lock = threading.Condition(), Lock()
    def wait():
        with condition, lock:
            condition.wait(0)
    in_turn((wait,), (wait,))

def test_a_cycle_that_needs_one_thread_twice(pair):
    third = Lock()
    def alone():
        forward(*pair), backward(*pair), forward(pair[1], third)
    in_turn((alone,), (forward, third, pair[0]))

def test_bug_a_refused_release_frees_nothing(pair):
    def refuse():
        with pytest.raises(RuntimeError):
            pair[1].release()
    with pair[1]:
        together(refuse)
        take(pair[0])
    in_turn((forward, *pair))

def test_one_thread(pair):
    forward(*pair)
    backward(*pair)

@pytest.mark.parametrize("how", [{"blocking": False}, {"timeout": 30}])
def test_cannot_block_for_good(pair, how):
    def back_off():
        with pair[1]:
            assert pair[0].acquire(**how)
            pair[0].release()
    in_turn((forward, *pair), (back_off,))

def test_taken_again(pair):
    in_turn((take, pair[1], pair[0], pair[1]), (take, pair[1], pair[0]))

def test_a_lock_that_is_a_signal():
    signal, lock = Lock(), Lock()
    signal.acquire()
    take(lock)
    together(signal.release)
    in_turn((forward, lock, signal))

def test_the_standard_librarys_own_locks(pair):
    items, event = queue.Queue(), threading.Event()
    def work(number):
        with pair[number % 2]:
            items.put(number)
            event.set()
            logging.warning("%s", items.get())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(12)))
"""


def test_cycles_are_reported_with_both_stacks(suite):
    outcome = suite(SOURCE, "--threadguard-enable=lock-order", *XDIST, "--dist=loadgroup")
    bugs = sorted(case.get("name") for case in outcome.junit if case.get("name").startswith("test_bug"))
    assert outcome.blamed() == [("lock-order", name) for name in bugs]
    assert outcome.failed == set(bugs)
    assert len(bugs) == 9
    assert outcome.report["unchecked"] == []
    (finding,) = (each for each in outcome.errors if each["test"].endswith("opposite_orders"))
    lines = [note["frames"][0]["source"] for note in finding["notes"]]
    assert lines == ["with second:", "with first:  # backward", "with first:", "with second:  # forward"]


def test_it_is_not_loaded_until_named(suite):
    last = "def test_not_loaded():\n    assert not [name for name in sys.modules if 'checks.lock_order' in name]"
    suite(SOURCE + last).assert_clean()


def test_locks_in_one_order_need_no_search():
    levels, pairs = Levels(), list(itertools.combinations([Ranked() for _ in range(30)], 2))
    random.Random(0).shuffle(pairs)
    assert not any(levels.add(*pair) for pair in pairs)


def test_every_order_on_a_cycle_is_searched():
    dice = random.Random(0)
    for _ in range(100):
        levels, reaches = Levels(), {lock: {lock} for lock in (Ranked() for _ in range(7))}
        for _ in range(14):
            first, second = dice.sample(list(reaches), 2)
            assert levels.add(first, second) or first not in reaches[second]
            for reached in reaches.values():
                if first in reached:
                    reached |= reaches[second]


def test_on_a_python_that_is_not_tested_it_says_so_and_patches_nothing(monkeypatch):
    monkeypatch.setattr(plugin, "why_untested", lambda: "it is too new")
    monkeypatch.setattr(plugin, "OrderWatch", None)
    run = mock.Mock()
    plugin.LockOrder(mock.Mock(stash={plugin.RUN: run}))
    run.queue.cannot_check.assert_called_once_with("the order of locks is not checked: it is too new")
