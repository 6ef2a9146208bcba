"""Exceptions of tasks and loop callbacks that nobody saw.

- A task that is collected unread reaches the loop's default handler; one that still exists when its owner ends is
  asked. A loop with a handler of the user's loses nothing.
- `cancel()` marks the error of a failed task as read, and C code leaves no trace of which it was. So a task that has
  failed gets a `cancel` of ours, which leaves the mark alone and keeps asyncio as quiet as the real one would.
"""

import functools
import weakref
from collections.abc import Callable
from types import FrameType, MethodDescriptorType
from typing import Any

from ...model.severity import Severity
from ...runtime import cpython
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ...runtime.real import current_ident
from ..aio.callbacks import note_of_failed
from ..aio.loops import LoopNote, LoopWatcher, message_of
from ..aio.tasks import TaskNote, TaskWatcher
from ..code_info import LOOP_WRAPPER
from ..notes import StartNote
from ..observing import observed_caller
from ..recorder import Recorder, Watcher
from .early_cancel import EarlyCancelWatcher
from .failure import Failure, ceiling_when_logged, is_error
from .jobs import JobFailureWatcher
from .onlookers import has_handler

_WHERE_A_LOOP_WAITS = ("select", "_poll", "run_forever", LOOP_WRAPPER)
_FAILURE = "_threadguard_failure"
"""A future carries our note in this attribute, since the collector clears weak references before it finalizes."""


class FutureFailure(Failure):
    """Held by a task or a future of asyncio."""

    can_be_read = True

    def __init__(self, recorder: Recorder, work: StartNote, error: BaseException, future: Any, loop: LoopNote) -> None:
        super().__init__(recorder, work, error)
        if isinstance(work, TaskNote):
            self.name, work.has_failure = work.shown_name(work.ref() or future), True
        self.future = weakref.ref(future)
        self.was_collected_unread = False
        self._loop = loop

    def is_unread(self) -> bool:
        future = self.future()
        return self.was_collected_unread or (future is not None and cpython.exception_is_unread(future))

    def may_be_read_now(self) -> bool:
        if self.was_collected_unread or self._loop.running_in in (None, current_ident()):
            return False
        frame = cpython.current_frames().get(self._loop.running_in or 0)
        return self.may_be_read_later() or (frame is not None and frame.f_code.co_name not in _WHERE_A_LOOP_WAITS)

    def may_be_read_later(self) -> bool:
        future = self.future()
        return future is not None and self._loop.will_run_again and cpython.has_queued_callback(future)


def _failure_in(future: object) -> FutureFailure | None:
    failure = getattr(future, _FAILURE, None)
    return failure if type(failure) is FutureFailure else None


def _can_be_lost(future: Any, error: BaseException) -> bool:
    return is_error(error) and not has_handler(future.get_loop())


def _is_built_in(future: object, method: str) -> bool:
    """A subclass or a test may have a method of its own."""
    real = getattr(type(future), method, None)
    return type(real) is MethodDescriptorType and getattr(future, method) == real.__get__(future, type(future))


class LoopFailureWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._cancels_held_back: list[weakref.ref[Any]] = []
        self._early_cancels = self.recorder.watcher(EarlyCancelWatcher)
        self._tasks, self._loops = self.recorder.watcher(TaskWatcher), self.recorder.watcher(LoopWatcher)
        self._tasks.on_failed_task = self._on_failed_task
        self._loops.for_each_loop_class(self._patch_loop)
        jobs = self.recorder.watcher(JobFailureWatcher)
        jobs.note_of_task, jobs.follow_future = self._tasks.note_of, self._follow
        self.listen("release", self._release_cancels)

    def _patch_loop(self, cls: type) -> None:
        self.observer.observe_attribute(cls, "default_exception_handler", self._on_unhandled)
        self.patcher.wrap(cls, "call_exception_handler", self._keep_quiet_after_cancel)
        if not cpython.lists_its_timers(cls):
            self.listen("before_teardown", self._find_failed_tasks)

    def failure_of(self, note: TaskNote) -> FutureFailure | None:
        """Note the error of a task that has failed and still exists, unless that was done already."""
        task = note.ref()
        if not cpython.exception_is_unread(task) or _failure_in(task) is not None or note.is_runners_own:
            return None
        if (failure := self._follow(task, cpython.future_exception(task), note)) is not None:
            self.recorder.failures.append(failure)
        return failure

    def _follow(self, future: Any, error: BaseException, work: StartNote) -> FutureFailure | None:
        if not _can_be_lost(future, error):
            return None
        failure = FutureFailure(self.recorder, work, error, future, self._loops.note_of(future.get_loop()))
        setattr(future, _FAILURE, failure)
        self._watch_cancel(future)
        return failure

    def _on_failed_task(self, task: Any) -> None:
        """`shield` and `gather` retrieve a task's error even where they have nobody to give it to."""
        self._watch_task(task)
        with self.guard:
            for combinator, outer in cpython.queued_combinators(task):
                note, error = self._tasks.note_of(task), cpython.future_exception(task)
                if note is None or outer is None or not _can_be_lost(task, error):
                    continue
                if combinator == "shield" and not outer.done():
                    self._follow_shield(outer, error, note)
                elif combinator == "gather" and cpython.is_made_by_gather(task):
                    self._note_later_error(outer, error, note)

    def _follow_shield(self, outer: Any, error: BaseException, note: TaskNote) -> None:
        failure = FutureFailure(self.recorder, note, error, outer, note.loop)
        failure.ceiling = Severity.WARN  # The task itself may be awaited elsewhere, which we cannot see.
        setattr(outer, _FAILURE, failure)
        self.recorder.failures.append(failure)

    def _note_later_error(self, gather: Any, error: BaseException, note: TaskNote) -> None:
        """The first error speaks for those of its type. The caller may not care about the others either."""
        first = cpython.future_exception(gather)
        if is_error(first) and type(first) is not type(error):
            failure = Failure(self.recorder, note, error)
            failure.name, failure.ceiling = note.shown_name(note.ref()), Severity.WARN
            self.recorder.failures.append(failure)

    def _find_failed_tasks(self) -> None:
        """We do not see the steps of uvloop's tasks, so we look for those that a teardown may cancel."""
        for note in self._tasks.notes.by_id.copy().values():
            if cpython.exception_is_unread(task := note.ref()):
                self._watch_task(task)

    def _watch_task(self, task: Any) -> None:
        self._watch_cancel(task)
        with self.guard:
            note, error = self._tasks.note_of(task), cpython.future_exception(task)
            if note is None or note.is_runners_own or not _can_be_lost(task, error):
                return
            # `add_done_callback(Task.exception)` reads the error and leaves no trace.
            if _is_built_in(task, "exception") and MethodDescriptorType not in map(
                type, cpython.queued_callbacks(task)
            ):
                self._early_cancels.watch(task, note)

    def _watch_cancel(self, future: Any) -> None:
        with self.guard:
            if _is_built_in(future, "cancel"):
                future.cancel = functools.partial(self._cancel, weakref.ref(future))

    def _cancel(self, ref: Callable[[], Any], /, *args: object, **kwargs: object) -> bool:
        if (future := ref()) is None:
            return False
        with self.guard:
            if self.patcher.is_active and cpython.exception_is_unread(future) and self._holds_back_cancel(future):
                return False
        return bool(type(future).cancel(future, *args, **kwargs))

    def _holds_back_cancel(self, future: Any) -> bool:
        note = self._tasks.note_of(future)
        failure = _failure_in(future) or (self.failure_of(note) if note else None)
        canceller = self.code.first_shown(cpython.get_frame())
        if failure is None or failure.is_given_up_by(self.code.of(canceller)):
            return False
        failure.was_cancelled = True
        self._cancels_held_back.append(failure.future)
        return True

    def _keep_quiet_after_cancel(self, original: Function) -> Function:
        def call_exception_handler(loop: object, /, context: dict[str, Any]) -> Any:
            __tracebackhide__ = True
            if self._cancels_held_back and message_of(context).endswith(cpython.NOBODY_RETRIEVED):
                failure = _failure_in(context.get("future"))
                if failure is not None and failure.was_cancelled:
                    failure.was_collected_unread = True
                    return None
            return original(loop, context)

        return call_exception_handler

    def _release_cancels(self) -> None:
        for ref in self._cancels_held_back:
            if (future := ref()) is not None:
                type(future).cancel(future)

    def _on_unhandled(self, loop: Any, /, context: Any = None) -> None:
        if not (message := message_of(context)) or loop.get_exception_handler() is not None:
            return
        error, future = context.get("exception"), context.get("future", context.get("task"))
        if not is_error(error):
            return
        if future is not None:
            # Any other message comes from somebody who has retrieved the error, and only logs it.
            if message.endswith(cpython.NOBODY_RETRIEVED) and cpython.future_exception(future) is error:
                self._on_unread(future, error)
        elif ("handle" in context or "transport" in context) and self._is_from_the_loop(observed_caller()):
            self._on_failed_callback(context.get("handle"), error)

    def _is_from_the_loop(self, caller: FrameType) -> bool:
        """Other code that calls the loop's handler has caught the error itself."""
        for info, _ in self.code.capture(caller):
            if info.code.co_name == LOOP_WRAPPER:
                break
            if not info.hidden and info.code.co_name != "call_exception_handler":
                return info.module.startswith("asyncio.")
        return True

    def _on_failed_callback(self, handle: object, error: BaseException) -> None:
        recorder = self.recorder
        failure = Failure(
            recorder, note_of_failed(error) or recorder.running() or recorder.fill_unseen(StartNote()), error
        )
        stack = failure.shown_at = failure.errors[0].stack
        failure.name_after("callback", stack[-1][0].dotted if stack else dotted_name(cpython.handle_callback(handle)))
        failure.ceiling = ceiling_when_logged(recorder.test, cpython.asyncio_logger())
        if handle is not None and self._is_held_by_a_future(handle, error):
            # A done callback has let the future's own error through. A later await of that future leaves no trace.
            failure.ceiling = Severity.WARN
        recorder.failures.append(failure)

    def _is_held_by_a_future(self, handle: object, error: BaseException) -> bool:
        futures = [each for each in cpython.handle_arguments(handle) if type(each).__module__ == "_asyncio"]
        if cpython.handle_callback(handle) is None:  # uvloop's handles do not show their arguments.
            futures = [note.ref() for note in self._tasks.notes.by_id.copy().values()]
        return any(cpython.future_exception(each) is error for each in futures)

    def _on_unread(self, future: object, error: BaseException) -> None:
        # A gather that nobody awaits has taken over the exception of one of its tasks.
        sources = [each for each in cpython.gathered_futures(future) if cpython.future_exception(each) is error]
        for source in sources or [future]:
            if (failure := _failure_in(source)) is not None:
                failure.was_collected_unread = True
            elif (note := self._tasks.note_of(source)) is not None and not note.is_runners_own:
                failure = FutureFailure(self.recorder, note, error, source, note.loop)
                failure.was_collected_unread = True
                setattr(source, _FAILURE, failure)
                self.recorder.failures.append(failure)
            if failure is not None and failure.work.test is self.recorder.test:
                logged = ceiling_when_logged(self.recorder.test, cpython.asyncio_logger())
                failure.ceiling = min(failure.ceiling, logged)
