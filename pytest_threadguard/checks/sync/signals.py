"""Name the things that a thread or task can wait for, in the same words for a hang and for a deadlock."""

from typing import NamedTuple


class Signal(NamedTuple):
    what: str
    ended_by: tuple[str, ...]
    """These methods end a wait for it."""
    verb: str


EVENT = Signal("an Event", ("set",), "set it")
CONDITION = Signal("a Condition", ("notify", "notify_all"), "notify it")
SEMAPHORE = Signal("a Semaphore", ("release",), "release it")
BARRIER = Signal("a Barrier", ("wait", "abort"), "reach it")
ITEM = Signal("an item from a queue", ("put", "put_nowait"), "put one")
ROOM = Signal("room in a full queue", ("get", "get_nowait"), "consume it")
DONE = Signal("a queue's items to be done", ("task_done",), "consume it")
FUTURE = Signal("a Future", ("set_result", "set_exception"), "complete it")
SIGNALS = {
    **{f"{module}.Event.wait": EVENT for module in ("threading", "asyncio.locks")},
    **{f"{module}.Condition.wait": CONDITION for module in ("threading", "asyncio.locks")},
    **{f"{module}.Semaphore.acquire": SEMAPHORE for module in ("threading", "asyncio.locks")},
    **{f"{module}.Barrier.wait": BARRIER for module in ("threading", "asyncio.locks")},
    **{f"{module}.Queue.get": ITEM for module in ("queue", "asyncio.queues")},
    **{f"{module}.Queue.put": ROOM for module in ("queue", "asyncio.queues")},
    **{f"{module}.Queue.join": DONE for module in ("queue", "asyncio.queues")},
    **{f"concurrent.futures._base.{name}": FUTURE for name in ("Future.result", "Future.exception")},
    **{f"concurrent.futures._base.{name}": FUTURE for name in ("wait", "as_completed")},
}
"""The key is the function in which the waiter is."""
