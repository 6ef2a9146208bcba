"""See thread and process pools being made, and jobs being submitted to them."""

import functools
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..judging.finding_queue import drain
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..ownership.records import Creation, State
from ..recorder.instrumentation import hide_wrappers
from ..runtime import cpython
from ..runtime.identity import IdentityMap
from ..runtime.patching import Function
from ..runtime.real import current_ident
from .aio.loops import LoopRecord, Loops
from .pool_records import JobRecord, PoolRecord

_ASYNC_POOL_CALLS = ("apply_async", cpython.MAP_ASYNC, "imap", "imap_unordered")


class Pools(BuiltInDetector):
    kind = "job"

    def __init__(self) -> None:
        self._pools: IdentityMap[PoolRecord] = IdentityMap(lambda _, pool: self._collected.append(pool))
        self._collected: list[PoolRecord] = []
        self._next_pruning = 0
        self._jobs: IdentityMap[JobRecord] = IdentityMap(lambda _, job: job.forget())
        self._submitting: dict[int, JobRecord | None] = {}
        """By thread, the job for which a pool is about to make a future or result."""

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops = self.needs(Loops)
        self._loops.on_default_executor = self._give_to_loop
        self.observer.when_imported("concurrent.futures.thread", self._patch_thread_executor)
        self.observer.when_imported("concurrent.futures.process", self._patch_process_executor)
        self.observer.when_imported("multiprocessing.pool", self._patch_multiprocessing)

    def job_of(self, handle: object) -> JobRecord | None:
        """By the work item of a thread pool executor, and by the future or result of any other pool."""
        return self._jobs.get(handle)

    def _patch_thread_executor(self, module: ModuleType) -> None:
        executor, work_item = module.ThreadPoolExecutor, getattr(module, cpython.WORK_ITEM, None)
        self._patch_pool(executor, [cpython.ADD_POOL_WORKER], ["shutdown"])
        self.patcher.wrap(work_item, "__init__", functools.partial(self._watch_work_item, executor))
        self.patcher.wrap(work_item, "run", self._watch_work_item_run)

    def _patch_process_executor(self, module: ModuleType) -> None:
        executor = module.ProcessPoolExecutor
        self._patch_pool(executor, ["submit"], ["shutdown"])
        self.patcher.wrap(executor, "submit", functools.partial(self._watch_submit, _future_is_pending))
        self.observer.observe_attribute(getattr(module, cpython.WORK_ITEM), "__init__", self._on_process_work_item)

    def _patch_multiprocessing(self, module: ModuleType) -> None:
        self._patch_pool(module.Pool, [], ["close", "terminate"])
        for name in _ASYNC_POOL_CALLS:
            watch = functools.partial(self._watch_submit, cpython.pool_result_is_pending)
            self.patcher.wrap(module.Pool, name, watch)
        self.observer.observe_attribute(module.ApplyResult, "__init__", self._on_handle)

    def _patch_pool(self, cls: type, starting: Sequence[str], stopping: Sequence[str]) -> None:
        self.patcher.wrap(cls, "__init__", functools.partial(self._watch_start, True))
        for name in starting:
            self.patcher.wrap(cls, name, functools.partial(self._watch_start, False))
        for name in stopping:
            self.observer.observe_attribute(cls, name, functools.partial(self._on_stop, name))

    def _record_of(self, pool: object, made_in: FrameType | None = None) -> PoolRecord:
        record = self._pools.get(pool)
        if record is None:
            ownership = self.ownership
            if len(self._collected) > self._next_pruning:
                self._forget_ended()
            creation = ownership.creation(made_in, held=True) if made_in else ownership.creation_for(ownership.session)
            uses_threads = any(cls.__name__ in ("ThreadPoolExecutor", "ThreadPool") for cls in type(pool).__mro__)
            record = PoolRecord(
                self.inventory, ownership.running_thread, creation, pool, "thread" if uses_threads else "process"
            )
            record.ref = self._pools.add(pool, record)
            if made_in and (loop := self._loops.handing_off.get(current_ident())):
                self._give_to_loop(pool, loop)
        return record

    def _forget_ended(self) -> None:
        """The workers of a pool that was collected may run on, so its record goes only when they have ended."""
        for record in drain(self._collected):
            if record.state() is State.GONE:
                record.forget()
            else:
                self._collected.append(record)
        self._next_pruning = 2 * len(self._collected)

    def _give_to_loop(self, pool: object, loop: LoopRecord) -> None:
        record = self._record_of(pool)
        if record.creation.owner.type != "session":
            record.forget()
            record.loop, record.creation.maker = loop, loop.creation.maker
            record.creation.owner = self._loops.owner_of(loop)
            self.inventory.add(record)

    def _watch_start(self, is_init: bool, original: Function) -> Function:
        at_work = self.ownership.pools_at_work

        def may_start_workers(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = current_ident()
            outer = at_work.get(ident)
            with self.guard:
                at_work[ident] = self._record_of(pool, cpython.get_frame(1) if is_init else None)
            try:
                return original(pool, *args, **kwargs)
            finally:
                at_work.pop(ident, None)
                if outer is not None:
                    at_work[ident] = outer

        return may_start_workers

    def _on_stop(self, name: str, pool: object, /, *args: object, **kwargs: object) -> None:
        if (record := self._pools.get(pool)) is not None:
            record.shut_down = True
            record.terminated |= name == "terminate"

    def _watch_work_item(self, executor: type, original: Function) -> Function:
        def make_work_item(item: object, /, *args: Any, **kwargs: Any) -> None:
            original(item, *args, **kwargs)
            with self.guard:
                submit = self.stacks.first_shown(cpython.get_frame(1))
                if issubclass(type(pool := cpython.first_argument(submit)), executor) and len(args) > 1:
                    hide_wrappers(self.stacks, submit, vars(executor).get("submit"))
                    record, creation = self._record_of(pool), self.ownership.creation(submit)
                    function = cpython.work_item_function(args[1])
                    self._track(JobRecord(self.stacks, creation, record, function, _work_item_is_pending), item)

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
            with self.guard:
                hide_wrappers(self.stacks, cpython.get_frame(1), getattr(type(pool), original.__name__))
                record, creation = self._record_of(pool), self.ownership.creation(cpython.get_frame(1))
                function = args[0] if args else kwargs.get("func")
                job = JobRecord(self.stacks, creation, record, function, is_pending)
                # What a process pool runs must stay picklable.
                if record.kind == "thread" and args:
                    args = (self._acting_for(job, args[0]), *args[1:])
                elif record.kind == "thread" and "func" in kwargs:
                    kwargs["func"] = self._acting_for(job, function)
                for name in ("callback", "error_callback") if is_pending is cpython.pool_result_is_pending else ():
                    if kwargs.get(name) is not None:
                        kwargs[name] = self._acting_for(job, kwargs[name])
            ident = current_ident()
            outer, self._submitting[ident] = self._submitting.get(ident), job
            try:
                result = original(pool, *args, **kwargs)
            finally:
                self._submitting.pop(ident, None)
                if outer is not None:  # the input of a map may itself use a pool
                    self._submitting[ident] = outer
            with self.guard:
                # imap with chunks returns a plain generator, which says nothing about the work.
                if job is not None and not hasattr(result, "gi_frame"):
                    self._track(job, result)
            return result

        return submit

    def _on_process_work_item(self, item: object, /, future: object, *args: object, **kwargs: object) -> None:
        self._on_handle(future)

    def _on_handle(self, handle: object, /, *args: object, **kwargs: object) -> None:
        """A job can fail before the pool has returned its handle, so `job_of` must know it already."""
        if (job := self._submitting.get(current_ident())) is not None:
            self._jobs.add(handle, job)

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
        self.inventory.add(job)

    def _begin(self, job: JobRecord | None) -> Creation | None:
        if job is None:
            return None
        job.worker = current_ident()
        return self.ownership.act_as(job.creation)

    def _end(self, job: JobRecord | None, previous: Creation | None) -> None:
        if job is not None:
            job.worker = None
            self.ownership.act_as(previous)


def _future_is_pending(future: Any) -> bool:
    return not future.done()


def _work_item_is_pending(item: Any) -> bool:
    return not item.future.done()
