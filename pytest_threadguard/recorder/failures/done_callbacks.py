"""Exceptions of the done callbacks of `concurrent.futures`, which that module catches and only logs."""

import logging
import sys
from types import ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.names import dotted_name
from ..notes import StartNote
from ..observing import observed_caller
from ..recorder import Watcher
from .failure import Failure, ceiling_when_logged, is_error
from .jobs import JobFailureWatcher


class DoneCallbackWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._added: IdentityMap[dict[int, StartNote]] = IdentityMap()
        """For each future, who added its callbacks, by their ids."""
        self._jobs = self.recorder.watcher(JobFailureWatcher)
        self.observer.when_imported("concurrent.futures", self._patch_futures)

    def _patch_futures(self, module: ModuleType) -> None:
        self.observer.observe_attribute(module.Future, "add_done_callback", self._on_callback_added)
        # The logger asks this even when logging is off, and it has returned before the logger looks for its caller.
        self.observer.observe_attribute(logging.getLogger(cpython.FUTURES_LOGGER), "isEnabledFor", self._on_logging)

    def _on_callback_added(self, future: object, /, fn: object = None, *args: object, **kwargs: object) -> None:
        caller = observed_caller()
        if self.code.of(caller).package not in (
            "asyncio",
            "concurrent",
        ):  # asyncio adds one to every job, and answers for it
            if (added := self._added.get(future)) is None:
                self._added.add(future, added := {})
            added[id(fn)] = self.recorder.fill(StartNote(), caller)

    def _on_logging(self, *args: object, **kwargs: object) -> None:
        error: Any = sys.exception()
        if not is_error(error) or error.__traceback__ is None:
            return
        catcher = error.__traceback__.tb_frame
        if (variable := cpython.CALLS_DONE_CALLBACK.get(self.code.of(catcher).dotted)) is None:
            return
        future, callback = cpython.frame_values(catcher, ("self", variable))
        if error is cpython.future_exception(future):
            self._jobs.take_back_read(future)  # the callback let the job's own error through, which others may read
        elif (added := (self._added.get(future) or {}).pop(id(callback), None)) is not None:
            failure = Failure(self.recorder, added, error)
            failure.name_after("callback", dotted_name(callback))
            failure.ceiling = ceiling_when_logged(self.recorder.test, cpython.futures_logger())
            self.recorder.failures.append(failure)
