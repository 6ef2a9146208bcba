"""Ask Twisted's reactor what it is in the middle of. Nothing here imports Twisted or runs the reactor."""

import sys
from types import ModuleType
from typing import Any


def is_stubbed() -> bool:
    """A suite may have put mocks in `sys.modules`."""
    return type(sys.modules.get("twisted._version")) is not ModuleType


def reactor() -> Any:
    """Return the installed reactor, or None."""
    found = sys.modules.get("twisted.internet.reactor")
    real = getattr(sys.modules.get("twisted.internet.base"), "ReactorBase", None)
    return found if real in type(found).__mro__ else None


def is_closing_a_connection() -> bool:
    """Tell whether one was told to close, and will once the reactor runs."""
    if (running := reactor()) is None:
        return False
    functions = (getattr(call, "func", None) for call in running.getDelayedCalls())
    is_aborting = any(getattr(each, "__name__", "") == "connectionLost" for each in functions)
    return is_aborting or any(getattr(each, "disconnecting", False) for each in running.getWriters())


def is_serving(descriptor: int | None) -> bool:
    """Tell whether the reactor has a port or connection with that descriptor, and was not told to close it."""
    watched = [*running.getReaders(), *running.getWriters()] if (running := reactor()) else []
    return any(each.fileno() == descriptor and not getattr(each, "disconnecting", False) for each in watched)


def is_trial_reading_errors() -> bool:
    """A `TestCase` of trial's fails on a logged error, unless the test expects it."""
    observer = getattr(sys.modules.get("twisted.trial._synctest"), "_logObserver", None)
    return bool(observer and observer._added)


def log_observers() -> set[int]:
    return set(map(id, sys.modules["twisted.logger"].globalLogPublisher._observers))


def is_running_callbacks(deferred: Any) -> bool:
    return bool(deferred._runningCallbacks)
