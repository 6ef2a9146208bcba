"""Threads and timers."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType, MethodType
from typing import Any

from ..introspection.stacks import RawStack, Stacks
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..ownership.records import Creation, Description, Owner, Record, State
from ..recorder.instrumentation import hide_wrappers, unwrapped
from ..recorder.observing import observed_caller
from ..runtime import cpython
from ..runtime.identity import Entry, IdentityMap
from ..runtime.known_code import ANYIO_WORKER, REUSED_WORKERS
from ..runtime.names import call_name, dotted_name
from ..runtime.real import Real
from .aio.loops import Loops

_JOINED_WHEN_IDLE = ("concurrent.futures.thread._worker", "concurrent.futures.process.")


class ThreadRecord(Record):
    __slots__ = ("_annotated", "_is_timer", "_name", "_stacks", "due_at", "ref", "target")
    kind = "thread"
    may_have_holder = True
    ref: Entry["ThreadRecord"]

    def __init__(self, creation: Creation, thread: threading.Thread, stacks: Stacks) -> None:
        super().__init__(creation)
        self.target = _target_of(thread, creation.stack)  # the thread deletes it when it ends
        self._name = cpython.thread_name(thread)
        self._is_timer = issubclass(type(thread), Real.Timer)
        self.due_at: float | None = None
        """For a timer whose start we saw, until it is cancelled."""
        self._annotated = False
        self._stacks = stacks

    @property
    def name(self) -> str:  # type: ignore[override]
        thread = self.ref()
        return self._name if thread is None else cpython.thread_name(thread)

    def subject(self) -> object:
        return self.ref()

    def runs_method_of(self) -> object:
        thread = self.ref()
        function = None if thread is None else unwrapped(cpython.target_and_arguments(thread)[0], self.creation.stack)
        return function.__self__ if type(function) is MethodType else None

    def state(self) -> State:
        thread = self.ref()
        if thread is None or not cpython.is_running(thread) or self._is_idle_worker():
            return State.GONE
        return State.RUNNING

    def stack(self) -> RawStack:
        thread = self.ref()
        is_running = thread is not None and cpython.is_running(thread)
        return self._stacks.stack_of_thread(cpython.thread_ident(thread)) if thread is not None and is_running else ()

    def _is_idle_worker(self) -> bool:
        if self.target not in REUSED_WORKERS:
            return False
        module, call = REUSED_WORKERS[self.target]
        frames = self._stacks.resolve(raw for raw in self.stack() if raw[0].module == module)
        return not any(call in frame.source for frame in frames)

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        # A timer that re-arms itself is briefly two threads.
        parent = alive.get(self.creation.parent)
        return parent if self._is_timer and parent is not None and parent.target == self.target else None

    def fired_at(self) -> float | None:
        return self.due_at if self.due_at is not None and self.due_at <= Real.monotonic() else None

    def blocks_exit(self) -> bool:
        thread = self.ref()
        if self.target == cpython.QUEUE_FEEDER:
            # A daemon, but multiprocessing joins it at exit, and it cannot end while its pipe is full.
            return any(info.module == "multiprocessing.connection" for info, _ in self.stack())
        if thread is None or cpython.is_daemon(thread) or self.target.startswith(_JOINED_WHEN_IDLE):
            return False
        return cpython.is_running(thread)

    def leaked(self, note: str) -> None:
        thread = self.ref()
        if thread is not None and not self._annotated:
            self._annotated = True
            cpython.note_uncaught_exception(thread, note)

    def describe(self, parts: Sequence[Record]) -> Description:
        if self._is_timer:
            fix = "cancel the timer, in the test or in a fixture's teardown"
        else:
            fix = "signal it to stop and join it, in the test or in a fixture's teardown"
        return Description(stack=self.stack(), fix=fix)


def _target_of(thread: threading.Thread, stack: RawStack) -> str:
    function, arguments = cpython.target_and_arguments(thread)
    if callable(function):
        return call_name(unwrapped(function, stack), arguments)
    return dotted_name(unwrapped(vars(thread).get("run"), stack) or unwrapped(type(thread).run, stack))


class Threads(BuiltInDetector):
    kind = "thread"

    def __init__(self) -> None:
        self._records: IdentityMap[ThreadRecord] = IdentityMap(lambda _, record: record.forget())
        self._queue_owners: IdentityMap[Owner] = IdentityMap()
        self._idents_at_last_sweep: list[int] = []
        self.raw_threads: dict[int, Creation] = {}
        """By ident: those that `threading` does not know."""

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops = self.needs(Loops)
        self.ownership.running_thread = self._creation_of_running
        # Not start() itself, which instrumentation wraps and unwraps, and would take our patch off with its own.
        self.patcher.on_lookup(Real.Thread, cpython.THREAD_BODY, self._on_start)
        monitor.observe("multiprocessing.queues:Queue.__init__", self._on_new_queue)
        self.observer.observe_attribute(Real.Timer, "cancel", self._on_cancel)
        self.listen("sweep", self._sweep)
        self.listen("sweep_between_tests", self._sweep)
        self.listen("snapshot", self._snapshot)
        self._sweep(self.ownership.session)

    def record_of(self, thread: object) -> ThreadRecord | None:
        return self._records.get(thread)

    def _on_new_queue(self, queue: object, /, *args: object, **kwargs: object) -> None:
        self._queue_owners.add(queue, self.ownership.creation(observed_caller()).owner)

    def _creation(self, thread: threading.Thread, frame: FrameType) -> Creation:
        ownership = self.ownership
        hide_wrappers(self.stacks, frame, vars(Real.Thread)["start"])
        creation = ownership.worker_creation(frame, thread)
        frame = self.stacks.first_shown(frame)
        if creation.pool is None and self.stacks.of(frame).module == "multiprocessing.queues":
            # Like a pool's worker, a queue's feeder is started by whoever uses it first.
            maker = self._queue_owners.get(cpython.first_argument(frame)) or ownership.session
            creation.owner = maker if maker.lifetime.ended_at is None else creation.owner
        return creation

    def _sweep(self, owner: Owner | None = None) -> None:
        table = cpython.running_threads()
        idents = list(table)
        if idents != self._idents_at_last_sweep:
            self._idents_at_last_sweep = idents
            ownership = self.ownership
            for thread in table.copy().values():
                if self._records.get(thread) is None and not cpython.is_foreign(thread):
                    self._record(thread, ownership.creation_for(owner or ownership.current))

    def _snapshot(self, alive: dict[str, object]) -> None:
        alive[self.kind] = tuple(cpython.running_threads().copy().values())

    def _creation_of_running(self, ident: int) -> Creation | None:
        entry = self._records.entries.get(id(cpython.running_threads().get(ident)))
        return self.raw_threads.get(ident) if entry is None else entry.value.creation

    def _on_start(self, thread: threading.Thread) -> None:
        with self.guard:
            if self.patcher.is_active and cpython.is_starting(thread):
                start = self.stacks.first_shown(cpython.get_frame(2))
                record = self._record(thread, self._creation(thread, start.f_back or start))
                if type(thread).run is Real.Timer.run and type(delay := vars(thread).get("interval")) in (int, float):
                    record.due_at = Real.monotonic() + delay  # type: ignore[operator]

    def _on_cancel(self, timer: object, /) -> None:
        if (record := self._records.get(timer)) is not None and record.fired_at() is None:
            record.due_at = None

    def _record(self, thread: threading.Thread, creation: Creation) -> ThreadRecord:
        record = ThreadRecord(creation, thread, self.stacks)
        if record.target in REUSED_WORKERS:
            creation.owner = self._loops.owner_of_running_loop() or creation.owner
            creation.stands_in = not creation.owner.is_wide_fixture
        if (earlier := self._records.pop(thread)) is not None:
            earlier.forget()  # its first start failed
        record.ref = self._records.add(thread, record)
        self.inventory.add(record)
        if record.target == ANYIO_WORKER:
            self._follow_jobs(record, vars(thread).get("queue"))
        return record

    def _follow_jobs(self, worker: ThreadRecord, jobs: object) -> None:
        """An idle worker is no leak, so it can belong to whoever gave it its latest job, as does what that starts."""
        if not hasattr(jobs, "put_nowait"):
            return
        queue: Any = weakref.ref(jobs)

        def put_nowait(job: object) -> None:
            with self.guard:
                if job is not None and self.patcher.is_active:
                    worker.forget()
                    worker.creation = self.ownership.creation(cpython.get_frame(1))
                    self.inventory.add(worker)
            type(queue()).put_nowait(queue(), job)

        vars(jobs)["put_nowait"] = put_nowait
