"""Find what a test that failed under a stall relies on. That is often not the line that was stalled."""

from collections.abc import Sequence
from types import CodeType

from .stalls import How, Staller
from .steps import Action, Step, Trace, line_of

_LAG = 0.05
"""A wait that ends this soon after the stall still ended because of it."""
_DEEPEST_CLOCK = 3


def relied_on(failed: Trace, staller: Staller, stalled: Step, normal: Trace, body: CodeType) -> Step:
    steps = [step for step in failed.steps if not step.is_clean_up or stalled.is_clean_up]
    meanwhile = [
        step
        for step in steps
        if step.ran_out and staller.opens <= step.ended <= staller.closes + _LAG and step.began <= failed.ended
    ]
    usually_met = {(step.site, step.number) for step in normal.steps if not step.ran_out}
    missed = [step for step in meanwhile if step.action is Action.WAIT and (step.site, step.number) in usually_met]
    if missed:
        return _most_like_the_test(missed[::-1], body)
    stands_still = staller.stall.how in (How.LATE, How.BEFORE, How.FIRE)
    if staller.stall.how is How.BEFORE or (stands_still and stalled.is_main and stalled.action is Action.CLOCK):
        return stalled
    if (reading := _start_of_measurement(steps, staller)) is not None:
        return reading
    if stands_still and stalled.is_main:
        others = [step for step in meanwhile if step.thread != stalled.thread and step.is_own]
        return max(others, key=lambda step: step.timeout) if others and not stalled.is_on_loop else stalled
    waits = [step for step in meanwhile if step.is_own and not (stands_still and step.thread == stalled.thread)]
    return _most_like_the_test(waits, body) if waits else stalled


def _most_like_the_test(waits: Sequence[Step], body: CodeType) -> Step:
    """The test's own wait comes before a sleep that stands for work. Of equals, the last is taken."""
    return max(reversed(waits), key=lambda step: (any(info.code is body for info, _ in step.stack), step.is_main))


def _start_of_measurement(steps: Sequence[Step], staller: Staller) -> Step | None:
    """If the last thing that the test did was to read a clock, return the reading with which it compared that."""
    own = [step for step in steps if step.is_main and step.is_own and step.action is not Action.HAND_OVER]
    readings = [step for step in own if step.action is Action.CLOCK and _is_written_by_user(step)]
    if not readings or readings[-1].began < staller.opens:
        return None
    last = readings[-1]
    if any(step.action is Action.SLEEP and step.began >= last.began for step in own):  # Windows' clock is coarse.
        return None
    # Two readings on one line are two time stamps, and one that follows the stall cannot have measured it.
    code, line = _reader(last)
    earlier = [step for step in readings if _reader(step)[0] is code and _reader(step)[1] != line]
    earlier = [step for step in earlier if step.began < staller.closes]
    before = [step for step in earlier if step.began <= staller.opens]
    return before[-1] if before else next(iter(earlier), None)


def _is_written_by_user(reading: Step) -> bool:
    """A library's accessor may stand between, as with `anyio.current_time()`, but not a whole request."""
    return any(info.user for info, _ in reading.stack[:_DEEPEST_CLOCK])


def _reader(reading: Step) -> tuple[CodeType, int]:
    return next((info.code, line_of(info.code, offset)) for info, offset in reading.stack if info.user)
