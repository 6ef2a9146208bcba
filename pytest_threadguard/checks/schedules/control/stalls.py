"""Let a short timer end while other work is unfinished, as it does on a machine that stalls.

A thread or an event loop stands still at one place, and time passes until the timer has ended. A test that then fails
has a race, or else fails from the lost time alone, because it counts on being faster than the timer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .plans import Control, Stall, Step, Visit
from .switch_points import PointType, SwitchPoint

SHORT = 1.0
"""A wait of this many seconds or more is taken for a guard, and never ends early."""


class Timer(NamedTuple):
    key: int
    """The same for all the timers that one thread sets at one place."""
    point: SwitchPoint
    cancels: bool = False
    """An asyncio deadline."""
    may_be_a_pause: bool = False
    """The test may count on it to let other work finish."""


@dataclass
class StallRecord:
    """How a plan's stall went in one run."""

    plan: Stall
    timer: Timer | None = None
    """Set once it has ended during the stall."""
    timer_set_at: int = 0
    stalled_at: int | None = None
    """Like `timer_set_at`, an index into the run's visits."""
    timer_ended_at: int = 0
    since: float = 0.0
    woke_for_nothing: bool | None = None
    """The timer's thread set it again without taking a step, as a library's idle poll does."""
    has_lost_time: bool = False
    """This is for a thread's stall, which may end before any time has passed."""
    loop_stalled_too: bool = False
    others_wrote: bool = False
    """Shared data was changed meanwhile."""
    lost_an_update: bool = False
    """The late work wrote over a change that it had not seen, and only then did the test fail."""
    cancellation: BaseException | None = None
    cancelled: tuple[str, SwitchPoint] | None = None
    """The task that the timer cancelled, and where it was."""
    earlier: list[Step] = field(default_factory=list)
    """Where else the stall could have begun, the earliest first."""
    around: list[Step] = field(default_factory=list)
    """The test's own statement in which it began, and the next one."""

    def find_other_places(self, visits: Sequence[Visit], test: object) -> None:
        if self.stalled_at is None or self.stalled_at >= len(visits):
            return
        thread, is_loop = self.plan.step[0], visits[self.stalled_at][2].kind is PointType.TURN
        own = [
            (index, step, point)
            for index, (_, step, point, _, _) in enumerate(visits)
            if step[0] == thread and (point.kind is PointType.TURN) == is_loop
        ]
        before = [step for index, step, _ in own if index < self.stalled_at]
        pending = [step for index, step, _ in own if self.timer_set_at <= index < self.stalled_at]
        quarters = [before[(len(before) - 1) * quarter // 4] for quarter in range(5)] if before else []
        self.earlier = list(dict.fromkeys([*pending[:1], *quarters]))
        lines = [(index, step) for index, step, point in own if point.code is test and point.kind is PointType.LINE]
        if begun := [step for index, step in lines if index <= self.stalled_at]:
            self.around = [begun[-1], *[step for index, step in lines if index > self.stalled_at][:1]]


class Outcome(NamedTuple):
    passed: bool
    stall: StallRecord | None


def fails_from_lost_time_alone(record: StallRecord, failed_a_check: bool, run: Callable[[Stall], Outcome]) -> bool:
    """Lose the same time where it splits no step of the work. A test that passes then has met a race."""
    stall, timer = record.plan, record.timer

    def bears(control: Control) -> bool:
        outcome = run(stall._replace(control=control, cancellation=record.cancellation))
        is_lost = control is not Control.POSTPONED or (outcome.stall and outcome.stall.stalled_at is not None)
        return outcome.passed and bool(is_lost)

    if timer is None:
        return record.has_lost_time
    looked_too_soon = timer.may_be_a_pause and failed_a_check
    if looked_too_soon and not timer.cancels:
        # A test that only waited too briefly fails no less when the work is later still.
        is_race = record.lost_an_update or (record.others_wrote and bears(Control.PROLONGED))
        return not (is_race and bears(Control.POSTPONED))
    if not bears(Control.POSTPONED):
        return True
    if timer.cancels:
        controls = [Control.AT_ONCE]
        if not timer.may_be_a_pause:
            controls += [Control.ALREADY_DUE, *[Control.BEFORE_WORK] * (record.cancellation is not None)]
        if any(map(bears, controls)):
            return False
    return looked_too_soon or not _bears_it_elsewhere(record, run)


def _bears_it_elsewhere(record: StallRecord, run: Callable[[Stall], Outcome]) -> bool:
    """A timer that breaks the test between two of its statements, or when it ends sooner, shows what it assumes."""
    stall = record.plan
    if stall.step in record.around or not all(run(stall._replace(step=step)).passed for step in record.around):
        return False
    for step in record.earlier:
        sooner = run(stall._replace(step=step))
        if not sooner.passed or (sooner.stall is not None and sooner.stall.timer is not None):
            return sooner.passed
    return False
