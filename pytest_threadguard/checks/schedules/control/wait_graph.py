"""Who waits for whom, among threads whose locks are instrumented."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ....introspection.stacks import RawFrame, Stacks
from ....model.findings import Frame, Note
from ....runtime import cpython

_USER_FRAMES_SHOWN = 2
_WAITS = {
    "threading.Event.wait": "an Event",
    "threading.Semaphore.acquire": "a Semaphore",
    "threading.Barrier.wait": "a Barrier",
    "queue.Queue.get": "an item from a Queue",
    "queue.Queue.put": "room in a Queue",
    "queue.Queue.join": "a Queue's tasks to be done",
    "concurrent.futures._base.Future.result": "a Future",
    "concurrent.futures._base.Future.exception": "a Future",
    "concurrent.futures._base.wait": "futures",
    "concurrent.futures._base.as_completed": "futures",
}


@dataclass(slots=True)
class Wait:
    what: str
    is_over: Callable[[], bool]
    lock: int | None = None
    """Its id, if this is a wait for another thread's lock."""
    is_external: bool = False
    """Something outside the process may end it."""
    details: Callable[[], Sequence[Note]] = tuple
    deadline: float | None = None
    thread: Any = None
    """The Waiter whose end this is a wait for."""


class Waiter(Protocol):
    name: str
    ident: int
    ended: bool
    wait: Wait | None


W = TypeVar("W", bound=Waiter)


class Holding(NamedTuple, Generic[W]):
    lock: object
    holder: W
    taken_at: RawFrame


def lock_cycle(threads: Iterable[W], holdings: Mapping[int, Holding[W]]) -> list[W]:
    """Two or more threads, each waiting with no timeout for the next one to end or to release a lock."""
    for first in threads:
        chain = [first]
        while (wait := chain[-1].wait) and wait.deadline is None:
            holding = holdings.get(wait.lock or 0)
            awaited = holding.holder if holding else wait.thread
            if awaited is first and len(chain) > 1:
                return chain
            if awaited is None or awaited in chain:
                break
            chain.append(awaited)
    return []


def describe_threads(threads: Sequence[W], holdings: Mapping[int, Holding[W]], stacks: Stacks) -> list[Note]:
    """Who holds what, and who waits where."""
    frames = cpython.current_frames()
    notes = []
    for thread in threads:
        stack = stacks.capture(frames.get(thread.ident))
        wait = thread.wait
        if wait is None:
            doing = "is running"
        elif (holding := holdings.get(wait.lock or 0)) is not None:
            holder = "it holds itself" if holding.holder is thread else f"{holding.holder.name} holds"
            doing = f"waits for a lock that {holder}" + (", which has ended" if holding.holder.ended else "")
        else:
            doing = "waits for " + next((_WAITS[s.dotted] for s, _ in reversed(stack) if s.dotted in _WAITS), wait.what)
        notes.append(Note("waits" if wait else "runs", (f"{thread.name} {doing}",), telling(stacks.resolve(stack))))
        notes += wait.details() if wait else ()
    wanted = {thread.wait.lock for thread in threads if thread.wait}
    for key, holding in list(holdings.items()):
        taken_at = stacks.resolve([holding.taken_at])
        if key in wanted or (holding.holder in threads and any(frame.user for frame in taken_at)):
            notes.append(Note("holds", (f"{holding.holder.name} holds the lock that it took at",), taken_at))
    return notes


def telling(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    users = [frame for frame in frames if frame.user]
    return tuple(users[:_USER_FRAMES_SHOWN] or [frame for frame in frames if frame.file != "threading.py"][:1])
