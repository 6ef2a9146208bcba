"""Route locks, simple queues and threads through the hooks.

The methods of the C types are patched, not the factories. So every lock is covered, wherever it is kept and
however early it was made, and each stays the very object that it was.
"""

import functools
import queue
import threading
from collections.abc import Callable
from types import BuiltinMethodType, FrameType
from typing import Any, ClassVar

from ...runtime import cpython_sync, forks
from ...runtime.cpython import get_frame, is_running, thread_ident
from ...runtime.patching import Function, Patcher
from ...runtime.raw_locks import Mutex, original
from ...runtime.real import Real
from .hooks import LEAVE_CHILD_ALONE, Hooks, leave_child_alone

_MISSING = object()
_acquire_rlock = original(cpython_sync.RLock, "acquire")
_real_join, _real_is_alive = original(Real.Thread, "join"), original(Real.Thread, "is_alive")
_get, _put = original(cpython_sync.SimpleQueue, "get"), original(cpython_sync.SimpleQueue, "put")


class Instrumentation:
    """The patches are in place for as long as one instance is open."""

    _open: ClassVar[list["Instrumentation"]] = []
    _patcher = Patcher()
    _mutex = Mutex()

    def __init__(self) -> None:
        with self._mutex:
            self._open.append(self)
            if len(self._open) == 1:
                _patch(self._patcher)
                forks.add(LEAVE_CHILD_ALONE)

    def close(self) -> None:
        with self._mutex:
            if self in self._open:
                self._open.remove(self)
                if not self._open:
                    self._patcher.undo()
                    forks.remove(LEAVE_CHILD_ALONE)


def _patch(patcher: Patcher) -> None:
    for cls in (cpython_sync.Lock, cpython_sync.RLock):
        methods = cpython_sync.BuiltinMethods(cls)
        for name in ("acquire", "acquire_lock", "__enter__"):
            patcher.wrap(methods, name, functools.partial(_acquire, original(cls, "acquire")))
        for name in ("release", "release_lock", "__exit__"):
            patcher.wrap(methods, name, functools.partial(_release, False))
        patcher.wrap(methods, cpython_sync.RELEASE_FULLY, functools.partial(_release, True))
        patcher.wrap(methods, cpython_sync.ACQUIRE_AGAIN, _acquire_again)
    for name in cpython_sync.BOUND_BY_CONDITION:
        patcher.replace(threading.Condition, name, _Rebound(name, vars(threading.Condition).get(name, _MISSING)))
    methods = cpython_sync.BuiltinMethods(cpython_sync.SimpleQueue)
    for name, method in {"put": put, "put_nowait": put_nowait, "get": get, "get_nowait": get_nowait}.items():
        patcher.replace(methods, name, functools.wraps(getattr(methods, name))(method))  # type: ignore[arg-type]
    patcher.wrap(Real.Thread, "start", _start)
    patcher.wrap(Real.Thread, cpython_sync.RUN_THREAD, _run)
    patcher.wrap(Real.Thread, "join", _join)
    patcher.wrap(Real.Thread, "is_alive", _is_alive)


def is_timeout(value: object) -> bool:
    """Anything else is left to the real function, to be refused in its own words."""
    return isinstance(value, int | float) and 0 <= value <= threading.TIMEOUT_MAX


def _caller() -> FrameType:
    frame = get_frame(1)
    return frame.f_back or frame  # a raw thread may run the method directly


def _acquire(real: Function, replaced: Function) -> Function:
    """`real` is acquire itself also in the place of __enter__, which from 3.15 takes no timeout."""

    def acquire(lock: object, /, blocking: Any = True, timeout: Any = -1) -> Any:
        __tracebackhide__ = True
        if Hooks.forking:
            leave_child_alone()
        controller = Hooks.controller
        if controller is not None and (timeout == -1 or (blocking and is_timeout(timeout))):
            got = controller.acquire(lock, functools.partial(real, lock, True), timeout if blocking else 0, _caller())
        else:
            got = real(lock, blocking, timeout)
        for listener in Hooks.listeners if got else ():
            listener.acquired(lock, _caller(), bool(blocking) and timeout == -1)
        return got

    return acquire


def _release(fully: bool, real: Function) -> Function:
    def release(lock: object, /, *args: Any) -> Any:
        __tracebackhide__ = True
        if Hooks.forking:
            leave_child_alone()
        for listener in Hooks.listeners:
            listener.releasing(lock, _caller(), fully)
        result = real(lock, *args)
        if (controller := Hooks.controller) is not None:
            controller.released(lock)
        return result

    return release


def _acquire_again(real: Function) -> Function:
    def acquire_again(lock: object, state: tuple[int, int], /) -> None:
        __tracebackhide__ = True
        if (controller := Hooks.controller) is None:
            real(lock, state)
        else:
            controller.acquire(lock, functools.partial(_acquire_rlock, lock, True), -1, _caller())
            for _ in range(state[0] - 1):
                _acquire_rlock(lock)
        for listener in Hooks.listeners:
            for _ in range(state[0]):
                listener.acquired(lock, _caller(), True)

    return acquire_again


class _Rebound:
    """A Condition made before the patch holds its lock's real methods. This looks them up afresh."""

    def __init__(self, name: str, default: Any) -> None:
        self._name = name
        self._default = default

    def __get__(self, condition: object, cls: type | None = None) -> Any:
        value: Any = _MISSING if condition is None else vars(condition).get(self._name, _MISSING)
        if type(value) is BuiltinMethodType and isinstance(value.__self__, cpython_sync.Lock | cpython_sync.RLock):
            return getattr(value.__self__, value.__name__)
        if value is not _MISSING:
            return value
        if self._default is _MISSING:
            raise AttributeError(self._name)
        return self._default.__get__(condition, cls)

    def __set__(self, condition: object, value: object) -> None:
        vars(condition)[self._name] = value

    def __delete__(self, condition: object) -> None:
        if vars(condition).pop(self._name, _MISSING) is _MISSING:
            raise AttributeError(self._name)


def put(simple_queue: object, /, item: object, block: object = True, timeout: object = None) -> None:
    _put_from(_caller(), simple_queue, item)


def put_nowait(simple_queue: object, /, item: object) -> None:
    _put_from(_caller(), simple_queue, item)


def get(simple_queue: object, /, block: Any = True, timeout: Any = None) -> Any:
    __tracebackhide__ = True
    return _get_from(_caller(), simple_queue, block, timeout)


def get_nowait(simple_queue: object, /) -> Any:
    __tracebackhide__ = True
    return _get_from(_caller(), simple_queue, False, None)


def _put_from(frame: FrameType, simple_queue: object, item: object) -> None:
    for listener in Hooks.listeners:
        listener.putting(simple_queue, item, frame)
    if (controller := Hooks.controller) is None:
        _put(simple_queue, item)
    else:
        controller.put(simple_queue, functools.partial(_put, simple_queue, item), frame)


def _get_from(frame: FrameType, simple_queue: object, block: Any, timeout: Any) -> Any:
    __tracebackhide__ = True
    controller = Hooks.controller
    if controller is None or not (timeout is None or is_timeout(timeout)):
        item = _get(simple_queue, block, timeout)
    else:
        taken = []

        def attempt(seconds: float) -> bool:
            try:
                taken.append(_get(simple_queue, seconds != 0, None if seconds < 0 else seconds))
            except queue.Empty:
                return False
            return True

        if not controller.get(simple_queue, attempt, (-1 if timeout is None else timeout) if block else 0, frame):
            raise queue.Empty
        item = taken.pop()
    for listener in Hooks.listeners:
        listener.got(simple_queue, item, frame)
    return item


def _start(real: Function) -> Function:
    def start(thread: threading.Thread, /) -> None:
        __tracebackhide__ = True
        is_new = thread_ident(thread) is None
        for listener in Hooks.listeners if is_new else ():
            listener.starting(thread)
        if is_new and (controller := Hooks.controller) is not None:
            controller.start(thread, functools.partial(real, thread))
        else:
            real(thread)

    return start


def _run(real: Function) -> Function:
    def run_thread(thread: threading.Thread, /) -> None:
        for listener in Hooks.listeners:
            listener.began(thread)
        if (controller := Hooks.controller) is None:
            real(thread)
        else:
            controller.run(thread, functools.partial(real, thread))

    return run_thread


def _joiner(real_join: Function, thread: threading.Thread) -> Callable[[float], bool]:
    def attempt(seconds: float) -> bool:
        real_join(thread, None if seconds < 0 else seconds)
        return not _real_is_alive(thread)

    return attempt


def _can_be_joined(thread: threading.Thread) -> bool:
    return thread_ident(thread) is not None and not (
        is_running(thread) and thread_ident(thread) == threading.get_ident()
    )


def _join(real: Function) -> Function:
    def join(thread: threading.Thread, /, timeout: Any = None) -> None:
        __tracebackhide__ = True
        controller = Hooks.controller
        if controller is not None and (timeout is None or is_timeout(timeout)) and _can_be_joined(thread):
            controller.join(thread, _joiner(real, thread), -1 if timeout is None else timeout, _caller())
        else:
            real(thread, timeout)
        for listener in () if is_running(thread) else Hooks.listeners:
            listener.saw_end(thread)

    return join


def _is_alive(real: Function) -> Function:
    def is_alive(thread: threading.Thread, /) -> Any:
        __tracebackhide__ = True
        if (controller := Hooks.controller) is not None and _can_be_joined(thread):
            controller.join(thread, _joiner(_real_join, thread), 0, _caller())
        alive = real(thread)
        for listener in Hooks.listeners if not alive else ():
            listener.saw_end(thread)
        return alive

    return is_alive
