"""Timers that end early, runs that never end, the standard library's code and first use."""

import re

from harness import ASYNCIO

LIBRARY = """
import asyncio, contextlib, copy, threading, time

class Ticker:
    def __init__(self, tick, interval=0.5):
        self.stopping, self.tick, self.interval = threading.Event(), tick, interval
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self):
        while not self.stopping.wait(self.interval):
            self.tick()

    def stop(self):
        self.stopping.set()
        self.thread.join()

class Display:
    def __init__(self):
        self.lock = threading.Lock()
        self.ticker = Ticker(self.refresh)

    def refresh(self):
        with self.lock:
            pass

    def close(self, fixed):
        with contextlib.nullcontext() if fixed else self.lock:
            self.ticker.stop()

def look_up(sessions, fixed):
    if fixed:
        return sessions.get("ann")
    if "ann" in sessions:
        return sessions["ann"]

async def query(idle, fixed):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.5):
            connection = idle.pop()
            try:
                await asyncio.sleep(0.001)
            except BaseException:
                idle.append(connection)
                raise
            if not fixed:
                await asyncio.sleep(0)
            idle.append(connection)

async def flush(written):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.9):
            await asyncio.sleep(0.001)
            written.append(1)
            await asyncio.sleep(0.001)

class Batcher:
    def __init__(self):
        self.lock, self.items, self.batches = threading.Lock(), [], []

    def add(self, item):
        with self.lock:
            self.items.append(item)

    def flush(self):
        with self.lock:
            if self.items:
                self.batches.append(self.items)
                self.items = []

class Rules:
    lock, bug, fix = threading.Lock(), None, None

    @classmethod
    def get(cls, fixed, guard):
        with guard:
            if fixed:
                if cls.fix is None:
                    cls.fix = {"ready": True}
                return cls.fix["ready"]
            if cls.bug is None:
                cls.bug = {}
                cls.bug["ready"] = True
            return cls.bug["ready"]

def snapshot(settings):
    return copy.deepcopy(settings)
"""

BUGS = """
import contextlib, library

pytestmark = [
    pytest.mark.explore_schedules(count=30), pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fix"])
]

@pytest.fixture
def safe(fixed, request, runs={}):
    # The normal run never meets the bug by chance.
    return runs.setdefault(request.node.name, request) is request or fixed

@pytest.fixture
def guard(safe):
    return threading.Lock() if safe else contextlib.nullcontext()

def test_timer_between_check_and_read(safe):
    sessions = {"ann": 1}
    timer = threading.Timer(0.05, sessions.clear)
    timer.start()
    library.look_up(sessions, safe)
    timer.join()

def test_deadlock_with_a_tick(safe):
    library.Display().close(safe)

async def test_cancelled_at_one_await(safe):
    idle = ["connection"]
    await library.query(idle, safe)
    assert idle == ["connection"]

async def test_cancelled_by_a_scope_that_raises_nothing(safe):
    import anyio
    idle = ["connection"]
    with anyio.move_on_after(0.5):
        await asyncio.sleep(0.001)
        connection = idle.pop()
        if not safe:
            await asyncio.sleep(0.001)
        idle.append(connection)
    assert idle == ["connection"]

def test_deadlock_beside_a_ticker_and_io(guard):
    import socket
    ticker, (left, right) = library.Ticker(int, 0.01), socket.socketpair()
    reader = threading.Thread(target=left.recv, args=[1])
    reader.start()
    def work(first, second):
        with guard, first, second:
            pass
    locks = threading.Lock(), threading.Lock()
    try:
        together(lambda: work(*locks), lambda: work(*locks[::-1]))
    finally:
        right.close()
        reader.join()
        left.close()
        ticker.stop()

def test_deadlock_that_polls(guard):
    state = {"value": 0}
    def bump():
        with guard:
            seen = state["value"]
            state["value"] = seen + 1
    together(bump, bump)
    while state["value"] < 2:
        time.sleep(0)

async def test_deadlock_beside_a_timer_at_infinity(safe):
    timer, idle = asyncio.get_running_loop().call_later(float("inf"), int), ["connection"]
    await library.query(idle, safe)
    if not idle:
        await asyncio.Event().wait()
    timer.cancel()

def test_in_deepcopy(guard):
    settings = {"first": 1, "second": 2}
    def read():
        with guard:
            library.snapshot(settings)
    def write():
        with guard:
            settings["third"] = 3
    together(read, write)

def test_first_use(fixed, guard):
    together(*[lambda: library.Rules.get(fixed, guard)] * 2)
"""

INNOCENT = """
import concurrent.futures, library, queue

pytestmark = pytest.mark.explore_schedules(count=20)

@pytest.fixture
def short(request, runs={}):
    # On a loaded machine the normal run would miss a short timeout.
    return 30 if runs.setdefault(request.node.name, request) is request else 0.2

def test_guards_of_the_tests_own_thread(short):
    event, items, done = threading.Event(), queue.Queue(), []
    def work():
        event.set()
        items.put(1)
        done.append(1)
        return 42
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        assert event.wait(short)
        assert items.get(timeout=short) == 1
        assert job.result(short) == 42

def test_guards_of_other_threads(short):
    items, got = queue.Queue(), []
    thread = threading.Thread(target=lambda: got.extend(items.get(timeout=short) for _ in range(2)))
    thread.start()
    items.put(1)
    items.put(2)
    thread.join(short)
    assert got == [1, 2]

def test_a_pause_for_a_worker(short):
    busy = []
    def work():
        busy.append(1)
        busy.pop()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join() if short == 30 else time.sleep(short)
    assert not busy
    thread.join()

def test_faster_than_a_timer(short):
    fired = []
    timer = threading.Timer(short, fired.append, [1])
    timer.start()
    timer.cancel()
    timer.join()
    assert not fired

def test_between_two_ticks(short):
    batcher = library.Batcher()
    ticker = library.Ticker(batcher.flush, short)
    batcher.add(1)
    batcher.add(2)
    ticker.stop()
    batcher.flush()
    assert batcher.batches == [[1, 2]]

async def test_guards_of_tasks(short):
    async def work():
        await asyncio.sleep(0.001)
        return await asyncio.to_thread(lambda: 42)
    assert await asyncio.wait_for(work(), short) == 42
    done, pending = await asyncio.wait([asyncio.create_task(work())], timeout=short)
    assert not pending
    try:
        async with asyncio.timeout(short):
            await work()
    except TimeoutError:
        pytest.fail("too slow")

async def test_a_deadline_that_the_library_swallows(short):
    written = []
    await library.flush(written)
    assert written or short == 30

async def test_a_margin_beside_a_deadline_that_may_pass(short):
    done = []
    async def work():
        await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
        done.append(1)
    tasks = [asyncio.create_task(each) for each in (work(), library.query(["connection"], True))]
    await (tasks[0] if short == 30 else asyncio.sleep(short))
    assert done
    await asyncio.gather(*tasks)

async def test_a_narrow_margin(short):
    task = asyncio.create_task(asyncio.sleep(0.05))
    await asyncio.sleep(0)
    if short == 30:
        await task
    await asyncio.sleep(0.055)
    assert task.done()

CLIENT = None

def test_first_use_is_put_back():
    def connect():
        global CLIENT
        with library.Rules.lock:
            CLIENT = CLIENT or object()
    together(connect, connect)
    KEPT.append(CLIENT)

@pytest.mark.explore_schedules(severity="off")
def test_the_normal_runs_singleton_stays():
    assert CLIENT is KEPT[0]
"""


def test_each_bug_is_found_and_told(suite):
    suite.file("library.py", LIBRARY)
    outcome = suite(BUGS, *ASYNCIO, grace="30")
    bugs = {case.get("name") for case in outcome.junit if case.get("name").endswith("[bug]")}
    assert len(bugs) == 9
    assert outcome.blamed() == sorted(("deadlock" if "deadlock" in name else "interleaving", name) for name in bugs)
    assert outcome.failed == bugs
    assert outcome.report["unchecked"] == []
    for sentence in (
        r"MainThread read `sessions` at library.py:\d+, Thread-\d+ changed it|A timer ran out while MainThread was",
        r"The timer set at library.py:\d+ ran out while MainThread was at library.py",
        r"The deadline set at library.py:\d+ cancelled Task.* at library.py:\d+, and then the test fails",
        r"was iterating at copy.py:\d+ when .* changed `settings`",
        r"read `bug` at library.py:\d+ before .* changed it at",
        "the test never ends, though other schedules end at once",
    ):
        assert re.search(sentence, outcome.text), sentence


def test_a_test_that_counts_on_being_in_time_is_not_blamed(suite):
    suite.file("library.py", LIBRARY)
    outcome = suite(INNOCENT, *ASYNCIO, grace="30")
    outcome.assert_clean()
    assert outcome.report["unchecked"] == []
