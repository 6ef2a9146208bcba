"""Order the work that is handed to a pool or a loop, and its callbacks."""

import functools
import sys
import threading
from types import ModuleType
from typing import Any, Protocol

from ...runtime import cpython, cpython_sync
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher
from .clocks import NO_SLOT, Clock, Slots, Strand, merge


class Edges(Protocol):
    """This is what hand-overs need of ordering.py."""

    current: Any
    slots: Slots

    def strand(self) -> Strand: ...
    def clock_of(self, lock: object) -> Clock: ...
    def publish(self, clock: Clock) -> Clock: ...
    def learn(self, clock: Clock) -> None: ...


class _Calls(threading.local):
    submits_in_order = False
    hand_overs = 0
    """This counts how often the thread has called call_soon_threadsafe."""


class HandOvers:
    def __init__(self, ordering: Edges, patcher: Patcher) -> None:
        self._ordering = ordering
        self._patcher = patcher
        self._calls = _Calls()
        self._jobs: IdentityMap[tuple[Clock, bool]] = IdentityMap()

    def patch(self) -> None:
        self._patcher.when_imported("concurrent.futures", self._patch_future)
        self._patcher.when_imported("concurrent.futures.thread", self._patch_executor)
        self._patcher.when_imported("asyncio", lambda asyncio: self._patch_loop(asyncio.BaseEventLoop))
        self._patcher.when_imported("uvloop", lambda uvloop: self._patch_loop(getattr(uvloop, "Loop", None)))

    def _patch_future(self, module: ModuleType) -> None:
        def watch(real: Function) -> Function:
            def add_done_callback(future: Any, /, fn: Any) -> None:
                """A future that happens to be done runs the callback here. That orders the callback, not the caller."""
                __tracebackhide__ = True
                strand, hand_overs = self._ordering.strand(), self._calls.hand_overs
                if strand.slot == NO_SLOT:
                    self._ordering.slots.assign(strand)  # or the callback might take over the finished job's
                before = strand.clock.copy()
                real(future, fn)
                finished = self._ordering.clock_of(cpython_sync.lock_of_future(future))
                before[strand.slot] = strand.epoch
                is_by_chance = any(epoch > before.get(slot, 0) for slot, epoch in finished.items())
                # In a loop's thread the callback may have finished an asyncio future, which we cannot follow.
                if is_by_chance and (self._calls.hand_overs > hand_overs or not _runs_a_loop()):
                    strand.clock = before
                    before[strand.slot] = strand.epoch  # A tracer or a finalizer may have released a lock meanwhile.

            return add_done_callback

        self._patcher.wrap(module.Future, "add_done_callback", watch)

    def _patch_executor(self, module: ModuleType) -> None:
        work_item = getattr(module, cpython.WORK_ITEM)
        self._patcher.wrap(module.ThreadPoolExecutor, "submit", self._watch_submit)
        self._patcher.wrap(work_item, "__init__", self._watch_new_job)
        self._patcher.wrap(work_item, "run", self._watch_job)

    def _watch_submit(self, real: Function) -> Function:
        def submit(executor: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._calls.submits_in_order = cpython_sync.has_one_worker(executor)
            return real(executor, *args, **kwargs)

        return submit

    def _watch_new_job(self, real: Function) -> Function:
        def make_job(item: object, /, *args: Any, **kwargs: Any) -> None:
            real(item, *args, **kwargs)
            self._jobs.add(item, (self._ordering.publish({}), self._calls.submits_in_order))

        return make_job

    def _watch_job(self, real: Function) -> Function:
        def run_job(item: object, /, *args: Any) -> Any:
            worker = self._ordering.strand()
            clock, in_order = self._jobs.pop(item) or ({}, True)
            if in_order:
                merge(clock, worker.jobs)
            if worker.waited or worker.slot != NO_SLOT:  # the pool's initializer did something
                self._ordering.slots.publish(worker, clock)
            job = self._ordering.current.strand = Strand(clock, f"a job on {worker.name}")
            job.ident = worker.ident
            try:
                return real(item, *args)
            finally:
                self._ordering.slots.publish(job, worker.jobs)
                self._ordering.slots.retire(job)
                self._ordering.current.strand = worker
                del item  # a failed job's traceback reaches this frame, and would close a cycle

        return run_job

    def _patch_loop(self, cls: type | None) -> None:
        def watch_hand_over(real: Function) -> Function:
            def call_soon_threadsafe(loop: object, /, callback: Any, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                self._calls.hand_overs += 1
                # Callbacks run in order, so this one tells the loop's thread just in time.
                real(loop, functools.partial(self._ordering.learn, self._ordering.publish({})))
                return real(loop, callback, *args, **kwargs)

            return call_soon_threadsafe

        self._patcher.wrap(cls, "call_soon_threadsafe", watch_hand_over)


def _runs_a_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and cpython.running_loop(asyncio) is not None
