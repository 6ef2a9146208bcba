"""Exceptions that end a thread. pytest turns them into a warning, which fails nothing."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

from ...model.severity import Severity
from ...runtime import cpython
from ...runtime.known_code import PYTESTS_THREAD_HOOK, PYTESTS_UNRAISABLE_HOOK
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ..recorder import Watcher
from ..threads import RawThreadNote, ThreadWatcher
from .failure import Failure, is_error
from .hook_calls import HookCall
from .onlookers import reads_stderr


class ThreadFailure(Failure):
    is_warned_of = False
    """pytest's hook has it, and will warn of it."""


class _RawBody:
    """This runs the function of a thread from `_thread`. Python's message shows that function and its frames only."""

    def __init__(self, function: Function, on_error: Function) -> None:
        self._function, self._on_error = function, on_error

    def __repr__(self) -> str:
        return repr(self._function)

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        try:
            self._function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            self._on_error(error)
            raise


class ThreadFailureWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._threads = self.recorder.watcher(ThreadWatcher)
        self._threads.wrap_raw_body = self._wrap_raw_body
        self.patcher.wrap(threading, cpython.MAKE_THREAD_HOOK, self._watch_threads)

    def _watch_threads(self, original: Function) -> Function:
        return lambda: functools.partial(self._thread_failed, original())

    def _thread_failed(self, report: Function, thread: threading.Thread) -> None:
        failure, hook = None, threading.excepthook
        with self.guard:
            if self.patcher.is_active and not self.guard.broken:
                failure = self._failure_of(thread, sys.exception())
            is_pytests = dotted_name(hook).startswith(PYTESTS_THREAD_HOOK)
            if failure is not None and (is_pytests or hook is threading.__excepthook__):
                self._keep(failure, is_pytests)
                failure = None
        if failure is None:
            report(thread)
            return
        (call := HookCall()).follow(report, thread)
        with self.guard:
            if call.reaches_pytest or call.reaches_default:
                failure.ceiling = Severity.WARN if call.does_more else Severity.ERROR
                self._keep(failure, call.reaches_pytest)

    def _failure_of(self, thread: threading.Thread, error: Any) -> ThreadFailure | None:
        note = self._threads.notes.get(thread)
        if note is None or not is_error(error) or _keeps(thread, error):
            return None
        failure = ThreadFailure(self.recorder, note, error)
        failure.name = cpython.thread_name(thread)
        return failure

    def _keep(self, failure: ThreadFailure, reaches_pytest: bool) -> None:
        failure.is_warned_of = reaches_pytest
        if not reaches_pytest and reads_stderr(self.recorder.test):
            failure.ceiling = Severity.WARN
        self.recorder.failures.append(failure)

    def _wrap_raw_body(self, function: Function, note: RawThreadNote) -> Function:
        """A hook of the user's is given the function, so it must be the real one."""
        if not callable(function) or _has_users_unraisable_hook():
            return function
        return _RawBody(function, functools.partial(self._raw_thread_failed, note))

    def _raw_thread_failed(self, note: RawThreadNote, error: BaseException) -> None:
        with self.guard:
            if self.patcher.is_active and is_error(error) and not _has_users_unraisable_hook():
                self._keep(ThreadFailure(self.recorder, note, error), sys.unraisablehook is not sys.__unraisablehook__)


def _has_users_unraisable_hook() -> bool:
    hook = sys.unraisablehook
    return hook is not sys.__unraisablehook__ and not dotted_name(hook).startswith(PYTESTS_UNRAISABLE_HOOK)


def _keeps(thread: threading.Thread, error: BaseException) -> bool:
    """A subclass may store the error, or `sys.exc_info()`, for whoever joins it, and raise it as well."""
    fields = list(vars(thread).values())
    held = [*fields, *(each for value in fields if type(value) is tuple for each in value)]
    return any(each is error for each in held)
