"""Bring selectors and asyncio's loops under the scheduler, and vary what wakes a task."""

import functools
import itertools
import traceback
import types
from collections import deque
from collections.abc import Callable, Generator, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ....model.findings import Note
from ....recorder.aio.coroutines import await_stack, coroutine_frames
from ....runtime import cpython_sync
from ....runtime.cpython import get_frame, running_loop
from ....runtime.identity import IdentityMap
from ....runtime.patching import Function, Patcher
from ... import spelling
from .explanation import Action
from .interception import cancel_before_work, controlled
from .own_threads import OwnThread, Wait
from .plans import Control
from .scheduler import FOR_EVER, Scheduler
from .stalls import SHORT, Timer
from .switch_points import PointType, SwitchPoint, SwitchPoints
from .wait_graph import telling

_SELECTORS = ("SelectSelector", "PollSelector", "EpollSelector", "DevpollSelector", "KqueueSelector")
_LONGEST_HOLD = 1000
"""We let go after this many loop turns, since a task may poll with sleep(0) for the one that is held."""
_TASKS_SHOWN = 6
_WRAPPERS_AT_MOST = 5
_TIMERS_OFFERED = 4
_LONGEST_DELAY = 0.02
_UNTIL_IDLE, _ONE_TURN = 1, 2
_DELAYED, _OVERTAKEN = 1, 2


def _lateness(choice: int, delay: float) -> float:
    """Return a lateness that is small against the delay, so that a test that leaves itself a margin still passes.

    A delayed loop is later, but keeps its timers in order.
    """
    return min(delay * 0.22, 0.005) if choice == _OVERTAKEN else min(delay * 0.6 + 0.0011, _LONGEST_DELAY)


class _ShortTimer(NamedTuple):
    timer: Timer
    handle: Any
    when: float
    task: Any
    """The timer will cancel this task."""


class _LoopState:
    def __init__(self) -> None:
        self.turns = 0
        self.held: deque[tuple[int, Any, str, SwitchPoint]] = deque()
        """Each entry has the turn by which a handle is let go, the handle, its task's name, and its place."""
        self.to_hold: set[int] = set()
        self.held_files: dict[int, int] = {}
        self.delays: dict[float, float] = {}
        self.timers: list[_ShortTimer] = []


class ControlledLoops:
    def __init__(self, patcher: Patcher, reorder_tasks: bool) -> None:
        self._patcher = patcher
        self._reorder_tasks = reorder_tasks
        self._states: IdentityMap[_LoopState] = IdentityMap()
        self._asyncio: Any = None
        patcher.when_imported("selectors", self._patch_selectors)
        patcher.when_imported("asyncio", self._patch_asyncio)
        if reorder_tasks:
            patcher.when_imported("unittest.mock", self._patch_mocks)

    def _patch_selectors(self, module: ModuleType) -> None:
        for name in _SELECTORS:
            self._patcher.wrap(getattr(module, name, None), "select", self._watch_select)

    def _patch_asyncio(self, module: ModuleType) -> None:
        self._asyncio = module
        self._patcher.wrap(module.BaseEventLoop, cpython_sync.RUN_LOOP_TURN, self._watch_turn)
        self._patcher.wrap(module.BaseEventLoop, "call_at", self._watch_timer)
        self._patcher.wrap(getattr(module, "IocpProactor", None), "select", self._watch_proactor)

    def _patch_mocks(self, module: ModuleType) -> None:
        self._patcher.wrap(module.AsyncMockMixin, cpython_sync.AWAIT_MOCK, self._watch_mock)

    def _state(self, loop: object) -> _LoopState:
        return self._states.get(loop) or self._states.add(loop, _LoopState()).value

    def _running_loop(self) -> Any:
        return self._asyncio and running_loop(self._asyncio)

    def _task_name(self, scheduler: Scheduler) -> str | None:
        task = self._asyncio.current_task() if self._running_loop() else None
        return None if task is None else _name_of(task, scheduler)

    def _watch_turn(self, real: Function) -> Function:
        def run_turn(loop: Any, /) -> None:
            __tracebackhide__ = True
            if (control := controlled()) is None:
                real(loop)
                return
            scheduler, me = control
            me.task_name = functools.partial(self._task_name, scheduler)
            state, goes_on = self._state(loop), False
            state.turns += 1
            try:
                scheduler.after_change()  # the last turn may have written to another loop's socket
                scheduler.point(me, scheduler.points.fixed(PointType.SYNC))
                if self._reorder_tasks:
                    self._reorder(scheduler, me, loop, state)
                if state.timers:
                    self._vary_turn(scheduler, me, loop, state)
                real(loop)
                goes_on = scheduler.in_control and not cpython_sync.is_stopping(loop)
            finally:
                while state.held and not goes_on:
                    cpython_sync.ready_handles(loop).appendleft(state.held.pop()[1])

        return run_turn

    def _vary_turn(self, scheduler: Scheduler, me: OwnThread, loop: Any, state: _LoopState) -> None:
        """The loop may stall until a timer is due, which then ends before work that would have been in time."""
        now = loop.time()
        state.timers = [each for each in state.timers if each.when > now and not each.handle.cancelled()]
        first = 0 if cpython_sync.ready_handles(loop) else min((each.when for each in state.timers), default=0)
        early = [each for each in state.timers if each.when > first]
        for timer, _, when, task in sorted(early, key=lambda each: not each.timer.cancels)[:_TIMERS_OFFERED]:
            point = scheduler.points.turn(timer.key, _awaiting(task))
            if scheduler.stall_loop(me, point, timer, scheduler.clock.now + when - now):
                remark = f"runs out, as the loop stalls for {(when - now) * 1000:.0f} ms"
                scheduler.tell(me, _name_of(task, scheduler) if task else me.name, Action.DEVIATES, timer.point, remark)
                return

    def _reorder(self, scheduler: Scheduler, me: OwnThread, loop: Any, state: _LoopState) -> None:
        ready = cpython_sync.ready_handles(loop)
        for handle in list(ready):
            task = cpython_sync.stepped_by(handle)
            if not isinstance(task, self._asyncio.Task) or not (len(ready) > 1 or state.held):
                continue
            frames = [frame for frame in coroutine_frames(task) if scheduler.points.is_explored(frame)]
            if not frames:
                continue
            point = scheduler.points.call(PointType.TASK, frames[-1])
            choice = _UNTIL_IDLE if id(task) in state.to_hold else scheduler.vary(me, point, _ONE_TURN)
            if choice:
                ready.remove(handle)
                until = state.turns + (_LONGEST_HOLD if choice == _UNTIL_IDLE else 1)
                state.held.append((until, handle, _name_of(task, scheduler), point))
                scheduler.tell(me, _name_of(task, scheduler), Action.DEVIATES, point, "is ready, and is held here")
        state.to_hold.clear()
        for entry in list(state.held):
            until, handle, name, point = entry
            if until <= state.turns or not ready:
                state.held.remove(entry)
                ready.append(handle)
                scheduler.tell(me, name, Action.RESUMES, point, "goes on")

    def _watch_mock(self, real: Function) -> Function:
        async def await_mock(mock: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            choice = self._vary_mock(get_frame(1))
            if choice == 2:
                await self._suspend()
            result = await real(mock, *args, **kwargs)
            if choice == 1:
                await self._suspend()
            return result

        # A task can stall in this frame, and a replay token then depends on its name and on the text of its lines.
        await_mock.__code__ = await_mock.__code__.replace(co_qualname="Loops._watch_mock.<locals>.await_mock")
        return await_mock

    def _vary_mock(self, frame: FrameType) -> int:
        """An AsyncMock never suspends, but the I/O that it stands for does: after its effect, or before it."""
        loop, control = self._running_loop(), controlled()
        if control is None or not self._states.get(loop) or len(self._asyncio.all_tasks(loop)) < 2:
            return 0
        return control[0].vary(control[1], control[0].points.call(PointType.MOCK, frame), 2)

    @types.coroutine
    def _suspend(self) -> Generator[None, None, None]:
        self._state(self._running_loop()).to_hold.add(id(self._asyncio.current_task()))
        yield

    def _watch_timer(self, real: Function) -> Function:
        def call_at(loop: Any, /, when: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            control = controlled()
            if control is None or type(when) is not float or loop is not self._running_loop():
                return real(loop, when, *args, **kwargs)
            scheduler, me = control
            when = self._vary_timer(scheduler, me, loop, when, get_frame(1))
            sleeper = (sleep := _sleep_around(get_frame(1))) and sleep.f_back
            if sleeper and sleeper.f_code is scheduler.points.test:
                scheduler.test_slept_at = sleeper.f_lineno
                if scheduler.chooser.plan.long_pauses:
                    when += when - loop.time() + 2 * _LONGEST_DELAY
            if not 0 < when - loop.time() < SHORT:
                return real(loop, when, *args, **kwargs)
            timer, task = self._describe_timer(scheduler, me, get_frame(1), args[0] if args else None)
            stall = scheduler.stall.plan if scheduler.stall and scheduler.stall.plan.timer == timer.key else None
            if stall is not None and stall.control is Control.AT_ONCE:
                raise TimeoutError
            if stall is not None and stall.control is Control.ALREADY_DUE:
                scheduler.clock.stall_until(scheduler.clock.now + when - loop.time())
            is_postponed = stall is not None and stall.control is Control.POSTPONED
            handle = real(loop, when + (when - loop.time()) * is_postponed, *args, **kwargs)
            if stall is not None and stall.control is Control.BEFORE_WORK and stall.cancellation is not None:
                scheduler.clock.stall_until(scheduler.clock.now + when - loop.time())
                cancel_before_work(get_frame(1), stall.cancellation, functools.partial(_run_now, handle, *args))
            self._state(loop).timers.append(_ShortTimer(timer, handle, when, task))
            scheduler.note_timer(timer)
            return handle

        return call_at

    def _describe_timer(
        self, scheduler: Scheduler, me: OwnThread, frame: FrameType, callback: Any
    ) -> tuple[Timer, Any]:
        point, task = scheduler.points.call(PointType.TIMER, frame), getattr(callback, "__self__", None)
        if not isinstance(task, self._asyncio.Task):
            task = self._asyncio.current_task() if _sets_a_deadline(frame, scheduler.points) else None
        is_for_test = any(scheduler.points.is_in_test_file(info.code) for info, _ in scheduler.stacks.capture(frame))
        return Timer(point.key ^ me.key, point, task is not None, task is None or not is_for_test), task

    def _vary_timer(self, scheduler: Scheduler, me: OwnThread, loop: Any, when: float, frame: FrameType) -> float:
        point, delay = scheduler.points.call(PointType.TIMER, frame), when - loop.time()
        has_rivals = cpython_sync.ready_handles(loop) or cpython_sync.timer_deadlines(loop)
        # A sleep stands for work of about that length. Other timers are promised their order.
        options = _OVERTAKEN if _sleep_around(frame) else _DELAYED
        if delay <= 0 or not has_rivals or not (choice := scheduler.vary(me, point, options)):
            return when
        late = _lateness(choice, delay)
        scheduler.tell(me, me.doer(), Action.DEVIATES, point, f"wakes {late * 1000:.1f} ms late")
        if choice == _OVERTAKEN:
            return when + late
        self._state(loop).delays[when] = late
        return when

    def _watch_select(self, real: Function) -> Function:
        def select(selector: Any, /, timeout: Any = None) -> Any:
            __tracebackhide__ = True
            if (control := controlled()) is None:
                return real(selector, timeout)
            scheduler, me = control
            loop = self._running_loop()
            state = self._states.get(loop) if loop and cpython_sync.selector_of(loop) is selector else None
            events: list[Any] = []

            def attempt(seconds: float) -> bool:
                events[:] = real(selector, None if seconds < 0 else seconds)
                return bool(events)

            def is_over() -> bool:
                try:
                    return bool(real(selector, 0))
                except (OSError, ValueError):
                    return True  # closed meanwhile; the waiter will find that out for itself

            # A loop always listens on a socket of its own, through which other threads wake it.
            is_external = len(selector.get_map() or ()) > (state is not None)
            self._wait(scheduler, me, loop if state else None, is_external, is_over, attempt, timeout)
            return self._vary_io(scheduler, me, loop, state, events) if state and is_external else events

        return select

    def _watch_proactor(self, real: Function) -> Function:
        """The select of Windows' loop completes futures, so no other thread may call it to look."""

        def select(proactor: Any, /, timeout: Any = None) -> Any:
            __tracebackhide__ = True
            control, loop = controlled(), self._running_loop()
            if control is None or not loop or cpython_sync.selector_of(loop) is not proactor:
                return real(proactor, timeout)
            operations = cpython_sync.proactors_operations(loop, proactor)
            completed: list[Any] = []

            def is_over() -> bool:
                return bool(cpython_sync.ready_handles(loop)) or any(is_done() for is_done in operations)

            def attempt(seconds: float) -> bool:
                completed.extend(real(proactor, None if seconds < 0 else seconds))
                return bool(completed) or is_over()

            self._wait(*control, loop, bool(operations), is_over, attempt, timeout)
            return completed

        return select

    def _wait(
        self,
        scheduler: Scheduler,
        me: OwnThread,
        loop: Any,
        is_external: bool,
        is_over: Callable[[], bool],
        attempt: Callable[[float], bool],
        timeout: float | None,
    ) -> None:
        __tracebackhide__ = True
        wait = Wait("I/O" if is_external else "something to wake its event loop", is_over, is_external=is_external)
        timer = None
        if loop is not None:
            state = self._state(loop)
            wait.details = functools.partial(self._describe_tasks, scheduler, loop)
            next_timer = min(cpython_sync.timer_deadlines(loop), default=0) if timeout else 0
            if timeout and state.delays:
                timeout += state.delays.get(next_timer, 0)
            if timeout and timeout >= SHORT and next_timer > loop.time() + FOR_EVER:
                timeout = None  # asyncio looks once a day at a timer that never comes
            if timeout and timeout < SHORT and state.timers:
                timer = min(state.timers, key=lambda each: each.when).timer
        scheduler.wait(me, wait, attempt, -1 if timeout is None else max(timeout, 0), timer)

    def _vary_io(
        self, scheduler: Scheduler, me: OwnThread, loop: Any, state: _LoopState, events: list[Any]
    ) -> list[Any]:
        """Data that is not reported now is reported by a later select, as if it had come later."""
        held, is_busy = state.held_files, bool(cpython_sync.ready_handles(loop))
        point = scheduler.points.fixed(PointType.IO)
        events.sort(key=lambda event: event[0].fd)
        fresh = [key.fd for key, _ in events if key.fd not in held and key.fd != cpython_sync.wake_up_file(loop)]
        if fresh and (len(fresh) > 1 or is_busy) and (choice := scheduler.vary(me, point, min(len(fresh), 3))):
            held[fresh[choice - 1]] = state.turns + _LONGEST_HOLD
            scheduler.tell(
                me, me.name, Action.DEVIATES, point, f"I/O on ready socket {choice} of {len(fresh)} comes late"
            )
        passed = [event for event in events if held.get(event[0].fd, 0) <= state.turns]
        if held and not passed and not is_busy:
            held.clear()
            return events
        return passed

    def _describe_tasks(self, scheduler: Scheduler, loop: Any) -> Sequence[Note]:
        notes = []
        for task in sorted(self._asyncio.all_tasks(loop), key=lambda task: _name_of(task, scheduler)):
            stack = await_stack(scheduler.stacks.code, task)
            notes.append(Note("awaits", (_name_of(task, scheduler),), telling(scheduler.stacks.resolve(stack))))
        return notes[:_TASKS_SHOWN]


def _run_now(handle: Any, callback: Callable[..., object], *arguments: object) -> None:
    handle.cancel()
    callback(*arguments)


def _sleep_around(frame: FrameType) -> FrameType | None:
    for each, _ in itertools.islice(traceback.walk_stack(frame), _WRAPPERS_AT_MOST):
        if (each.f_globals.get("__name__"), each.f_code.co_name) == ("asyncio.tasks", "sleep"):
            return each
    return None


def _sets_a_deadline(frame: FrameType, points: SwitchPoints) -> bool:
    while frame.f_back and ((info := points.stacks.of(frame)).hidden or info.module == "asyncio.base_events"):
        frame = frame.f_back
    name = points.stacks.of(frame).dotted
    return name == "asyncio.tasks.wait_for" or (
        spelling.names_a_timeout(name) and not points.is_in_test_file(frame.f_code)
    )


def _awaiting(task: Any) -> FrameType | None:
    """Return the innermost frame that is not asyncio's."""
    frames = reversed(coroutine_frames(task)) if task else ()
    return next((each for each in frames if not str(each.f_globals.get("__name__")).startswith("asyncio.")), None)


def _name_of(task: Any, scheduler: Scheduler) -> str:
    name = str(task.get_name())
    function = getattr(task.get_coro(), "__name__", "")
    return scheduler.task_names.of(task, f"{name} ({function})" if function and name.startswith("Task-") else name)
