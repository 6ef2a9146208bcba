"""Tell who waits for whom among the threads of a run."""

from collections.abc import Iterable, Sequence

from ....introspection.stacks import Stacks
from ....model.findings import Frame, Note
from ....runtime import cpython
from ...sync.held_locks import HeldLocks
from ...sync.signals import CONDITION, SIGNALS
from .own_threads import OwnThread

_USER_FRAMES_SHOWN = 2


def lock_cycle(threads: Iterable[OwnThread], holdings: HeldLocks[OwnThread]) -> list[OwnThread]:
    """Find two or more threads, each waiting with no timeout for the next one to end or to release a lock."""
    for first in threads:
        chain = [first]
        while (wait := chain[-1].wait) and wait.deadline is None:
            awaited = holdings.holder_of(wait.lock) or wait.thread
            if awaited is first and len(chain) > 1:
                return chain
            if awaited is None or awaited in chain:
                break
            chain.append(awaited)
    return []


def describe_threads(threads: Sequence[OwnThread], holdings: HeldLocks[OwnThread], stacks: Stacks) -> list[Note]:
    """Say where each thread waits, and which locks it holds."""
    frames = cpython.current_frames()
    notes = []
    for thread in threads:
        stack = stacks.capture(frames.get(thread.ident))
        wait = thread.wait
        if wait is None:
            doing = "is running"
        elif (holder := holdings.holder_of(wait.lock)) is not None:
            whose = "it holds itself" if holder is thread else f"{holder.name} holds"
            doing = f"waits for a lock that {whose}" + (", which has ended" if holder.ended else "")
        else:
            # Of a bare Condition, `wait` says more: whether it is for the notification or for the lock.
            signals = (SIGNALS.get(info.dotted, CONDITION) for info, _ in reversed(stack))
            doing = "waits for " + next((each.what for each in signals if each is not CONDITION), wait.what)
        notes.append(Note("waits" if wait else "runs", (f"{thread.name} {doing}",), telling(stacks.resolve(stack))))
        notes += wait.details() if wait else ()
    wanted = {id(wait.lock) for thread in threads if (wait := thread.wait)}
    for lock, holding in holdings.all():
        taken_at = stacks.resolve([holding.taken_at])
        if id(lock) in wanted or (holding.holder in threads and any(frame.user for frame in taken_at)):
            notes.append(Note("holds", (f"{holding.holder.name} holds the lock that it took at",), taken_at))
    return notes


def telling(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Choose the few frames that are worth showing."""
    users = [frame for frame in frames if frame.user]
    return tuple(users[:_USER_FRAMES_SHOWN] or [frame for frame in frames if frame.file != "threading.py"][:1])
