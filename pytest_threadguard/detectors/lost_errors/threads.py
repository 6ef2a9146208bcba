"""Exceptions that end a thread. pytest turns them into a warning, which fails nothing.

One is left alone if the user has a hook for it, has filtered that warning, or has made it fail the right test.
"""

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ...introspection.stacks import Stacks
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Lifetime, Record
from ...runtime import cpython
from ...runtime.known_code import PYTESTS_THREAD_HOOK
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ..threads import Threads
from .failures import Failure, is_error, note_error
from .judge import LostErrors
from .warning_filters import THREAD_WARNING, filter_for


class ThreadFailure(Failure):
    def __init__(
        self, stacks: Stacks, error: BaseException, work: Record, is_warned_of: bool, filters: Sequence[Any] | None
    ) -> None:
        """`filters` are those of an owner that has ended. Without them, the running test's apply."""
        super().__init__(work, note_error(stacks, error))
        self._stacks, self._is_warned_of, self._filters = stacks, is_warned_of, filters

    def weigh(self) -> None:
        filters = cpython.warning_filters() if self._filters is None else self._filters
        found = filter_for(filters, THREAD_WARNING, self._warning_text(), PYTESTS_THREAD_HOOK.rstrip("."))
        fails_right_test = found.action == "error" and self._is_warned_of and not self.is_late
        self.ceiling = Severity.OFF if fails_right_test else found.ceiling

    def _warning_text(self) -> str:
        """This is close enough to pytest's text for a filter that names the thread, a function or the error."""
        raised = self.errors[0]
        lines = [f"Exception in thread {self.name}", "", "Traceback (most recent call last):"]
        for frame in reversed(self._stacks.resolve(raised.stack)):
            lines += [f'  File "{frame.file}", line {frame.line}, in {frame.function}', f"    {frame.source}"]
        return "\n".join([*lines, raised.text(), ""])


class LostThreadErrors(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self._filters_of_ended: dict[Lifetime, Sequence[Any]] = {}

    def start_monitoring(self, monitor: Monitor) -> None:
        self._lost, self._threads = self.needs(LostErrors), self.needs(Threads)
        self.listen("leaked", self._keep_filters)
        self.patcher.wrap(threading, cpython.MAKE_THREAD_HOOK, self._watch_threads)

    def _keep_filters(self, record: Record) -> None:
        lifetime = record.creation.owner.lifetime
        if lifetime.ended_at is not None:
            self._filters_of_ended.setdefault(lifetime, cpython.warning_filters())

    def _watch_threads(self, original: Function) -> Function:
        return lambda: functools.partial(self._thread_failed, original())

    def _thread_failed(self, report: Function, thread: threading.Thread) -> None:
        with self.guard:
            if self.patcher.is_active and not self.guard.broken:
                self._note(thread, sys.exception())
        report(thread)

    def _note(self, thread: threading.Thread, error: Any) -> None:
        record, hook = self._threads.record_of(thread), threading.excepthook
        is_pytests = dotted_name(hook).startswith(PYTESTS_THREAD_HOOK)
        has_users_hook = not is_pytests and hook is not threading.__excepthook__
        if record is not None and is_error(error) and not has_users_hook and not _keeps(thread, error):
            filters = self._filters_of_ended.get(record.creation.owner.lifetime)
            self._lost.add(ThreadFailure(self.stacks, error, record, is_pytests, filters))


def _keeps(thread: threading.Thread, error: BaseException) -> bool:
    """A subclass may store the error, or `sys.exc_info()`, for whoever joins it, and raise it as well."""
    fields = list(vars(thread).values())
    held = [*fields, *(each for value in fields if type(value) is tuple for each in value)]
    return any(each is error for each in held)
