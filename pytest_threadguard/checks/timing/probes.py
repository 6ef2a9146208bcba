"""See the calls that sleep, wait, read a clock or hand work over, and let a stall be made at them."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ...recorder.guard import CrashGuard
from ...runtime import cpython
from ...runtime.cpython import IMMUTABLE_TYPE, get_frame
from ...runtime.known_code import TESTING_PACKAGES
from ...runtime.patching import Function, Patcher
from ...runtime.real import Real
from . import clocks
from .stalls import How, Staller
from .steps import Action, Step, Trace, is_standard_frame

TIMED_WAITS = {
    "threading": "Event.wait Condition.wait Condition.wait_for Semaphore.acquire Barrier.wait Thread.join",
    "queue": "Queue.get Queue.put",
    "concurrent.futures._base": "Future.result Future.exception",
    "concurrent.futures": "wait",
    "subprocess": "Popen.wait Popen.communicate",
    "multiprocessing.process": "BaseProcess.join",
    "multiprocessing.queues": "Queue.get",
    "multiprocessing.synchronize": "Event.wait Condition.wait",
    "multiprocessing.connection": "Connection.poll wait",
    "multiprocessing.pool": "ApplyResult.get ApplyResult.wait",
}
"""Each has a parameter called `timeout`."""
HAND_OVERS = {
    "threading": "Event.set",
    "socket": "socket.send socket.sendall socket.sendto",
    "asyncio": "BaseEventLoop.call_soon_threadsafe",
    "multiprocessing.connection": "Connection.send",
}
SOCKET_WAITS = {"socket": "socket.accept socket.recv socket.recv_into socket.recvfrom"}
SELECTS = {"selectors": "DefaultSelector.select PollSelector.select"}
_LONGEST_SLEEP = 0.25
"""In an extra run a thread sleeps in parts of this length, so that it can be ended if it is left behind."""
TimeoutOf = Callable[[tuple[Any, ...], dict[str, Any], FrameType], object]


class Probes:
    """The patches last for the session, so that they also see a wider fixture's threads and `from time import`."""

    _guard: CrashGuard

    def __init__(self) -> None:
        """The clocks are replaced at once, before a conftest.py can keep one in a default argument or an object."""
        self.trace: Trace | None = None
        self.staller: Staller | None = None
        self.is_extra_run = False
        self.sockets: dict[int, Any] = {}
        """By thread, this has the socket on which it is blocked."""
        self._patcher, self.clock_patcher = Patcher(), Patcher()
        """The clocks are patched before the recorder and other checks make their patches, and the rest after."""
        self.inside: set[int] = set()
        """These threads are in a call that we see. The calls that it makes in turn are no steps."""
        self._timers: dict[int, tuple[weakref.ref[Any], Step]] = {}
        clocks.replace_built_ins(self.clock_patcher, {"sleep": self._sleep} | dict.fromkeys(clocks.CLOCKS, self._clock))

    def install(self, guard: CrashGuard) -> None:
        """Call this after the recorder has made its patches, and `remove` before it undoes them."""
        self._guard = guard
        self.patch(TIMED_WAITS, self._timed_wait)
        self.patch(HAND_OVERS, lambda real: self._call(real, Action.HAND_OVER, lambda *_: None))
        self.patch(SOCKET_WAITS, self._socket_wait)
        self.patch(SELECTS, lambda real: self._call(real, Action.WAIT, functools.partial(_timeout_of_select, 1)))
        self.patch(
            {"select": "select"}, lambda real: self._call(real, Action.WAIT, functools.partial(_timeout_of_select, 3))
        )
        self.patch({"asyncio": "BaseEventLoop.call_at"}, functools.partial(self._timer, True))
        self.patch(
            {"asyncio": "BaseEventLoop.call_later", "uvloop": "Loop.call_later"}, functools.partial(self._timer, False)
        )
        self.patch({"asyncio": "TimerHandle.cancel"}, self._cancel)

    def remove(self) -> None:
        self._patcher.undo()

    def watch(self, trace: Trace | None, staller: Staller | None = None) -> None:
        self.trace, self.staller = trace, staller
        self._timers.clear()

    def patch(self, table: dict[str, str], make_wrapper: Callable[[Function], Function]) -> None:
        def patch(paths: str, module: ModuleType) -> None:
            for path in paths.split():
                cls, _, name = path.rpartition(".")
                holder = getattr(module, cls, None) if cls else module
                if isinstance(holder, type) and holder.__flags__ & IMMUTABLE_TYPE:
                    continue  # gevent has put a class of its own there.
                with self._guard:
                    self._patcher.wrap(holder, name, make_wrapper)

        for module_name, paths in table.items():
            self._patcher.when_imported(module_name, functools.partial(patch, paths))

    def step(self, action: Action, frame: FrameType, timeout: object = None) -> Step | None:
        trace = self.trace
        if trace is None or (action in (Action.SLEEP, Action.WAIT) and not _is_timeout(timeout)):
            return None
        try:
            step = trace.add(action, frame)
            if step is not None and isinstance(timeout, int | float) and _is_timeout(timeout):
                step.timeout = max(0, timeout)
        except Exception as error:
            self._guard.caught(error)
            return None
        return step

    def woke(self, frame: FrameType) -> None:
        """A thread that `threading` does not list yet is still holding up the one that starts it."""
        trace, staller, ident = self.trace, self.staller, Real.get_ident()
        if trace is not None and ident != trace.main and ident in cpython.running_threads():
            trace.last_wake = Real.monotonic()
            if staller is not None:
                staller.on_wake(frame)

    def _call(self, real: Function, action: Action, timeout_of: TimeoutOf, hands_over: bool = False) -> Function:
        def probed(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident, step = Real.get_ident(), None
            is_outermost = ident not in self.inside
            try:
                if is_outermost:
                    self.inside.add(ident)
                    step = self._enter(action, timeout_of(args, kwargs, get_frame(1)), hands_over, get_frame(1))
                return real(*args, **kwargs)
            finally:
                del args, kwargs  # A traceback reaches this frame, and would close a cycle.
                if is_outermost:
                    self.inside.discard(ident)
                    self.leave(step, get_frame(1))

        return probed

    def _enter(self, action: Action, timeout: object, hands_over: bool, frame: FrameType) -> Step | None:
        if (trace := self.trace) is None:
            return None
        action = Action.HAND_OVER if hands_over and timeout is None else action
        if action is Action.HAND_OVER and Real.get_ident() != trace.main:
            self.woke(frame)  # We may not have seen the wait from which this thread woke.
            return None if is_standard_frame(frame) else self.step(Action.SIGNAL, frame)
        step = self.step(action, frame, timeout)
        if (staller := self.staller) is not None:
            staller.before(step)
        return step

    def leave(self, step: Step | None, frame: FrameType) -> None:
        if step is not None:
            step.ended = Real.monotonic()
            if (staller := self.staller) is not None:
                staller.after(step)
        self.woke(frame)

    def _timed_wait(self, real: Function) -> Function:
        position = list(inspect.signature(real).parameters).index("timeout")

        def timeout_of(args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> object:
            return args[position] if len(args) > position else kwargs.get("timeout")

        return self._call(real, Action.WAIT, timeout_of, hands_over=real.__name__ == "put")

    def _socket_wait(self, real: Function) -> Function:
        def receive(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self.sockets[Real.get_ident()] = connection
            try:
                return real(connection, *args, **kwargs)
            finally:
                self.sockets.pop(Real.get_ident(), None)

        # A timeout of zero is that of a loop's socket, which never waits.
        return self._call(receive, Action.WAIT, lambda args, kwargs, caller: args[0].timeout or None)

    def _sleep(self, real: Function) -> Function:
        def sleep(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if self.is_extra_run and len(args) == 1 and _is_timeout(args[0]) and args[0] > _LONGEST_SLEEP:
                due = Real.monotonic() + args[0]
                while due - Real.monotonic() > _LONGEST_SLEEP:
                    real(_LONGEST_SLEEP, **kwargs)
                args = (max(0, due - Real.monotonic()),)
            real(*args, **kwargs)

        return self._call(sleep, Action.SLEEP, lambda args, kwargs, caller: args[0] if args else None)

    def _clock(self, real: Function) -> Function:
        def read_clock() -> Any:
            __tracebackhide__ = True
            if self.trace is None or (reader := _reader(get_frame().f_back)) is None:
                return real()
            step = self.step(Action.CLOCK, reader)
            if (staller := self.staller) is not None:
                staller.before(step)
            reading = real()
            self.leave(step, reader)
            return reading

        return read_clock

    def _timer(self, is_absolute: bool, real: Function) -> Function:
        def add_timer(loop: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            staller, step = self.staller, None
            if self.trace is not None and len(args) > 1 and _is_timeout(args[0]):
                step = self._timer_step(args[0] - Real.monotonic() if is_absolute else args[0], get_frame(1))
            if step is None:
                return real(loop, *args, **kwargs)
            step.is_on_loop = True
            if staller is not None and staller.is_at(step, How.FIRE):
                args = (args[0], functools.partial(_fire_late, staller, step, args[1]), *args[2:])
            handle = real(loop, *args, **kwargs)
            # Until it is cancelled, a timer counts as one that runs out.
            step.ended, self._timers[id(handle)] = step.due, (weakref.ref(handle), step)
            if staller is not None:
                staller.before(step)
                staller.after(step)
            return handle

        return add_timer

    def _timer_step(self, delay: float, caller: FrameType) -> Step | None:
        if caller.f_code.co_qualname == "BaseEventLoop.call_later":
            return None  # We have seen that call already.
        return self.step(Action.SLEEP if caller.f_code.co_name == "sleep" else Action.WAIT, caller, delay)

    def _cancel(self, real: Function) -> Function:
        def cancel(handle: object, /) -> Any:
            __tracebackhide__ = True
            if (timer := self._timers.pop(id(handle), None)) is not None and timer[0]() is handle:
                timer[1].ended = min(timer[1].ended, Real.monotonic())
            return real(handle)

        return cancel


def _is_timeout(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value < 1e9


def _timeout_of_select(position: int, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> object:
    """When a loop or a server polls, nothing depends on the timeout."""
    if is_standard_frame(caller):
        return None
    return args[position] if len(args) > position else kwargs.get("timeout")


def _reader(frame: FrameType | None) -> FrameType | None:
    """Return the frame that wants to know the time. The standard library's own readings are part of its waits."""
    if frame is not None and frame.f_code.co_qualname == "BaseEventLoop.time":
        frame = frame.f_back
    if frame is None or is_standard_frame(frame):
        return None
    return None if str(frame.f_globals.get("__name__")).partition(".")[0] in TESTING_PACKAGES else frame


def _fire_late(staller: Staller, step: Step, callback: Function, *args: object) -> None:
    staller.stand_still(step)
    callback(*args)
