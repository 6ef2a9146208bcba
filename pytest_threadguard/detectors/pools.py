"""See thread and process pools being made, and jobs being submitted to them."""

import functools
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..core import cpython
from ..core.identity import IdentityMap
from ..core.owners import Birth
from ..core.patching import Function
from ..core.real import current_ident
from ..core.tracking import Tracker
from .loops import LoopRecord, Loops
from .pool_records import JobRecord, PoolRecord

_ASYNC_POOL_CALLS = ("apply_async", cpython.MAP_ASYNC, "imap", "imap_unordered")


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
            if made_in and (loop := self._loops.handing_off.get(current_ident())):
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
            ident = current_ident()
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
                pool = ownership.pools_at_work.get(current_ident())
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
                for name in ("callback", "error_callback") if is_pending is cpython.pool_result_is_pending else ():
                    if kwargs.get(name) is not None:
                        kwargs[name] = self._acting_for(job, kwargs[name])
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
        job.worker = current_ident()
        return self.engine.ownership.act_as(job.birth)

    def _end(self, job: JobRecord | None, previous: Birth | None) -> None:
        if job is not None:
            job.worker = None
            self.engine.ownership.act_as(previous)


def _future_is_pending(future: Any) -> bool:
    return not future.done()


def _work_item_is_pending(item: Any) -> bool:
    return not item.future.done()
