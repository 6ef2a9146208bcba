"""Test that an object's stop method keeps the contract of check_lifecycle."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ...detectors.aio.loops import Loops
from ...introspection import tracebacks
from ...introspection.stacks import Stacks
from ...judging.snapshots import Leaks, LeaksSince, Moment
from ...model.findings import Frame
from ...model.requirements import STOP_METHODS
from ...model.severity import Severity
from ...ownership.records import Rating
from ...recorder.aio.coroutines import await_stack
from ...run import Run
from ...runtime.names import describe_error
from ...runtime.real import Real, pause
from ...session.async_wait import next_turn, wait_out

_PATIENCE_IN_LOCKSTEP = 0.2
"""After this long we take the other call to be blocked, and stop waiting for it."""
_LINES_IN_LOCKSTEP = 200
"""A check and the act that depends on it come early in a stop method, and a long one must still end in time."""
_USE_THE_ASYNC_FORM = "Use `await threadguard.acheck_lifecycle(...)`."


class Contract:
    """Each broken clause adds a message, and the frames that show it, to `broken`."""

    def __init__(self, run: Run, start: str | None, stop: str | None, timeout: float, grace: float | None) -> None:
        self.broken: list[tuple[str, Sequence[Frame]]] = []
        self.leaks: Leaks = []
        self._run = run
        self._checker, self._stacks = run.checker, run.stacks
        self._start = start
        self._stop = stop
        self._timeout = timeout
        self._grace = grace
        self._hung = False
        self._call = ""

    def _method(self, obj: object, names: Sequence[str], prefer_async: bool) -> Callable[[], Any]:
        __tracebackhide__ = True
        found = {name: getattr(obj, name) for name in names if callable(getattr(obj, name, None))}
        if not found:
            raise TypeError(
                f"threadguard: {type(obj).__name__} has no {' or '.join(names)} method. Name the right one."
            )
        name = min(found, key=lambda name: inspect.iscoroutinefunction(found[name]) != prefer_async)
        self._call = f"{type(obj).__name__}.{name}()"
        return found[name]  # type: ignore[no-any-return]

    @property
    def _stop_names(self) -> Sequence[str]:
        return STOP_METHODS if self._stop is None else [self._stop]

    def _leaks_since(self, moment: Moment) -> LeaksSince:
        return self._checker.since(moment, 0 if self._hung else self._grace)

    def _left_behind(self, leaks: Leaks, occasion: str) -> None:
        known = {finding.cause for _, finding in self.leaks}
        if not self._hung and any(not finding.baselined and finding.cause not in known for _, finding in leaks):
            self.broken.append((f"{self._call} left something running{occasion}", ()))
        self.leaks += leaks

    def _raised(self, error: BaseException, clause: str) -> None:
        frames = self._stacks.resolve(tracebacks.stack_of(error, self._stacks))
        self.broken.append((f"{self._call} {clause}raised {describe_error(error)}", frames))

    def _timed_out(self, clause: str, frames: Sequence[Frame], helpers: Sequence[object]) -> None:
        self._hung = True
        self.broken.append((f"{self._call} {clause}did not return within {self._timeout:g} s", frames))
        for record in self._run.inventory.records():
            if any(record.subject() is helper for helper in helpers):
                record.creation.rating = Rating(Severity.OFF)  # ours, and this message covers it


class ThreadedContract(Contract):
    def check(self, factory: Callable[[], object]) -> None:
        __tracebackhide__ = True
        moment = self._checker.now()
        stop = self._make(factory)
        stopped = self._call_from_threads(stop, 1, "")
        self._left_behind(self._leaks_since(moment).wait(), "")
        if stopped and self._call_from_threads(stop, 1, "is not safe to call twice: the second call "):
            moment = self._checker.now()
            self._call_from_threads(self._make(factory), 2, "is not safe from two threads at once: one call ")
            self._left_behind(self._leaks_since(moment).wait(), " when called from two threads at once")

    def _make(self, factory: Callable[[], object]) -> Callable[[], Any]:
        __tracebackhide__ = True
        obj = _refuse_awaitable(factory(), "the factory")
        stop = self._method(obj, self._stop_names, prefer_async=False)
        call = self._call
        if inspect.iscoroutinefunction(stop):
            raise TypeError(f"threadguard: {call} is async. {_USE_THE_ASYNC_FORM}")
        if self._start is not None:
            _refuse_awaitable(self._method(obj, [self._start], prefer_async=False)(), f"{self._start}()")
        self._call = call
        return stop

    def _call_from_threads(self, stop: Callable[[], Any], count: int, clause: str) -> bool:
        """Call `stop` on threads of ours, even for one call, so that a stop that hangs can be left behind."""
        __tracebackhide__ = True
        together, in_step = threading.Barrier(count), threading.Barrier(count)
        results: list[object] = []
        errors: list[BaseException] = []

        def call() -> None:
            together.wait()
            if count > 1:
                sys.settrace(_lockstep(self._stacks, in_step))
            try:
                results.append(stop())
            except BaseException as error:
                errors.append(error)
            finally:
                in_step.abort()

        threads = [Real.Thread(target=call, name="threadguard-stop", daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        deadline = Real.monotonic() + self._timeout + (_PATIENCE_IN_LOCKSTEP if count > 1 else 0)
        for thread in threads:
            thread.join(max(deadline - Real.monotonic(), 0))
        for result in results:
            _refuse_awaitable(result, self._call)
        if stuck := [thread for thread in threads if thread.is_alive()]:
            stacks = self._stacks
            self._timed_out(clause, stacks.resolve(stacks.stack_of_thread(stuck[0].ident)), stuck)
        elif errors:
            self._raised(errors[0], clause or "was called from a helper thread, and ")
        return not stuck and not errors


def _lockstep(stacks: Stacks, in_step: threading.Barrier) -> Callable[..., Any]:
    """Give way before each line of the user's, so that both calls pass a check before either acts on it."""
    lines_left = _LINES_IN_LOCKSTEP

    def trace(frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        nonlocal lines_left
        if event == "line" and lines_left:
            lines_left -= 1
            try:
                in_step.wait(_PATIENCE_IN_LOCKSTEP)
            except threading.BrokenBarrierError:  # the other call has ended, or waits for a lock that this one holds
                pause(0.002)
        return trace if stacks.of(frame).user else None

    return trace


def _refuse_awaitable(result: object, source: str) -> object:
    __tracebackhide__ = True
    if inspect.iscoroutine(result):
        result.close()
    if inspect.iscoroutine(result) or isinstance(result, asyncio.Future):
        raise TypeError(f"threadguard: {source} is async. {_USE_THE_ASYNC_FORM}")
    return result


class AsyncContract(Contract):
    async def check(self, factory: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self._loops = self._run.loader.built_in(Loops)
        if self._loops.running_loop() is None:
            raise RuntimeError("threadguard: acheck_lifecycle needs a running asyncio loop.")
        moment = self._checker.now()
        stop = await self._make(factory)
        stopped = await self._call_from_tasks(stop, 1, "")
        self._left_behind(await wait_out(self._leaks_since(moment), self._loops), "")
        if stopped and await self._call_from_tasks(stop, 1, "is not safe to call twice: the second call "):
            moment = self._checker.now()
            await self._call_from_tasks(await self._make(factory), 2, "is not safe from two tasks at once: one call ")
            self._left_behind(
                await wait_out(self._leaks_since(moment), self._loops), " when called from two tasks at once"
            )

    async def _make(self, factory: Callable[[], object]) -> Callable[[], Any]:
        __tracebackhide__ = True
        made = factory()
        obj = await made if inspect.iscoroutine(made) else made
        if self._start is not None:
            await _result_of(self._method(obj, [self._start], prefer_async=True))
        return self._method(obj, self._stop_names, prefer_async=True)

    async def _call_from_tasks(self, stop: Callable[[], Any], count: int, clause: str) -> bool:
        tasks = [asyncio.ensure_future(_error_of(stop)) for _ in range(count)]
        deadline = Real.monotonic() + self._timeout
        await next_turn(self._loops)
        while not all(task.done() for task in tasks) and Real.monotonic() < deadline:
            await next_turn(self._loops)
        if stuck := [task for task in tasks if not task.done()]:
            self._timed_out(clause, self._stacks.resolve(await_stack(self._stacks.code, stuck[0])), stuck)
            for task in stuck:
                task.cancel()
            await next_turn(self._loops)
        elif errors := [error for task in tasks if (error := task.result())]:
            self._raised(errors[0], clause)
        return not stuck and not errors


async def _result_of(function: Callable[[], Any]) -> None:
    result = function()
    if inspect.isawaitable(result):
        await result


async def _error_of(stop: Callable[[], Any]) -> BaseException | None:
    try:
        await _result_of(stop)
    except (Exception, asyncio.CancelledError) as error:
        return error
    return None
