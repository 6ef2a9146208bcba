"""Every private CPython name that the leak checks use. tests/runtime/test_private_names.py pins them.

Threads are read through their fields because a subclass may override any of their methods.
"""

from __future__ import annotations

import atexit
import dis
import functools
import gc
import itertools
import operator
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from inspect import CO_VARARGS
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

from .real import Real

_threading: Any = threading
_warnings: Any = warnings

_OUR_ERRORS = frozenset({*sys.stdlib_module_names, "pytest_threadguard"})
_USE_LOCALS = frozenset({"locals", "vars", "exec", "eval", "f_locals"})

get_frame = sys._getframe
_current_frames, _gc_is_enabled, _disable_gc, _enable_gc = sys._current_frames, gc.isenabled, gc.disable, gc.enable
"""Our own threads call these while a test runs, and that test may have mocked them."""
run_exit_handlers = atexit._run_exitfuncs
CACHE_WRAPPER: type = type(functools.cache(abs))
IMMUTABLE_TYPE = 1 << 8
"""The type flag of C types, whose attributes cannot be set."""

IMPORT_MODULES = frozenset({"importlib._bootstrap", "_frozen_importlib"})
# Frames that run a thread, job, callback or test. What lies outside them did not make the call.
RUNNING_FRAMES = frozenset(
    {
        "threading.Thread._bootstrap_inner",
        "concurrent.futures.thread._WorkItem.run",
        "asyncio.events.Handle._run",
        "doctest.DocTestRunner.__run",
        "unittest.case.TestCase._callSetUp",
        "unittest.case.TestCase._callTestMethod",
        "unittest.case.TestCase._callTearDown",
        "unittest.case.TestCase._callCleanup",
    }
)

# Names that detectors wrap or recognise.
THREAD_BODY = "_bootstrap"
WORK_ITEM = "_WorkItem"
ADD_POOL_WORKER = "_adjust_thread_count"
MAP_ASYNC = "_map_async"
RUN_HANDLE = "_run"
MAKES_A_SOCKET_PAIR = ("socket.socketpair", "socket._fallback_socketpair")
CANCEL_ALL_TASKS = "_cancel_all_tasks"
TASK_STEP = "TaskStepMethWrapper"
EXECUTE_CHILD = "_execute_child"
FORK_EXEC = "_fork_exec"
MAKE_DATACLASS = "_process_class"
QUEUE_FEEDER = "multiprocessing.queues.Queue._feed"
MANAGER_SERVER = "._run_server"
MAKE_THREAD_HOOK = "_make_invoke_excepthook"
MAKE_LOOP_SOCKETS = "_make_self_pipe"
SET_POOL_RESULT = "_set"
COUNT_MOCK_CALL = "_increment_mock_call"
GENERATOR_BEGUN, GENERATOR_DROPPED = "_asyncgen_firstiter_hook", "_asyncgen_finalizer_hook"
BIND_TO_LOOP, BOUND_LOOP = "_get_loop", "_loop"
FUTURE_READERS = ("_Future__get_result", "_get_snapshot")
"""How result() reads a finished future of concurrent.futures, and how asyncio does from 3.15."""
RUN_WORK_ITEM = "concurrent.futures.thread._WorkItem.run"
WAIT_FOR_FUTURES = "concurrent.futures._base.wait"
COPY_TO_ASYNCIO_FUTURE = "asyncio.futures._copy_future_state"
COPY_TO_CONCURRENT_FUTURE = "asyncio.futures._set_concurrent_future_state"
BREAK_POOL = "_initializer_failed"
FUTURES_LOGGER = "concurrent.futures"
CALLS_DONE_CALLBACK = {
    "concurrent.futures._base.Future._invoke_callbacks": "callback",
    "concurrent.futures._base.Future.add_done_callback": "fn",
}
"""These catch and log the error of a done callback, which they hold in the given variable."""
NOBODY_RETRIEVED = ("exception was never retrieved", "unhandled exception during asyncio.run() shutdown")
"""How asyncio's message ends when it hands the loop the error of a future that nobody has asked."""
WARN_UNAWAITED = "_warn_unawaited_coroutine"


def first_argument(frame: FrameType) -> object:
    """The `self` of a running method."""
    code = frame.f_code
    if code.co_argcount:
        return frame_values(frame, code.co_varnames[:1])[0]
    if not code.co_flags & CO_VARARGS:
        return None
    (arguments,) = frame_values(frame, (code.co_varnames[code.co_kwonlyargcount],))
    return arguments[0] if type(arguments) is tuple and arguments else None


def local_of(frame: FrameType, name: str) -> object:
    """Like frame_values, for one name of a function whose locals can be read."""
    variables = frame.f_locals
    value = variables.get(name)
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        variables.clear()
    return value


def can_read_locals(code: CodeType) -> bool:
    """Up to 3.12, reading them refreshes the very dict that locals() gave the function."""
    if sys.version_info >= (3, 13) or _USE_LOCALS.isdisjoint(code.co_names):
        return True
    return _USE_LOCALS.intersection(code.co_names) == {"locals"} and not _calls_locals_by_name(code)


def _calls_locals_by_name(code: CodeType) -> bool:
    """As opposed to through `builtins`, which every assert that pytest rewrites does, and keeps nothing."""
    if "@py_builtins" not in code.co_names:
        return True
    # The argument's lowest bit is a flag. Passing over EXTENDED_ARG can only say yes too often.
    argument = code.co_names.index("locals") * 2 % 256
    wanted = {(dis.opmap["LOAD_GLOBAL"], argument + flag) for flag in (0, 1)}
    return not wanted.isdisjoint(zip(code.co_code[::2], code.co_code[1::2], strict=True))


def frame_values(frame: FrameType, names: tuple[str, ...]) -> list[object]:
    """Read some locals without keeping the others alive. Each is None where that would be noticed."""
    if not can_read_locals(frame.f_code):
        return [None] * len(names)
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Up to 3.12 this is a copy that the frame keeps. Its holders are the frame, `variables` and the call.
    if type(variables) is dict and variables is not frame.f_globals and sys.getrefcount(variables) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values


def came_from_outside(error: BaseException) -> bool:
    """Whether a signal handler raised it, or another thread threw it into this one, in the middle of our code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [str(frame.f_globals.get("__name__")).startswith("pytest_threadguard.") for frame in frames]
    for (interrupted, handler), is_ours in zip(itertools.pairwise(frames), ours[1:], strict=True):
        # Only a handler is given the frame that it interrupts. It may have reused or deleted that argument.
        arguments = [] if is_ours else list(handler.f_locals.values())
        arguments += [each for argument in arguments if type(argument) is tuple for each in argument]
        if any(each is interrupted for each in arguments) or (not is_ours and handler.f_code in _signal_handlers()):
            return True
    return all(ours) and type(error).__module__.partition(".")[0] not in _OUR_ERRORS


def _signal_handlers() -> list[object]:
    return [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]


def running_threads() -> dict[int, threading.Thread]:
    """The live table behind threading.enumerate()."""
    table: dict[int, threading.Thread] = _threading._active
    return table


def is_idle_pool_worker(innermost: FrameType | None) -> bool:
    """Tell whether this is the frame of a thread pool executor's worker that waits for a job."""
    if innermost is None or innermost.f_code.co_name != "_worker":
        return False
    return innermost.f_globals.get("__name__") == "concurrent.futures.thread"


def is_starting(thread: threading.Thread) -> bool:
    return any(starting is thread for starting in _threading._limbo.copy().values())


def is_running(thread: threading.Thread) -> bool:
    # A starting thread enters the second table before it leaves the first.
    return bool(_threading._limbo and is_starting(thread)) or _threading._active.get(thread_ident(thread)) is thread


def is_foreign(thread: threading.Thread) -> bool:
    """A placeholder for a thread that C code started. It looks alive for ever and cannot be joined."""
    # By name, since eventlet has its own copy of threading.
    return any(cls.__name__ in ("_DummyThread", "_MainThread") for cls in type(thread).__mro__)


def thread_ident(thread: threading.Thread) -> int | None:
    return vars(thread).get("_ident")


def thread_name(thread: threading.Thread) -> str:
    name = vars(thread).get("_name")
    return name if type(name) is str else type(thread).__name__


def is_daemon(thread: threading.Thread) -> bool:
    return bool(vars(thread).get("_daemonic"))


def target_and_arguments(runner: object) -> tuple[object, object]:
    """What a Thread or a multiprocessing Process was told to run."""
    fields = vars(runner)
    if issubclass(type(runner), Real.Timer):
        return fields.get("function"), fields.get("args")
    return fields.get("_target"), fields.get("_args")


def note_uncaught_exception(thread: threading.Thread, note: str) -> None:
    """Add `note` to the exception that ends `thread`, before any excepthook sees it."""
    report = vars(thread).get("_invoke_excepthook")
    if report is None:
        return

    def annotate(failed: threading.Thread) -> None:
        if (error := sys.exception()) is not None:
            error.add_note(note)
        del error
        report(failed)

    vars(thread)["_invoke_excepthook"] = annotate


def before_joining_threads(callback: Callable[[], object]) -> None:
    """Call back when the interpreter starts to wait for its threads, which is before `atexit`."""
    _threading._register_atexit(callback)


def given_environment(arguments: Sequence[object]) -> object:
    """From the arguments of Popen's EXECUTE_CHILD. None if the child inherits ours."""
    return arguments[6] if len(arguments) > 6 else None


def uses_shell(arguments: Sequence[object]) -> bool:
    """From the arguments of Popen's EXECUTE_CHILD."""
    return any(arguments[9:10])


def work_item_function(call: object) -> object:
    """From 3.14 a work item holds (function, args, kwargs) in place of the function."""
    return call[0] if type(call) is tuple and call else call


def pool_result_is_pending(result: Any) -> bool:
    """For what multiprocessing's apply_async, map_async and imap return."""
    return result._job in result._cache


def has_error_callback(result: Any) -> bool:
    return result._error_callback is not None


def future_is_pending(future: object) -> bool:
    """Ask a future of concurrent.futures, without taking its lock."""
    return vars(future).get("_state") in ("PENDING", "RUNNING")


def future_is_running(future: object) -> bool:
    """Of concurrent.futures, without taking its lock."""
    return vars(future).get("_state") == "RUNNING"


def future_exception(future: object) -> Any:
    """Of either kind of future. Unlike exception(), this does not count as retrieving it."""
    return getattr(future, "_exception", None)


def exception_is_unread(future: object) -> bool:
    """Of an asyncio future."""
    return bool(getattr(future, "_log_traceback", False))


def has_queued_callback(future: Any) -> bool:
    """Its loop has yet to call a done callback, or to wake a task that awaits it."""
    ready = list(getattr(future.get_loop(), "_ready", ()))
    return any(argument is future for handle in ready for argument in handle._args or ())


def queued_callbacks(task: Any) -> list[Any]:
    """Return the done callbacks of a task that has just ended."""
    found = []
    ready = getattr(task.get_loop(), "_ready", ())
    # They are the last in the queue. Another thread may append meanwhile, which would break an iterator.
    for index in reversed(range(len(ready))):
        callback, arguments = ready[index]._callback, ready[index]._args
        if not arguments or arguments[0] is not task:
            break
        found.append(callback)
    return found


def queued_combinators(task: Any) -> list[tuple[str, Any]]:
    """For a task that has just ended, return "shield" or "gather" and the outer future of each that waits for it."""
    found = []
    for callback in queued_callbacks(task):
        if getattr(callback, "__module__", "") == "asyncio.tasks" and "outer" in callback.__code__.co_freevars:
            cell = callback.__closure__[callback.__code__.co_freevars.index("outer")]
            found.append((callback.__qualname__.partition(".")[0], cell.cell_contents))
    return found


def is_made_by_gather(task: object) -> bool:
    """The caller of gather then has no way to ask the task."""
    return getattr(task, "_log_destroy_pending", True) is False


def futures_logger() -> object:
    return sys.modules["concurrent.futures._base"].LOGGER


def asyncio_logger() -> object:
    return sys.modules["asyncio.base_events"].logger


def transport_is_closing(loop: object, descriptor: int | None) -> bool:
    """It was told to close, and its loop will close the socket."""
    transport = getattr(loop, "_transports", {}).get(descriptor)
    if transport is None:  # Windows' default loop lists no transports, but has the last step of closing in its queue.
        steps = map(handle_callback, list(getattr(loop, "_ready", ())))
        closers = (each for each in steps if type(each) is MethodType and each.__name__ == "_call_connection_lost")
        sockets = (getattr(each.__self__, "_sock", None) for each in closers)
        return any(each is not None and each.fileno() == descriptor for each in sockets)
    tls_state = getattr(getattr(transport.get_protocol(), "_state", None), "name", "")
    return bool(transport.is_closing()) or tls_state in ("FLUSHING", "SHUTDOWN")


def statement_cache(connection: object) -> Any:
    """A sqlite3 connection holds it until it is closed, and is its `__wrapped__`."""
    caches: Any = (each for each in gc.get_referents(connection) if type(each) is CACHE_WRAPPER)
    return next((cache for cache in caches if cache.__wrapped__ is connection), None)


def mock_parent(mock: object) -> object:
    """The mock of which this one is an attribute or the return value."""
    return vars(mock).get("_mock_new_parent")


def mock_name(mock: object) -> str:
    return str(vars(mock).get("_mock_name") or "")


def name_and_size_of_shared_memory(memory: object) -> tuple[str, int]:
    return vars(memory)["_name"], vars(memory)["_size"]


def open_shared_memory(name: str, flags: int) -> int:
    """Unlike SharedMemory, this does not register the block with the resource tracker."""
    return int(sys.modules["_posixshmem"].shm_open(name, flags))


def is_known_to_have_exited(process: object) -> bool:
    """Ask a process of multiprocessing, without reaping it."""
    return getattr(vars(process).get("_popen"), "returncode", None) is not None


def default_loop_policy(asyncio: Any) -> Any:
    return vars(asyncio.events)[
        "BaseDefaultEventLoopPolicy" if sys.version_info < (3, 14) else "_BaseDefaultEventLoopPolicy"
    ]


def loop_bound_class(asyncio: Any) -> Any:
    """Return the base of asyncio's locks and queues."""
    return asyncio.mixins._LoopBoundMixin


def running_loop_getter(asyncio: Any) -> Callable[[], Any]:
    """Like get_running_loop, but it gives None where that raises."""
    getter: Callable[[], Any] = asyncio._get_running_loop
    return getter


def running_loop(asyncio: Any) -> Any:
    return running_loop_getter(asyncio)()


def awaited_future(task: Any) -> Any:
    return getattr(task, "_fut_waiter", None)


def gathered_futures(future: Any) -> list[Any]:
    children = getattr(future, "_children", None)
    return children.copy() if type(children) is list else []


def cancellation_is_queued(task: Any) -> bool:
    return bool(getattr(task, "_must_cancel", False))


def lists_its_timers(loop_class: type) -> bool:
    """True for the standard library's loops, false for uvloop."""
    return hasattr(loop_class, "_timer_handle_cancelled") and hasattr(loop_class, "_run_once")


def seconds_until_woken(loop: Any, future: Any) -> float | None:
    """How long the sleep behind `future` has left, or None if it is no sleep that we can see."""
    for timer in list(getattr(loop, "_scheduled", ())):
        if timer._args and timer._args[0] is future:
            return float(timer.when() - loop.time())
    return None


debug_trace_of = operator.attrgetter("_source_traceback")
"""Of a handle or task. In debug mode asyncio trims its own frames from it by counting them, so we take off ours."""

QUEUE_PUT = "_put"
QUEUE_GET = "_get"


def queue_storage(queue: object) -> object:
    """What holds the items of a queue of `queue` or `asyncio`, unless a subclass keeps them elsewhere."""
    fields = vars(queue)
    return fields.get("queue", fields.get("_queue"))


def handle_callback(handle: object) -> Any:
    """Return None for a handle that is not the standard library's."""
    return getattr(handle, "_callback", None)


def handle_arguments(handle: object) -> tuple[object, ...]:
    arguments = getattr(handle, "_args", None)
    return arguments if type(arguments) is tuple else ()


def task_that_failed_in(handle: Any) -> Any:
    """Return the task that this handle has just stepped, if that left it with an unread exception."""
    step = handle._callback
    if type(step) is BuiltinMethodType or type(step).__name__ == TASK_STEP:
        task = step.__self__
        if getattr(task, "_log_traceback", False) is True:
            return task
    return None


def warning_filters() -> list[Any]:
    """Return the live list of the filters that apply here. From 3.14 it may belong to the context."""
    filters: list[Any] = _warnings._get_filters() if sys.version_info >= (3, 14) else _warnings.filters
    return filters


def warning_recorder() -> int:
    """Return a number that identifies the innermost `catch_warnings(record=True)`, for as long as that lasts."""
    if getattr(sys.flags, "context_aware_warnings", False):
        return id(_warnings._get_context().log)
    return id(_warnings._showwarnmsg_impl)


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def current_frames() -> dict[int, FrameType]:
    """On 3.11 a collection inside this call deadlocks if it frees a threading.local, so none may start."""
    if sys.version_info >= (3, 12):
        return _current_frames()
    # One C call does it all, so that no other thread sees the collector off.
    results: list[Any] = []
    steps: Any = (_gc_is_enabled, _disable_gc, _current_frames)
    results.extend(map(operator.call, itertools.chain(steps, itertools.compress([_enable_gc], results))))
    return results.pop(2)  # type: ignore[no-any-return]  # It has this very frame, so a variable would make a cycle.


def call_of_work_item(item: object) -> tuple[object, list[object]]:
    """Return the function and the arguments of a thread pool's job. From 3.14 it holds them in one tuple."""
    fields = getattr(item, "__dict__", {})
    function, args, kwargs = fields.get("task") or (fields.get("fn"), fields.get("args", ()), fields.get("kwargs", {}))
    return function, [*args, *kwargs.values()]
