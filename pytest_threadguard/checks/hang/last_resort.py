"""End a run whose main thread cannot run Python code. Both ways use faulthandler, whose handlers are in C."""

import contextlib
import datetime
import faulthandler
import os
import signal
from typing import Any, NoReturn

from ...runtime import forks
from ...runtime.countdown import CAN_COUNT_DOWN, Countdown, native_handler
from ...runtime.real import Real
from ...runtime.signal_calls import Signals
from ...shutdown.forced_exit import SYSTEM, exit_now

_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3
"""Programs take real-time signals from the lower end, and valgrind and qemu take the last."""
_LEAST_DELAY, _MOST_DELAY = 2.5, 4.5
"""The watchdog gets at least the first to act. Between the two, many short tests share one timer."""


class _Unmocked:
    """Class attributes are out of reach of the user's mocks."""

    dump, dump_later = faulthandler.dump_traceback, faulthandler.dump_traceback_later
    cancel_dump = faulthandler.cancel_dump_traceback_later
    register: Any = getattr(faulthandler, "register", None)
    unregister: Any = getattr(faulthandler, "unregister", None)
    pipe, write = os.pipe, os.write
    set_blocking: Any = getattr(os, "set_blocking", None)


class ExitTimer:
    """Dumps the stacks and exits with status 1 a little after a limit, unless Python code postpones it."""

    def __init__(self, descriptor: int, shares_faulthandler: bool) -> None:
        self._descriptor = descriptor
        self._shares_faulthandler = shares_faulthandler
        self._fires_at = 0.0
        self._ident = Real.get_ident()
        self._countdowns: list[Countdown] = []
        """There is at most one. Of two threads that cancel it, only one can pop it."""

    def _may_use_faulthandlers_timer(self) -> bool:
        """In a fork, it would wait for ever for the thread of the timer that pytest had set in the parent."""
        return not self._shares_faulthandler or Real.getpid() == forks.FIRST_PID

    def follow(self, limit_at: float) -> None:
        """Keep the timer a little after `limit_at`.

        Setting it starts a thread, so we leave it while it is near enough.
        """
        if not _LEAST_DELAY <= self._fires_at - limit_at <= _MOST_DELAY + 0.01:
            self._fires_at = limit_at + _MOST_DELAY
            seconds = min(max(self._fires_at - Real.monotonic(), _LEAST_DELAY), 2_000_000)  # Windows takes no more
            if CAN_COUNT_DOWN:
                self._stop_countdown()
                _Unmocked.register(_DUMP_SIGNAL, self._descriptor)
                self._countdowns.append(Countdown(seconds, self._ident, _DUMP_SIGNAL))
            elif self._may_use_faulthandlers_timer():
                _Unmocked.dump_later(seconds, file=self._descriptor, exit=True)

    def _stop_countdown(self) -> None:
        with contextlib.suppress(IndexError):
            self._countdowns.pop().cancel()
            _Unmocked.unregister(_DUMP_SIGNAL)

    def spare_seconds(self, limit_at: float) -> float:
        """Return by how much that limit may move on before the timer has to."""
        return self._fires_at - limit_at - _LEAST_DELAY

    def cancel(self) -> None:
        self._stop_countdown()
        if self._fires_at and not CAN_COUNT_DOWN:
            self.cancel_faulthandlers()
        self._fires_at = 0.0

    def cancel_faulthandlers(self) -> None:
        if self._may_use_faulthandlers_timer():
            _Unmocked.cancel_dump()

    def forget(self) -> None:
        """Somebody else has set or cancelled faulthandler's timer."""
        if not CAN_COUNT_DOWN:
            self._fires_at = 0.0

    def dump_now(self, after_seconds: float) -> None:
        _Unmocked.write(self._descriptor, f"Timeout ({datetime.timedelta(seconds=after_seconds)})!\n".encode())
        _Unmocked.dump(self._descriptor)


class SigtermTrap:
    """Turns SIGTERM into bytes on a pipe, for the watchdog to find.

    A Python handler would not run during a long C call, and tests would see it. This one yields to any other.
    """

    def __init__(self) -> None:
        self.was_set = False
        self._handler = 0
        """This is the address of faulthandler's, while the trap is set."""
        self._pipe: tuple[int, int] | None = None
        if _Unmocked.register:
            self._pipe = _Unmocked.pipe()
            for end in self._pipe:
                _Unmocked.set_blocking(end, False)

    def set(self) -> None:
        if self._pipe and not native_handler(Signals.TERM):
            _Unmocked.unregister(Signals.TERM)  # a test that restored the default has replaced ours
            _Unmocked.register(Signals.TERM, self._pipe[1], all_threads=False)
            self._handler, self.was_set = native_handler(Signals.TERM), True

    def unset(self) -> None:
        """This puts the default back, so it leaves alone a handler that has replaced ours since."""
        if self._handler and native_handler(Signals.TERM) in (self._handler, 0):
            self._handler = 0
            _Unmocked.unregister(Signals.TERM)

    def has_caught(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._pipe and Real.read(self._pipe[0], 1))
        return False

    def end_process(self) -> NoReturn:
        """End the process as the signal would have."""
        self.unset()
        SYSTEM.kill(Real.getpid(), Signals.TERM)
        Real.sleep(0.5)
        exit_now(128 + Signals.TERM)  # the first process of a container ignores it

    def close(self) -> None:
        self.unset()
        for end in self._pipe or ():
            with contextlib.suppress(OSError):  # a test may have closed every descriptor
                Real.close(end)
        self._pipe = None
