"""Keep a fault of ours from reaching the user's code or pytest.

A crash costs that one look, and the first is reported as unchecked. An exception that a signal handler raises while our
code happens to run is the test's, and passes.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from types import TracebackType

from ..runtime import cpython
from ..runtime.names import describe_error

_MOST_CRASHES = 100
"""A detector that crashes this often is at fault itself, and would only slow the run."""

Crash = tuple[str, str, str, int]
"""This is what crashed, its error, and the file and line of that."""


class CrashGuard:
    """Use it as `with guard:`."""

    def __init__(self, name: str, report: Callable[[Crash], object]) -> None:
        self.broken = False
        """It is true once the detector is left out."""
        self._crashes = 0
        self._name = name
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.caught(error)
        return True

    def caught(self, error: Exception) -> None:
        """For hot code, where `try` is cheaper than `with`."""
        if cpython.came_from_outside(error):
            raise error
        # Code that runs close to the recursion limit is no fault of the detector's.
        if self.broken or isinstance(error, RecursionError):
            return
        self._crashes += 1
        self.broken = self._crashes >= _MOST_CRASHES
        if self._crashes == 1:
            frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
            self._report((self._name, describe_error(error), frame.f_code.co_filename, line))
