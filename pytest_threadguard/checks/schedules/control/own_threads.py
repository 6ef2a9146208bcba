"""Describe the threads of one run of a test, and tell when one is stuck where the scheduler cannot see."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....introspection.stacks import Stacks
from ....model.findings import Note
from ....runtime import cpython
from ....runtime.identity import IdentityMap
from ....runtime.raw_locks import Gate
from ....runtime.thread_clocks import is_asleep
from ...sync.held_locks import Holding
from .switch_points import SwitchPoint, checksum

_LOOKS_AT_A_SLEEPER = 3
"""A thread that waits for the GIL is asleep too, but seldom at several looks in a row."""
_BLIND_PATIENCE, _BUSY_PATIENCE, _WAKING_PATIENCE = 0.02, 0.5, 2.0


class Unwind(SystemExit):
    """Ends a thread of a run that was given up. threading lets a SystemExit pass in silence."""


@dataclass(slots=True)
class Wait:
    what: str
    is_over: Callable[[], bool]
    lock: object = None
    """This is set in a wait for a lock that a thread holds."""
    is_external: bool = False
    """Something outside the process may end it."""
    details: Callable[[], Sequence[Note]] = tuple
    deadline: float | None = None
    thread: "OwnThread | None" = None
    """This is set in a wait for a thread's end."""


class OwnThread:
    """This is a thread that the test started, or the one that runs the test."""

    def __init__(self, name: str, parent: "OwnThread | None") -> None:
        self.name = name
        self.parent = parent
        self.path: str = "" if parent is None else f"{parent.path}.{parent.children}"
        self.key = checksum(self.path) & 0xFFFF
        self.actor = self.key
        """This differs for each job of a pool, whichever worker runs it."""
        self.has_new_job = False
        self.held: list[Holding[OwnThread]] = []
        self.children: int = 0
        self.objects_made = 0
        self.ident = self.native_id = 0
        self.gate = Gate()
        self.wait: Wait | None = None
        self.ended = False
        self.inside = False
        """The thread is in our own code, where a finalizer or signal handler must not come back in."""
        self.is_starting = False
        """The thread is inside Thread.start, as the parent or the child."""
        self.is_new = parent is not None
        self.is_waking = False
        """The thread has its turn, and is waiting for the operating system."""
        self.is_doomed = False
        self.was_unwound = False
        self.visits: dict[int, int] = {}
        self.last_visit: int | None = None
        """This is an index into the run's visits, or None if what the thread touches now is not recorded."""
        self.point: SwitchPoint | None = None
        self.changes: dict[SwitchPoint, str] = {}
        """These lines changed something in this turn. The value is who ran each."""
        self.task_name: Callable[[], str | None] | None = None

    def doer(self) -> str:
        """Return the name of the task that it runs, or else its own. Only the thread itself may ask."""
        return (self.task_name and self.task_name()) or self.name

    def is_blocked(self) -> bool:
        """Return whether it waits with no timeout, and nothing has yet ended that wait."""
        return (wait := self.wait) is not None and wait.deadline is None and not wait.is_over()

    def is_idle(self) -> bool:
        return (wait := self.wait) is not None and wait.what == "a job"

    def bind(self) -> None:
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()


class TaskNames:
    """Numbers the tasks of a run that share a name, which would otherwise be taken for one."""

    def __init__(self) -> None:
        self._names: IdentityMap[str] = IdentityMap()
        self._times_given: Counter[str] = Counter()

    def of(self, task: object, name: str) -> str:
        if (known := self._names.get(task)) is not None:
            return known
        self._times_given[name] += 1
        number = self._times_given[name]
        return self._names.add(task, name if number == 1 else f"{name} #{number}").value


def is_librarys_daemon(own_thread: OwnThread, stacks: Stacks) -> bool:
    thread = cpython.running_threads().get(own_thread.ident)
    stack = [info for info, _ in stacks.capture(cpython.current_frames().get(own_thread.ident)) if not info.hidden]
    is_installed = any(not info.standard for info in stack)
    return bool(thread and cpython.is_daemon(thread)) and is_installed and not any(info.user for info in stack)


class StuckThreads:
    def __init__(self) -> None:
        self._sleepy_looks = 0

    def is_stuck(self, own_thread: OwnThread, idle: float) -> bool:
        """A thread that merely gets no CPU keeps its turn, or schedules would not repeat on a busy machine."""
        # A thread whose target is written in C reaches no switch point to end its start.
        is_starting = own_thread.is_starting and not (
            own_thread.is_new and own_thread.ident in cpython.running_threads()
        )
        if not idle or own_thread.is_waking or own_thread.inside or is_starting:
            self._sleepy_looks = 0
            return own_thread.is_waking and not own_thread.inside and own_thread.ident != 0 and idle > _WAKING_PATIENCE
        asleep = is_asleep(own_thread.native_id)
        if asleep is None:
            return idle > _BLIND_PATIENCE
        self._sleepy_looks = self._sleepy_looks + 1 if asleep else 0
        return self._sleepy_looks >= _LOOKS_AT_A_SLEEPER or idle > _BUSY_PATIENCE
