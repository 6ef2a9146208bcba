"""Every private CPython name that the race and schedule checks use, and their use of ctypes.

tests/runtime/test_cpython_sync.py pins them. Ask `why_untested()` before anything here that changes the interpreter.
"""

import _queue
import _thread
import dis
import functools
import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .cpython import frame_values
from .real import Real

Lock: Any = _thread.LockType
RLock: Any = _thread.RLock
SimpleQueue: Any = _queue.SimpleQueue
count_threads = _thread._count

RUN_THREAD = "_bootstrap_inner"
RUN_LOOP_TURN = "_run_once"
CHECK_LOOP_OPEN = "_check_closed"
"""create_task calls it first. A wrapper there puts no frame between the user and create_task."""
RELEASE_FULLY = "_release_save"
ACQUIRE_AGAIN = "_acquire_restore"
BOUND_BY_CONDITION = ("acquire", "release", RELEASE_FULLY, ACQUIRE_AGAIN)
"""A Condition copies these from its lock when it is made."""
CONDITIONS_WAITER = "waiter"
"""This local of Condition.wait has the lock on which it sleeps."""
BARRIER_SLEEP = "Barrier._wait"
LOCK_FUTURES = "_AcquireFutures"
AWAIT_MOCK = "_execute_mock_call"

_LEAVE_WITH = dis.opmap.get("WITH_EXCEPT_START", -1)
_NEWEST_TESTED = (3, 15)


def why_untested() -> str:
    """Return nothing on a Python that we have tested.

    On any other, a wrong guess about its C types could crash the run.
    """
    name, version = sys.implementation.name, sys.version_info[:2]
    if name == "cpython" and version <= _NEWEST_TESTED:
        return ""
    return f"this check changes the interpreter's own types, and is not tested on {name} {version[0]}.{version[1]}"


@functools.cache
def _c_api() -> tuple[Callable[[type], None], Callable[[int, type], int]]:
    if reason := why_untested():
        raise RuntimeError(reason)
    import ctypes

    type_changed = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
    raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
    return type_changed, raise_in(("PyThreadState_SetAsyncExc", ctypes.pythonapi))


class BuiltinMethods:
    """Presents the methods of a C type as an object that a Patcher can patch.

    Only for methods that are looked up by name; one that fills a slot of the type would not change.
    """

    __slots__ = ("_cls",)
    _cls: type

    def __init__(self, cls: type) -> None:
        object.__setattr__(self, "_cls", cls)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return vars(self._cls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cls, name)

    def __setattr__(self, name: str, value: object) -> None:
        type_changed, _ = _c_api()
        (namespace,) = gc.get_referents(vars(self._cls))
        _REPLACED.setdefault((self._cls, name, namespace[name].__class__), namespace[name])
        namespace[name] = value
        type_changed(self._cls)


_REPLACED: dict[object, object] = {}
"""The interpreter's caches borrow what a type held, so it must outlive the swap."""


def set_metaclass(cls: type, metaclass: type) -> None:
    """Swap a metaclass and a subclass of it that adds no field. `cls.__class__ = ...` refuses to leave `type`."""
    type_changed, _ = _c_api()
    import ctypes

    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(metaclass)
    # An object's type is the last field of its header.
    ctypes.c_void_p.from_address(id(cls) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)).value = id(metaclass)
    type_changed(cls)


class _Raised(BaseException):
    pass


def raise_in_thread(ident: int, error: type[BaseException]) -> None:
    """The error is raised when that thread next runs Python code."""
    _, raise_in = _c_api()
    own = Real.get_ident()
    raise_in(ident, error)
    if sys.version_info < (3, 12) and ident != own:
        # Until some thread raises such an error, every traced one, as under coverage, spins at its next Python call.
        try:  # noqa: SIM105
            raise_in(own, _Raised)
        except _Raised:
            pass


def open_with_statements(frame: FrameType) -> list[int]:
    """Return the lines of the `with` statements that a frame is inside or is entering, innermost first."""
    code, offset = frame.f_code, frame.f_lasti
    operations = code.co_code
    if _LEAVE_WITH not in operations[::2]:
        return []
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = [entry for entry in entries if operations[entry.target + 2] == _LEAVE_WITH]
    line_at = {start: line for first, end, line in code.co_lines() for start in range(first, end, 2)}
    lines = [frame.f_lineno] if any(line_at[entry.target] == frame.f_lineno for entry in handlers) else []
    for _ in entries:  # each handler is itself covered by the next one out
        entry = next((entry for entry in entries if entry.start <= offset < entry.end), None)
        if entry is None:
            break
        if entry in handlers:
            lines.append(line_at[entry.target] or 0)
        offset = entry.target
    return lines


def owns(rlock: Any) -> bool:
    return bool(rlock._is_owned())


def lock_of_event(event: Any) -> object:
    return getattr(vars(event).get("_cond"), "_lock", None)


def lock_of_future(future: Any) -> object:
    return getattr(vars(future).get("_condition"), "_lock", None)


def has_room(semaphore: Any) -> bool:
    return bool(semaphore._value)


def has_one_worker(executor: Any) -> bool:
    return bool(vars(executor).get("_max_workers") == 1)


def ready_handles(loop: Any) -> Any:
    return loop._ready


def timer_deadlines(loop: Any) -> list[float]:
    return [timer.when() for timer in loop._scheduled if not timer.cancelled()]


def is_stopping(loop: Any) -> bool:
    return bool(loop._stopping)


def selector_of(loop: Any) -> object:
    return getattr(loop, "_selector", None)


def wake_up_file(loop: Any) -> int:
    return int(loop._ssock.fileno())


def wake_loop(loop: Any) -> None:
    loop._write_to_self()


def proactors_operations(loop: Any, proactor: Any) -> list[Callable[[], bool]]:
    """Return a test for each operation that it waits for, other than its own wake-up. Calling one changes nothing."""
    return [
        getattr(future, "_poll", lambda overlapped=overlapped: not overlapped.pending)
        for future, overlapped, *_ in proactor._cache.copy().values()
        if not future.done() and future is not loop._self_reading_future
    ]


def stepped_by(handle: Any) -> object:
    """Return the object whose method a loop handle calls: the task, for a step or a wake-up."""
    return getattr(handle._callback, "__self__", None)


def trace_for_new_threads(trace: Callable[..., Any] | None) -> Any:
    previous = threading.gettrace()
    threading.settrace(trace)
    return previous


def allow_opcode_tracing() -> None:
    """3.12 sends opcode events only if some frame asked for them before sys.settrace was called."""
    never_run: Any = (each for each in "")  # See `stop_opcode_events` for why no running frame may ask.
    never_run.gi_frame.f_trace_opcodes = True


def stop_opcode_events(frame: FrameType | None, with_callers: bool = True) -> None:
    """Call this before a frame may run in a thread with no trace function.

    3.12 crashes if such a frame wants opcodes while any other thread is traced.
    """
    while frame is not None and sys.version_info[:2] == (3, 12):
        frame.f_trace_opcodes = False
        frame = frame.f_back if with_callers else None


def traced_locals(frame: FrameType) -> dict[str, Any]:
    """Read a frame's variables from a trace function, and leave no mark on the frame."""
    code = frame.f_code
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    values = frame_values(frame, names)
    if sys.version_info < (3, 13):
        # Or CPython would write its copy back when the trace function returns, over what other threads have stored.
        _locals_to_fast()(frame, 0)
    return dict(zip(names, values, strict=True))


@functools.cache
def _locals_to_fast() -> Callable[[FrameType, int], None]:
    import ctypes

    return ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))
