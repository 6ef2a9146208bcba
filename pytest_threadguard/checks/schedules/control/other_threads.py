"""Tell whether the threads that the test did not start have anything to do with it."""

import signal
import threading
from collections.abc import Container, Iterator
from types import FrameType

from ....introspection.stacks import Stacks
from ....runtime import cpython
from ....runtime.cpython_waits import POOL_WORKER
from ....runtime.identity import IdentityMap
from ....runtime.known_code import TOOLS
from ....runtime.names import dotted_name
from ....runtime.real import Real

_TOOLS = tuple(TOOLS)
_OURS = ""


class OtherThreads:
    def __init__(self, stacks: Stacks) -> None:
        self.involved: str | None = None
        """This names a thread that shares a lock or queue with the test's own. Any thread may set it."""
        self._stacks = stacks
        self._users: IdentityMap[str] = IdentityMap()

    def note_use(self, subject: object, by_own_thread: bool) -> None:
        user = _OURS if by_own_thread else _current_name()
        first = self._users.get(subject)
        if first is None:
            self._users.add(subject, user)
        elif (first == _OURS) != by_own_thread:
            self.involved = self.involved or first or user

    def alive(self, own_threads: Container[int]) -> Iterator[tuple[int, threading.Thread]]:
        for ident, thread in cpython.running_threads().copy().items():
            if ident not in own_threads and not cpython.is_foreign(thread) and not _is_a_tool(thread):
                yield ident, thread

    def restless(self, own_threads: Container[int], running_user_code: bool = False) -> str | None:
        """Return the name of a thread that may act without being woken."""
        threads = list(self.alive(own_threads))
        frames = cpython.current_frames() if threads else {}
        for ident, thread in threads:
            frame = frames.get(ident)
            if frame is None or self._is_asleep(frame):
                continue
            if not running_user_code or any(info.user for info, _ in self._stacks.capture(frame)):
                return cpython.thread_name(thread)
        return None

    def _is_asleep(self, frame: FrameType) -> bool:
        while self._stacks.of(frame).hidden and frame.f_back is not None:
            frame = frame.f_back
        name = self._stacks.of(frame).dotted
        if name == "threading.Condition.wait":
            return cpython.frame_values(frame, ("timeout",))[0] is None
        return name == POOL_WORKER


def native_code_may_act() -> bool:
    """Return whether an alarm is set, or a thread exists that Python does not know of."""
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0]:
        handler = signal.getsignal(signal.SIGALRM)
        if not dotted_name(handler).startswith(_TOOLS):
            return True
    try:
        return len(Real.listdir("/proc/self/task")) > len(cpython.current_frames())
    except OSError:
        return False


def _current_name() -> str:
    thread = cpython.running_threads().get(threading.get_ident())
    return "unnamed" if thread is None else cpython.thread_name(thread) or "unnamed"


def _is_a_tool(thread: threading.Thread) -> bool:
    return dotted_name(cpython.target_and_arguments(thread)[0] or type(thread)).startswith(_TOOLS)
