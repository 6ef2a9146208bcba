"""See a crash hidden by a `cancel` that was looked up before the task failed, as in `addCleanup(task.cancel)`.

That call runs no code of ours, and marks the error as read. But a real read leaves a trace: `await` and `result()`
raise the error, which lengthens its traceback, and `exception()` is looked up anew.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ...runtime import cpython
from ..aio.tasks import TaskNote
from ..recorder import Watcher
from .failure import Failure
from .onlookers import has_handler


class _Witness:
    """It stands in a failed task's `exception` attribute, so it lives just as long as the task and its error."""

    def __init__(self, task: Any, note: TaskNote, on_hidden: Callable[[BaseException], None]) -> None:
        self._task, self._note, self._error = weakref.ref(task), note, cpython.future_exception(task)
        self._on_hidden, self._is_told = on_hidden, False
        self._raised_at = _outermost_entry(self._error)

    def __call__(self) -> object:
        self._note.was_read = True
        task = self._task()
        return self._error if task is None else type(task).exception(task)

    def look(self) -> None:
        """Call back, once, if the task is gone or counts as read although nobody has read it."""
        if _outermost_entry(self._error) != self._raised_at:
            self._note.was_read = True
        if not (self._note.was_read or self._is_told or cpython.exception_is_unread(self._task())):
            self._is_told = True
            self._on_hidden(self._error)

    __del__ = look


def _outermost_entry(error: BaseException) -> tuple[int, int]:
    """This identifies a traceback without keeping its frames alive."""
    trace = error.__traceback__
    return id(trace), trace.tb_lasti if trace else 0


class _HiddenFailure(Failure):
    can_be_read = was_cancelled = True
    work: TaskNote

    def is_unread(self) -> bool:
        # A task that is collected unread is noted in the usual way, perhaps after its witness has gone.
        return not (self.work.was_read or self.work.has_failure)


class EarlyCancelWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._witnesses: dict[int, weakref.ref[_Witness]] = {}

    def watch(self, task: Any, note: TaskNote) -> None:
        on_hidden = functools.partial(self._on_hidden, note, note.shown_name(task), self.recorder.next_serial())
        task.exception = witness = _Witness(task, note, on_hidden)
        self._witnesses[id(witness)] = weakref.ref(witness)
        self.listen("sweep", self._ask_witnesses)

    def _ask_witnesses(self) -> None:
        for key, ref in self._witnesses.copy().items():
            if (witness := ref()) is not None:
                witness.look()
            elif self._witnesses.get(key) is ref:
                del self._witnesses[key]

    def _on_hidden(self, note: TaskNote, name: str, serial: int, error: BaseException) -> None:
        with self.guard:
            loop = note.loop.ref()
            if not self.patcher.is_active or note.has_failure or (loop is not None and has_handler(loop)):
                return
            failure = _HiddenFailure(self.recorder, note, error)
            failure.name, failure.serial = name, serial
            # A library may silence its own task by other means.
            if any(info.user for each in failure.errors for info, _ in each.stack):
                self.recorder.failures.append(failure)
