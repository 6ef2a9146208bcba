"""trio's tasks and deadlines are varied."""

import re
import sys

import pytest

SOURCE = """
import trio

pytestmark = [
    pytest.mark.explore_schedules(count=30), pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fix"])
]

@pytest.fixture
def safe(fixed, request, runs={}):
    return runs.setdefault(request.node.name, request) is request or fixed

async def both(*functions):
    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(function)

def test_order_of_ready_tasks(safe):
    order = []
    async def first():
        order.append(1)
    async def second():
        order.append(2)
    trio.run(both, first, second)
    assert (sorted(order) if safe else order) == [1, 2]

def test_update_lost_under_hypothesis(safe, monkeypatch):
    # Importing Hypothesis sets this.
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    state, turns = {"sum": 0}, [2, 3 + safe]
    async def add():
        for _ in range(turns.pop()):
            await trio.lowlevel.checkpoint()
        total = state["sum"]
        await trio.lowlevel.checkpoint()
        state["sum"] = total + 1
    trio.run(both, add, add)
    assert state["sum"] == 2

def test_worker_threads(safe):
    hits, lock = {}, threading.Lock()
    def add():
        with lock if safe else threading.Lock():
            hits["home"] = hits.get("home", 0) + 1
    trio.run(both, *[lambda: trio.to_thread.run_sync(add)] * 2)
    assert hits == {"home": 2}

def test_cancelled_at_an_await(safe):
    idle = [1, 2]
    async def query():
        with trio.move_on_after(0.5):
            connection = idle.pop()
            with trio.CancelScope(shield=safe):
                await trio.sleep(0.01)
            idle.append(connection)
    trio.run(both, query, query)
    assert len(idle) == 2

def test_deadlock_behind_a_long_sleep(safe):
    async def main():
        order = []
        async def start():
            order.append(1)
        async def wait():
            if not order and not safe:
                await trio.sleep(3600)
                await trio.Event().wait()
        await both(start, wait)
    trio.run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="trio is varied on Linux only")
def test_each_bug_is_found(suite):
    outcome = suite(SOURCE, grace="30")
    assert outcome.blamed() == [
        ("deadlock", "test_deadlock_behind_a_long_sleep[bug]"),
        ("interleaving", "test_cancelled_at_an_await[bug]"),
        ("interleaving", "test_order_of_ready_tasks[bug]"),
        ("interleaving", "test_update_lost_under_hypothesis[bug]"),
        ("interleaving", "test_worker_threads[bug]"),
    ]
    assert re.search(r"task add( #2)? read `state` at \S+ task add( #2)? changed it", outcome.text)
    assert outcome.report["unchecked"] == []
