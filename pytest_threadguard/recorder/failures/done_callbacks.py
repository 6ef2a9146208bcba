"""Exceptions of the done callbacks of `concurrent.futures`, which that module catches and only logs."""

import logging
import sys
from types import FrameType, ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ..notes import StartNote
from ..recorder import Watcher
from .failure import Failure, ceiling_when_logged, is_error
from .jobs import JobFailureWatcher


class DoneCallbackWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._added: IdentityMap[dict[int, StartNote]] = IdentityMap()
        """For each future, this has the notes of the callbacks that the user added, by their ids."""
        self._jobs = self.recorder.watcher(JobFailureWatcher)
        self.observer.when_imported("concurrent.futures", self._patch_futures)

    def _patch_futures(self, module: ModuleType) -> None:
        self.patcher.wrap(module.Future, "add_done_callback", self._watch_adding)
        # The logger asks this even when logging is off, and it has returned before the logger looks for its caller.
        self.observer.observe_attribute(logging.getLogger(cpython.FUTURES_LOGGER), "isEnabledFor", self._on_logging)

    def _watch_adding(self, original: Function) -> Function:
        def add_done_callback(future: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:  # This is cheaper than `with`, and libraries add a callback to every future.
                if self.code.of(caller := cpython.get_frame(1)).in_project:
                    self._note_adding(future, args[0] if args else kwargs.get("fn"), caller)
            except Exception as error:
                self.guard.caught(error)
            return original(future, *args, **kwargs)

        return add_done_callback

    def _note_adding(self, future: object, callback: object, caller: FrameType) -> None:
        if (added := self._added.get(future)) is None:
            self._added.add(future, added := {})
        added[id(callback)] = self.recorder.fill(StartNote(), caller)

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
        elif not dotted_name(callback).startswith(("asyncio.", "concurrent.")):  # These answer for their own.
            # A library's callback is part of the work that ends the future.
            added = (self._added.get(future) or {}).pop(id(callback), None) or self.recorder.running()
            failure = Failure(self.recorder, added or self.recorder.fill(StartNote(), catcher), error)
            failure.name_after("callback", dotted_name(callback))
            failure.ceiling = ceiling_when_logged(self.recorder.test, cpython.futures_logger())
            self.recorder.failures.append(failure)
