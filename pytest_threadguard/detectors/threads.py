"""Threads and timers."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..core import cpython
from ..core.identity import Entry, IdentityMap
from ..core.names import call_name, dotted_name
from ..core.owners import Birth, Owner
from ..core.patching import Function
from ..core.real import Real
from ..core.stacks import RawStack, Sites
from ..core.tracking import Description, State, Tracked, Tracker
from .by_design import ANYIO_WORKER, REUSED_WORKERS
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
        if self.target == cpython.QUEUE_FEEDER:
            # A daemon, but multiprocessing joins it at exit, and it cannot end while its pipe is full.
            return any(site.module == "multiprocessing.connection" for site, _ in self.stack())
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
        self._queue_owners: IdentityMap[Owner] = IdentityMap()
        self._idents_at_last_sweep: list[int] = []

    def install(self) -> None:
        self.engine.ownership.running_thread = self._birth_of_running
        self.engine.patcher.wrap(Real.Thread, "start", self._watch_start)
        self.engine.when_imported(self.kind, "multiprocessing.queues", self._patch_queue)

    def _patch_queue(self, queues: ModuleType) -> None:
        def watch(original: Function) -> Function:
            def make_queue(queue: object, /, *args: Any, **kwargs: Any) -> None:
                __tracebackhide__ = True
                original(queue, *args, **kwargs)
                with self.engine.shield(self.kind):
                    self._queue_owners.add(queue, self.engine.ownership.birth(cpython.get_frame(1)).owner)

            return make_queue

        self.engine.patcher.wrap(queues.Queue, "__init__", watch)

    def _birth(self, thread: threading.Thread, frame: FrameType) -> Birth:
        ownership = self.engine.ownership
        birth = ownership.worker_birth(frame, thread)
        if birth.pool is None and self.engine.sites.of(frame).module == "multiprocessing.queues":
            # Like a pool's worker, a queue's feeder is started by whoever uses it first.
            maker = self._queue_owners.get(cpython.first_argument(frame)) or ownership.session
            birth.owner = maker if maker.lifetime.ended_at is None else birth.owner
        return birth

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
                    record = self._record(thread, self._birth(thread, cpython.get_frame(1)))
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
        if record.target == ANYIO_WORKER:
            self._follow_jobs(record, vars(thread).get("queue"))
        return record

    def _follow_jobs(self, worker: ThreadRecord, jobs: object) -> None:
        """An idle worker is no leak, so it can belong to whoever gave it its latest job, as does what that starts."""
        if not hasattr(jobs, "put_nowait"):
            return
        queue: Any = weakref.ref(jobs)

        def put_nowait(job: object) -> None:
            with self.engine.shield(self.kind):
                if job is not None and self.engine.started:
                    worker.forget()
                    worker.birth = self.engine.ownership.birth(cpython.get_frame(1))
                    self.engine.track(worker)
            type(queue()).put_nowait(queue(), job)

        vars(jobs)["put_nowait"] = put_nowait
