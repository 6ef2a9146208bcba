"""Sockets, event loops, sqlite3 connections, pipes and files that are left open.

- Only what the user's code opens is tracked, directly or through a library, and never what a testing tool opens.
- A handle that reference counting closes is no finding. One that the garbage collector has to close is, whenever that
  happens to run, so that the result does not depend on it. The exception is its owner's own `gc.collect()`.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable, Generator
from types import FrameType, ModuleType
from typing import Any

from ...introspection.refcounts import freed_with
from ...introspection.stacks import RawStack
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Creation, Lifetime
from ...recorder.observing import observed_caller
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.known_code import LOOPS_OWN_SOCKETS, TESTING_PACKAGES, TOOLS, TRACERS
from ...runtime.real import Real
from ..aio.loops import Loops
from .handles import HandleRecord, HandleType, identity_of

_TESTING_TOOLS = (*TOOLS, *TESTING_PACKAGES, *TRACERS, "pytest_")
"""Beginnings of module names. What they open, even when a test calls them, is theirs to close."""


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


class Unclosed(BuiltInDetector):
    kind = "unclosed"

    def __init__(self) -> None:
        self._records: IdentityMap[HandleRecord] = IdentityMap(self._collected)
        self._descriptors: dict[int, HandleRecord] = {}
        """The latest handle to have each number."""
        self._busy: set[int] = set()
        self._test: object = None

    def start_monitoring(self, monitor: Monitor) -> None:
        if self.ownership.session.lifetime.policy.kind_levels.get(self.kind) is Severity.OFF:
            return
        self._loops = self.needs(Loops)
        self._main_thread = Real.get_ident()
        self._loops.for_each_loop_class(lambda cls: self.observer.observe_attribute(cls, "__init__", self._on_loop))
        self._watch(io, "open", self._on_file, builtins)
        self._watch(os, "pipe", self._on_pipe)
        self.observer.when_imported("socket", self._patch_socket)
        self.observer.when_imported("sqlite3", self._patch_sqlite)
        monitor.observe("tempfile:mkstemp", self._on_temporary_file)
        monitor.observe("multiprocessing.connection:Pipe", self._on_connections)
        monitor.observe("pytest:TestReport.from_item_and_call", self._on_report)
        self.listen("after_teardown", self._remember_test)
        self.listen("before_judging", self._spare_fixture_values)
        self.listen("release", self._records.stop_calling_back)

    def _watch(self, module: ModuleType, name: str, callback: Callable[..., object], *others: ModuleType) -> None:
        """`others` are the modules that have the same function under that name."""

        def opened(*args: object, **kwargs: object) -> Generator[None, object]:
            callback((yield), args, observed_caller())

        aliases = [each for each in others if getattr(each, name) is getattr(module, name)]
        self.observer.observe_attribute(module, name, opened)
        for each in aliases:
            self.patcher.replace(each, name, getattr(module, name))

    def _patch_socket(self, module: ModuleType) -> None:
        fileno = module.SocketType.fileno
        self._socket = HandleType("socket", "socket.socket", lambda sock: fileno(sock) >= 0)
        self._fileno = fileno
        self.observer.observe_attribute(module.socket, "__init__", self._on_socket)
        self.observer.observe_attribute(module.socket, "detach", self._on_detach)

    def _patch_sqlite(self, module: ModuleType) -> None:
        self._watch(module, "connect", self._on_database, module.dbapi2)

    def _on_socket(self, sock: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield
        caller = frame = observed_caller()
        while frame.f_back is not None and self.stacks.of(frame).module == "socket":
            frame = frame.f_back
        maker = self.stacks.of(frame)
        if maker.code.co_name != cpython.MAKE_LOOP_SOCKETS and maker.module not in LOOPS_OWN_SOCKETS:
            self._track(sock, self._socket, "", caller, self._fileno(sock))

    def _on_detach(self, sock: object, /) -> None:
        if (record := self._records.pop(sock)) is not None:
            record.forget()

    def _on_loop(self, loop: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield
        made = self._loops.record_of(loop)
        stack = made.creation.stack
        # Like asyncio's own, a getter that makes the thread's current loop when there is none keeps it for later tests.
        is_implicit = any({"get_event_loop", "set_event_loop"}.issubset(info.code.co_names) for info, _ in stack[:7])
        if not is_implicit and _is_the_users(stack):
            record = HandleRecord(made.creation, _LOOP, "", made.ref)
            record.is_still_open = lambda: not made.closed
            self._add(loop, record)

    def _on_file(self, file: Any, args: tuple[Any, ...], caller: FrameType) -> None:
        raw = getattr(file, "buffer", file)
        raw = getattr(raw, "raw", raw)
        if type(raw) is io.FileIO and raw.closefd:
            name = "" if type(raw.name) is int else _last_part(raw.name)
            is_childs = self.stacks.of(caller).module == "subprocess"
            self._track(raw, _PIPE if is_childs else _FILE, name, caller, raw.fileno())

    def _on_database(self, connection: object, args: tuple[Any, ...], caller: FrameType) -> None:
        # It has no weak references, but holds a cache that does, which lives until it is closed or collected.
        cache = cpython.statement_cache(connection)
        if cache is not None and (creation := self._creation(caller, connection)):
            name = _last_part(args[0]).partition("?")[0] if args else ""
            record = HandleRecord(creation, _DATABASE, name, lambda: getattr(entry(), "__wrapped__", None))
            entry = self._add(cache, record)
            record.is_still_open = lambda: True  # closing it would have freed the cache

    def _on_connections(self, *args: object, **kwargs: object) -> Generator[None, Any]:
        ends = yield
        caller = observed_caller()
        if caller.f_back is not None and self.stacks.of(caller).module == "multiprocessing.context":
            caller = caller.f_back
        for end in ends if self.stacks.of(caller).user else ():  # a queue or a pool closes its own
            self._track(end, _CONNECTION, "", caller, end.fileno())

    def _on_pipe(self, ends: tuple[int, int], args: object, caller: FrameType) -> None:
        for end in ends:
            self._track_descriptor(end, "pipe", "os.pipe", caller)

    def _on_temporary_file(self, *args: object, **kwargs: object) -> Generator[None, Any]:
        descriptor, _ = yield
        self._track_descriptor(descriptor, "temporary file", "tempfile.mkstemp", observed_caller())

    def _track_descriptor(self, descriptor: int, noun: str, target: str, caller: FrameType) -> None:
        """Nothing tells whose a bare number has become, so only the user's own calls count."""
        self._supersede(descriptor)
        identity = identity_of(descriptor)
        if identity and self.stacks.of(caller).user and (creation := self._creation(caller, None)):
            fix = "give its descriptor to os.close(), or to open() in a with block"
            handle_type = HandleType(noun, target, lambda number: identity_of(number) == identity, fix)
            record = self._descriptors[descriptor] = HandleRecord(creation, handle_type, "", lambda: descriptor)
            self.inventory.add(record)

    def _supersede(self, descriptor: int) -> None:
        """The earlier handle with this number was closed, or has handed it on."""
        if (earlier := self._descriptors.pop(descriptor, None)) is not None and not earlier.was_collected_open:
            earlier.forget()

    def _track(self, handle: object, handle_type: HandleType, name: str, caller: FrameType, descriptor: int) -> None:
        self._supersede(descriptor)
        if creation := self._creation(caller, handle):
            record = HandleRecord(creation, handle_type, name, lambda: entry())
            record.descriptor, record.loop = descriptor, self._loops.running_loop()
            identity = identity_of(descriptor)
            record.is_still_open = lambda: identity is not None and identity_of(descriptor) == identity
            self._descriptors[descriptor] = record
            entry = self._add(handle, record)

    def _creation(self, caller: FrameType, handle: object) -> Creation | None:
        ident = Real.get_ident()
        if ident in self._busy:
            return None
        self._busy.add(ident)  # finding the owner may read a source file
        try:
            creation = self.ownership.creation(caller, handle, held=True)
        finally:
            self._busy.discard(ident)
        return creation if _is_the_users(creation.stack) else None

    def _add(self, referent: object, record: HandleRecord) -> Callable[[], Any]:
        entry = self._records.add(referent, record)
        record.is_from_thread = Real.get_ident() != self._main_thread
        self.inventory.add(record)
        return entry

    def _collected(self, key: int, record: HandleRecord) -> None:
        """The collector calls this before it closes the handle."""
        frame: Any = cpython.get_frame(1).f_back
        has_ended = record.creation.owner.lifetime.ended_at is not None
        is_asked_for = not has_ended and frame is not None and "collect" in frame.f_code.co_names
        by_collector = self.ownership.collector.runs_in_this_thread()
        record.was_collected_open = by_collector and not is_asked_for and record.is_still_open()
        if not record.was_collected_open:
            record.forget()

    def _on_report(self, cls: type, /, item: object, call: Any) -> None:
        """A test that failed or skipped had no chance to close its own, and pytest keeps its variables alive."""
        if call.excinfo is not None and (test := self.ownership.test) is not None:
            for record in test.lifetime.resources.copy():
                if type(record) is HandleRecord and record.creation.owner is test:
                    record.forget()

    def _remember_test(self) -> None:
        self._test = self.ownership.test and self.ownership.test.body

    def _spare_fixture_values(self, lifetime: Lifetime) -> None:
        """pytest lets go of a test's arguments only after we have judged it."""
        records = [each for each in lifetime.resources.copy() if type(each) is HandleRecord and each.is_open()]
        if records and (arguments := getattr(self._test, "funcargs", None)):
            freed = freed_with(arguments)
            for record in records:
                if id(record.subject()) in freed:
                    record.forget()


def _is_the_users(stack: RawStack) -> bool:
    """Their code asked for it, other than through a testing tool or in one of pytest's hooks."""
    users = [position for position, (info, _) in enumerate(stack) if info.user]
    if not users or stack[users[-1]][0].code.co_name.startswith("pytest_"):
        return False
    between = (f"{info.module}." for info, _ in stack[: users[0]] if not info.is_ours)
    return not any(module.startswith(_TESTING_TOOLS) for module in between)


def _last_part(path: Any) -> str:
    """Folders differ from run to run."""
    return os.fsdecode(path).replace("\\", "/").rpartition("/")[2]
