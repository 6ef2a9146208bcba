"""Bring trio's loop under the scheduler on Linux: its waits, the order of its ready tasks, and its short deadlines.

These are all the private names of trio that the check uses. tests/checks/schedules/test_schedules_trio.py needs each.
"""

import functools
import math
import random
import select
import sys
import traceback
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ....runtime.cpython import get_frame
from ....runtime.cpython_sync import traced_locals
from ....runtime.identity import IdentityMap
from ....runtime.patching import Function, Patcher
from .explanation import Action
from .interception import cancel_before_work, controlled
from .own_threads import OwnThread, Unwind, Wait
from .plans import Control
from .scheduler import Scheduler
from .stalls import SHORT, Timer
from .switch_points import PointType

_DEADLINES_OFFERED = 4
_NO_DEADLINE = 86400
"""trio waits a day at most."""


class _Deadline(NamedTuple):
    timer: Timer
    scope: Any
    when: float
    task: Any


class _Dice(random.Random):
    """trio tosses a coin for whether each batch of ready tasks runs backwards. The plan decides that instead."""

    def uniform(self, a: float, b: float) -> float:
        return a  # the offset of trio's clock

    def random(self) -> float:
        batch = traced_locals(get_frame(1)).get("batch")
        if (control := controlled()) is None or batch is None:
            return super().random()
        return float(_changes_order(*control, batch))

    def shuffle(self, x: Any, /) -> None:
        """Once Hypothesis is imported, trio sorts each batch and then calls this."""
        if (control := controlled()) is None:
            super().shuffle(x)
        elif not _changes_order(*control, x):
            x.reverse()  # trio takes the tasks from the end


def _changes_order(scheduler: Scheduler, me: OwnThread, batch: list[Any]) -> bool:
    ready = [(task, frame) for task in batch if (frame := _awaiting(task, scheduler))]
    if len(ready) < 2 or not scheduler.vary(me, point := scheduler.points.call(PointType.TASK, ready[0][1]), 1):
        return False
    remark = "is ready, and the other ready tasks go first"
    scheduler.tell(me, _name_of(ready[0][0], scheduler), Action.DEVIATES, point, remark)
    return True


class ControlledTrio:
    def __init__(self, patcher: Patcher) -> None:
        self._deadlines: IdentityMap[list[_Deadline]] = IdentityMap()
        """They are kept for each of the scheduler's threads."""
        self._is_postponing = False
        self._patcher = patcher
        patcher.when_imported("trio", self._patch)

    def _patch(self, trio: ModuleType) -> None:
        self._trio: Any = trio
        self._core: Any = sys.modules["trio._core._run"]
        if hasattr(select, "epoll"):
            # A worker that trio kept from an earlier run would be no thread of the schedule's.
            workers: Any = sys.modules["trio._core._thread_cache"]
            self._patcher.replace(workers, "THREAD_CACHE", workers.ThreadCache())
            self._patcher.replace(workers, "IDLE_TIMEOUT", 0)
            self._patcher.replace(self._core, "_r", _Dice())
            self._patcher.wrap(self._core.TheIOManager, "get_events", self._watch_wait)
            self._patcher.wrap(self._core.Deadlines, "add", self._watch_deadline)

    def _task_name(self, scheduler: Scheduler) -> str | None:
        task = getattr(self._core.GLOBAL_RUN_CONTEXT, "task", None)
        return None if task is None else _name_of(task, scheduler)

    def _watch_wait(self, real: Function) -> Function:
        def get_events(manager: Any, /, timeout: float) -> Any:
            __tracebackhide__ = True
            runner = getattr(self._core.GLOBAL_RUN_CONTEXT, "runner", None)
            if (control := controlled()) is None or runner is None or runner.is_guest:
                return real(manager, timeout)
            scheduler, me = control
            was_unwound = me.was_unwound
            try:
                return take_turn(scheduler, me, manager, timeout)
            except (Unwind, scheduler.setting.error):
                # trio does not expect an error here, and would refuse to run in this thread ever again.
                if was_unwound or runner.main_task is None:
                    traced_locals(get_frame(1))["gen"].close()
                    raise
                runner.main_task.parent_nursery.cancel_scope.cancel()
                return []

        def take_turn(scheduler: Scheduler, me: OwnThread, manager: Any, timeout: float) -> list[Any]:
            __tracebackhide__ = True
            me.task_name = functools.partial(self._task_name, scheduler)
            scheduler.after_change()
            scheduler.point(me, scheduler.points.fixed(PointType.SYNC))
            pending = self._deadlines.get(me) or []
            pending[:] = [each for each in pending if each.scope._registered_deadline < math.inf]
            if pending and self._stall(scheduler, me, pending, is_busy=not timeout):
                timeout = 0
            events: list[Any] = []

            def attempt(seconds: float) -> bool:
                events[:] = real(manager, seconds)
                return bool(events)

            def is_over() -> bool:
                ready = select.poll()
                ready.register(manager._epoll)
                return bool(ready.poll(0))

            # The loop always listens on a socket of its own, through which other threads wake it.
            waiting = manager.statistics()
            is_external = waiting.tasks_waiting_read + waiting.tasks_waiting_write > 1
            wait = Wait("I/O" if is_external else "something to wake trio", is_over, None, is_external, details=list)
            timer = min(pending, key=lambda each: each.when).timer if pending else None
            scheduler.wait(me, wait, attempt, -1 if timeout >= _NO_DEADLINE else timeout, timer)
            return events

        return get_events

    def _stall(self, scheduler: Scheduler, me: OwnThread, pending: list[_Deadline], is_busy: bool) -> bool:
        """Return whether the loop has stalled until a deadline, which then passes before work that was in time."""
        now = self._trio.current_time()
        first = now if is_busy else max(now, min(each.when for each in pending))
        early = sorted((each for each in pending if each.when > first), key=lambda each: not each.timer.cancels)
        for timer, _, when, task in early[:_DEADLINES_OFFERED]:
            point = scheduler.points.turn(timer.key, _awaiting(task, scheduler) if timer.cancels else None)
            if scheduler.stall_loop(me, point, timer, scheduler.clock.now + when - now):
                remark = f"runs out, as the loop stalls for {(when - now) * 1000:.0f} ms"
                scheduler.tell(me, _name_of(task, scheduler), Action.DEVIATES, timer.point, remark)
                return True
        return False

    def _watch_deadline(self, real: Function) -> Function:
        def add(deadlines: object, when: float, scope: Any, /) -> None:
            __tracebackhide__ = True
            real(deadlines, when, scope)
            control, task = controlled(), getattr(self._core.GLOBAL_RUN_CONTEXT, "task", None)
            if control is None or task is None or self._is_postponing:
                return
            is_real_time = type(self._trio.lowlevel.current_clock()) is self._core.SystemClock
            if is_real_time and 0 < when - self._trio.current_time() < SHORT:
                self._note_deadline(*control, _Deadline(_timer(*control, get_frame(1)), scope, when, task))

        return add

    def _note_deadline(self, scheduler: Scheduler, me: OwnThread, deadline: _Deadline) -> None:
        stall = scheduler.stall.plan if scheduler.stall and scheduler.stall.plan.timer == deadline.timer.key else None
        control, left = stall and stall.control, deadline.when - self._trio.current_time()
        if control in (Control.AT_ONCE, Control.ALREADY_DUE, Control.BEFORE_WORK):
            scheduler.clock.stall_until(scheduler.clock.now + left)
        if control is Control.BEFORE_WORK and stall is not None and stall.cancellation is not None:
            cancel_before_work(get_frame(1), stall.cancellation, deadline.scope.cancel)
        if control is Control.POSTPONED:
            self._is_postponing = True
            deadline.scope.deadline = deadline.when + left
            self._is_postponing = False
        self._deadlines.add(me, [*(self._deadlines.get(me) or ()), deadline])
        scheduler.note_timer(deadline.timer)


def _timer(scheduler: Scheduler, me: OwnThread, frame: FrameType) -> Timer:
    points, stack = scheduler.points, [each for each, _ in traceback.walk_stack(frame)]
    is_sleep = any(points.stacks.of(each).dotted == "trio._timeouts.sleep_until" for each in stack)
    is_for_test = any(points.is_in_test_file(each.f_code) for each in stack)
    point = points.call(PointType.TIMER, frame)
    return Timer(point.key ^ me.key ^ is_sleep, point, not is_sleep, is_sleep or not is_for_test)


def _awaiting(task: Any, scheduler: Scheduler) -> FrameType | None:
    """Return the task's innermost frame of explored code."""
    frames = [frame for frame, _ in task.iter_await_frames() if frame and scheduler.points.is_explored(frame)]
    return frames[-1] if frames else None


def _name_of(task: Any, scheduler: Scheduler) -> str:
    return scheduler.task_names.of(task, f"task {str(task.name).rpartition('.')[2]}")
