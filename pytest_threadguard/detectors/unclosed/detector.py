"""Sockets, event loops, sqlite3 connections, pipes and files that are left open.

- Only what the user's code opens is tracked, directly or through a library, and never what a testing tool opens.
- A handle that reference counting closes is no finding. One that the garbage collector has to close is, whenever that
  happens to run, so that the result does not depend on it. The exception is its owner's own `gc.collect()`.
"""

import functools
import io
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Generator, Sequence
from types import ModuleType
from typing import Any

from ...model.detector import Call, Detector, Monitor, Resource
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.known_code import LOOP_CLASSES, LOOPS_OWN_HANDLES, TESTING_PACKAGES, TOOLS, TRACERS
from ...runtime.real import Real
from .handles import Handle, HandleType, identity_of

_AfterCall = Generator[None, Any]
_TESTING_TOOLS = (*TOOLS, *TESTING_PACKAGES, *TRACERS, "pytest_")
"""Beginnings of module names. What they open, even when a test calls them, is theirs to close."""
_FIX_FOR_TWISTED = "call stopListening() on a port, or loseConnection() on a connection's transport"


def _connection_is_open(connection: Any) -> bool:
    try:
        return bool(sys.modules["sqlite3"].Connection.total_changes.__get__(connection) >= 0)  # from any thread
    except Exception:
        return False


_FILE = HandleType("file", "io.FileIO", lambda raw: not raw.closed)
_PIPE = HandleType("pipe", "subprocess.PIPE", _FILE.is_open, "call communicate(), or use the Popen in a with block")
_CONNECTION = HandleType("pipe", "multiprocessing.Pipe", _FILE.is_open, "close both of its ends")
_LOOP = HandleType(
    "event loop", "asyncio.AbstractEventLoop", lambda loop: not loop.is_closed(), "close it, or use asyncio.run"
)
_DATABASE = HandleType(
    "sqlite3 connection",
    "sqlite3.Connection",
    _connection_is_open,
    "call close(), or use contextlib.closing: a with block on the connection only commits",
)


class Unclosed(Detector):
    kind = "unclosed"
    fix = "use it in a with block, or close it in a fixture's teardown"
    tracks_handles = True

    def __init__(self) -> None:
        # The monitor forgets a handle once none of these three has it.
        self._handles: IdentityMap[Handle] = IdentityMap(self._collected)
        self._descriptors: dict[int, Handle] = {}
        """The latest handle to have each number."""
        self._collected_open: list[Handle] = []
        self._busy: set[int] = set()

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._main_thread = Real.get_ident()
        for dotted in LOOP_CLASSES:
            monitor.when_imported(dotted.partition(":")[0], functools.partial(self._observe_loops, dotted))
        monitor.observe("io:open", self._on_file, aliases=["builtins"])
        monitor.observe("sqlite3:connect", self._on_database, aliases=["sqlite3.dbapi2"])
        monitor.observe("socket:socket.__init__", self._on_socket)
        monitor.observe("socket:socket.detach", self._on_detach)
        monitor.observe("os:pipe", self._on_pipe)
        monitor.observe("os:close", self._on_close)
        monitor.observe("tempfile:mkstemp", self._on_temporary_file)
        monitor.observe("multiprocessing.connection:Pipe", self._on_connections)

    def stop_monitoring(self) -> None:
        self._handles.stop_calling_back()

    def describe(self, obj: Handle) -> Resource | None:
        return obj.describe(self._main_thread, self._handles.get(obj.loop()))

    def _observe_loops(self, dotted: str, module: ModuleType) -> None:
        cls = getattr(module, dotted.partition(":")[2], None)
        if isinstance(cls, type) and hasattr(cls, "run_in_executor"):  # A suite may have stubbed the module.
            self._monitor.observe(f"{dotted}.__init__", self._on_loop)
            self._monitor.observe(f"{dotted}.close", self._on_detach)

    def _on_socket(self, sock: Any, /, *args: object, **kwargs: object) -> _AfterCall:
        yield
        base = sys.modules["_socket"].socket
        if not issubclass(type(sock), base):
            return  # gevent has put a class of its own in the module.
        fileno = base.fileno  # A subclass's own would be the user's code.
        handle_type = HandleType("socket", "socket.socket", lambda sock: fileno(sock) >= 0)
        handle = Handle(handle_type, descriptor=fileno(sock))
        if (calls := self._track(sock, handle, _is_no_loops_own)) and calls[0].module.startswith("twisted.internet."):
            handle.is_reactors, handle.type = True, handle_type._replace(fix=_FIX_FOR_TWISTED)

    def _on_detach(self, obj: object, /) -> _AfterCall:
        yield
        if (handle := self._handles.pop(obj)) is not None:
            handle.is_given_up = True

    def _on_loop(self, loop: object, /, *args: object, **kwargs: object) -> _AfterCall:
        yield
        self._track(loop, Handle(_LOOP), _is_not_implicit)

    def _on_file(self, *args: object, **kwargs: object) -> _AfterCall:
        file = yield
        raw = getattr(file, "buffer", file)
        raw = getattr(raw, "raw", raw)
        if type(raw) is io.FileIO and raw.closefd:
            handle = Handle(_FILE, "" if type(raw.name) is int else _last_part(raw.name), raw.fileno())
            if (calls := self._track(raw, handle, _is_no_loops_own)) and calls[0].module == "subprocess":
                handle.type = _PIPE

    def _on_database(self, *args: Any, **kwargs: object) -> _AfterCall:
        # It has no weak references, but holds a cache that does, which lives until it is closed or collected.
        if (cache := cpython.statement_cache((yield))) is not None:
            handle = Handle(_DATABASE, _last_part(args[0]).partition("?")[0] if args else "")
            entry = weakref.ref(cache)
            self._track(cache, handle, ref=lambda: getattr(entry(), "__wrapped__", None))

    def _on_connections(self, *args: object, **kwargs: object) -> _AfterCall:
        for end in (yield):
            self._track(end, Handle(_CONNECTION, descriptor=end.fileno()), _is_called_directly)

    def _on_pipe(self) -> _AfterCall:
        for end in (yield):
            self._track_descriptor(end, "pipe", "os.pipe")

    def _on_temporary_file(self, *args: object, **kwargs: object) -> _AfterCall:
        descriptor, _ = yield
        self._track_descriptor(descriptor, "temporary file", "tempfile.mkstemp")

    def _on_close(self, fd: object = None, *args: object, **kwargs: object) -> None:
        """What gets this number next may be the same file again, or the other end of the same pipe."""
        if type(fd) is int and (earlier := self._descriptors.pop(fd, None)) is not None:
            earlier.is_given_up = True

    def _track_descriptor(self, descriptor: int, noun: str, target: str) -> None:
        """Nothing tells whose a bare number has become, so only the user's own calls count."""
        identity = identity_of(descriptor)
        fix = "give its descriptor to os.close(), or to open() in a with block"
        handle_type = HandleType(noun, target, lambda number: identity_of(number) == identity is not None, fix)
        self._track(None, Handle(handle_type, descriptor=descriptor), _is_called_directly, lambda: descriptor)

    def _track(
        self,
        obj: object,
        handle: Handle,
        counts: Callable[[Sequence[Call]], bool] = bool,
        ref: Callable[[], Any] | None = None,
    ) -> Sequence[Call]:
        """Track `handle` for as long as `obj` lives, if its starting stack `counts`. Return that stack if so."""
        self._on_close(handle.descriptor)  # The earlier handle with this number was closed, or has handed it on.
        if handle.thread in self._busy:
            return ()
        handle.ref = ref or weakref.ref(obj)
        self._busy.add(handle.thread)  # Finding the owner may read a source file.
        try:
            handle.creation = self._monitor.track(handle, stands_for=handle.ref if obj is not None else lambda: None)
        finally:
            self._busy.discard(handle.thread)
        calls = self._monitor.calls(handle.creation)
        if not is_the_users(calls) or not counts(calls):
            handle.is_given_up = True
            return ()
        if obj is not None:
            self._handles.add(obj, handle)
        if handle.descriptor is not None:
            self._descriptors[handle.descriptor] = handle
            if (asyncio := sys.modules.get("asyncio")) and (loop := cpython.running_loop(asyncio)) is not None:
                handle.loop = weakref.ref(loop)
        return calls

    def _collected(self, key: int, handle: Handle) -> None:
        """The collector calls this before it closes the handle."""
        frame: Any = cpython.get_frame(1).f_back
        has_ended = handle.creation.seconds_since_owner_ended is not None
        is_asked_for = not has_ended and frame is not None and "collect" in frame.f_code.co_names
        if self._monitor.is_collecting() and not is_asked_for and handle.seems_open():
            handle.was_collected_open = True
            self._collected_open.append(handle)


def is_the_users(calls: Sequence[Call]) -> bool:
    """Their code asked for it, other than through a testing tool or in one of pytest's hooks."""
    users = [call for call in calls if call.is_users]
    if not users or users[-1].code.co_name.startswith("pytest_"):
        return False
    between = itertools.takewhile(lambda call: not call.is_users, calls)
    return not any(f"{call.module}.".startswith(_TESTING_TOOLS) for call in between)


def _is_called_directly(calls: Sequence[Call]) -> bool:
    """A queue or a pool closes its own pipes."""
    return next(call for call in calls if call.code.co_qualname != "BaseContext.Pipe").is_users


def _is_no_loops_own(calls: Sequence[Call]) -> bool:
    maker = next((call for call in calls if call.module != "socket"), calls[0])
    names = (f"{call.module}.{call.code.co_qualname}" for call in (maker, *calls[:2]))
    is_known = any(name.startswith(tuple(LOOPS_OWN_HANDLES)) for name in names)
    return maker.code.co_name != cpython.MAKE_LOOP_SOCKETS and not is_known


def _is_not_implicit(calls: Sequence[Call]) -> bool:
    """Like asyncio's own, a getter that makes the thread's current loop when there is none keeps it for later tests."""
    return not any({"get_event_loop", "set_event_loop"}.issubset(call.code.co_names) for call in calls[:7])


def _last_part(path: Any) -> str:
    """Folders differ from run to run."""
    return os.fsdecode(path).replace("\\", "/").rpartition("/")[2]
