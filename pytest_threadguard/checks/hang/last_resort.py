"""End a run whose main thread cannot run Python code. Both ways use faulthandler, whose handlers are in C."""

import contextlib
import datetime
import faulthandler
import os
import signal
from typing import NoReturn

from ...runtime.process_table import open_table
from ...runtime.real import Real
from ...shutdown.forced_exit import SYSTEM, exit_now

_LEAST_DELAY, _MOST_DELAY = 2.5, 4.5
"""The watchdog gets at least the first to act. Between the two, many short tests share one timer."""


class ExitTimer:
    """Dumps the stacks and exits with status 1 a little after a limit, unless Python code postpones it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._fires_at = 0.0

    def follow(self, limit_at: float) -> None:
        """Keep the timer a little after `limit_at`.

        Setting it starts a thread, so we leave it while it is near enough.
        """
        if not _LEAST_DELAY <= self._fires_at - limit_at <= _MOST_DELAY + 0.01:
            self._fires_at = limit_at + _MOST_DELAY
            seconds = min(max(self._fires_at - Real.monotonic(), _LEAST_DELAY), 2_000_000)  # Windows takes no more
            faulthandler.dump_traceback_later(seconds, file=self._descriptor, exit=True)

    def spare_seconds(self, limit_at: float) -> float:
        """Return by how much that limit may move on before the timer has to."""
        return self._fires_at - limit_at - _LEAST_DELAY

    def cancel(self) -> None:
        if self._fires_at:
            self._fires_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    def forget(self) -> None:
        self._fires_at = 0.0

    def dump_now(self, after_seconds: float) -> None:
        os.write(self._descriptor, f"Timeout ({datetime.timedelta(seconds=after_seconds)})!\n".encode())
        faulthandler.dump_traceback(self._descriptor)


class SigtermTrap:
    """Turns SIGTERM into bytes on a pipe, for the watchdog to find.

    A Python handler would not run during a long C call, and tests would see it. This one yields to any other.
    """

    def __init__(self) -> None:
        self.is_set = self.was_set = False
        self._table = open_table()
        self._pipe: tuple[int, int] | None = None
        if hasattr(faulthandler, "register"):
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)

    def set(self) -> None:
        if self._pipe and not self._table.handles_sigterm(Real.getpid()) and _has_no_python_handler():
            faulthandler.unregister(signal.SIGTERM)  # a test that restored the default has replaced ours
            faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False)
            self.is_set = self.was_set = True

    def unset(self) -> None:
        if self.is_set and _has_no_python_handler():
            self.is_set = False
            faulthandler.unregister(signal.SIGTERM)

    def has_caught(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._pipe and Real.read(self._pipe[0], 1))
        return False

    def end_process(self) -> NoReturn:
        """End the process as the signal would have."""
        self.unset()
        SYSTEM.kill(Real.getpid(), signal.SIGTERM)
        Real.sleep(0.5)
        exit_now(128 + signal.SIGTERM)  # the first process of a container ignores it

    def close(self) -> None:
        self.unset()
        for end in self._pipe or ():
            with contextlib.suppress(OSError):  # a test may have closed every descriptor
                Real.close(end)
        self._pipe = None


def _has_no_python_handler() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
