"""Deferreds that end with a failure. Twisted only logs one when it is collected, which may be in any later test."""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...model.detector import Detector, ErrorState, Monitor, Resource
from ...runtime import cpython, twisted_private
from ...runtime.identity import IdentityMap
from ...runtime.names import dotted_name
from ...runtime.patching import Patcher

_FIX = "await or return the Deferred, or give it an errback"
_UNHANDLED = "failResult"
"""Twisted keeps a Deferred's failure in this attribute of its `DebugInfo`, for as long as nothing has handled it."""


class _Outcome:
    def __init__(self, deferred: object, failure: object) -> None:
        self.deferred: Callable[[], Any] = (lambda: None) if deferred is None else weakref.ref(deferred)
        self.failure_id = id(failure)
        self.is_handled = self.is_in_doubt = False
        self.logged_to: set[int] = set()

    def state(self) -> ErrorState:
        # pytest-twisted leaves the reactor from inside the very callback that handles a test's own failure.
        deferred = self.deferred()
        if self.is_handled or (deferred is not None and twisted_private.is_running_callbacks(deferred)):
            return "read"
        was_listened_for = bool(self.logged_to - twisted_private.log_observers())
        return "in doubt" if self.is_in_doubt or was_listened_for else "unread"


class _Watched:
    """This tells of each value that is set, and keeps it where Twisted finds it once the patch is undone."""

    def __init__(self, on_set: Callable[[object, Any], object]) -> None:
        self._on_set = on_set

    def __get__(self, info: object, cls: type | None = None) -> object:
        return None if info is None else vars(info).get(_UNHANDLED)

    def __set__(self, info: object, failure: object) -> None:
        vars(info)[_UNHANDLED] = failure
        self._on_set(info, failure)


class FailedDeferreds(Detector):
    kind = "lost-error"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._patcher = Patcher()
        if twisted_private.is_stubbed():
            return
        self._outcomes: dict[int, _Outcome] = {}
        """By the id of the `DebugInfo`. A weak reference would be cleared before its `__del__` runs."""
        self._gathered: IdentityMap[bool] = IdentityMap()
        monitor.when_imported("twisted.internet.defer", self._watch)
        monitor.observe("twisted.internet.defer:DebugInfo.__del__", self._on_collected)
        monitor.observe("twisted.internet.defer:DeferredList._cbDeferred", self._on_gathered)

    def stop_monitoring(self) -> None:
        self._patcher.undo()

    def describe(self, obj: object) -> Resource | None:
        return None  # An outcome is tracked only for its owner and its line.

    def _watch(self, defer: ModuleType) -> None:
        self._patcher.replace(defer.DebugInfo, _UNHANDLED, _Watched(self._on_result))

    def _on_result(self, info: object, failure: Any) -> None:
        if (outcome := self._outcomes.get(id(info))) is not None:
            if outcome.failure_id == id(failure):
                outcome.is_in_doubt |= bool(self._gathered.get(failure))
                return
            self._outcomes.pop(id(info)).is_handled = True
        if failure is None:
            return
        outcome = self._outcomes[id(info)] = _Outcome(cpython.local_of(cpython.get_frame(2), "current"), failure)
        creation = self._monitor.track(outcome)
        # A test may look into the Deferred itself, or at the DeferredList to which it has passed its failure on.
        is_looked_into = any("result" in each.code.co_names for each in self._monitor.calls(creation) if each.is_users)
        outcome.is_in_doubt = is_looked_into or bool(self._gathered.get(failure))
        error: Any = getattr(failure, "value", None)
        target = _where_raised(error) or dotted_name(type(error))
        self._monitor.failed(creation, error, noun="Deferred", target=target, fix=_FIX, state=outcome.state)

    def _on_gathered(self, gatherer: object, /, result: object, index: int, succeeded: bool) -> None:
        if not succeeded:
            self._gathered.add(result, True)

    def _on_collected(self, info: object) -> None:
        if (outcome := self._outcomes.pop(id(info), None)) is not None:
            outcome.is_handled = twisted_private.is_trial_reading_errors()
            outcome.logged_to = twisted_private.log_observers()


def _where_raised(error: object) -> str:
    """A Deferred has no name, so it goes by the first function on the error's way that is not Twisted's."""
    trace = error.__traceback__ if isinstance(error, BaseException) else None
    while trace is not None:
        module = str(trace.tb_frame.f_globals.get("__name__"))
        if not module.startswith("twisted."):
            return f"{module}.{trace.tb_frame.f_code.co_qualname}"
        trace = trace.tb_next
    return ""
