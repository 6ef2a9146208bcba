"""Kinds of bug that exploring finds, each beside its fix."""

import re

from harness import ASYNCIO

HELPERS = """
import contextlib, queue, socket, types
from threading import Lock
from time import sleep
from unittest import mock

VARIANTS = pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fix"])
pytestmark = [pytest.mark.explore_schedules(count=50, time_limit=300), VARIANTS]
MODULE_LOCKS = Lock(), threading.RLock()
RUNS = {}


@pytest.fixture
def state():
    return types.SimpleNamespace(value=0)


@pytest.fixture
def guard(fixed, request):
    # The normal run takes the lock either way, so that it never meets the bug by chance.
    is_first = RUNS.setdefault(request.node.name, request) is request
    kind = asyncio.Lock if "asyncio" in request.node.keywords else Lock
    return kind() if fixed or is_first else contextlib.nullcontext()


def bump(state, guard):
    with guard:
        seen = state.value
        state.value = seen + 1
"""

THREADS = """
def test_among_irrelevant_work(state, guard):
    def work():
        for number in range(500):
            number += 1
        bump(state, guard)
    together(work, work)
    assert state.value == 2

def test_behind_long_sleeps(state, guard, request):
    seconds = 3600 if RUNS.setdefault(request.node.nodeid, state) is not state else 0
    def work():
        began = time.monotonic()
        sleep(seconds)
        assert time.monotonic() - began >= seconds
        bump(state, guard)
    together(work, work)
    assert state.value == 2

@pytest.mark.explore_schedules(granularity="opcode")
def test_within_one_line(state, guard):
    def work():
        with guard:
            state.value += 1
    together(work, work)
    assert state.value == 2

@pytest.mark.explore_schedules(include=["counting"])
def test_in_an_included_package(state, guard):
    import counting
    together(*[lambda: counting.bump(state, guard)] * 2)
    assert state.value == 2

def test_in_the_tests_own_thread(state, guard):
    def reset():
        with guard:
            state.value = 10
    thread = threading.Thread(target=reset)
    thread.start()
    bump(state, guard)
    thread.join()
    assert state.value >= 10

@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as executor:
        yield executor

def test_on_a_fixtures_pool(state, guard, pool):
    list(pool.map(bump, [state] * 3, [guard] * 3))
    assert state.value == 3

def test_threads_kept_in_a_set(state, guard):
    threads = {threading.Thread(target=lambda: bump(state, guard)), threading.Thread(target=bump, args=(state, guard))}
    threads |= {threading.Thread(target=int) for _ in range(3)}
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert state.value == 2

def test_thread_raises(guard):
    jobs = [1]
    def work():
        with guard:
            if jobs:
                jobs.pop()
    together(work, work)

def test_beside_a_spin_loop(state, guard):
    def spin():
        while not state.value:
            pass
    together(spin, lambda: bump(state, guard), lambda: bump(state, guard))
    assert state.value == 2

def test_beside_real_io(state, guard):
    left, right = socket.socketpair()
    with left, right:
        together(lambda: (left.recv(1), bump(state, guard)), lambda: (right.send(b"x"), bump(state, guard)),
                 lambda: bump(state, guard))
    assert state.value == 3

def test_watched_race_that_a_lock_hides(threadguard, fixed):
    class Box:
        value = 0
    box, lock, unrelated = threadguard.watch(Box()), Lock(), Lock()
    def work():
        with unrelated:
            pass
        with lock if fixed else contextlib.nullcontext():
            box.value = 1
        with unrelated:
            pass
    together(work, work)

def test_deadlock_on_module_locks(guard):
    def work(first, second):
        with guard:
            first.acquire()
            second.acquire()
            second.release()
            first.release()
    together(lambda: work(*MODULE_LOCKS), lambda: work(*reversed(MODULE_LOCKS)))

def test_deadlock_behind_a_timed_join(guard):
    def work(first, second):
        with guard, first, second:
            pass
    locks = [Lock(), Lock()]
    threads = [threading.Thread(target=work, args=order) for order in (locks, locks[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)

def test_deadlock_by_lost_wake_up(state, guard):
    condition = threading.Condition()
    def wait():
        with contextlib.nullcontext() if isinstance(guard, contextlib.nullcontext) else condition:
            if not state.value:
                with condition:
                    condition.wait()
    def wake():
        with condition:
            state.value = 1
            condition.notify()
    together(wait, wake)
"""

TASKS = """
async def update(state, guard, pause):
    async with guard:
        seen = state.value
        await pause()
        state.value = seen + 1

async def after(pause, work):
    await pause()
    await work()

async def test_timers_that_nearly_tie(state, guard):
    second = lambda: update(state, guard, mock.AsyncMock())
    await asyncio.gather(update(state, guard, lambda: asyncio.sleep(0.01)), after(lambda: asyncio.sleep(0.012), second))
    assert state.value == 2

async def test_a_stalled_loop(state, guard):
    async def twice():
        await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
    second = lambda: update(state, guard, mock.AsyncMock())
    await asyncio.gather(update(state, guard, twice), after(lambda: asyncio.sleep(0.025), second))
    assert state.value == 2

async def test_other_threads(state, guard):
    second = lambda: update(state, guard, mock.AsyncMock())
    elsewhere = lambda: asyncio.to_thread(lambda: None)
    await asyncio.gather(update(state, guard, elsewhere), after(elsewhere, second))
    assert state.value == 2

@pytest.mark.explore_schedules(count=50, reorder_tasks=sys.platform == "win32")  # where I/O is not made late
async def test_io(state, guard):
    loop, pairs = asyncio.get_running_loop(), [socket.socketpair() for _ in range(2)]
    def receive(number):
        pairs[number][0].setblocking(False)
        return lambda: loop.sock_recv(pairs[number][0], 1)
    async def send():
        for _, end in pairs:
            end.send(b"x")
    second = lambda: update(state, guard, mock.AsyncMock())
    try:
        await asyncio.gather(update(state, guard, receive(0)), after(receive(1), second), send())
    finally:
        for end in (*pairs[0], *pairs[1]):
            end.close()
    assert state.value == 2

@pytest.mark.explore_schedules(reorder_tasks=True)
async def test_a_mock_stands_for_io(state, guard):
    await asyncio.gather(*(update(state, guard, mock.AsyncMock()) for _ in range(2)))
    assert state.value == 2

@pytest.mark.explore_schedules(reorder_tasks=True)
async def test_deadlock_of_tasks(guard):
    async def work(turns, first, second):
        for _ in range(turns):
            await asyncio.sleep(0)
        async with guard, first:
            await asyncio.sleep(0)
            async with second:
                pass
    locks = asyncio.Lock(), asyncio.Lock()
    await asyncio.gather(work(0, *locks), work(4, *reversed(locks)))
"""


def assert_finds_each_bug(outcome):
    names = {case.get("name") for case in outcome.junit}
    kinds = {"test_deadlock": "deadlock", "test_watched": "race"}
    bugs = [name for name in names if name.endswith("[bug]")]
    assert len(bugs) == len(names) / 2 > 0
    assert outcome.blamed() == sorted(
        (kinds.get(re.match("test_[a-z]*", name)[0], "interleaving"), name) for name in bugs
    )
    assert outcome.failed == set(bugs)
    assert outcome.findings == outcome.errors
    assert outcome.report["unchecked"] == []
    assert f"{len(names)} passed" in outcome.text


def test_bugs_in_threads(suite):
    suite.file("pytest.ini", "[pytest]\npythonpath = site-packages\n")
    suite.file(
        "site-packages/counting.py",
        """
        def bump(state, guard):
            with guard:
                seen = state.value
                state.value = seen + 1
        """,
    )
    outcome = suite(HELPERS + THREADS, grace="30")
    assert_finds_each_bug(outcome)
    assert "raises IndexError: pop from empty list" in outcome.text
    assert "waits for a Condition to be notified" in outcome.text


def test_bugs_in_tasks(suite):
    outcome = suite(HELPERS + TASKS, *ASYNCIO, grace="30")
    assert_finds_each_bug(outcome)
    assert "async with second:" in outcome.text
