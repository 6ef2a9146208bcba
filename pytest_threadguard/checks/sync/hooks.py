"""Keep track of who is listening to the instrumented primitives."""

from collections.abc import Callable
from types import FrameType
from typing import Protocol

from ...runtime import forks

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

    @classmethod
    def add(cls, listener: SyncListener) -> None:
        cls.listeners += (listener,)

    @classmethod
    def remove(cls, listener: SyncListener) -> None:
        cls.listeners = tuple(each for each in cls.listeners if each is not listener)


def _leave_child_alone() -> None:
    Hooks.listeners, Hooks.controller = (), None


LEAVE_CHILD_ALONE = forks.ForkListener(after_in_child=_leave_child_alone)
