"""Keep track of who is listening to the instrumented primitives."""

from collections.abc import Callable
from types import FrameType
from typing import ClassVar, Protocol

from ...runtime import forks
from ...runtime.real import Real

Attempt = Callable[[float], bool]
"""An attempt does a blocking operation for real, and waits at most that many seconds. -1 means for ever."""


class SyncListener:
    """A listener is told what happened, and changes nothing. A subclass overrides what it wants to hear of."""

    def acquired(self, lock: object, frame: FrameType, could_block: bool) -> None: ...
    def releasing(self, lock: object, frame: FrameType, fully: bool) -> None: ...
    def putting(self, queue: object, item: object, frame: FrameType) -> None: ...
    def got(self, queue: object, item: object, frame: FrameType) -> None: ...
    def starting(self, thread: object) -> None: ...
    def began(self, thread: object) -> None: ...
    def saw_end(self, thread: object) -> None: ...


class Controller(Protocol):
    """A controller decides when each operation happens."""

    def acquire(self, lock: object, attempt: Attempt, timeout: float, frame: FrameType) -> bool: ...
    def released(self, lock: object) -> None: ...
    def put(self, queue: object, action: Callable[[], object], frame: FrameType) -> None: ...
    def get(self, queue: object, attempt: Attempt, timeout: float, frame: FrameType) -> bool: ...
    def start(self, thread: object, action: Callable[[], object]) -> None: ...
    def run(self, thread: object, body: Callable[[], object]) -> None: ...
    def join(self, thread: object, attempt: Attempt, timeout: float, frame: FrameType) -> None: ...


class Hooks:
    """These are process-wide, like the patches that read them. Every thread reads them, so they are replaced whole."""

    listeners: tuple[SyncListener, ...] = ()
    controller: Controller | None = None
    forking: ClassVar[dict[int, int]] = {}
    """For each thread that is in the middle of a fork, this has the id of the parent process."""

    @classmethod
    def add(cls, listener: SyncListener) -> None:
        cls.listeners += (listener,)

    @classmethod
    def remove(cls, listener: SyncListener) -> None:
        cls.listeners = tuple(each for each in cls.listeners if each is not listener)


def leave_child_alone() -> None:
    """In a forked child, let go of the checks. One might wait there for a thread that only the parent has.

    The fork hooks that are older than ours run before it and use locks, so the locks call this too.
    """
    if Hooks.forking.get(Real.get_ident()) not in (None, Real.getpid()):
        _in_child()


def _before_fork() -> None:
    Hooks.forking[Real.get_ident()] = Real.getpid()


def _in_parent() -> None:
    Hooks.forking.pop(Real.get_ident(), None)


def _in_child() -> None:
    Hooks.listeners, Hooks.controller = (), None
    Hooks.forking.clear()


LEAVE_CHILD_ALONE = forks.ForkListener(_before_fork, _in_parent, _in_child)
