"""Run the test once, and say how it came out."""

import contextlib
import gc
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ....introspection import tracebacks
from ....model.findings import Note
from ....model.kinds import OPTIONAL
from ....runtime import cpython_sync
from ....runtime.names import describe_error
from ....runtime.patching import Patcher
from .explanation import data_conflict, during_hold, early_end, loses_an_update
from .interception import tracer_for
from .own_threads import Unwind
from .plans import Plan, Step, Visit
from .scheduler import Scheduler
from .stalls import StallRecord
from .supervisor import Supervisor
from .touches import Touch, on_shared_objects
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
    is_a_check: bool = False
    """An assertion failed, wherever it stands, or the test's own code raised."""
    step: int = 0
    visit: int | None = None
    """The error arose at this visit. Only a run that confirms a failure knows it."""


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
    touches: Sequence[Touch] = ()
    """These are the touches of objects that are shared and changed."""
    ends_after_a_pause: bool = False
    holds: Sequence[int] = ()
    after_wake_ups: Collection[Step] = ()
    stall: StallRecord | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None and self.doubt is None and not self.was_skipped


def failure_from(error: BaseException, supervisor: Supervisor, thread: str | None = None) -> TrialFailure:
    stacks, points = supervisor.stacks, supervisor.setting.points
    while isinstance(error, BaseExceptionGroup):  # what its later tasks raised is an after-effect
        error = error.exceptions[0]
    stack = tracebacks.stack_of(error, stacks)
    lines = describe_error(error).splitlines()
    lines = [line for line in lines if line.strip()][:_MESSAGE_LINES]
    who = "the test fails with" if thread is None else f"thread '{thread}' raises"
    what = type(error).__name__ if thread is None else f"{type(error).__name__} in a thread"
    raised_at = [raw for raw in stack if not raw[0].hidden and not raw[0].standard][:1]
    in_library = stacks.resolve(raw for raw in raised_at if points.is_included(raw[0]) and not raw[0].user)
    notes = [Note("failure", tuple(lines), shown := telling(stacks.resolve(stack)))]
    if in_library and in_library[0] not in shown:
        notes.append(Note("raised", (), in_library))
    is_a_check = isinstance(error, supervisor.setting.assertions) or any(
        points.is_in_test_file(info.code) for info, _ in raised_at
    )
    visits = (supervisor.errors_at.get((id(error), info.code)) for info, _ in stack)
    visit = next((each for each in visits if each is not None), None)
    return TrialFailure("interleaving", what, f"{who} {lines[0]}", notes, is_a_check, supervisor.steps, visit)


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
            failures.append(failure_from(raised.exc_value, supervisor, own_thread.name))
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
    if isinstance(supervisor, Scheduler) and supervisor.test_raised[0] == id(error) and not trial.was_skipped:
        # What a thread raises once the test has failed is only an after-effect.
        unexpected = [
            each for each in unexpected if each.step <= supervisor.test_raised[1] or supervisor.main.was_unwound
        ]
    if unexpected or (error is not None and not trial.was_skipped and not supervisor.main.was_unwound):
        trial.failure = unexpected[0] if unexpected or error is None else failure_from(error, supervisor)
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
    cpython_sync.allow_opcode_tracing()
    sys.settrace(trace)
    try:
        error = subject.run()
        plan = scheduler.chooser.plan
        if (plan.stall is not None or plan.long_pauses) and (test := scheduler.setting.ownership.test) is not None:
            # An error that a stall causes on the side may come from the lost time alone, which we do not ask of it.
            test.lifetime.policy = test.lifetime.policy._replace(disabled={"lost-error", *OPTIONAL})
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
    trial.touches = on_shared_objects(scheduler.recorder.touches)
    trial.ends_after_a_pause = 0 < scheduler.test_slept_at == scheduler.test_resumed_at
    trial.after_wake_ups = scheduler.after_wake_ups
    trial.holds = [index for index in scheduler.holds if index >= 0]
    if scheduler.is_endless and scheduler.main.was_unwound:
        summary = "the test never ends, though other schedules end at once"
        trial.failure, trial.doubt = TrialFailure("deadlock", ENDLESS, summary, scheduler.last_seen), None
    elif scheduler.doubt is not None:
        trial.failure, trial.doubt = None, scheduler.doubt
    if trial.failure is not None and trial.stall is not None:
        trial.stall.find_other_places(scheduler.visits, scheduler.points.test)
        if (stalled_at := trial.stall.stalled_at) is not None:
            meanwhile = during_hold(trial.visits, trial.touches, stalled_at) if trial.stall.has_lost_time else []
            trial.stall.others_wrote = any(touch.writes and touch.name for touch in meanwhile)
            before_failure = scheduler.recorder.touches[: scheduler.test_raised[2]]
            trial.stall.lost_an_update = loses_an_update(trial.visits, before_failure, stalled_at)
    if trial.failure is not None and scheduler.is_confirming:
        trial.log = _explain(trial, trial.failure, scheduler)


def _explain(trial: Trial, failure: TrialFailure, scheduler: Scheduler) -> list[str]:
    visits, touches, stall = scheduler.visits, scheduler.recorder.touches, trial.stall
    holds = trial.holds or [index for index in scheduler.preemptions if index >= 0]
    is_cancelled = stall is not None and stall.timer is not None and stall.timer.cancels
    failed_at = None if failure.is_a_check else failure.visit  # a check only looks at what went wrong before
    conflict = None if failure.what == CYCLE else data_conflict(visits, touches, holds, not is_cancelled, failed_at)
    cause = conflict.sentence if conflict else early_end(visits, stall)
    steps = scheduler.log.lines_on(conflict, touches, visits) if conflict else scheduler.log.lines(touches, visits)
    return [f"{cause}, and then {failure.summary.partition(': ')[0]}.", *steps] if cause else steps
