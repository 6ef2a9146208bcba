"""Note where the other threads were at each fork. A lock that one of them held stays taken in the child for ever."""

from collections import deque
from typing import Any, NamedTuple

from ...introspection.tracebacks import outwards_from
from ...recorder.code_info import CodeInfo
from ...run import Run
from ...runtime import cpython
from ...runtime.real import Real

_LATEST_KEPT = 64
"""A pool forks one child for each core."""


class ThreadAtFork(NamedTuple):
    name: str
    note: Any
    """This is the recorder's note of its start, if there is one."""
    stack: list[tuple[CodeInfo, int]]


class ForkNotes:
    def __init__(self, run: Run) -> None:
        self._recorder, self._stacks = run.ownership.recorder, run.stacks
        self._forks: deque[tuple[int, list[ThreadAtFork]]] = deque(maxlen=_LATEST_KEPT)

    def take(self) -> None:
        frames, noted = cpython.current_frames(), []
        del frames[Real.get_ident()]
        for ident, thread in cpython.running_threads().copy().items():
            stack = [(self._stacks.of(frame), frame.f_lasti) for frame in outwards_from(frames.get(ident))]
            if stack:
                noted.append(ThreadAtFork(cpython.thread_name(thread), self._recorder.running_thread(ident), stack))
        self._forks.append((self._recorder.next_serial(), noted))

    def threads_beside(self, serial: int) -> list[ThreadAtFork]:
        """Return the threads of the fork that is nearest to the note of a child's start."""
        return min(self._forks.copy(), key=lambda fork: abs(fork[0] - serial), default=(0, []))[1]
