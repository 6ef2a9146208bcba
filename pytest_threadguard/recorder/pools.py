"""See thread and process pools being made, and jobs being submitted to them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..runtime import cpython
from ..runtime.names import dotted_name
from ..runtime.patching import Function
from ..runtime.real import current_ident
from .aio.loops import LoopNote, LoopWatcher
from .instrumentation import hide_wrappers, unwrapped
from .notes import NotesByObject, StartNote
from .recorder import Watcher

_ASYNC_POOL_CALLS = ("apply_async", cpython.MAP_ASYNC, "imap", "imap_unordered")


class PoolNote(StartNote):
    """A pool is judged only if one of its workers survives."""

    may_be_held = True
    shut_down = terminated = False

    def __init__(self, pool: object) -> None:
        self.ref = weakref.ref(pool)  # type: ignore[method-assign]
        self.name, self.target = type(pool).__name__, dotted_name(type(pool))
        uses_threads = any(cls.__name__ in ("ThreadPoolExecutor", "ThreadPool") for cls in type(pool).__mro__)
        self.kind = "thread" if uses_threads else "process"


class JobNote(StartNote):
    """Its `ref` leads to the work item of a thread pool executor, and to the future or result of any other pool."""

    kind = "job"
    worker: int | None = None

    def __init__(self, runs_on: PoolNote, is_pending: Callable[[Any], bool]) -> None:
        self.runs_on = runs_on
        self.is_pending = is_pending

    def is_over(self) -> bool:
        handle = self.ref()
        was_dropped = self.runs_on.terminated and self.worker is None
        return was_dropped or handle is None or not self.is_pending(handle)


class PoolWatcher(Watcher):
    kind = "job"

    def start(self) -> None:
        self.jobs: NotesByObject[JobNote] = NotesByObject()
        self._pools: NotesByObject[PoolNote] = NotesByObject()
        self._submitting: dict[int, JobNote | None] = {}
        """By thread, this has the job for which a pool is about to make a future or result."""
        self._loops = self.recorder.watcher(LoopWatcher)
        self._loops.on_default_executor = self._give_to_loop
        self.observer.when_imported("concurrent.futures.thread", self._patch_thread_executor)
        self.observer.when_imported("concurrent.futures.process", self._patch_process_executor)
        self.observer.when_imported("multiprocessing.pool", self._patch_multiprocessing)

    def _patch_thread_executor(self, module: ModuleType) -> None:
        executor, work_item = module.ThreadPoolExecutor, getattr(module, cpython.WORK_ITEM, None)
        self._patch_pool(executor, [cpython.ADD_POOL_WORKER], ["shutdown"])
        self.patcher.wrap(work_item, "__init__", functools.partial(self._watch_work_item, executor))
        self.patcher.wrap(work_item, "run", self._watch_work_item_run)

    def _patch_process_executor(self, module: ModuleType) -> None:
        executor = module.ProcessPoolExecutor
        self._patch_pool(executor, ["submit"], ["shutdown"])
        self.patcher.wrap(executor, "submit", functools.partial(self._watch_submit, cpython.future_is_pending))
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

    def _note_of(self, pool: object, made_in: FrameType | None = None) -> PoolNote:
        note = self._pools.get(pool)
        if note is None:
            recorder, note = self.recorder, PoolNote(pool)
            if made_in is None:
                recorder.fill_unseen(note, recorder.session)
            else:
                recorder.fill(note, made_in).serves = self._loops.handing_off.get(current_ident())
            self._pools.add(pool, note)
        return note

    def _give_to_loop(self, pool: object, loop: LoopNote) -> None:
        self._note_of(pool).serves = loop

    def _watch_start(self, is_init: bool, original: Function) -> Function:
        at_work = self.recorder.pools_at_work

        def may_start_workers(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = current_ident()
            outer = at_work.get(ident)
            with self.guard:
                at_work[ident] = self._note_of(pool, cpython.get_frame(1) if is_init else None)
            try:
                return original(pool, *args, **kwargs)
            finally:
                at_work.pop(ident, None)
                if outer is not None:
                    at_work[ident] = outer

        return may_start_workers

    def _on_stop(self, name: str, pool: object, /, *args: object, **kwargs: object) -> None:
        if (note := self._pools.get(pool)) is not None:
            note.shut_down = True
            note.terminated |= name == "terminate"

    def _new_job(self, pool: object, function: object, frame: FrameType, is_pending: Callable[[Any], bool]) -> JobNote:
        job = self.recorder.fill(JobNote(self._note_of(pool), is_pending), frame)
        job.target = dotted_name(unwrapped(function, job.stack) if self.code.has_wrappers else function)
        job.name = job.target.rpartition(".")[2]
        return job

    def _watch_work_item(self, executor: type, original: Function) -> Function:
        def make_work_item(item: object, /, *args: Any, **kwargs: Any) -> None:
            original(item, *args, **kwargs)
            with self.guard:
                submit = self.code.first_shown(cpython.get_frame(1))
                if issubclass(type(pool := cpython.first_argument(submit)), executor) and len(args) > 1:
                    hide_wrappers(self.code, submit, vars(executor).get("submit"))
                    function = cpython.work_item_function(args[1])
                    self._keep(self._new_job(pool, function, submit, _work_item_is_pending), item)

        return make_work_item

    def _watch_work_item_run(self, original: Function) -> Function:
        def run_work_item(item: object, /, *args: Any) -> Any:
            job = self.jobs.get(item)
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
                hide_wrappers(self.code, cpython.get_frame(1), getattr(type(pool), original.__name__))
                function = args[0] if args else kwargs.get("func")
                job = self._new_job(pool, function, cpython.get_frame(1), is_pending)
                # What a process pool runs must stay picklable.
                if job.runs_on.kind == "thread" and args:
                    args = (self._acting_for(job, args[0]), *args[1:])
                elif job.runs_on.kind == "thread" and "func" in kwargs:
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
                    self._keep(job, result)
            return result

        return submit

    def _on_process_work_item(self, item: object, /, future: object, *args: object, **kwargs: object) -> None:
        self._on_handle(future)

    def _on_handle(self, handle: object, /, *args: object, **kwargs: object) -> None:
        """A job can fail before the pool has returned its handle, so we must know it already."""
        if (job := self._submitting.get(current_ident())) is not None:
            self._index(job, handle)

    def _acting_for(self, job: JobNote, function: Any) -> Function:
        def run_job(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            previous = self._begin(job)
            try:
                return function(*args, **kwargs)
            finally:
                self._end(job, previous)

        return run_job

    def _index(self, job: JobNote, handle: object) -> None:
        job.ref = weakref.ref(handle)  # type: ignore[method-assign]
        self.jobs.add(handle, job)

    def _keep(self, job: JobNote, handle: object) -> None:
        self._index(job, handle)
        self.recorder.keep(job)

    def _begin(self, job: JobNote | None) -> StartNote | None:
        if job is None:
            return None
        job.worker = current_ident()
        return self.recorder.act_as(job)

    def _end(self, job: JobNote | None, previous: StartNote | None) -> None:
        if job is not None:
            job.worker = None
            self.recorder.act_as(previous)


def _work_item_is_pending(item: Any) -> bool:
    return cpython.future_is_pending(item.future)
