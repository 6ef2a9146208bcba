"""Run the test once, and say how it came out."""

import contextlib
import gc
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from ....introspection import tracebacks
from ....introspection.stacks import Stacks
from ....model.findings import Note
from ....runtime import cpython_sync
from ....runtime.names import describe_error
from ....runtime.patching import Patcher
from .explanation import data_conflict, early_end
from .interception import tracer_for
from .own_threads import Unwind
from .plans import Plan, Step, Visit
from .scheduler import Scheduler
from .stalls import StallRecord
from .supervisor import Supervisor
from .wait_graph import telling

_MESSAGE_LINES = 8
CYCLE, ENDLESS = "a cycle", "no end"


class Subject(Protocol):
    """This is the test, as checks/repeating.py runs it."""

    def afresh(self) -> contextlib.AbstractContextManager[object]:
        """Enter this around one run. What the run leaves behind is not the test's leak."""

    def run(self) -> BaseException | None:
        """Set up, call and tear down. Return the first failure."""

    def conclude(self, is_sound: bool) -> None:
        """Call this after teardown, before any thread is unwound. What other checks saw counts only in a sound run."""

    def is_skip(self, error: BaseException) -> bool: ...


@dataclass(frozen=True)
class TrialFailure:
    kind: str
    what: str
    """Two failures that agree in this are taken for the same."""
    summary: str
    notes: Sequence[Note]
    raised_in: CodeType | None = None
    """This is the innermost code outside the standard library."""


@dataclass
class Trial:
    plan: Plan = field(default_factory=Plan)
    failure: TrialFailure | None = None
    doubt: str | None = None
    """This says why the run neither passed nor failed."""
    was_skipped: bool = False
    trusts_its_clock: bool = True
    started_threads: bool = False
    code: int = 0
    log: Sequence[str] = ()
    steps: int = 0
    visits: Sequence[Visit] = ()
    holds: Sequence[int] = ()
    after_wake_ups: Collection[Step] = ()
    stall: StallRecord | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None and self.doubt is None and not self.was_skipped


def failure_from(error: BaseException, stacks: Stacks, thread: str | None = None) -> TrialFailure:
    stack = tracebacks.stack_of(error, stacks)
    lines = describe_error(error).splitlines()
    lines = [line for line in lines if line.strip()][:_MESSAGE_LINES]
    who = "the test fails with" if thread is None else f"thread '{thread}' raises"
    what = type(error).__name__ if thread is None else f"{type(error).__name__} in a thread"
    raised_in = next((info.code for info, _ in stack if not info.hidden and not info.standard), None)
    notes = [Note("failure", tuple(lines), telling(stacks.resolve(stack)))]
    return TrialFailure("interleaving", what, f"{who} {lines[0]}", notes, raised_in)


def deadlock_of(supervisor: Supervisor) -> TrialFailure | None:
    if (deadlock := supervisor.deadlock) is None:
        return None
    return TrialFailure("deadlock", CYCLE if deadlock.is_cycle else "deadlock", deadlock.summary, deadlock.notes)


@contextlib.contextmanager
def thread_failures(supervisor: Supervisor, passing_on: bool) -> Iterator[list[TrialFailure]]:
    """Collect the errors that end the test's threads. A hook that the test installs itself takes precedence."""
    failures: list[TrialFailure] = []
    previous, patcher = threading.excepthook, Patcher()

    def on_exception(raised: Any) -> None:
        own_thread = supervisor.own_threads.get(threading.get_ident())
        if own_thread is not None and (own_thread.is_doomed or raised.exc_type is Unwind):
            return
        if own_thread is not None and not issubclass(raised.exc_type, SystemExit):
            failures.append(failure_from(raised.exc_value, supervisor.stacks, own_thread.name))
        if passing_on or own_thread is None:
            previous(raised)

    patcher.replace(threading, "excepthook", on_exception)
    try:
        yield failures
    finally:
        patcher.undo()


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """A collection would run finalizers at moments that no plan can repeat."""
    was_collecting, dice = gc.isenabled(), random.getstate()
    gc.disable()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(dice)
        if was_collecting:
            gc.enable()


def run_trial(subject: Subject, make: Callable[[], Supervisor], seconds: float, expected: Collection[str]) -> Trial:
    """`expected` are the thread failures of the normal run, which passed in spite of them."""
    with subject.afresh(), _repeatable():
        supervisor = make()
        with thread_failures(supervisor, passing_on=False) as raised:
            supervisor.open()
            supervisor.limit_to(seconds)
            try:
                if isinstance(supervisor, Scheduler):
                    error = _run_traced(subject, supervisor)
                else:
                    error = subject.run()
                    supervisor.limit_to(None)
                    subject.conclude(is_sound=False)
            finally:
                supervisor.stop_what_is_left()
                survivors = supervisor.close() or [
                    own_thread.name for own_thread in supervisor.spared if not own_thread.ended
                ]
    trial = Trial(was_skipped=error is not None and subject.is_skip(error))
    unexpected = [failure for failure in raised if failure.what not in expected]
    if unexpected or (error is not None and not trial.was_skipped and not supervisor.main.was_unwound):
        trial.failure = unexpected[0] if unexpected or error is None else failure_from(error, supervisor.stacks)
    if not unexpected:
        trial.failure = deadlock_of(supervisor) or trial.failure
    if supervisor.last_seen:
        trial.doubt = supervisor.stop_reason
    if isinstance(supervisor, Scheduler):
        _add_schedule(trial, supervisor)
    if survivors and trial.failure is None:
        trial.doubt = trial.doubt or f"thread '{survivors[0]}' outlives each run, and we cannot safely stop it"
    return trial


def _run_traced(subject: Subject, scheduler: Scheduler) -> BaseException | None:
    # Set and put back within one frame, or a coverage tracer would lose count of its stack.
    trace, outer = tracer_for(scheduler), sys.gettrace()
    outer_for_threads = cpython_sync.trace_for_new_threads(trace)
    if scheduler.points.by_opcode:
        cpython_sync.allow_opcode_tracing()
    sys.settrace(trace)
    try:
        error = subject.run()
        subject.conclude(is_sound=scheduler.in_control)
        scheduler.finish()
        return error
    finally:
        scheduler.limit_to(None)
        cpython_sync.trace_for_new_threads(outer_for_threads)
        sys.settrace(outer)


def _add_schedule(trial: Trial, scheduler: Scheduler) -> None:
    trial.plan = scheduler.chooser.followed
    trial.trusts_its_clock = not (scheduler.clock.is_doubtful and (scheduler.clock.has_skipped or trial.failure))
    trial.started_threads = scheduler.main.children > 0
    trial.code = sum(scheduler.visited) & 0xFFFFFFFF
    trial.steps, trial.visits, trial.stall = scheduler.steps, scheduler.visits, scheduler.stall
    trial.after_wake_ups = scheduler.after_wake_ups
    trial.holds = [index for index in scheduler.holds if index >= 0]
    if scheduler.is_endless and scheduler.main.was_unwound:
        summary = "the test never ends, though other schedules end at once"
        trial.failure, trial.doubt = TrialFailure("deadlock", ENDLESS, summary, scheduler.last_seen), None
    elif scheduler.doubt is not None:
        trial.failure, trial.doubt = None, scheduler.doubt
    if trial.failure is not None and trial.stall is not None:
        trial.stall.find_other_places(scheduler.visits, scheduler.points.test)
    if trial.failure is not None and scheduler.is_confirming:
        holds = trial.holds or [index for index in scheduler.preemptions if index >= 0]
        cause = None if trial.failure.what == CYCLE else data_conflict(scheduler.visits, holds, trial.stall is None)
        cause = early_end(scheduler.visits, trial.stall) if cause is None else cause
        sentence = cause and f"{cause}, and then {trial.failure.summary.partition(': ')[0]}."
        trial.log = [sentence, *scheduler.log.lines()] if sentence else scheduler.log.lines()
