"""Exceptions that end a thread. pytest turns them into a warning, which fails nothing."""

import functools
import sys
import threading
from typing import Any

from ...runtime import cpython
from ...runtime.known_code import PYTESTS_THREAD_HOOK
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ..recorder import Watcher
from ..threads import ThreadWatcher
from .failure import Failure, is_error


class ThreadFailure(Failure):
    is_warned_of = False
    """pytest's hook has it, and will warn of it."""


class ThreadFailureWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._threads = self.recorder.watcher(ThreadWatcher)
        self.patcher.wrap(threading, cpython.MAKE_THREAD_HOOK, self._watch_threads)

    def _watch_threads(self, original: Function) -> Function:
        return lambda: functools.partial(self._thread_failed, original())

    def _thread_failed(self, report: Function, thread: threading.Thread) -> None:
        with self.guard:
            if self.patcher.is_active and not self.guard.broken:
                self._note(thread, sys.exception())
        report(thread)

    def _note(self, thread: threading.Thread, error: Any) -> None:
        note, hook = self._threads.notes.get(thread), threading.excepthook
        is_pytests = dotted_name(hook).startswith(PYTESTS_THREAD_HOOK)
        has_users_hook = not is_pytests and hook is not threading.__excepthook__
        if note is not None and is_error(error) and not has_users_hook and not _keeps(thread, error):
            failure = ThreadFailure(self.recorder, note, error)
            failure.name, failure.is_warned_of = cpython.thread_name(thread), is_pytests
            self.recorder.failures.append(failure)


def _keeps(thread: threading.Thread, error: BaseException) -> bool:
    """A subclass may store the error, or `sys.exc_info()`, for whoever joins it, and raise it as well."""
    fields = list(vars(thread).values())
    held = [*fields, *(each for value in fields if type(value) is tuple for each in value)]
    return any(each is error for each in held)
