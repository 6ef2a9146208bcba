"""Judge the failures that the recorder has noted.

A failure is judged once its owner has ended and what that left has had its grace, since until then it may be read.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...judging.finding_queue import drain
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Event, Record
from ...recorder.aio.tasks import TaskNote
from ...recorder.failures.coroutines import DroppedCoroutine
from ...recorder.failures.failure import Failure
from ...recorder.failures.loops import LoopFailureWatcher
from ...recorder.failures.threads import ThreadFailure
from ...recorder.owners import Lifetime
from ...runtime import cpython
from ...runtime.real import Real, pause
from .losses import Loss, LossInThread, LostCoroutine

_MOST_AN_OWNER = 20
"""A loop of failing jobs would otherwise fill the report with one owner's errors."""
_SECONDS_FOR_READERS = 0.25
"""A thread that has just been woken to read the error needs far less, even on a busy machine."""


class LostErrors(BuiltInDetector):
    kind = "lost-error"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._waiting: dict[Lifetime, list[Loss]] = {}
        self._reported: Counter[Lifetime] = Counter()
        self._outliving: list[TaskNote] = []
        self._filters_of_ended: dict[Lifetime, Sequence[Any]] = {}
        self._repeats_from: list[int] = []
        """These serials tell the runs of an explored test apart."""
        self._first_runs: dict[object, int] = {}
        self.listen("before_repeat", lambda: self._repeats_from.append(self.recorder.next_serial()))
        self.listen("before_judging", self._look_at_tasks)
        self.listen("leaked", self._keep_filters)
        self.listen("flush", self._flush)

    def _keep_filters(self, record: Record) -> None:
        lifetime = record.creation.owner.lifetime
        if lifetime.ended_at is not None:
            self._filters_of_ended.setdefault(lifetime, cpython.warning_filters())

    def _look_at_tasks(self, lifetime: Lifetime) -> None:
        notes = [record.creation.note for record in lifetime.resources.copy()]
        self._outliving += [note for note in notes if type(note) is TaskNote and not self._look_at(note, lifetime)]

    def _look_at(self, note: TaskNote, just_ended: Lifetime | None = None) -> bool:
        """A task that still exists does not tell of its error, so it is asked. Return whether it is done with."""
        task = note.ref()
        if task is None or not task.done():
            return task is None or note.loop.closed
        if (failure := self.recorder.watcher(LoopFailureWatcher).failure_of(note)) is not None:
            failure.was_judged = True
            failure.serial = failure.serial if just_ended is None else note.serial
        return True

    def _flush(self, last: bool) -> None:
        if self._outliving:
            self._outliving = [note for note in self._outliving if not self._look_at(note)]
        if not (self.recorder.failures or self._waiting):
            return
        for failure in drain(self.recorder.failures):
            self._admit(failure)
        for lifetime in [each for each in self._waiting if last or each.ended_at is not None]:
            deadline = Real.monotonic() + _SECONDS_FOR_READERS
            for loss in self._waiting.pop(lifetime):
                failure = loss.failure
                while failure.is_unread() and failure.may_be_read_now() and Real.monotonic() < deadline:
                    pause(0.001)
                if not failure.is_unread():
                    continue
                if not last and failure.can_be_read and (not lifetime.settled or failure.may_be_read_later()):
                    self._waiting.setdefault(lifetime, []).append(loss)
                elif self._reported[lifetime] < _MOST_AN_OWNER and not self._is_from_a_repeat(loss):
                    self._reported[lifetime] += 1
                    self._report(loss)

    def _admit(self, failure: Failure) -> None:
        if not failure.is_unread():
            return
        loss = self._weighed(failure)
        waiting = self._waiting.setdefault(loss.creation.owner.lifetime, [])
        if loss.ceiling is not Severity.OFF and (failure.can_be_read or len(waiting) < _MOST_AN_OWNER):
            waiting.append(loss)

    def _weighed(self, failure: Failure) -> Loss:
        if isinstance(failure, ThreadFailure):
            loss = LossInThread(failure, self.ownership, self.stacks)
            loss.weigh(self._filters_of_ended.get(loss.creation.owner.lifetime) or cpython.warning_filters())
            return loss
        if isinstance(failure, DroppedCoroutine):
            coroutine = LostCoroutine(failure, self.ownership, self.stacks)
            coroutine.weigh()
            return coroutine
        return Loss(failure, self.ownership, self.stacks)

    def _is_from_a_repeat(self, loss: Loss) -> bool:
        run = bisect.bisect(self._repeats_from, loss.failure.work.serial)
        return self._first_runs.setdefault((str(loss.creation.owner), loss.failure.likeness), run) != run

    def _report(self, loss: Loss) -> None:
        owner = loss.creation.owner
        severity = min(owner.lifetime.policy.severity(self.kind), loss.limit())
        event = Event(self.kind, loss.failure.name, loss.creation, loss.failure.target, severity)
        # Describing runs the error's own code, which an error that the user has excused is spared.
        if severity is not Severity.OFF and not self.rater.is_ignored(event):
            self.queue.report(event, loss.describe())
