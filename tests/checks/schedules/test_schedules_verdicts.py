"""What a verdict rests on: the data that was really touched, the first failure, and every schedule that failed."""

import re

from harness import ASYNCIO

SAFE = """
import contextlib

@pytest.fixture
def guard(request, runs={}):
    # The normal run never meets the bug by chance.
    return threading.Lock() if runs.setdefault(request.node.name, request) is request else contextlib.nullcontext()
"""

BUGS = """
import os, queue, selectors, socket, anyio, crashing

pytestmark = pytest.mark.explore_schedules(count=40)

class Till:
    __slots__ = ("__total", "amount")

    def __init__(self):
        self.__total = 0

    def ring(self, order):
        order.amount = 1
        total = self.__total + order.amount
        self.__total = total

    def total(self):
        return self.__total

def twice(guard, work):
    def guarded():
        with guard:
            work()
    together(guarded, guarded)

def test_after_a_call(guard):
    hits = {}
    def add():
        hits["home"] = hits.get("home", 0) + 1
    twice(guard, add)
    assert hits == {"home": 2}

def test_after_the_last_call(guard):
    state = {"sums": [0]}
    def add():
        state["sums"] = [1].__add__(state["sums"])
    twice(guard, add)
    assert len(state["sums"]) == 3

def test_lists_that_share_an_id(guard):
    shared = iter([1, 2, 3, 4])
    def take():
        first = next(shared)
        scratch = []
        scratch.append(len(scratch))
        del scratch
        first += 0
        assert next(shared) == first + 1
    twice(guard, take)

def test_half_done(guard):
    address = {"host": "a", "port": 1}
    def move():
        assert (address["host"], address["port"]) in (("a", 1), ("b", 2))
        address["host"] = "b"
        address["port"] = 2
    twice(guard, move)

def test_handed_on_before_it_is_built(guard):
    listeners = []
    class Listener:
        def __init__(self):
            self.name = "a"
            listeners.append(self)
            self.heard = []
    def work():
        for listener in listeners.copy():
            listener.heard.append(1)
        Listener()
    twice(guard, work)

@pytest.mark.explore_schedules(count=20)
def test_a_hold_lasts_through_io(guard):
    state, has_read, (near, far) = {"n": 0}, threading.Event(), socket.socketpair()
    def slow():
        with guard:
            seen = state["n"]
            has_read.set()
            state["n"] = seen + 1
    def talk():
        has_read.wait()
        for _ in range(5):
            near.send(b"?")
            near.recv(1)
        with guard:
            state["n"] += 1
    def echo():
        with selectors.DefaultSelector() as selector:
            selector.register(far, selectors.EVENT_READ)
            for _ in range(5):
                selector.select()
                far.send(far.recv(1))
    with near, far:
        together(echo, talk, slow)
    assert state["n"] == 2

def test_private_data(guard):
    till = Till()
    twice(guard, lambda: till.ring(Till()))
    assert till.total() == 2

def test_a_file(guard, tmp_path):
    (path := tmp_path / "lease").touch()
    def release():
        for number in range(3):
            number += 1
        if os.path.exists(path):
            os.remove(path)
    twice(guard, release)

@pytest.fixture
def report():
    lines = queue.Queue()
    writer = threading.Thread(target=lambda: lines.get().upper())
    writer.start()
    yield lines.put
    lines.put(None)
    writer.join()

def test_an_after_effect(guard, report):
    till = Till()
    twice(guard, lambda: till.ring(Till()))
    assert till.total() == 2, "the first failure"
    report("done")

@pytest.mark.explore_schedules(include=["crashing"])
def test_raised_in_a_library(guard):
    jobs = [1]
    twice(guard, lambda: crashing.take(jobs))

@pytest.mark.explore_schedules(include=["crashing"])
def test_the_data_of_the_line_that_raised(guard):
    names, things = set(), {}
    twice(guard, lambda: crashing.get(names, things))

async def test_one_of_a_group(guard):
    busy = []
    async def query():
        busy.append(1)
        await asyncio.sleep(0.01)  # cancelled
        busy.pop()
    async def ask():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(query(), 0.5 if isinstance(guard, contextlib.nullcontext) else 30)
        assert not busy, "in the group"
    async with asyncio.TaskGroup() as group:
        group.create_task(ask())

async def test_late_work_drops_what_came_meanwhile(guard):
    state = {"hits": []}
    async def tidy():
        state["hits"] = await asyncio.to_thread(list, state["hits"].copy())
    task = asyncio.create_task(tidy())
    await (asyncio.sleep(0.05) if isinstance(guard, contextlib.nullcontext) else task)
    state["hits"].append(1)
    await asyncio.sleep(0.05)
    await task
    assert state["hits"] == [1]

async def test_a_stalled_loop_loses_an_update(guard):
    state = {"hits": []}
    async def tidy():
        hits = state["hits"].copy()
        await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
        state["hits"] = hits
    task = asyncio.create_task(tidy())
    await (asyncio.sleep(0.2) if isinstance(guard, contextlib.nullcontext) else task)
    state["hits"].append(1)
    await task
    assert state["hits"] == [1]

@pytest.mark.explore_schedules(count=100)
async def test_a_thread_outlasts_a_deadline_and_a_pause(guard):
    state = {"sent": 0}
    def send():
        with guard:
            sent = state["sent"]
            state["sent"] = sent + 1
    job = asyncio.get_running_loop().run_in_executor(None, send)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(job), 0.1)
    await asyncio.sleep(0.05)
    send()
    await job
    assert state["sent"] == 2

async def test_every_cancellation(guard):
    busy = []
    async def fetch():
        with anyio.move_on_after(0.5 if isinstance(guard, contextlib.nullcontext) else 30):
            busy.append(1)
            await anyio.sleep(0.01)
            await anyio.sleep(0.01)
            busy.pop()
    await asyncio.gather(fetch(), fetch())
    assert not busy
"""

SOUND = """
import contextlib, queue, weakref, anyio

pytestmark = pytest.mark.explore_schedules(count=60)

@pytest.fixture
def short(request, runs={}):
    return 30 if runs.setdefault(request.node.name, request) is request else 0.2

def test_late_count_settles(short):
    counts = []
    thread = threading.Thread(target=lambda: counts.append(1))
    thread.start()
    thread.join() if short == 30 else time.sleep(short)
    before = len(counts)
    time.sleep(0.01)
    assert len(counts) == before
    thread.join()

async def test_late_scope_must_not_cancel(short):
    with anyio.move_on_after(short) as scope:
        await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
    assert not scope.cancelled_caught

@pytest.mark.explore_schedules(count=20)
async def test_late_and_errors_of_other_runs_are_dropped(short):
    async def work():
        await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
    def complain():
        assert task.done()
    task = asyncio.create_task(asyncio.wait_for(work(), short))
    handle = asyncio.get_running_loop().call_later(short / 2, complain)
    await task
    handle.cancel()

@pytest.mark.explore_schedules(count=150)
async def test_late_with_a_thread_and_a_guard(short):
    done = []
    job = asyncio.get_running_loop().run_in_executor(None, lambda: done.append(1))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(job), short / 2)
    await asyncio.sleep(0.01)
    async with asyncio.timeout(short):
        await asyncio.sleep(0)
        await job
        await asyncio.sleep(0.001)
    assert done

def test_nothing_shared():
    together(lambda: [1].pop(), lambda: [2].pop())

def test_nothing_shared_by_comprehensions():
    words = ["a", "b"]
    def work(words=words):
        words = [word for word in words]
        return any(word for word in words)
    together(work, work)

def test_nothing_shared_before_it_is_built():
    class Order:
        def __init__(self):
            self.item = "a"
            self.amount = 1
            self.price = 2
    orders = queue.SimpleQueue()
    def bill():
        for _ in range(2):
            order = orders.get()
            total = order.amount
            total *= order.price
            assert order.item
    together(bill, lambda: orders.put(Order()), lambda: orders.put(Order()))

@pytest.mark.explore_schedules(count=12)
@pytest.mark.parametrize("kept_in", ["attribute", "variable"])
def test_a_sleep_that_was_kept_outlasts_a_hold(short, kept_in, sleep=time.sleep):
    clock, answers = threading.Event(), []
    clock.sleep = sleep
    def answer(seconds=0.003):
        if kept_in == "attribute":
            clock.sleep(seconds)
        else:
            sleep(seconds)
        answers.append(1)
    thread = threading.Thread(target=answer)
    thread.start()
    try:
        assert short == 30 or not answers
    finally:
        thread.join()

def test_looking_at_data_changes_nothing():
    class Lazy:
        reads = 0

        @property
        def items(self):
            Lazy.reads += 1
            return []

    count, lock, lazy = 0, threading.Lock(), Lazy()
    def work():
        nonlocal count
        with lock:
            count = int(count) + 1
            lazy.items.append(1)
        local = Lazy()
        local.used = reference = weakref.ref(local)
        del local
        assert reference() is None
    together(work, work)
    assert count == Lazy.reads == 2

@pytest.mark.allow_leak
@pytest.mark.explore_schedules(severity="off")
def test_leaks_a_poller():
    def poll():
        while True:
            time.sleep(0.01)
    threading.Thread(target=poll, daemon=True).start()

def test_beside_an_earlier_leak():
    together(lambda: time.sleep(0.01), lambda: time.sleep(0.02))
"""


CRASHING = """
def take(jobs):
    if jobs:
        jobs.pop()

def get(names, things):
    if "a" in names:
        return things["a"]
    names.add("a")
    things["a"] = 1
"""


def test_findings_name_what_was_really_touched(suite):
    suite.file("pytest.ini", "[pytest]\npythonpath = site-packages\n")
    suite.file("site-packages/crashing.py", CRASHING)
    outcome = suite(SAFE + BUGS, *ASYNCIO, grace="30")
    assert outcome.blamed() == sorted(("interleaving", case.get("name")) for case in outcome.junit)
    notes = {each["test"].split("::")[1]: {note["label"]: note for note in each["notes"]} for each in outcome.errors}
    told = {test: "\n".join(note["schedule"]["lines"]) for test, note in notes.items()}
    assert re.match(r".* read `hits` .* changed it .*is held within this line", told["test_after_a_call"], re.DOTALL)
    assert "`scratch`" not in told["test_lists_that_share_an_id"]
    assert "read `__total`" in told["test_private_data"]
    assert "order.amount = 1" not in told["test_private_data"]
    assert "changed `lease`" in told["test_a_file"]
    assert "read `state`" in told["test_late_work_drops_what_came_meanwhile"]
    assert re.match(r".* read `address` .* when .* had changed it .* but was still at", told["test_half_done"])
    assert "read `things`" in told["test_the_data_of_the_line_that_raised"]
    assert re.search(r"# cancelled +<- is cancelled here", told["test_one_of_a_group"])
    assert "in the group" in notes["test_one_of_a_group"]["failure"]["lines"][0]
    assert "the first failure" in notes["test_an_after_effect"]["failure"]["lines"][0]
    assert notes["test_raised_in_a_library"]["raised"]["frames"][0]["source"] == "jobs.pop()"


def test_an_error_that_gets_the_id_of_an_earlier_one_is_a_new_error(suite):
    source = """
        class Wrong(AssertionError):
            __slots__ = tuple(f"padding{number}" for number in range(45))  # Little else has this size.

        @pytest.mark.explore_schedules(count=24)
        def test_loses_an_update():
            state = {"hits": []}
            async def tidy():
                hits = state["hits"].copy()
                await asyncio.sleep(0.001)
                await asyncio.sleep(0.001)
                state["hits"] = hits
            async def hit():
                await asyncio.sleep(0.5)
                state["hits"].append(1)
            try:
                raise Wrong
            except Wrong:
                pass
            async def main():
                await asyncio.gather(tidy(), hit())
            asyncio.run(main())
            if not state["hits"]:
                raise Wrong
    """
    assert suite(source).blamed() == [("interleaving", "test_loses_an_update")]


def test_only_schedules_that_passed_are_counted_so(suite):
    outcome = suite(SOUND, *ASYNCIO, "-v", grace="30")
    assert outcome.errors == outcome.report["unchecked"] == []
    said = dict(re.findall(r"explored: test_it.py::(\S+): (.*)", outcome.text))
    assert len(said) == 11
    for test, text in said.items():
        assert ("--threadguard-timing" in text) == test.startswith("test_late"), test
        assert text.endswith("no untried conflict is left") or not test.startswith("test_nothing_shared"), test
    assert said["test_nothing_shared"].startswith("24 schedules passed")
    assert "failed from lost time alone" in suite.run(*ASYNCIO, "-k", "test_late_count").text


def test_a_setting_gives_the_flag_the_markers_arguments(suite):
    source = """
        def test_one_line(guard):
            state = {"value": 0}
            def bump():
                with guard:
                    state["value"] += 1
            together(bump, bump)
            assert state["value"] == 2
    """
    suite.file("conftest.py", "import pytest, threading\n" + SAFE)
    suite(source, "--threadguard-explore").assert_clean()
    setting = "threadguard_explore_defaults=granularity=opcode\ninclude=json, pluggy.x\ntime_limit=1m"
    assert suite.run("--threadguard-explore", "-o", setting).blamed() == [("interleaving", "test_one_line")]
    refused = suite.run("--threadguard-explore", "-o", "threadguard_explore_defaults=cuont=3")
    assert "Did you mean 'count'?" in refused.text
