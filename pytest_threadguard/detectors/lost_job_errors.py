"""Exceptions that wait in the future of a pool's job, which shows them nowhere unless it is asked."""

from collections.abc import Generator
from types import FrameType, ModuleType
from typing import Any

from ..core.monitor import BuiltInDetector
from ..core.observing import observed_caller
from ..core.records import Lifetime, Record
from ..model.detector import Monitor
from ..runtime import cpython
from ..runtime.identity import IdentityMap
from .lost_errors import Failure, LostErrors, is_error
from .pools import Pools


class StoredFailure(Failure):
    is_read = False
    is_being_stored = True
    moved_to: Failure | None = None
    """Once asyncio has copied it into a future of its own."""
    read_of_owner: set[object]
    """A loop over the results of many jobs stops at the first error, which then speaks for those like it."""

    def is_unread(self) -> bool:
        if self.moved_to is not None:
            return self.moved_to.is_unread()
        return not self.is_read and self.likeness not in self.read_of_owner

    def may_be_read_now(self) -> bool:
        return self.moved_to.may_be_read_now() if self.moved_to else self.is_being_stored

    def may_be_read_later(self) -> bool:
        return self.moved_to is not None and self.moved_to.may_be_read_later()


class LostJobErrors(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self.record_of_task: Any = lambda task: None
        self.follow_future: Any = lambda future, error, work: None
        """Both are set once asyncio is imported."""
        self._failures: IdentityMap[tuple[StoredFailure, Record]] = IdentityMap()
        self._given_up: IdentityMap[bool] = IdentityMap()
        self._read: dict[Lifetime, set[object]] = {}
        self._watches_results = False

    def start_monitoring(self, monitor: Monitor) -> None:
        self._lost, self._pools = self.needs(LostErrors), self.needs(Pools)
        self.observer.when_imported("concurrent.futures", self._patch_futures)
        self.observer.when_imported("multiprocessing.pool", self._patch_multiprocessing)

    def _patch_futures(self, module: ModuleType) -> None:
        self._future_class = module.Future
        self.observer.observe_attribute(module.Future, "set_exception", self._on_exception)
        self.observer.observe_attribute(module.Future, "exception", self._on_question)
        self.observer.observe_attribute(module.Future, "cancel", self._on_cancel)

    def _on_exception(self, future: object, /, exception: object) -> Generator[None, object] | None:
        caller = self._visible(observed_caller())
        name = self.stacks.of(caller).dotted
        if name == cpython.COPY_TO_CONCURRENT_FUTURE:  # run_coroutine_threadsafe
            work = self.record_of_task(caller.f_locals["source"])
        elif name == cpython.RUN_WORK_ITEM:
            item: Any = cpython.first_argument(caller)
            work = self._pools.job_of(item) if item.future is future else None
        else:
            work = self._pools.job_of(future)
        if work is None or self._given_up.get(future):
            return None
        if not self._watches_results:
            # result() calls these after its wait, so a run in which no job fails need not pay for them.
            for method in cpython.FUTURE_READERS:
                if hasattr(self._future_class, method):
                    self.observer.observe_attribute(self._future_class, method, self._on_read)
            self._watches_results = True
        return self._store(future, exception, work)

    def _store(self, holder: object, error: Any, work: Record) -> Generator[None, object] | None:
        if not is_error(error):
            return None
        failure = StoredFailure(self.stacks, error, work)
        failure.read_of_owner = self._read.setdefault(work.creation.owner.lifetime, set())
        self._failures.add(holder, (failure, work))
        self._lost.add(failure)
        return _until_stored(failure)

    def _on_question(self, future: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield  # it may wait for the job
        self._on_read(future)

    def _on_read(self, future: Any, /) -> None:
        if (found := self._failures.get(future)) is not None:
            failure, work = found
            caller = self._visible(observed_caller())
            name = self.stacks.of(caller).dotted
            if name == cpython.COPY_TO_ASYNCIO_FUTURE and not failure.is_read:  # run_in_executor
                copy = caller.f_locals["dest"]
                failure.moved_to = self.follow_future(copy, cpython.future_exception(future), work)
                failure.is_read = failure.moved_to is None  # the loop has a handler of the user's
            elif not name.startswith(cpython.WAIT_FOR_FUTURES):
                self._dismiss(future)

    def _on_cancel(self, future: object, /) -> None:
        """Whoever cancels a job no longer wants its outcome, even if it is too late to stop it."""
        if cpython.future_is_running(future):
            self._given_up.add(future, True)
        self._dismiss(future)

    def _dismiss(self, holder: object) -> None:
        if (found := self._failures.pop(holder)) is not None:
            failure = found[0]
            failure.is_read, failure.moved_to = True, None
            failure.read_of_owner.add(failure.likeness)

    def _visible(self, frame: FrameType) -> FrameType:
        """Past the wrappers of our other checks."""
        while frame.f_back is not None and self.stacks.of(frame).hidden:
            frame = frame.f_back
        return frame

    def _patch_multiprocessing(self, module: ModuleType) -> None:
        for cls in module.ApplyResult, module.MapResult:
            self.observer.observe_attribute(cls, cpython.SET_POOL_RESULT, self._on_pool_result)
        for method in "get", "successful":
            self.observer.observe_attribute(module.ApplyResult, method, self._on_pool_question)

    def _on_pool_result(self, result: object, /, index: int, outcome: Any) -> Generator[None, object] | None:
        succeeded, value = outcome
        if succeeded or cpython.has_error_callback(result) or self._failures.get(result):
            return None
        job = self._pools.job_of(result)
        return None if job is None else self._store(result, value, job)

    def _on_pool_question(self, result: Any, /, *args: object, **kwargs: object) -> Generator[None, object]:
        try:
            yield
        finally:
            self._dismiss(result)


def _until_stored(failure: StoredFailure) -> Generator[None, object]:
    """The future's done callbacks run meanwhile."""
    try:
        yield
    finally:
        failure.is_being_stored = False
