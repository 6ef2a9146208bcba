"""A thread that calls a function at intervals, unseen by `threading` and so by the user's tests."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import cpython
from .raw_locks import Gate, Mutex
from .real import Real
from .signal_calls import signals_blocked
from .thread_clocks import ThreadClocks

_PATIENCE = 10.0
"""A tick may be explaining a hang, which takes seconds in a large process."""
_EXIT_PATIENCE = 1.0
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"


class Ticker:
    """Any thread may start or stop it. Its locks are raw ones, which neither our checks nor a suite's patches see."""

    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        self.is_running = False
        self._tick = tick
        self._interval = interval
        self._changing = Mutex()
        self._retired = False
        self._alarm: Gate | None = None
        """The thread sleeps at this gate, and ends once the gate is replaced."""
        self._clocks: ThreadClocks | None = None

    def start(self) -> None:
        """Start the thread, which ticks at once. This never waits, since it may run on the user's loop."""
        if not self._changing.acquire(blocking=False):
            return
        try:
            if not self.is_running and not self._retired:
                self._alarm, self._begun, self._ended = gates = Gate(), Gate(), Gate()
                with signals_blocked():
                    Real.start_thread(self._run, gates)
                    self.is_running = True
        finally:
            self._changing.release()

    def await_start(self) -> None:
        self._begun.wait()

    def set_interval(self, interval: float) -> None:
        """The next tick comes a whole new interval from now."""
        with self._changing:
            self._interval = interval
            if self._alarm is not None:
                self._alarm.open()

    def stop(self, for_good: bool) -> None:
        with self._changing:
            self._retired = self._retired or for_good
            alarm, self._alarm = self._alarm, None
            if alarm is None or not self.is_running:
                return
            self.is_running = False
            alarm.open()
            self._ended.wait(_PATIENCE)
            # The system lists it a moment longer, and os.fork() warns of any thread that is listed.
            deadline = Real.monotonic() + _EXIT_PATIENCE
            while self._clocks and self._clocks.is_known_to_exist() and Real.monotonic() < deadline:
                Real.sleep(0.0001)

    def disown(self) -> None:
        """Call this in a forked child, which has neither the thread nor whoever held our lock."""
        self._changing = Mutex()
        self.is_running, self._retired = False, True

    def _run(self, alarm: Gate, begun: Gate, ended: Gate) -> None:
        try:
            begun.open()
            self._clocks = ThreadClocks()
            self._tick()  # a call that holds the GIL may have kept us from starting until now
            while self._alarm is alarm:
                if not alarm.wait(self._interval):
                    self._tick()
        finally:
            ended.open()


def excuse_in_fork_warning() -> None:
    """Call this after a fork, before a ticker starts again. Some releases of 3.13 and 3.14 count threads only then."""
    if (3, 13) <= sys.version_info < (3, 15):
        filters: Any = warnings.filters
        filters[:] = [each for each in filters if getattr(each[1], "pattern", None) != _FORK_WARNING]
        if len(cpython.current_frames()) == 1:
            warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
