"""Exceptions of background work that nobody saw. Threads are watched here; jobs and loops build on this.

- A failure is judged once its owner has ended and what that left has had its grace, since until then it may be read.
- It is kept as text and code offsets, so no traceback stays alive.
- What pytest itself reports under the right test is not repeated.
"""

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable

from ..core.finding_queue import drain
from ..core.monitor import BuiltInDetector
from ..core.records import Description, Event, Lifetime, Record
from ..model.detector import Monitor
from ..model.findings import Note
from ..model.severity import Severity
from ..runtime import cpython
from ..runtime.known_code import PYTESTS_THREAD_HOOK
from ..runtime.names import describe_error, dotted_name
from ..runtime.patching import Function
from ..runtime.real import Real, pause
from ..runtime.stacks import RawStack, Role, Stacks
from .threads import Threads

_WAYS_TO_STOP = ("SystemExit", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "GreenletExit")
_MOST_AN_OWNER = 20
_MOST_LINES = 8
_MOST_FRAMES = 40
_SECONDS_FOR_READERS = 0.25
_FIXES = {
    "thread": "fix the error, and join the thread before its owner ends",
    "job": "ask for its result, which raises the error in the test",
    "task": "await it, or start it in a TaskGroup, which raises the error in the test",
    "callback": "fix the error, or catch it in the callback",
}


def is_error(error: object) -> bool:
    """Not a way to stop. What `pytest.fail` raises counts, though it is no Exception."""
    return isinstance(error, BaseException) and not any(cls.__name__ in _WAYS_TO_STOP for cls in type(error).__mro__)


class Failure:
    """An exception that ended some work. A subclass stands for one that can still be read."""

    def __init__(self, stacks: Stacks, error: BaseException, work: Record | Event) -> None:
        self.creation, self.noun, self.name, self.target = work.creation, work.kind, work.name, work.target
        self.errors = [(label, describe_error(each), raised_at(stacks, each)) for label, each in _chain(error)]
        self.is_late = self.creation.seconds_since_owner_ended is not None
        self.likeness = (str(self.creation.owner), tuple(self.creation.stack), self.target, type(error).__name__)
        self.run = 0
        """Tells the runs of an explored test apart."""

    def is_unread(self) -> bool:
        return True

    def may_be_read_now(self) -> bool:
        """Another thread is running what may read it."""
        return False

    def may_be_read_later(self) -> bool:
        return False


def raised_at(stacks: Stacks, error: BaseException) -> RawStack:
    stack = []
    trace = error.__traceback__
    while trace is not None:
        info = stacks.of(trace.tb_frame)
        if info.role is not Role.RUNS_BODY and not info.hidden:
            stack.append((info, trace.tb_lasti))
        trace = trace.tb_next
    return stack[: -_MOST_FRAMES - 1 : -1]


def _chain(error: BaseException) -> list[tuple[str, BaseException]]:
    chain = [("raised", error)]
    if isinstance(error, BaseExceptionGroup):
        chain += [("holding", each) for each in error.exceptions[:3]]
    return chain if error.__cause__ is None else [*chain, ("cause", error.__cause__)]


class LostErrors(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self._new: list[Failure] = []
        self._waiting: dict[Lifetime, list[Failure]] = {}
        self._reported: Counter[Lifetime] = Counter()
        self._run = 0
        self._first_runs: dict[object, int] = {}
        self.on_flush: Callable[[], object] = lambda: None

    def start_monitoring(self, monitor: Monitor) -> None:
        self._threads = self.needs(Threads)
        self.listen("before_repeat", self._next_run)
        self.patcher.wrap(threading, cpython.MAKE_THREAD_HOOK, self._watch_threads)

    def _next_run(self) -> None:
        self._run += 1

    def _watch_threads(self, original: Function) -> Function:
        return lambda: functools.partial(self._thread_failed, original())

    def _thread_failed(self, report: Function, thread: threading.Thread) -> None:
        with self.guard:
            record, hook = self._threads.record_of(thread), threading.excepthook
            if record is not None and self.patcher.is_active and not self.guard.broken:
                test = self.ownership.test
                is_right_test = test is not None and test.lifetime is record.creation.owner.lifetime
                is_pytests = dotted_name(hook).startswith(PYTESTS_THREAD_HOOK)
                if hook is threading.__excepthook__ or (is_pytests and not is_right_test):
                    self.lose(sys.exception(), record)
        report(thread)

    def lose(self, error: BaseException | None, work: Record | Event) -> None:
        """Nobody can read this one any more."""
        if error is not None and is_error(error):
            self.add(Failure(self.stacks, error, work))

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
        self.on_flush()
        for failure in drain(self._new):
            waiting = self._waiting.setdefault(failure.creation.owner.lifetime, [])
            if failure.is_unread() and (type(failure) is not Failure or len(waiting) < _MOST_AN_OWNER):
                waiting.append(failure)
        for lifetime in [each for each in self._waiting if last or each.ended_at is not None]:
            deadline = Real.monotonic() + _SECONDS_FOR_READERS
            for failure in self._waiting.pop(lifetime):
                while failure.is_unread() and failure.may_be_read_now() and Real.monotonic() < deadline:
                    pause(0.001)
                if not failure.is_unread():
                    continue
                can_be_read = type(failure) is not Failure
                if not last and can_be_read and (not lifetime.settled or failure.may_be_read_later()):
                    self._waiting.setdefault(lifetime, []).append(failure)
                elif self._reported[lifetime] < _MOST_AN_OWNER and not self._is_from_a_repeat(failure):
                    self._reported[lifetime] += 1
                    self._report(failure)

    def _is_from_a_repeat(self, failure: Failure) -> bool:
        return self._first_runs.setdefault(failure.likeness, failure.run) != failure.run

    def _report(self, failure: Failure) -> None:
        owner = failure.creation.owner
        severity = owner.lifetime.policy.severity(self.kind)
        if owner.type == "session":
            severity = min(severity, Severity.INFO)
        notes = [
            Note(label, _shortened([line for line in text.splitlines() if line.strip()]), self.stacks.resolve(stack))
            for label, text, stack in failure.errors
        ]
        work, error = f"{failure.noun} '{failure.name}'", failure.errors[0][1].partition(":")[0]
        if failure.is_late and owner.type != "session":
            message = f"lost-error: {work} raised {error} after the end of {owner}"
        else:
            message = f"lost-error: {work} of {owner} raised {error}, and nobody retrieved it"
        event = Event(self.kind, failure.name, failure.creation, failure.target, severity)
        self.queue.report(event, Description(message=message, notes=notes, fix=_FIXES[failure.noun]))


def _shortened(lines: list[str]) -> tuple[str, ...]:
    """Both ends, since a traceback from another process is text that ends with what matters."""
    half = _MOST_LINES // 2
    return tuple(lines) if len(lines) <= _MOST_LINES else (*lines[:half], "...", *lines[-half:])
