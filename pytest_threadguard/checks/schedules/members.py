"""The threads of one run of a test, what they wait for, and what they hold."""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core import cpython
from ...core.findings import Frame, Note
from ...core.stacks import RawFrame, Sites
from ..sync.plain import Gate
from .places import Place, checksum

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


class Unwind(SystemExit):
    """Ends a thread of a run that was given up. threading lets a SystemExit pass in silence."""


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


class Member:
    """A thread that the test started, or the one that runs the test."""

    def __init__(self, name: str, parent: "Member | None") -> None:
        self.name = name
        self.parent = parent
        self.path: str = "" if parent is None else f"{parent.path}.{parent.children}"
        self.key = checksum(self.path) & 0xFFFF
        self.children: int = 0
        self.objects_made = 0
        self.ident = self.native_id = 0
        self.gate = Gate()
        self.wait: Wait | None = None
        self.ended = False
        self.inside = False
        """In our own code, where a finalizer or signal handler must not come back in."""
        self.is_starting = False
        """Within Thread.start, as the parent or the child."""
        self.is_new = parent is not None
        self.is_waking = False
        """Has its turn, and is waiting for the operating system."""
        self.is_doomed = False
        self.was_unwound = False
        self.visits: dict[int, int] = {}
        self.place: Place | None = None
        self.changes: dict[Place, str] = {}
        """The lines that changed something in this turn, and who ran them."""
        self.task_name: Callable[[], str | None] | None = None

    def is_blocked(self) -> bool:
        """With no timeout, and nothing yet that ends its wait."""
        return (wait := self.wait) is not None and wait.deadline is None and not wait.is_over()

    def bind(self) -> None:
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()


class Holding(NamedTuple):
    lock: object
    holder: Member
    taken_at: RawFrame


class Deadlock(NamedTuple):
    is_cycle: bool
    notes: Sequence[Note]


def lock_cycle(members: Iterable[Member], holdings: Mapping[int, Holding]) -> list[Member]:
    """Two or more threads, each waiting with no timeout for a lock that the next one holds."""
    for first in members:
        chain = [first]
        while (wait := chain[-1].wait) and wait.deadline is None and (holding := holdings.get(wait.lock or 0)):
            if holding.holder is first and len(chain) > 1:
                return chain
            if holding.holder in chain:
                break
            chain.append(holding.holder)
    return []


def is_librarys_daemon(member: Member, sites: Sites) -> bool:
    thread = cpython.running_threads().get(member.ident)
    stack = [site for site, _ in sites.capture(cpython.current_frames().get(member.ident)) if not site.hidden]
    is_installed = any(site.module.partition(".")[0] not in sys.stdlib_module_names for site in stack)
    return bool(thread and cpython.is_daemon(thread)) and is_installed and not any(site.user for site in stack)


def describe_threads(members: Sequence[Member], holdings: Mapping[int, Holding], sites: Sites) -> list[Note]:
    """Who holds what, and who waits where."""
    frames = cpython.current_frames()
    notes = []
    for member in members:
        stack = sites.capture(frames.get(member.ident))
        wait = member.wait
        if wait is None:
            doing = "is running"
        elif (holding := holdings.get(wait.lock or 0)) is not None:
            holder = "it holds itself" if holding.holder is member else f"{holding.holder.name} holds"
            doing = f"waits for a lock that {holder}" + (", which has ended" if holding.holder.ended else "")
        else:
            doing = "waits for " + next((_WAITS[s.dotted] for s, _ in reversed(stack) if s.dotted in _WAITS), wait.what)
        notes.append(Note("waits" if wait else "runs", (f"{member.name} {doing}",), telling(sites.resolve(stack))))
        notes += wait.details() if wait else ()
    wanted = {member.wait.lock for member in members if member.wait}
    for key, holding in list(holdings.items()):
        taken_at = sites.resolve([holding.taken_at])
        if key in wanted or (holding.holder in members and any(frame.user for frame in taken_at)):
            notes.append(Note("holds", (f"{holding.holder.name} holds the lock that it took at",), taken_at))
    return notes


def telling(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    users = [frame for frame in frames if frame.user]
    return tuple(users[:_USER_FRAMES_SHOWN] or [frame for frame in frames if frame.file != "threading.py"][:1])
