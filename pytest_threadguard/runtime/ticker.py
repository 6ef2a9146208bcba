"""A thread that calls a function at intervals, unseen by `threading` and so by the user's tests."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import cpython
from .raw_locks import original
from .real import Real
from .thread_clocks import Raw, ThreadClocks

_PATIENCE = 10.0
_EXIT_PATIENCE = 1.0
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_ACQUIRE = original(type(Raw.new_lock()), "acquire")
"""A suite may patch the method to forbid blocking on a loop, and a fork on a loop has to wait for this thread."""


class Ticker:
    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        self.is_running = False
        self._tick = tick
        self._interval = interval
        self._changing = Raw.new_lock()
        self._retired = False
        self._clocks: ThreadClocks | None = None

    def start(self) -> None:
        # Never waits: this runs on the user's loop.
        if not self._changing.acquire(blocking=False):
            return
        try:
            if not self.is_running and not self._retired:
                self._carry_on, self._busy = Raw.new_lock(), Raw.new_lock()
                self._carry_on.acquire()
                self._busy.acquire()
                Raw.start_thread(self._run, (self._carry_on, self._busy))
                self.is_running = True
        finally:
            self._changing.release()

    def stop(self, for_good: bool) -> None:
        with self._changing:
            self._retired = self._retired or for_good
            if not self.is_running:
                return
            self.is_running = False
            self._carry_on.release()
            _ACQUIRE(self._busy, timeout=_PATIENCE)
            # The system lists it a moment longer, and os.fork() warns of any thread that is listed.
            deadline = Real.monotonic() + _EXIT_PATIENCE
            while self._clocks and self._clocks.is_known_to_exist() and Real.monotonic() < deadline:
                Real.sleep(0.0001)

    def disown(self) -> None:
        """In a forked child, which has neither the thread nor whoever held our lock."""
        self._changing = Raw.new_lock()
        self.is_running, self._retired = False, True

    def _run(self, carry_on: Any, busy: Any) -> None:
        try:
            self._clocks = ThreadClocks()
            self._tick()  # a call that holds the GIL may have kept us from starting until now
            while not _ACQUIRE(carry_on, timeout=self._interval):
                self._tick()
        finally:
            busy.release()


def excuse_in_fork_warning() -> None:
    """Call this after a fork, before a ticker starts again. Some releases of 3.13 and 3.14 count threads only then."""
    if (3, 13) <= sys.version_info < (3, 15):
        filters: Any = warnings.filters
        filters[:] = [each for each in filters if getattr(each[1], "pattern", None) != _FORK_WARNING]
        if len(cpython.current_frames()) == 1:
            warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
