"""Judge the failures that the detectors of threads, jobs, loops and coroutines have noted.

A failure is judged once its owner has ended and what that left has had its grace, since until then it may be read.
"""

from collections import Counter
from collections.abc import Callable

from ...judging.finding_queue import drain
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Event, Lifetime
from ...runtime.real import Real, pause
from .failures import Failure

_MOST_AN_OWNER = 20
_SECONDS_FOR_READERS = 0.25


class LostErrors(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self._new: list[Failure] = []
        self._waiting: dict[Lifetime, list[Failure]] = {}
        self._reported: Counter[Lifetime] = Counter()
        self._run = 0
        self._first_runs: dict[object, int] = {}
        self.before_flush: list[Callable[[], object]] = []

    def start_monitoring(self, monitor: Monitor) -> None:
        self.listen("before_repeat", self._next_run)

    def _next_run(self) -> None:
        self._run += 1

    def add(self, failure: Failure, was_judged: bool = False) -> None:
        """`was_judged` says that the work was seen to outlive its owner, though it may have failed since."""
        creation = failure.creation
        lifetime, rating = creation.owner.lifetime, creation.rating
        # What is allowed to stay, or was found clean, now works for others.
        if rating.severity is Severity.OFF if rating else lifetime.settled and not (lifetime.rating or was_judged):
            failure.creation = self.ownership.creation_for(self.ownership.session)
            failure.creation.stack = creation.stack
        failure.run = self._run
        self._new.append(failure)
        self.start_flushing()

    def start_flushing(self) -> None:
        self.listen("flush", self._flush)

    def _flush(self, last: bool) -> None:
        for callback in self.before_flush:
            callback()
        for failure in drain(self._new):
            self._admit(failure)
        for lifetime in [each for each in self._waiting if last or each.ended_at is not None]:
            deadline = Real.monotonic() + _SECONDS_FOR_READERS
            for failure in self._waiting.pop(lifetime):
                while failure.is_unread() and failure.may_be_read_now() and Real.monotonic() < deadline:
                    pause(0.001)
                if not failure.is_unread():
                    continue
                if not last and failure.can_be_read and (not lifetime.settled or failure.may_be_read_later()):
                    self._waiting.setdefault(lifetime, []).append(failure)
                elif self._reported[lifetime] < _MOST_AN_OWNER and not self._is_from_a_repeat(failure):
                    self._reported[lifetime] += 1
                    self._report(failure)

    def _admit(self, failure: Failure) -> None:
        failure.weigh()
        if failure.ceiling is not Severity.OFF and failure.is_unread():
            waiting = self._waiting.setdefault(failure.creation.owner.lifetime, [])
            if failure.can_be_read or len(waiting) < _MOST_AN_OWNER:
                waiting.append(failure)

    def _is_from_a_repeat(self, failure: Failure) -> bool:
        return self._first_runs.setdefault(failure.likeness, failure.run) != failure.run

    def _report(self, failure: Failure) -> None:
        owner = failure.creation.owner
        severity = min(owner.lifetime.policy.severity(self.kind), failure.ceiling)
        if owner.type == "session":
            severity = min(severity, Severity.INFO)
        event = Event(self.kind, failure.name, failure.creation, failure.target, severity)
        # Describing runs the error's own code, which an error that the user has excused is spared.
        if severity is not Severity.OFF and not self.rater.is_ignored(event):
            self.queue.report(event, failure.describe(self.stacks))
