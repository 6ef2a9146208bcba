"""Exceptions of tasks and loop callbacks that nobody saw.

A clean task costs nothing here. One that is collected unread reaches the loop's default handler; one that still exists
when its owner ends is asked. A loop with a handler of the user's loses nothing.
"""

import weakref
from typing import Any

from ...core.monitor import BuiltInDetector
from ...core.records import Event, Lifetime, Record
from ...model.detector import Monitor
from ...runtime import cpython
from ...runtime.known_code import RUNNERS_LOOP_HANDLERS
from ...runtime.names import describe_error, dotted_name
from ...runtime.real import current_ident
from ...runtime.stacks import LOOP_WRAPPER, Stacks
from ..lost_errors import Failure, LostErrors, is_error, raised_at
from ..lost_job_errors import LostJobErrors
from .callbacks import creation_of_failed
from .loops import LoopRecord, Loops
from .task_record import TaskRecord
from .tasks import Tasks

_WHERE_A_LOOP_WAITS = ("select", "_poll", "run_forever", LOOP_WRAPPER)


class FutureFailure(Failure):
    """Held by a task or a future of asyncio."""

    def __init__(self, stacks: Stacks, error: BaseException, work: Record, future: object, loop: LoopRecord) -> None:
        super().__init__(stacks, error, work)
        self.future = weakref.ref(future)
        self.was_collected_unread = False
        self._loop = loop
        self._stacks = stacks

    def is_unread(self) -> bool:
        future = self.future()
        return self.was_collected_unread or (future is not None and cpython.exception_is_unread(future))

    def may_be_read_now(self) -> bool:
        if self.was_collected_unread or self._loop.running_in in (None, current_ident()):
            return False
        stack = self._stacks.stack_of_thread(self._loop.running_in)
        return self.may_be_read_later() or any(info.code.co_name not in _WHERE_A_LOOP_WAITS for info, _ in stack[:1])

    def may_be_read_later(self) -> bool:
        future = self.future()
        return future is not None and self._loop.will_run_again and cpython.has_queued_callback(future)


class LostLoopErrors(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self._followed: dict[int, FutureFailure] = {}
        """By the id of the future, since the collector clears weak references before it calls a finalizer."""
        self._outliving: list[TaskRecord] = []

    def start_monitoring(self, monitor: Monitor) -> None:
        self._lost, self._tasks, self._loops = self.needs(LostErrors), self.needs(Tasks), self.needs(Loops)
        jobs = self.needs(LostJobErrors)
        jobs.record_of_task, jobs.follow_future = self._tasks.record_of, self._follow
        self._lost.on_flush = self._look_at_outliving
        self._loops.for_each_loop_class(self._patch_loop)
        self.listen("before_judging", self._before_judging)

    def _patch_loop(self, cls: type) -> None:
        self.observer.observe_attribute(cls, "default_exception_handler", self._on_unhandled)

    def _before_judging(self, lifetime: Lifetime) -> None:
        tasks = [each for each in lifetime.resources.copy() if type(each) is TaskRecord]
        if pending := [each for each in tasks if not self._look_at(each, False)]:
            self._outliving += pending
            self._lost.start_flushing()

    def _look_at_outliving(self) -> None:
        self._outliving = [each for each in self._outliving if not self._look_at(each, True)]

    def _look_at(self, record: TaskRecord, is_late: bool) -> bool:
        """True if there is no need to look again."""
        task = record.ref()
        if task is None or not task.done():
            return task is None or record.loop.closed
        if cpython.exception_is_unread(task) and not record.is_runners_own and self._failure_in(task) is None:
            failure = self._follow(task, cpython.future_exception(task), record)
            if failure is not None:
                failure.is_late = is_late
                self._lost.add(failure, was_judged=True)
        return True

    def _follow(self, future: Any, error: BaseException, work: Record) -> FutureFailure | None:
        loop = future.get_loop()
        handler = loop.get_exception_handler()
        if not is_error(error) or not (handler is None or dotted_name(handler) in RUNNERS_LOOP_HANDLERS):
            return None
        self._followed[id(future)] = FutureFailure(self.stacks, error, work, future, self._loops.record_of(loop))
        return self._followed[id(future)]

    def _failure_in(self, future: object) -> FutureFailure | None:
        failure = self._followed.get(id(future))
        if failure is None or failure.future() is future:
            return failure
        # Either it is being collected, or this is another future in its place.
        is_same = not failure.was_collected_unread and failure.future() is None
        return failure if is_same and failure.errors[0][1] == describe_error(cpython.future_exception(future)) else None

    def _on_unhandled(self, loop: Any, /, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if not isinstance(error, BaseException) or loop.get_exception_handler() is not None:
            return
        if (future := context.get("future", context.get("task"))) is not None:
            self._on_unread(future, error)
        elif "handle" in context or "transport" in context:
            ownership, stack = self.ownership, raised_at(self.stacks, error)
            creation = creation_of_failed(error) or ownership.running() or ownership.creation_for(ownership.current)
            target = stack[-1][0].dotted if stack else dotted_name(cpython.handle_callback(context.get("handle")))
            self._lost.lose(error, Event("callback", target.rpartition(".")[2], creation, target))

    def _on_unread(self, future: object, error: BaseException) -> None:
        # A gather that nobody awaits has taken over the exception of one of its tasks.
        sources = [each for each in cpython.gathered_futures(future) if cpython.future_exception(each) is error]
        for source in sources or [future]:
            if (failure := self._failure_in(source)) is not None:
                failure.was_collected_unread = True
            elif (record := self._tasks.record_of(source)) is not None and not record.is_runners_own:
                failure = FutureFailure(self.stacks, error, record, source, record.loop)
                failure.was_collected_unread, self._followed[id(source)] = True, failure
                self._lost.add(failure)
