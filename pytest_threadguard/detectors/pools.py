"""Thread and process pools, each one resource with all its workers, and the jobs on them."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..core import cpython
from ..core.engine import Engine
from ..core.findings import Note
from ..core.identity import Entry, IdentityMap
from ..core.names import dotted_name
from ..core.owners import Birth
from ..core.patching import Function
from ..core.real import pause
from ..core.stacks import RawStack
from ..core.tracking import Description, State, Tracked, Tracker
from .loops import LoopRecord, Loops

_ASYNC_POOL_CALLS = ("apply_async", cpython.MAP_ASYNC, "imap", "imap_unordered")


class PoolRecord(Tracked):
    ref: Entry["PoolRecord"]

    def __init__(self, engine: Engine, birth: Birth, pool: object, kind: str) -> None:
        super().__init__(birth)
        self.kind = kind
        self.target = dotted_name(type(pool))
        self.loop: LoopRecord | None = None
        """Set for a loop's default executor."""
        self.shut_down = self.terminated = False
        self._class_name = type(pool).__name__
        self._first_worker = ""
        self._members: dict[Tracked, None] = {}
        self._found_idle = False
        self._engine = engine

    @property
    def name(self) -> str:  # type: ignore[override]
        """That of an executor's first worker, which carries the user's thread_name_prefix."""
        return self._first_worker if self.target.endswith("ThreadPoolExecutor") else self._class_name

    def admit(self, member: Tracked) -> None:
        member.home = self._members
        self._members[member] = None
        self._first_worker = self._first_worker or (member.name if member.kind == "thread" else "")
        if self.home is None or self not in self.home:
            self._engine.track(self)

    def subject(self) -> object:
        return self.ref()

    def born_after(self, serial: int) -> bool:
        return (self.loop or self).birth.serial > serial

    def _running_members(self) -> list[Tracked]:
        return [member for member in self._members.copy() if member.state() is State.RUNNING]

    def state(self) -> State:
        if self.loop is not None and self.loop.is_managed and not self.loop.closed:
            return State.GONE  # the runner shuts it down with its loop
        if (self._found_idle and not self.shut_down) or self._running_members():
            return State.RUNNING
        return State.GONE

    def before_deferring(self, others: Sequence[Tracked]) -> None:
        # A collection during later tests would end this pool and hide the leak.
        if not self.shut_down and all(isinstance(other, PoolRecord) for other in others):
            for _ in range(3):
                pause(0.001)  # a worker refers to its pool for a moment after each job
            self._found_idle = self.ref() is not None and not self._jobs_running()

    def _jobs_running(self) -> bool:
        jobs = (each for each in (self.home or {}).copy() if isinstance(each, JobRecord) and each.pool is self)
        return any(job.state() is State.RUNNING for job in jobs)

    def describe(self, parts: Sequence[Tracked]) -> Description:
        members = self._running_members()
        jobs = [part for part in parts if isinstance(part, JobRecord)]
        lines = [f"{self._class_name}, {'shut down' if self.shut_down else 'never shut down'}"]
        if members:
            lines.append("still running: " + _listed([f"{member.kind} '{member.name}'" for member in members]))
        if jobs:
            lines.append("unfinished jobs: " + _listed([job.name for job in jobs]))
        stacks = (self._engine.description_of(each).stack for each in (*jobs, *members))
        if self.loop is not None:
            fix = "close the loop: this is its default executor"
        elif self.shut_down:
            fix = "let its jobs finish, and wait for it to shut down"
        else:
            fix = "use the pool in a with block, or shut it down in a fixture's teardown"
        return Description(stack=next(filter(None, stacks), ()), notes=[Note("pool", tuple(lines))], fix=fix)


def _listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class JobRecord(Tracked):
    __slots__ = ("_engine", "_is_pending", "pool", "ref", "target", "worker")
    kind = "job"
    ref: Entry["JobRecord"]

    def __init__(
        self,
        engine: Engine,
        birth: Birth,
        pool: PoolRecord,
        function: object,
        is_pending: Callable[[Any], bool],
    ) -> None:
        super().__init__(birth)
        self.pool = pool
        self.target = dotted_name(function)
        self.worker: int | None = None
        self._is_pending = is_pending
        self._engine = engine

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.target.rpartition(".")[2]

    def subject(self) -> object:
        return self.ref()

    def state(self) -> State:
        handle = self.ref()
        if self.pool.terminated and self.worker is None:
            return State.GONE
        return State.RUNNING if handle is not None and self._is_pending(handle) else State.GONE

    def part_of(self, alive: Mapping[int, Tracked]) -> Tracked | None:
        return alive.get(self.pool.birth.serial)

    def blocks_exit(self) -> bool:
        # Executors finish their jobs at exit; multiprocessing's pools are terminated.
        return self._is_pending is not cpython.pool_result_is_pending and self.state() is State.RUNNING

    def describe(self, parts: Sequence[Tracked]) -> Description:
        stack: RawStack = self._engine.sites.stack_of_thread(self.worker) if self.worker else ()
        state = "running" if self.worker else "queued" if self.pool.kind == "thread" else "unfinished"
        return Description(
            stack=stack,
            notes=[Note("pool", (f"{state} on {self.pool.target}",))],
            fix="wait for its result or cancel it, in the test or in a fixture's teardown",
        )


class Pools(Tracker):
    kind = "job"

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._pools: IdentityMap[PoolRecord] = IdentityMap()
        self._jobs: IdentityMap[JobRecord] = IdentityMap(lambda _, job: job.forget())

    def install(self) -> None:
        self._shield = self.engine.shield(self.kind)
        self._loops.on_default_executor = self._give_to_loop
        self.engine.when_imported(self.kind, "concurrent.futures.thread", self._patch_thread_executor)
        self.engine.when_imported(self.kind, "concurrent.futures.process", self._patch_process_executor)
        self.engine.when_imported(self.kind, "multiprocessing.pool", self._patch_multiprocessing)

    def _patch_thread_executor(self, module: ModuleType) -> None:
        executor, work_item = module.ThreadPoolExecutor, getattr(module, cpython.WORK_ITEM, None)
        self._patch_pool(executor, ["submit", cpython.ADD_POOL_WORKER], ["shutdown"])
        self.engine.patcher.wrap(work_item, "__init__", self._watch_work_item)
        self.engine.patcher.wrap(work_item, "run", self._watch_work_item_run)

    def _patch_process_executor(self, module: ModuleType) -> None:
        executor = module.ProcessPoolExecutor
        self._patch_pool(executor, ["submit"], ["shutdown"])
        self.engine.patcher.wrap(executor, "submit", functools.partial(self._watch_submit, _future_is_pending))

    def _patch_multiprocessing(self, module: ModuleType) -> None:
        self._patch_pool(module.Pool, [], ["close", "terminate"])
        for name in _ASYNC_POOL_CALLS:
            watch = functools.partial(self._watch_submit, cpython.pool_result_is_pending)
            self.engine.patcher.wrap(module.Pool, name, watch)

    def _patch_pool(self, cls: type, starting: Sequence[str], stopping: Sequence[str]) -> None:
        self.engine.patcher.wrap(cls, "__init__", functools.partial(self._watch_start, True))
        for name in starting:
            self.engine.patcher.wrap(cls, name, functools.partial(self._watch_start, False))
        for name in stopping:
            self.engine.patcher.wrap(cls, name, functools.partial(self._watch_stop, name))

    def _record_of(self, pool: object, made_in: FrameType | None = None) -> PoolRecord:
        record = self._pools.get(pool)
        if record is None:
            ownership = self.engine.ownership
            birth = ownership.birth(made_in) if made_in else ownership.birth_for(ownership.session)
            uses_threads = any(cls.__name__ in ("ThreadPoolExecutor", "ThreadPool") for cls in type(pool).__mro__)
            record = PoolRecord(self.engine, birth, pool, "thread" if uses_threads else "process")
            record.ref = self._pools.add(pool, record)
            if made_in and (loop := self._loops.handing_off.get(threading.get_ident())):
                self._give_to_loop(pool, loop)
        return record

    def _give_to_loop(self, pool: object, loop: LoopRecord) -> None:
        record = self._record_of(pool)
        if record.birth.owner.type != "session":
            record.forget()
            record.loop, record.birth.maker = loop, loop.birth.maker
            record.birth.owner = self._loops.owner_of(loop)
            self.engine.track(record)

    def _watch_start(self, is_init: bool, original: Function) -> Function:
        at_work = self.engine.ownership.pools_at_work

        def may_start_workers(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = threading.get_ident()
            outer = at_work.get(ident)
            with self._shield:
                at_work[ident] = self._record_of(pool, cpython.get_frame(1) if is_init else None)
            try:
                return original(pool, *args, **kwargs)
            finally:
                at_work.pop(ident, None)
                if outer is not None:
                    at_work[ident] = outer

        return may_start_workers

    def _watch_stop(self, name: str, original: Function) -> Function:
        def stop(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if (record := self._pools.get(pool)) is not None:
                record.shut_down = True
                record.terminated |= name == "terminate"
            return original(pool, *args, **kwargs)

        return stop

    def _watch_work_item(self, original: Function) -> Function:
        def make_work_item(item: object, /, *args: Any, **kwargs: Any) -> None:
            original(item, *args, **kwargs)
            with self._shield:
                ownership = self.engine.ownership
                pool = ownership.pools_at_work.get(threading.get_ident())
                if isinstance(pool, PoolRecord) and len(args) > 1:
                    function = cpython.work_item_function(args[1])
                    birth = ownership.birth(cpython.get_frame(1))
                    self._track(JobRecord(self.engine, birth, pool, function, _work_item_is_pending), item)

        return make_work_item

    def _watch_work_item_run(self, original: Function) -> Function:
        def run_work_item(item: object, /, *args: Any) -> Any:
            job = self._jobs.get(item)
            previous = self._begin(job)
            try:
                return original(item, *args)
            finally:
                self._end(job, previous)
                del item  # a failed job's traceback reaches this frame, and would close a cycle

        return run_work_item

    def _watch_submit(self, is_pending: Callable[[Any], bool], original: Function) -> Function:
        def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            job = None
            with self._shield:
                record, birth = self._record_of(pool), self.engine.ownership.birth(cpython.get_frame(1))
                function = args[0] if args else kwargs.get("func")
                job = JobRecord(self.engine, birth, record, function, is_pending)
                # What a process pool runs must stay picklable.
                if record.kind == "thread" and args:
                    args = (self._acting_for(job, args[0]), *args[1:])
                elif record.kind == "thread" and "func" in kwargs:
                    kwargs["func"] = self._acting_for(job, function)
            result = original(pool, *args, **kwargs)
            with self._shield:
                # imap with chunks returns a plain generator, which says nothing about the work.
                if job is not None and not hasattr(result, "gi_frame"):
                    self._track(job, result)
            return result

        return submit

    def _acting_for(self, job: JobRecord, function: Any) -> Function:
        def run_job(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            previous = self._begin(job)
            try:
                return function(*args, **kwargs)
            finally:
                self._end(job, previous)

        return run_job

    def _track(self, job: JobRecord, handle: object) -> None:
        job.ref = self._jobs.add(handle, job)
        self.engine.track(job)

    def _begin(self, job: JobRecord | None) -> Birth | None:
        if job is None:
            return None
        job.worker = threading.get_ident()
        return self.engine.ownership.act_as(job.birth)

    def _end(self, job: JobRecord | None, previous: Birth | None) -> None:
        if job is not None:
            job.worker = None
            self.engine.ownership.act_as(previous)


def _future_is_pending(future: Any) -> bool:
    return not future.done()


def _work_item_is_pending(item: Any) -> bool:
    return not item.future.done()
