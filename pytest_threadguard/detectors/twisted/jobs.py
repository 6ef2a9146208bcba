"""A job that is left on one of Twisted's thread pools. The reactor's workers themselves live as long as it does."""

import traceback

from ...model.detector import Creation, Detector, Monitor, Resource
from ...runtime import cpython, twisted_private
from ...runtime.identity import IdentityMap
from ...runtime.names import dotted_name
from ...runtime.real import Real


class TwistedJobs(Detector):
    kind = "job"
    fix = "make it end, and wait for the Deferred that deferToThread() gives, in the test or in a fixture's teardown"

    def start_monitoring(self, monitor: Monitor) -> None:
        if twisted_private.is_stubbed():
            return
        self._monitor = monitor
        self._main_thread = Real.get_ident()
        self._jobs: IdentityMap[Creation] = IdentityMap()
        monitor.observe(twisted_private.QUEUES_A_JOB, self._on_job)
        monitor.follow(self._running)

    def _on_job(self, team: object, /, task: object) -> None:
        if twisted_private.function_of_job(task) is not None:
            self._jobs.add(task, self._monitor.track(task))

    def _running(self) -> Creation | None:
        if not self._jobs.entries or Real.get_ident() == self._main_thread:
            return None
        frames = (frame for frame, _ in traceback.walk_stack(cpython.get_frame(1)))
        frame = next((each for each in frames if each.f_code.co_name == twisted_private.JOB), None)
        return frame and self._jobs.get(cpython.local_of(frame, twisted_private.JOB))

    def describe(self, job: object) -> Resource | None:
        if (function := twisted_private.function_of_job(job)) is None:
            return None
        target = dotted_name(function)
        return Resource(key=id(job), name=target.rpartition(".")[2], target=target)
