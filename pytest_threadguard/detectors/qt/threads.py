"""A `QThread` that is left running, and a job that is left on a `QThreadPool`. Qt's own threads are never seen."""

import functools
import traceback
import weakref
from collections.abc import Generator
from types import MethodType
from typing import Any

from ...model.detector import Creation, Resource
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.names import dotted_name
from ...runtime.real import Real, pause
from .binding import Binding, Callback, QtDetector, running_frames

_SECONDS_TO_BEGIN = 0.1
"""A pool's thread needs far less, and only a test that leaves its pool busy has to wait."""


def _is_in_a_thread_of_qts(main_thread: int) -> bool:
    if Real.get_ident() == main_thread:
        return False
    *_, outermost = running_frames()
    return outermost.f_globals.get("__name__") != "threading"


class _Run:
    """A `QThread` can be started again, by another owner."""

    creation: Creation

    def __init__(self, qt: Binding, thread: object) -> None:
        self.qt, self.thread = qt, weakref.ref(thread)


class QtThreads(QtDetector):
    kind = "thread"
    fix = "call quit() or requestInterruption(), then wait(), in the test or in a fixture's teardown"

    def watch(self, qt: Binding) -> None:
        runs: IdentityMap[_Run] = IdentityMap()
        # A signal that is connected to `start` must get Qt's own slot, which takes other arguments than a wrapper.
        self.monitor.observe_lookup(f"{qt.name}:QThread.start", functools.partial(self._on_start, qt, runs))
        self.monitor.follow(functools.partial(self._running, qt, runs, Real.get_ident()))

    def _on_start(self, qt: Binding, runs: IdentityMap[_Run], thread: object) -> None:
        if not qt.call(thread, "isRunning"):
            runs.pop(thread)
            runs.add(thread, run := _Run(qt, thread))
            run.creation = self.monitor.track(run, stands_for=run.thread)

    def _running(self, qt: Binding, runs: IdentityMap[_Run], main_thread: int) -> Creation | None:
        run = runs.get(qt.current_thread()) if runs.entries and _is_in_a_thread_of_qts(main_thread) else None
        return getattr(run, "creation", None)

    def describe(self, run: _Run) -> Resource | None:
        thread = run.thread()
        if not run.qt.call(thread, "isRunning"):
            return None
        return Resource(
            key=id(thread),
            name=run.qt.call(thread, "objectName") or type(thread).__name__,
            target=f"{dotted_name(type(thread))}.run",
            details=["Qt aborts the process if this QThread is destroyed while it runs"],
            is_urgent=True,
        )


class _Job:
    creation: Creation

    def __init__(self, qt: Binding, pool: object, work: Any) -> None:
        self._qt, self.work_id = qt, id(work)
        self._pool = qt.global_pool if pool is qt.global_pool() else weakref.ref(pool)
        is_runnable = issubclass(type(work), qt.QRunnable)
        run = type(work).run if is_runnable else None
        function = MethodType(run, work) if callable(run) else work
        self.target, self.callback = dotted_name(function), Callback(function)
        # Qt deletes such a job when it has run, so even one that is still queued can be told from one that is done.
        is_deleted_after = is_runnable and self.callback.code is not None and qt.call(work, "autoDelete")
        self._runnable = weakref.ref(work) if is_deleted_after else None
        self.other_threads = set() if self._runnable else self._threads()
        """These were running the same function for an earlier job."""
        self._has_ended = False
        self._deadline = Real.monotonic() + _SECONDS_TO_BEGIN

    def _threads(self) -> set[int]:
        stacks = ((ident, traceback.walk_stack(frame)) for ident, frame in cpython.current_frames().items())
        return {ident for ident, stack in stacks if any(self.callback.runs_in(frame) for frame, _ in stack)}

    def _let_threads_begin(self) -> None:
        """A thread that has just taken a job has no frame yet."""
        while Real.monotonic() < self._deadline and not self._threads() - self.other_threads:
            pause(0.001)

    def is_idle(self) -> bool:
        return not self._qt.call(self._pool(), "activeThreadCount")

    def has_ended(self) -> bool:
        if self._has_ended or self.is_idle():
            self._has_ended = True
        elif self._runnable is not None:
            self._has_ended = self._qt.call(self._runnable(), "autoDelete") is None
        else:
            self._let_threads_begin()
            return not self._threads() - self.other_threads - {Real.get_ident()}
        return self._has_ended


class QtJobs(QtDetector):
    kind = "job"
    fix = "make it end, and call waitForDone() on its pool, in the test or in a fixture's teardown"

    def watch(self, qt: Binding) -> None:
        jobs: list[_Job] = []
        for method in "start", "tryStart", "startOnReservedThread":
            self.monitor.observe(f"{qt.name}:QThreadPool.{method}", functools.partial(self._on_job, qt, jobs))
        self.monitor.observe(f"{qt.name}:QThreadPool.tryTake", functools.partial(self._on_take, jobs))
        self.monitor.follow(functools.partial(self._running, jobs, Real.get_ident()))

    def _on_job(
        self, qt: Binding, jobs: list[_Job], pool: object, /, *args: Any, **kwargs: Any
    ) -> Generator[None, Any]:
        if args:
            if jobs and jobs[0].is_idle():
                jobs[:] = [each for each in jobs if not each.is_idle()]
            job = _Job(qt, pool, args[0])
            job.creation = self.monitor.track(job)
            jobs.append(job)
            if (yield) is False:
                jobs.remove(job)

    def _on_take(self, jobs: list[_Job], pool: object, work: object, /) -> Generator[None, Any]:
        if (yield):
            jobs[:] = [each for each in jobs if each.work_id != id(work)]

    def _running(self, jobs: list[_Job], main_thread: int) -> Creation | None:
        if not jobs or not _is_in_a_thread_of_qts(main_thread):
            return None
        frames = list(running_frames())
        possible = (job for job in reversed(jobs[:]) if Real.get_ident() not in job.other_threads)
        return next((job.creation for job in possible if any(map(job.callback.runs_in, frames))), None)

    def describe(self, job: _Job) -> Resource | None:
        name = job.target.removesuffix(".run").rpartition(".")[2]
        return None if job.has_ended() else Resource(key=id(job), name=name, target=job.target)
