"""Each way to synchronise stays silent, and its twin, with the synchronisation misplaced, is a race."""

import re

from harness import ASYNCIO

PATTERNS = """
import collections, contextlib, copy, queue, types
from concurrent import futures
from multiprocessing.pool import ThreadPool
from threading import Lock

MODULE_LOCK = Lock()
pytestmark = pytest.mark.parametrize("safe", [True, False], ids=["safe", "racy"])


class Box:
    class_lock = threading.RLock()

    def __init__(self):
        self.value = 0
        self.items = {}
        self.lock = threading.Lock()
        self.condition = threading.Condition()

    def bump(self, *_):
        self.value += 1


@pytest.fixture
def box(threadguard):
    return threadguard.watch(Box())


def guarded(box, safe, lock):
    def work():
        with lock:
            box.bump()

    together(work, work if safe else box.bump)


def hand_over(box, safe, signal, wait):
    def first():
        steps = [box.bump, signal]
        for step in steps if safe else reversed(steps):
            step()

    together(lambda: (wait(), box.bump()), first)


def poll(condition):
    while not condition():
        time.sleep(0.001)


def test_lock_in_attribute(box, safe):
    guarded(box, safe, box.lock)

def test_lock_in_module(box, safe):
    guarded(box, safe, MODULE_LOCK)

def test_rlock_in_class(box, safe):
    guarded(box, safe, Box.class_lock)

class Latch:
    def __init__(self):
        lock = Lock()
        self.acquire, self.release = lock.acquire, lock.release
    def __enter__(self):
        self.acquire()
    def __exit__(self, *_):
        self.release()

MODULE_LATCH = Latch()

def test_methods_bound_early_in_the_module(box, safe):
    guarded(box, safe, MODULE_LATCH)

def test_methods_bound_early_in_the_object(threadguard, safe):
    box = Box()
    box.latch = Latch()
    guarded(threadguard.watch(box), safe, box.latch)

def test_older_lock_in_closure(threadguard, safe):
    lock = Lock()
    guarded(threadguard.watch(Box()), safe, lock)

def test_two_locks(box, safe):
    def under(lock):
        with lock:
            box.bump()
    lock = Lock()
    together(lambda: under(lock), lambda: under(lock if safe else MODULE_LOCK))

def test_condition_as_lock(box, safe):
    def work():
        box.condition.acquire()
        box.bump()
        box.condition.release()
    together(work, work if safe else box.bump)

def test_condition_wait(box, safe):
    ready = []
    def signal():
        with box.condition:
            ready.append(True)
            box.condition.notify()
    def wait():
        with box.condition:
            box.condition.wait_for(lambda: ready)
    hand_over(box, safe, signal, wait)

def test_lock_as_signal(box, safe):
    lock = Lock()
    lock.acquire()
    hand_over(box, safe, lock.release, lock.acquire)

def test_event_wait(box, safe):
    event = threading.Event()
    hand_over(box, safe, event.set, event.wait)

def test_event_is_set(box, safe):
    event = threading.Event()
    hand_over(box, safe, event.set, lambda: poll(event.is_set))

def test_semaphore_as_lock(box, safe):
    guarded(box, safe, threading.BoundedSemaphore())

def test_semaphore_as_signal(box, safe):
    semaphore = threading.Semaphore(0)
    hand_over(box, safe, semaphore.release, semaphore.acquire)

def test_barrier(box, safe):
    barrier = threading.Barrier(2)
    def work(turn):
        for phase in range(3):
            if phase == turn:
                box.bump()
            barrier.wait()
    together(lambda: work(1), lambda: work(2 if safe else 1))

@pytest.mark.parametrize("kind", ["Queue", "LifoQueue", "PriorityQueue", "SimpleQueue"])
def test_queue(box, safe, kind):
    channel = getattr(queue, kind)()
    hand_over(box, safe, lambda: channel.put(1), channel.get)

def test_queue_with_a_later_put(box, safe):
    channel = queue.Queue()
    def consume():
        for _ in range(2 if safe else 1):
            channel.get()
        box.bump()
    together(lambda: (channel.put("a"), box.bump(), channel.put("b")), consume)

def test_queue_join(box, safe):
    channel = queue.Queue()
    channel.put(1)
    hand_over(box, safe, channel.task_done, channel.join)

def test_bounded_queue(box, safe):
    channel = queue.Queue(1)
    channel.put(1)
    hand_over(box, safe, channel.get, lambda: channel.put(2))

def test_thread_start(box, safe):
    thread = threading.Thread(target=box.bump)
    for step in (box.bump, thread.start) if safe else (thread.start, box.bump):
        step()
    thread.join()

def test_thread_join(box, safe):
    timer = threading.Timer(0, box.bump)
    timer.start()
    for step in (timer.join, box.bump) if safe else (box.bump, timer.join):
        step()

def test_thread_is_alive(box, safe):
    thread = threading.Thread(target=box.bump)
    thread.start()
    if safe:
        poll(lambda: not thread.is_alive())
    box.bump()
    thread.join()

@pytest.mark.parametrize("way", ["result", "done", "wait", "as_completed", "shutdown"])
def test_future(box, safe, way):
    with ThreadPoolExecutor(2) as pool:
        future = pool.submit(box.bump)
        wait = {
            "result": future.result,
            "done": lambda: poll(future.done),
            "wait": lambda: futures.wait([future]),
            "as_completed": lambda: list(futures.as_completed([future])),
            "shutdown": pool.shutdown,
        }[way]
        for step in (wait, box.bump) if safe else (box.bump, wait):
            step()

def test_done_callback(box, safe):
    future = futures.Future()
    future.add_done_callback(box.bump)
    together(lambda: future.set_result(1), *([] if safe else [box.bump]))

def without_learning_of_its_end(future):
    poll(lambda: future._state == "FINISHED")
    return future

def test_callback_on_a_finished_future(box, safe):
    with ThreadPoolExecutor(2) as pool:
        future = without_learning_of_its_end(pool.submit(box.bump))
        future.add_done_callback(lambda _: box.value)
        if safe:
            future.result()
        box.bump()

def test_callback_while_a_tracer_takes_a_lock(box, safe, monkeypatch):
    def traced():
        with Lock():
            return False
    monkeypatch.setattr("pytest_threadguard.checks.races.hand_overs._runs_a_loop", traced)
    test_callback_on_a_finished_future(box, safe)

async def test_awaiting_a_finished_job(box, safe):
    with ThreadPoolExecutor(2) as pool:
        future = without_learning_of_its_end(pool.submit(box.bump))
        if safe:
            await asyncio.wrap_future(future)
        box.bump()

def test_iteration_that_outlasts_its_lock(box, safe):
    box.items["old"] = 1
    turns = []
    def read():
        with box.lock:
            values = iter(box.items.values())
            sum(values if safe else ())
        sum(values)
        turns.append(1)
    def write():
        poll(lambda: turns)
        with box.lock:
            box.items["new"] = 2
    together(read, write)

@pytest.mark.parametrize("read", [copy.deepcopy, list])
def test_move_to_end(threadguard, safe, read):
    recent, lock, turns = threadguard.watch(collections.OrderedDict(a=1, b=2)), Lock(), []
    def use():
        with lock:
            recent.move_to_end("a")
        turns.append(1)
    def look():
        poll(lambda: turns)
        with lock if safe else contextlib.nullcontext():
            read(recent)
    together(use, look)

def test_pool_with_one_worker(box, safe):
    with ThreadPoolExecutor(1 if safe else 2) as pool:
        list(pool.map(box.bump, range(4)))

def test_pool_initializer(box, safe):
    with ThreadPoolExecutor(1, initializer=box.bump) as pool:
        pool.submit(box.bump)
        if not safe:
            box.bump()

def test_multiprocessing_thread_pool(box, safe):
    with ThreadPool(2) as pool:
        result = pool.apply_async(box.bump)
        for step in (result.get, box.bump) if safe else (box.bump, result.get):
            step()
    pool.join()

def test_worker_already_waiting(threadguard, safe):
    channel, box = queue.SimpleQueue(), Box()
    thread = threading.Thread(target=lambda: (channel.get(), box.bump()))
    thread.start()
    threadguard.watch(box)
    for step in (box.bump, lambda: channel.put(1))[:: 1 if safe else -1]:
        step()
    thread.join()

@pytest.mark.parametrize("already", ["inside", "entering"])
def test_lock_taken_before_the_watch(threadguard, safe, already):
    box, started, holds, go = Box(), threading.Event(), threading.Event(), threading.Event()
    lock = box.lock
    def work():
        started.set()
        with lock:
            box.bump()
            holds.set()
            go.wait()
            box.bump()
    thread = threading.Thread(target=work)
    if already == "entering":
        with lock:
            thread.start()
            started.wait()
            threadguard.watch(box).bump()
    else:
        thread.start()
        holds.wait()
        threadguard.watch(box)
    holds.wait()
    go.set()
    with lock if safe else contextlib.nullcontext():
        box.bump()
    thread.join()

async def test_to_thread(box, safe):
    await asyncio.to_thread(box.bump)
    go = threading.Event()
    job = asyncio.get_running_loop().run_in_executor(None, lambda: (go.wait(), box.bump()))
    go.set()
    if not safe:
        box.bump()
    await job
    box.bump()

async def test_call_soon_threadsafe(box, safe):
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    steps = [box.bump, lambda: loop.call_soon_threadsafe(event.set)][:: 1 if safe else -1]
    thread = threading.Thread(target=lambda: [step() for step in steps])
    thread.start()
    await event.wait()
    box.bump()
    thread.join()

def test_own_keys(box, safe):
    together(lambda: box.items.update(a=1), lambda: box.items.update({"b" if safe else "a": 2}))

def test_own_indexes(threadguard, safe):
    results = threadguard.watch([0, 0])
    together(lambda: results.__setitem__(0, 1), lambda: results.__setitem__(-1 if safe else -2, 1))

def test_appends(threadguard, safe):
    results = threadguard.watch([])
    together(lambda: results.append(1), lambda: results.append(2 if safe else len(results)))

def test_setdefault(box, safe):
    def add():
        if safe:
            box.items.setdefault("key", [])
        elif "key" not in box.items:
            box.items["key"] = []
        box.items["key"].append(1)
    together(add, add)
    assert not safe or box.items == {"key": [1, 1]}

@pytest.mark.parametrize("key_of_thread", [threading.get_ident, threading.current_thread])
def test_keys_by_worker_thread(box, safe, key_of_thread):
    def count(_):
        key = key_of_thread() if safe else "all"
        box.items[key] = box.items.get(key, 0) + 1
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count, range(8)))

def test_nested_containers_stored_later(box, safe):
    box.items["outer"] = {"members": {0}}
    members = lambda: box.items["outer"]["members"]
    together(lambda: members().add(1), lambda: members().add(2) if safe else sorted(members()))

def test_view_used_after_the_lock(box, safe):
    def read():
        with box.lock:
            values = list(box.items.values()) if safe else box.items.values()
        done.set()
        with contextlib.suppress(RuntimeError):
            list(values)
    def write():
        done.wait()
        with box.lock:
            box.items["key"] = 1
    done = threading.Event()
    together(read, write)

def test_logging_orders_nothing(box, safe):
    def work():
        logging.warning("before")
        with box.lock if safe else contextlib.nullcontext():
            box.bump()
        logging.warning("after")
    together(work, work)

def test_log_handler(threadguard, safe):
    class Counting(logging.Handler):
        count = 0
        def emit(self, record):
            self.count += 1
    handler = threadguard.watch(Counting())
    log = lambda: (handler.handle if safe else handler.emit)(logging.makeLogRecord({}))
    together(log, log)

def polled(box, reader):
    box.value = ()
    together(reader, lambda: setattr(box, "value", (1,)))

def test_poll_over_several_lines(box, safe):
    def tests():
        while (
            not box.value
        ):
            time.sleep(0.001)  # until there is a value
    def uses():
        while not box.value:
            time.sleep(0.001)
        box.value.count(1)
    polled(box, tests if safe else uses)

def test_poll_in_a_generator(box, safe):
    def tests():
        while not any(each.value for each in [box]):
            time.sleep(0.001)
    def uses():
        turns = [1]
        while turns and turns.pop(): copy.copy(box.value)
    polled(box, tests if safe else uses)

def test_namespace(threadguard, safe):
    space = threadguard.watch(types.SimpleNamespace(value=0))
    space.bump = lambda: setattr(space, "value", 1)
    guarded(space, safe, Lock())
    assert space.value == 1
"""


def test_only_the_racy_twins_are_reported(suite):
    outcome = suite(PATTERNS, *ASYNCIO, grace="30")
    names = {case.get("name") for case in outcome.junit}
    racy = {name for name in names if re.search(r"\bracy\b", name)}
    assert len(racy) == len(names) / 2 >= 40
    assert outcome.failed == racy
    assert {finding["test"].split("::")[-1] for finding in outcome.findings} == racy
    assert {finding["kind"] for finding in outcome.findings} == {"race"}
    assert outcome.report["unchecked"] == []
    assert f"{len(names)} passed" in outcome.text
