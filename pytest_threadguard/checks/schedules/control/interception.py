"""Bring clocks, sleeps, raw threads, child processes and lines of code under the scheduler."""

import _thread
import functools
import inspect
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from os import fsdecode
from os.path import normpath
from pathlib import PosixPath, WindowsPath
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from ....runtime import cpython_sync
from ....runtime.cpython import get_frame
from ....runtime.identity import IdentityMap
from ....runtime.known_code import ON_REAL_TIME
from ....runtime.patching import Function, Patcher, StandIn
from ....runtime.real import Real
from ...sync.hooks import Hooks
from ...sync.primitives import is_timeout
from .own_threads import OwnThread, Wait
from .scheduler import SLEEP, Scheduler
from .switch_points import PointType, checksum

_CLOCKS = ("monotonic", "perf_counter", "time")
_FILE_FUNCTIONS = (open, os.open, os.remove, os.unlink, os.rename, os.replace, os.mkdir, os.rmdir)
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OPCODES_BY_FRAME = sys.version_info < (3, 12)
"""Later versions rewrite the code for all threads when a frame asks for opcodes, so there we ask once for each call."""
Trace = Callable[[FrameType, str, object], Any]


def controlled() -> tuple[Scheduler, OwnThread] | None:
    """Return the scheduler and the calling thread, if that is one of its own."""
    scheduler = Hooks.controller
    if isinstance(scheduler, Scheduler) and (me := scheduler.me()) is not None:
        return scheduler, me
    return None


def intercept(patcher: Patcher) -> None:
    makers: list[tuple[object, Callable[[Any], object]]] = [(time.sleep, _Sleep), (Real.start_thread, _StartRaw)]
    makers += [(getattr(time, name + unit), _Clock) for name in _CLOCKS for unit in ("", "_ns")]
    makers += [(function, _OnFile) for function in _FILE_FUNCTIONS]
    # What is no longer built in has been mocked by a wider fixture, and stays so.
    stand_ins = {id(real): make(real) for real, make in makers if type(real) in (BuiltinFunctionType, StandIn)}
    stand_ins[id(_thread.start_new_thread)] = _StartRaw(Real.start_thread)  # The leak check has replaced it.
    for module, name, value in _built_ins_in_modules():
        if id(value) in stand_ins and not (module is threading and value is Real.start_thread):
            patcher.replace(module, name, stand_ins[id(value)])
    patcher.when_imported("subprocess", lambda module: patcher.wrap(module.Popen, "__init__", _watch_child))
    patcher.when_imported(
        "multiprocessing.process", lambda module: patcher.wrap(module.BaseProcess, "start", _watch_child)
    )


def _built_ins_in_modules() -> Iterator[tuple[ModuleType, str, object]]:
    """`from time import sleep` leaves a reference in the importing module."""
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module_name.partition(".")[0] not in ON_REAL_TIME:
            for name, value in list(vars(module).items()):
                if type(value) is BuiltinFunctionType or type(value) is StandIn:
                    yield module, name, value


class _StandIn:
    """This is an object and not a function because, like the built-in, it must not bind when it is kept on a class."""

    def __init__(self, real: Function) -> None:
        self._real = real
        functools.update_wrapper(self, real)  # type: ignore[arg-type]


class _Clock(_StandIn):
    def __init__(self, real: Function) -> None:
        super().__init__(real)
        self._origin: tuple[object, Any] = (None, 0)

    def __call__(self) -> Any:
        if (control := controlled()) is None:
            return self._real()
        clock = control[0].clock
        if self._origin[0] is not clock:
            real = self._real()
            self._origin = (clock, real - (clock.now if type(real) is float else round(clock.now * 1e9)))
        origin = self._origin[1]
        return origin + (clock.read() if type(origin) is float else round(clock.read() * 1e9))


class _Sleep(_StandIn):
    def __call__(self, seconds: Any, /) -> None:
        __tracebackhide__ = True
        if (control := controlled()) is None or not is_timeout(seconds):
            self._real(seconds)
            return
        scheduler, me = control
        if seconds:
            scheduler.wait(me, Wait(SLEEP, bool), _doze, seconds)
        else:
            scheduler.point(me, scheduler.points.call(PointType.SYNC, get_frame(1)), yields=True)


def _doze(seconds: float) -> bool:
    if seconds:
        Real.sleep(seconds)
    return False


class _OnFile(_StandIn):
    def __call__(self, *given: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        if (control := controlled()) is not None:
            writes, paths = True, given[:2] if self._real.__name__ in ("rename", "replace") else given[:1]
            if self._real.__name__ == "open":
                how = given[1] if len(given) > 1 else named.get("mode", named.get("flags", "r"))
                writes = how.strip("rbt") != "" if type(how) is str else type(how) is int and bool(how & _WRITING_FLAGS)
            for path in paths:
                if type(path) in (str, bytes, PosixPath, WindowsPath):
                    control[0].touch_file(control[1], normpath(fsdecode(path)), writes)
        return self._real(*given, **named)

    # Sets such as os.supports_dir_fd hold the real function.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)


class _StartRaw(_StandIn):
    def __call__(self, *given: Any) -> Any:
        is_valid = len(given) in (2, 3) and callable(given[0]) and all(map(isinstance, given[1:], (tuple, dict)))
        if (control := controlled()) is None or not is_valid:
            return self._real(*given)
        scheduler, me = control
        call = functools.partial(given[0], *given[1], **(given[2] if len(given) == 3 else {}))
        child = scheduler.admit(me, f"raw thread {me.path}.{me.children + 1}")

        def body() -> None:
            sys.settrace(tracer_for(scheduler))
            call()

        try:
            return self._real(scheduler.run_as, (child, body))
        except Exception:
            scheduler.dismiss(child)
            raise


def _watch_child(real: Function) -> Function:
    def start_child(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (control := controlled()) is not None:
            control[0].clock.has_children = True
        return real(*args, **kwargs)

    return start_child


def tracer_for(scheduler: Scheduler) -> Trace:
    points, reach, never_traced = scheduler.points, scheduler.point, scheduler.points.never_traced

    def on_call(frame: FrameType, event: str, argument: object) -> Trace | None:
        if Hooks.controller is not scheduler:
            cpython_sync.stop_opcode_events(frame)
            sys.settrace(None)  # in a thread that outlived the run, or a forked child
            return None
        if id(frame.f_code) in never_traced or not points.is_traced(frame):
            return None
        if frame.f_code is points.test:
            scheduler.test_resumed_at = frame.f_lineno
        if points.by_opcode or (not _OPCODES_BY_FRAME and points.accesses_of(frame.f_code).after_calls):
            frame.f_trace = on_step  # 3.13 heeds the next line only if this is set
            frame.f_trace_opcodes = True
        return on_step

    def on_step(frame: FrameType, event: str, argument: Any) -> Trace:
        __tracebackhide__ = True
        point = None
        if event == "opcode":
            if frame.f_lasti in points.accesses_of(frame.f_code).after_calls:
                point = points.after_call(frame)
            elif points.by_opcode:
                point = points.opcode(frame)
        elif event == "line":
            point = points.line(frame)
            if _OPCODES_BY_FRAME:
                frame.f_trace_opcodes = point.has_inner or points.by_opcode
        elif event == "exception":
            scheduler.note_error(frame, argument[1], argument[2])
        elif frame.f_trace_opcodes:  # It returns, and a generator may be resumed in any thread.
            cpython_sync.stop_opcode_events(frame, with_callers=False)
        if point is not None and Hooks.controller is scheduler and (me := scheduler.me()) is not None:
            try:
                reach(me, point, frame=frame)
            except BaseException:  # CPython then drops this thread's trace function.
                cpython_sync.stop_opcode_events(frame)
                raise
        return on_step

    return on_call


def cancel_before_work(frame: FrameType, cancellation: BaseException, expire: Callable[[], object]) -> None:
    """Expire a deadline that `frame` is setting, and cancel the coroutine that asked for it at its next line."""
    trace, scheduler = sys.gettrace(), Hooks.controller

    def on_step(frame: FrameType, event: str, argument: object) -> None:
        if event == "line" and Hooks.controller is scheduler:
            expire()
            # CPython turns tracing off when a trace function raises, and then drops that function.
            weakref.finalize(frame.f_trace, sys.settrace, trace)
            raise cancellation.with_traceback(None)

    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code.co_flags & inspect.CO_COROUTINE and outer.f_code.co_name != "__aenter__":
            outer.f_trace = functools.partial(on_step)
            return


class StableHashes:
    """Makes sets of threads and futures iterate in the same order in every run, and in every process.

    The patcher must last for the session, since an object that outlives its run has to keep its hash.
    """

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._hashes: IdentityMap[int] = IdentityMap()
        self._patch(Real.Thread)
        patcher.when_imported("concurrent.futures", lambda module: self._patch(module.Future))

    def _patch(self, cls: type) -> None:
        self._patcher.wrap(cls, "__init__", self._watch_init)
        self._patcher.wrap(cls, "__hash__", lambda real: lambda obj: self._hashes.get(obj) or real(obj))

    def _watch_init(self, real: Function) -> Function:
        def initialise(obj: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if (control := controlled()) is not None and self._hashes.get(obj) is None:
                me = control[1]
                me.objects_made += 1
                self._hashes.add(obj, checksum(f"{me.path} {me.objects_made}"))
            real(obj, *args, **kwargs)

        return initialise
