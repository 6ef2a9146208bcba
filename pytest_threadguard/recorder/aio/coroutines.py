"""Read a suspended task without running it: where it waits, and how it took its cancellation."""

import gc
import itertools
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

from ...runtime import cpython
from ..code_info import CodeTable, RawStack

GENERATOR_CLOSER = "builtins.async_generator_athrow"
_LONGEST_CHAIN = 100
_WAITS_FOR_SIGNAL = {("asyncio.locks", "Event.wait"), ("asyncio.queues", "Queue.get")}
_ASYNC_GENERATOR_STEPS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


def await_chain(task: Any) -> Iterator[tuple[object, FrameType]]:
    """Yield each coroutine or generator that the task is in, with its frame. The outermost comes first."""
    return ((step, frame) for step, frame in _steps(task) if frame is not None)


def coroutine_frames(task: Any) -> list[FrameType]:
    """Return the frames of the await chain, up to its first step that is not a plain coroutine."""
    steps = itertools.takewhile(lambda each: type(each[0]) is CoroutineType, _steps(task))
    return [frame for _, frame in steps if frame is not None]


def _steps(task: Any) -> Iterator[tuple[object, FrameType | None]]:
    step = task.get_coro()
    for _ in range(_LONGEST_CHAIN):
        if type(step) is CoroutineType:
            frame, inner = step.cr_frame, step.cr_await
        elif type(step) is GeneratorType:
            frame, inner = step.gi_frame, step.gi_yieldfrom
        elif type(step) is AsyncGeneratorType:
            frame, inner = step.ag_frame, step.ag_await
        elif type(step).__name__ in _ASYNC_GENERATOR_STEPS:
            frame, inner = None, next(iter(gc.get_referents(step)), None)  # it has no attribute for its generator
        else:
            return
        yield step, frame
        step = inner


def await_stack(code: CodeTable, task: Any) -> RawStack:
    return [(code.of(frame), max(frame.f_lasti, 0)) for _, frame in await_chain(task)][::-1]


def awaited_signal(task: Any) -> Any:
    """Return the asyncio Event or Queue on which it waits, if any."""
    chain = list(await_chain(task))
    frame = chain[-1][1] if chain else None
    if frame is None or (frame.f_globals.get("__name__"), frame.f_code.co_qualname) not in _WAITS_FOR_SIGNAL:
        return None
    return cpython.first_argument(frame)


def has_fired(signal: Any) -> bool:
    return signal is not None and bool(signal.is_set() if hasattr(signal, "is_set") else not signal.empty())


def cancellation_is_on_its_way(task: Any) -> bool:
    """Return whether the task was cancelled and has not run since, or the next step of its cleanup is due."""
    awaited = cpython.awaited_future(task)
    if cpython.cancellation_is_queued(task):
        return True
    if awaited is None or awaited.done():
        # One that swallowed it in a tight loop is about to run too, whenever we look.
        is_woken_by_it = awaited is not None and (awaited.cancelled() or bool(cpython.gathered_futures(awaited)))
        return is_woken_by_it or is_handling_cancellation(task)
    # Cancelling a task that awaits others cancels those first.
    others = cpython.gathered_futures(awaited) or [awaited]
    return any(other.done() or (hasattr(other, "cancelling") and other.cancelling()) for other in others)


def is_handling_cancellation(task: Any) -> bool:
    """Return whether it waits inside an `except CancelledError`, a `finally` or an `__aexit__`."""
    held = (value for step, _ in await_chain(task) for value in gc.get_referents(step))
    return any(type(value).__name__ == "CancelledError" for value in held)
