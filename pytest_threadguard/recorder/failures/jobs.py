"""Exceptions that wait in the future of a pool's job, which shows them nowhere unless it is asked.

The error of a thread pool's initializer counts as read once the test has met the broken pool.
"""

import sys
from collections import Counter
from collections.abc import Generator
from types import FrameType, ModuleType
from typing import Any

from ...model.severity import Severity
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.real import current_ident
from ..notes import StartNote
from ..observing import observed_caller
from ..owners import Lifetime
from ..pools import PoolWatcher
from ..recorder import Watcher
from .failure import Failure, ceiling_when_logged, is_error


class StoredFailure(Failure):
    can_be_read = True
    is_being_stored = True
    moved_to: Failure | None = None
    """It is set once asyncio has copied the error into a future of its own."""
    reads: Counter[object]
    """The owner's reads, by likeness. A loop over results stops at the first error, which speaks for those like it."""

    def is_unread(self) -> bool:
        return not self.reads[self.likeness] if self.moved_to is None else self.moved_to.is_unread()

    def may_be_read_now(self) -> bool:
        return self.moved_to.may_be_read_now() if self.moved_to else self.is_being_stored

    def may_be_read_later(self) -> bool:
        return self.moved_to is not None and self.moved_to.may_be_read_later()


class JobFailureWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self.note_of_task: Any = lambda task: None
        self.follow_future: Any = lambda future, error, work: None
        """Both are set once asyncio is imported."""
        self._failures: IdentityMap[StoredFailure] = IdentityMap()
        """By the future, result or broken pool through which each can be read."""
        self._given_up: IdentityMap[bool] = IdentityMap()
        self._reads: dict[Lifetime, Counter[object]] = {}
        self._breaking: dict[int, StoredFailure] = {}
        """By thread, the failed initializer for whose sake a pool is failing its jobs."""
        self._watches_results = False
        self._jobs = self.recorder.watcher(PoolWatcher).jobs
        self.observer.when_imported("concurrent.futures", self._patch_futures)
        self.observer.when_imported("concurrent.futures.thread", self._patch_thread_executor)
        self.observer.when_imported("multiprocessing.pool", self._patch_multiprocessing)

    def take_back_read(self, future: object) -> None:
        """Whoever read the error last has only lost it again."""
        if (failure := self._failures.get(future)) is not None and failure.reads[failure.likeness]:
            failure.reads[failure.likeness] -= 1

    def _patch_futures(self, module: ModuleType) -> None:
        self._future_class = module.Future
        self.observer.observe_attribute(module.Future, "set_exception", self._on_exception)
        self.observer.observe_attribute(module.Future, "exception", self._on_question)
        self.observer.observe_attribute(module.Future, "cancel", self._on_cancel)

    def _on_exception(self, future: object, /, exception: object = None) -> Generator[None, object] | None:
        if (of_initializer := self._breaking.get(current_ident())) is not None:
            self._watch_results()
            self._failures.add(future, of_initializer)
            return None
        caller = self._visible(observed_caller())
        name = self.code.of(caller).dotted
        if name == cpython.COPY_TO_CONCURRENT_FUTURE:  # run_coroutine_threadsafe
            job = self.note_of_task(cpython.local_of(caller, "source"))
        elif name == cpython.RUN_WORK_ITEM:
            item: Any = cpython.first_argument(caller)
            job = self._jobs.get(item) if item.future is future else None
        else:
            job = self._jobs.get(future)
        if job is None or self._given_up.get(future) or not is_error(exception):
            return None
        self._watch_results()
        return _until_stored(self._store(future, exception, job))

    def _watch_results(self) -> None:
        """result() calls these after its wait, so a run in which no job fails need not pay for them."""
        if not self._watches_results:
            for method in cpython.FUTURE_READERS:
                if hasattr(self._future_class, method):
                    self.observer.observe_attribute(self._future_class, method, self._on_read)
            self._watches_results = True

    def _store(self, holder: object, error: Any, work: StartNote) -> StoredFailure:
        failure = StoredFailure(self.recorder, work, error)
        failure.reads = self._reads.setdefault(work.foreground.lifetime, Counter())
        self._failures.add(holder, failure)
        self.recorder.failures.append(failure)
        return failure

    def _on_question(self, future: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield  # it may wait for the job
        self._on_read(future)

    def _on_read(self, future: Any, /) -> None:
        if (failure := self._failures.get(future)) is None:
            return
        caller = self._visible(observed_caller())
        name = self.code.of(caller).dotted
        if (
            name == cpython.COPY_TO_ASYNCIO_FUTURE and failure.noun != "initializer" and failure.is_unread()
        ):  # run_in_executor
            copy = cpython.local_of(caller, "dest")
            failure.moved_to = self.follow_future(copy, cpython.future_exception(future), failure.work)
            if failure.moved_to is None:  # the loop has a handler of the user's
                self._dismiss(future)
        elif not name.startswith(cpython.WAIT_FOR_FUTURES):
            self._dismiss(future)

    def _on_cancel(self, future: object, /, *args: object, **kwargs: object) -> None:
        """Whoever cancels a job gives up an outcome that is still to come, but not an error that is there already."""
        if cpython.future_is_running(future):
            self._given_up.add(future, True)
            self._dismiss(future)
        elif (failure := self._failures.get(future)) is not None:
            canceller = self.code.of(self.code.first_shown(observed_caller()))
            if canceller.package == "concurrent" and type(sys.exception()) is GeneratorExit:
                failure.ceiling = Severity.WARN  # The reader of a map has stopped early, and may have had all it needs.
            elif failure.is_given_up_by(canceller):
                self._dismiss(future)
            else:
                failure.was_cancelled = True

    def _dismiss(self, holder: object) -> None:
        if (failure := self._failures.get(holder)) is not None:
            failure.reads[failure.likeness] += 1
            failure.moved_to = None

    def _visible(self, frame: FrameType) -> FrameType:
        """Past the wrappers of our other checks."""
        while frame.f_back is not None and self.code.of(frame).hidden:
            frame = frame.f_back
        return frame

    def _patch_thread_executor(self, module: ModuleType) -> None:
        self.observer.observe_attribute(module.ThreadPoolExecutor, cpython.BREAK_POOL, self._on_failed_initializer)
        self.observer.observe_attribute(module.BrokenThreadPool, "__init__", self._on_broken_pool)

    def _on_failed_initializer(self, pool: object, /) -> Generator[None, object]:
        worker = self.recorder.running()
        if worker is None or not is_error(sys.exception()):
            return
        if (failure := self._failures.get(pool)) is None:  # each of its workers may fail
            failure = self._store(pool, sys.exception(), worker.pool or worker)
            stack = failure.errors[0].stack
            failure.name_after(
                "initializer", next((info.dotted for info, _ in reversed(stack) if not info.standard), "")
            )
            failure.name = failure.name or type(pool).__name__
            failure.ceiling = ceiling_when_logged(self.recorder.test, cpython.futures_logger())
        self._breaking[current_ident()] = failure
        try:
            yield
        finally:
            del self._breaking[current_ident()]
            failure.is_being_stored = False

    def _on_broken_pool(self, *args: object, **kwargs: object) -> None:
        if (caller := observed_caller()).f_code.co_name == "submit":
            self._dismiss(cpython.first_argument(caller))

    def _patch_multiprocessing(self, module: ModuleType) -> None:
        for cls in module.ApplyResult, module.MapResult:
            self.observer.observe_attribute(cls, cpython.SET_POOL_RESULT, self._on_pool_result)
        for method in "get", "successful":
            self.observer.observe_attribute(module.ApplyResult, method, self._on_pool_question)

    def _on_pool_result(self, result: object, /, index: int, outcome: Any) -> Generator[None, object] | None:
        succeeded, value = outcome
        if succeeded or cpython.has_error_callback(result) or self._failures.get(result):
            return None
        job = self._jobs.get(result)
        return _until_stored(self._store(result, value, job)) if job is not None and is_error(value) else None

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
