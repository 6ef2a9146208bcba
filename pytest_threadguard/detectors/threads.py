"""Threads and timers."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..core import cpython
from ..core.identity import Entry, IdentityMap
from ..core.names import call_name, dotted_name
from ..core.owners import Birth
from ..core.patching import Function
from ..core.real import Real
from ..core.stacks import RawStack, Sites
from ..core.tracking import Description, State, Tracked, Tracker
from .by_design import REUSED_WORKERS
from .loops import Loops

_JOINED_WHEN_IDLE = ("concurrent.futures.thread._worker", "concurrent.futures.process.")


class ThreadRecord(Tracked):
    __slots__ = ("_annotated", "_is_timer", "_name", "_sites", "ref", "starting", "target")
    kind = "thread"
    ref: Entry["ThreadRecord"]

    def __init__(self, birth: Birth, thread: threading.Thread, sites: Sites) -> None:
        super().__init__(birth)
        self.target = _target_of(thread)  # the thread deletes it when it ends
        self.starting = False
        self._name = cpython.thread_name(thread)
        self._is_timer = issubclass(type(thread), Real.Timer)
        self._annotated = False
        self._sites = sites

    @property
    def name(self) -> str:  # type: ignore[override]
        thread = self.ref()
        return self._name if thread is None else cpython.thread_name(thread)

    def subject(self) -> object:
        return self.ref()

    def state(self) -> State:
        thread = self.ref()
        if thread is None or not (self.starting or cpython.is_running(thread)) or self._is_idle_worker():
            return State.GONE
        return State.RUNNING

    def stack(self) -> RawStack:
        thread = self.ref()
        is_running = thread is not None and cpython.is_running(thread)
        return self._sites.stack_of_thread(cpython.thread_ident(thread)) if thread is not None and is_running else ()

    def _is_idle_worker(self) -> bool:
        if self.target not in REUSED_WORKERS:
            return False
        module, call = REUSED_WORKERS[self.target]
        frames = self._sites.resolve(raw for raw in self.stack() if raw[0].module == module)
        return not any(call in frame.source for frame in frames)

    def part_of(self, alive: Mapping[int, Tracked]) -> Tracked | None:
        # A timer that re-arms itself is briefly two threads.
        parent = alive.get(self.birth.parent)
        return parent if self._is_timer and parent is not None and parent.target == self.target else None

    def blocks_exit(self) -> bool:
        thread = self.ref()
        if thread is None or cpython.is_daemon(thread) or self.target.startswith(_JOINED_WHEN_IDLE):
            return False
        return cpython.is_running(thread)

    def leaked(self, note: str) -> None:
        thread = self.ref()
        if thread is not None and not self._annotated:
            self._annotated = True
            cpython.note_uncaught_exception(thread, note)

    def describe(self, parts: Sequence[Tracked]) -> Description:
        if self._is_timer:
            fix = "cancel the timer, in the test or in a fixture's teardown"
        else:
            fix = "signal it to stop and join it, in the test or in a fixture's teardown"
        return Description(stack=self.stack(), fix=fix)


def _target_of(thread: threading.Thread) -> str:
    function, arguments = cpython.target_and_arguments(thread)
    if callable(function):
        return call_name(function, arguments)
    return dotted_name(vars(thread).get("run") or type(thread).run)


class Threads(Tracker):
    kind = "thread"

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._records: IdentityMap[ThreadRecord] = IdentityMap(lambda _, record: record.forget())
        self._idents_at_last_sweep: list[int] = []

    def install(self) -> None:
        self.engine.ownership.running_thread = self._birth_of_running
        self.engine.patcher.wrap(Real.Thread, "start", self._watch_start)

    def sweep(self) -> None:
        table = cpython.running_threads()
        idents = list(table)
        if idents != self._idents_at_last_sweep:
            self._idents_at_last_sweep = idents
            ownership = self.engine.ownership
            for thread in table.copy().values():
                if self._records.get(thread) is None and not cpython.is_foreign(thread):
                    self._record(thread, ownership.birth_for(ownership.foreground[-1]))

    sweep_between_tests = sweep

    def alive(self) -> Sequence[object]:
        return list(cpython.running_threads().copy().values())

    def _birth_of_running(self, ident: int) -> Birth | None:
        record = self._records.get(cpython.running_threads().get(ident))
        return None if record is None else record.birth

    def _watch_start(self, original: Function) -> Function:
        shield = self.engine.shield(self.kind)

        def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            record = None
            with shield:
                if self.engine.started and issubclass(type(thread), Real.Thread) and self._is_unstarted(thread):
                    record = self._record(thread, self.engine.ownership.worker_birth(cpython.get_frame(1), thread))
            try:
                return original(thread, *args, **kwargs)
            finally:
                if record is not None:
                    record.starting = False

        return start

    @staticmethod
    def _is_unstarted(thread: threading.Thread) -> bool:
        return cpython.thread_ident(thread) is None

    def _record(self, thread: threading.Thread, birth: Birth) -> ThreadRecord:
        record = ThreadRecord(birth, thread, self.engine.sites)
        record.starting = self._is_unstarted(thread)
        if record.target in REUSED_WORKERS:
            birth.owner = self._loops.owner_of_running_loop() or birth.owner
            birth.stands_in = not birth.owner.is_wide_fixture
        if (earlier := self._records.pop(thread)) is not None:
            earlier.forget()  # its first start failed
        record.ref = self._records.add(thread, record)
        self.engine.track(record)
        return record
