"""Each kind of wait is followed to its root.

A comment `# says: TEXT` asks for that text in the test's finding, and `# root` for that line.
"""

import re
import sys
import textwrap

import pytest
from harness import ASYNCIO, HAS_LOOP_SCOPE, PRELUDE

HELPERS = """
import contextlib, queue
from concurrent.futures import Future


def start(function, *args, name="worker"):
    thread = threading.Thread(target=function, args=args, name=name, daemon=True)
    thread.start()
    return thread


def hold(lock, taken):
    with lock:
        taken.set()
        NEVER.wait()


def held_by_a_thread(lock):
    taken = threading.Event()
    start(hold, lock, taken, name="holder")
    taken.wait()
    return lock
"""
THREADS = """
def test_cycle():  # says: thread 'one' and thread 'two' wait for each other
    both = threading.Barrier(2)
    def take(first, second):
        with first:
            both.wait()
            with second:  # root
                pass
    a, b = threading.Lock(), threading.RLock()
    one, _ = start(take, a, b, name="one"), start(take, b, a, name="two")
    one.join()

def test_second_lock_of_a_with():  # says: the lock that thread 'holder' took at
    mine, theirs = threading.Lock(), held_by_a_thread(threading.Lock())
    with mine, theirs:
        assert mine  # pytest rewrites this to a call of locals()

def test_own_lock():  # says: the test waits for itself
    class Cache:
        __slots__ = ("__locks",)
        def __init__(self):
            self.__locks = {"key": threading.Lock()}
        def get(self, key):
            with self.__locks[key]:
                self.fill(key)
        def fill(self, key):
            self.__locks[key].acquire()  # root
    Cache().get("key")

def test_holder_has_ended():  # says: a lock that thread 'quitter' still held when it ended
    lock = threading.RLock()
    KEPT.append(start(lock.acquire, name="quitter"))
    KEPT[-1].join()
    with lock:
        pass

def test_task_done_is_skipped():  # says: thread 'worker' skipped
    def work(jobs):
        while True:
            if jobs.get():
                jobs.task_done()
    jobs = queue.Queue()
    start(work, jobs)
    jobs.put(None)
    jobs.join()

def test_lock_never_released():  # says: no live thread or task is seen to hold
    lock = threading.Lock()
    def forget():
        lock.acquire()  # root
    start(forget).join()
    with lock:
        pass

def test_bare_acquire():  # says: the lock that thread 'worker' took at
    lock, taken = threading.Lock(), threading.Event()
    def work():
        lock.acquire()  # root
        taken.set()
        NEVER.wait()
        lock.release()
    start(work)
    taken.wait()
    lock.acquire()

@pytest.fixture
def locked():
    lock = threading.Lock()
    with lock:
        yield lock

def test_fixture_holds_the_lock(locked):  # says: generator 'locked' holds a lock across its yield
    with locked:
        pass

def test_lock_of_a_condition():  # says: the lock that thread 'holder' took at
    condition = held_by_a_thread(threading.Condition())
    with condition:
        pass

def test_condition_and_event():  # says: waits for a Condition; thread 'worker' would notify it at
    changed, go = threading.Condition(), threading.Event()
    def work():
        go.wait()  # root
        with changed:
            changed.notify()
    start(work)
    with changed:
        changed.wait_for(lambda: False)

def test_consumer_has_ended():  # says: thread 'consumer', started at
    jobs = queue.Queue()
    jobs.put(1)
    consumer = start(jobs.get, name="consumer")
    consumer.join()
    jobs.join()

def test_semaphore():  # says: thread 'holder'
    with held_by_a_thread(threading.Semaphore()):
        pass

def test_sleeper():  # says: thread 'worker' sleeps, and may be polling
    start(lambda: time.sleep(600)).join()

def test_loop_runs_for_ever():  # says: nothing has stopped the loop of thread 'worker'
    start(asyncio.new_event_loop().run_forever).join()

def test_queued_behind_another_job():  # says: a job that is queued behind that of thread
    stop, pool = threading.Event(), ThreadPoolExecutor(1)
    pool.submit(stop.wait)
    try:
        pool.submit(int).result()
    finally:
        stop.set()

def test_simple_queue():  # says: waits for an item from a queue, and no live thread or task is seen to put one
    inbox = queue.SimpleQueue()
    inbox.get()

def test_pool_waits_for_itself():  # says: a pool waits for itself
    pool = ThreadPoolExecutor(1)
    def outer():
        KEPT.append(pool.submit(int))
        return KEPT[-1].result()  # root
    try:
        pool.submit(outer).result()
    finally:
        pool.shutdown(cancel_futures=True)

LOCK = threading.Lock()

def test_leaks_a_holder():
    held_by_a_thread(LOCK)

def test_meets_the_leak():  # says: which test_it.py::test_leaks_a_holder left running
    with LOCK:
        pass

INBOX = queue.Queue()

def test_leaks_a_consumer():
    def consume():
        while True:
            INBOX.get()
    start(consume, name="consumer")

def test_item_is_taken():  # says: left by test_it.py::test_leaks_a_consumer
    INBOX.put(1)
    while not INBOX.empty():
        time.sleep(0.001)
    INBOX.get()

def test_knowing_an_event_makes_no_cycle():  # says: s: thread 'holder' waits for an Event, and nobody is seen
    lock, go, taken = threading.Lock(), threading.Event(), threading.Event()
    def work():
        with lock:
            taken.set()
            go.wait()
    holder = start(work, name="holder")
    taken.wait()
    start(lambda unused: lock.acquire(), go)
    holder.join()

def test_reply_through_a_wrapper():  # says: thread 'worker' uses the same Reply
    class Reply:
        def __init__(self):
            self.box = queue.Queue()
        def get(self):
            return self.box.get()
    class Request:
        def __init__(self):
            self.reply = Reply()
    def serve(request):
        NEVER.wait()  # root
    request = Request()
    start(serve, request)
    request.reply.get()

def test_unknown_wait():  # says: the chain cannot be followed from here
    import select, socket
    with socket.create_server(("127.0.0.1", 0)) as server:
        select.select([server], [], [])  # root

def test_properties_are_not_run():  # says: the chain cannot be followed from here
    class Lazy:
        reads = 0
        @property
        def lock(self):
            Lazy.reads += 1
            assert Lazy.reads == 1
            return LOCK
    lazy = Lazy()
    with lazy.lock:
        pass
"""
TASKS = """
# Before 1.1, pytest-asyncio drops these tasks unfinished, and Python 3.11 fails if one is collected inside ast.parse.
import gc; gc.disable()

async def wait_for_ever():
    await asyncio.Event().wait()

async def test_gather_and_wait_for():  # says: task 'stuck' waits for an Event
    async def stuck():
        await asyncio.Event().wait()  # root
    await asyncio.gather(asyncio.sleep(0), asyncio.wait_for(asyncio.shield(stuck()), 100))

async def test_task_group_and_lock():  # says: wait for each other
    lock = asyncio.Lock()
    async def child():
        async with lock:  # root
            pass
    async with lock, asyncio.TaskGroup() as group:
        group.create_task(child())

async def test_to_thread():  # says: waits for thread 'asyncio_0'
    release = threading.Event()
    def call():
        release.wait()  # root
    try:
        await asyncio.to_thread(call)
    finally:
        release.set()

async def test_swallowed_cancellation():  # says: task 'stubborn' goes on after its cancellation
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)
        await asyncio.sleep(100)  # root
    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])

def test_loop_in_a_thread():  # says: holds up its loop
    loop = asyncio.new_event_loop()
    async def blocks():
        NEVER.wait()  # root
    start(loop.run_forever)
    asyncio.run_coroutine_threadsafe(blocks(), loop).result()

def test_asyncio_run():  # says: waits for an item from a queue
    async def main():
        await asyncio.Queue().get()  # root
    asyncio.run(main())
"""
PROCESSES = """
@pytest.fixture
def child():
    children = []
    def launch(*command):
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return children[-1]
    yield launch
    for each in children:
        each.kill()
        each.stdin.close()
        each.wait()

def test_grandchild(child):  # says: process 'cat - --token=***' keeps a pipe open
    launcher = child("sh", "-c", "exec 3<&0; POSIXLY_CORRECT=1 cat - --token=hunter2 <&3 &")
    launcher.wait()
    launcher.stdout.read()

def test_full_pipe(child):  # says: a child's pipe is full
    child("yes").wait()

def test_waitpid(child):  # says: process 'cat' goes on
    import os
    pid = child("cat").pid
    os.waitpid(pid, 0)

def test_wait_for_a_child(child):  # says: process 'cat' goes on
    child("cat").wait()

def test_lines_of_a_child(child):  # says: process 'cat' keeps a pipe open
    pipes = [child("cat").stdout]
    for line in pipes[0]:
        pass

def test_communicate_with_a_grandchild(child):  # says: reads the output of a child that has exited
    keeper = child("cat")
    pipes = {"stdin": keeper.stdout, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    subprocess.Popen("exec 3<&0; cat <&3 &", shell=True, **pipes).communicate()

@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_under_a_lock(request):  # says: a child was forked while thread 'holder'
    import multiprocessing
    lock = held_by_a_thread(threading.Lock())
    forked = multiprocessing.get_context("fork").Process(target=lock.acquire)
    forked.start()
    request.addfinalizer(forked.kill)
    forked.join()
"""


def scenarios(source):
    """Each test's name, what it says, and its root's line in the file."""
    found = {}
    for number, line in enumerate((PRELUDE + source).splitlines(), 1):
        if match := re.search(r"def (test_\w+).*# says: (.*)", line):
            wanted = found[match[1]] = [match[2]]
        elif line.endswith("# root"):
            wanted.append(f"test_it.py:{number}")
    return found


def run_scenarios(suite, source, wanted, limit):
    """Return whom the runs blame, and the failure of each test. The tests that only leak are part of every run."""
    helpers, blamed, failures = set(re.findall(r"def (test_\w+)", source)) - set(scenarios(source)), [], {}
    while left := [name for name in wanted if name not in failures]:
        names = [name for name in re.findall(r"def (test_\w+)", source) if name in left or name in helpers]
        outcome = suite.run(
            *(f"test_it.py::{name}" for name in names), *ASYNCIO, f"--threadguard-timeout={limit}", level="info"
        )
        blamed += [each for each in outcome.blamed() if HAS_LOOP_SCOPE or each != ("hang", "session")]
        failures |= {case.get("name"): "".join(case.itertext()) for case in outcome.junit}
        assert left[0] in failures
        if sys.platform != "win32":  # where a wait for a lock cannot be interrupted, and ends the run
            # An old pytest-asyncio leaves a stuck job to hold up the exit, which the limit then cuts short.
            assert outcome.report["complete"] or not HAS_LOOP_SCOPE
            assert outcome.report["unchecked"] == []
    return blamed, failures


@pytest.mark.parametrize("source", [THREADS, TASKS, PROCESSES], ids=["threads", "tasks", "processes"])
def test_waits_are_followed(suite, source):
    if source is PROCESSES and sys.platform != "linux":
        pytest.skip("pipes are traced through /proc")
    source = textwrap.dedent(HELPERS + source)
    suite.write(source)
    unsaid = scenarios(source)
    for limit in (0.4, 4):  # on a loaded machine the short one may come before a test has reached its wait
        blamed, failures = run_scenarios(suite, source, unsaid, limit)
        assert sorted(blamed) == sorted(("hang", name) for name in unsaid)
        unsaid = {name: texts for name, texts in unsaid.items() if not all(text in failures[name] for text in texts)}
    assert unsaid == {}


def test_a_long_chain_among_bystanders_is_short(suite):
    source = """
        def last():
            threading.Event().wait()

        def test_it():
            for _ in range(30):
                leak("bystander")
            thread = start(last, name="last")
            for _ in range(30):
                thread = start(lambda other: other.join(), thread)
            thread.join()
    """
    for limit in (1, 15):  # on a loaded machine the threads take longer than the short one to start
        outcome = suite(HELPERS + textwrap.dedent(source), f"--threadguard-timeout={limit}", level="info")
        (hang,) = outcome.errors
        if "thread 'last'" in hang["message"]:
            break
    assert "thread 'last' waits for an Event" in hang["message"]
    rows = {note["label"]: note["lines"] for note in hang["notes"]}
    assert (rows["..."], rows["others"]) == (["24 more steps"], ["30 threads, not on this chain"])
    assert len(hang["notes"]) == 10
