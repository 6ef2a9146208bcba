"""Let a short timer end while other work is unfinished, as it does on a machine that stalls.

A thread or an event loop stands still at one place, and time passes until the timer has ended. Many a sound test
fails then, because it counts on being faster than the timer. `is_to_blame` tells those from races.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ... import spelling
from .plans import Control, Plan, Stall, Step, Visit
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
    since: float = 0.0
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


def is_to_blame(plan: Plan, record: StallRecord, is_the_tests_verdict: bool, run: Callable[[Plan], Outcome]) -> bool:
    """Whether the test bears the timer's end as such, and fails only because of where it fell."""
    stall, timer = record.plan, record.timer

    def run_with(changed: Stall) -> Outcome:
        return run(replace(plan, stall=changed))

    if timer is None or (timer.may_be_a_pause and is_the_tests_verdict and not timer.cancels):
        return False
    slow = run_with(stall._replace(control=Control.POSTPONED))
    if not slow.passed or slow.stall is None or slow.stall.stalled_at is None:
        return False  # the lost time is enough to fail it
    if timer.cancels and run_with(stall._replace(control=Control.AT_ONCE)).passed:
        return True
    if timer.may_be_a_pause and is_the_tests_verdict:
        return False
    if timer.cancels and not timer.may_be_a_pause and run_with(stall._replace(control=Control.ALREADY_DUE)).passed:
        return True
    # A timer that breaks the test between two of its statements shows only what the test assumes.
    if stall.step in record.around or not all(run_with(stall._replace(step=step)).passed for step in record.around):
        return False
    for step in record.earlier:
        sooner = run_with(stall._replace(step=step))
        if not sooner.passed or (sooner.stall is not None and sooner.stall.timer is not None):
            return sooner.passed
    return False


def ends_after_a_pause(visits: Sequence[Visit], test: object) -> bool:
    """Whether the last thing that the test function awaited is a sleep, so that it looked without waiting for more."""
    lines = (point.frame.source for _, _, point, _, _ in reversed(visits) if point.code is test and point.frame)
    return spelling.last_await_is_a_sleep(lines)
