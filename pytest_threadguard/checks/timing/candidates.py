"""Choose, from the steps of the normal run, the stalls that could make a test fail, the likeliest first."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from .stalls import How, Stall
from .steps import Action, Step, Trace

_SLACK = 1.25
"""A timeout is short if it had less than this many stalls to spare. The next run may be slower than the normal one."""
_TRIES_TO_CLEAR = 3
"""After this many harmless stalls, a library's clock reading is taken for a time stamp."""
_UNSEEN_CLOCKS = {"now", "utcnow", "timedelta"}
_STILL_RUNNING = {"poll", "is_alive", "is_running"}


class Candidate(NamedTuple):
    how: How
    step: Step

    def stall(self, seconds: float) -> Stall:
        return Stall(self.how, self.step.site, self.step.number, seconds)


class TimeStamps:
    """Most clock readings in a library only date a record. They must not cost every test of a suite an extra run."""

    def __init__(self) -> None:
        self._harmless: Counter[CodeType] = Counter()
        self._guilty: set[CodeType] = set()

    def note(self, step: Step, has_failed: bool) -> None:
        if step.action is Action.CLOCK and has_failed:
            self._guilty.add(step.caller[0].code)
        elif step.action is Action.CLOCK:
            self._harmless[step.caller[0].code] += 1

    def __contains__(self, step: Step) -> bool:
        code = step.caller[0].code
        return self._harmless[code] >= _TRIES_TO_CLEAR and code not in self._guilty


class Chooser:
    def __init__(
        self, trace: Trace, body: CodeType, parameters: Iterable[object], limit: float, has_children: bool
    ) -> None:
        self._trace, self._body, self._limit = trace, body, limit
        self._has_children = has_children
        self._steps = [step for step in trace.steps if step.action is not Action.SIGNAL]
        self._short = [step for step in self._steps if self._is_short(step)]
        # A library's function that reads the clock and has a timeout only works out how long is left of that.
        waiting = {step.caller[0].code for step in self._steps if step.action is Action.WAIT and step.ran_out}
        readings = [step for step in self._steps if step.action is Action.CLOCK]
        self._readings = [step for step in readings if self._is_tests(step) or step.caller[0].code not in waiting]
        codes = list(_with_nested(body))
        constants = [*parameters, *(each for code in codes for each in code.co_consts)]
        # We cannot see the timeout of a lock or of a library in C, or `datetime.now()`. The test's code hints at them.
        seen = {round(step.timeout, 2) for step in self._short}
        numbers = [each for each in constants if type(each) is float and 0 < each <= limit * _SLACK]
        self._has_hint = any(round(number, 2) not in seen for number in numbers)
        self._has_hint |= any(_UNSEEN_CLOCKS.intersection(code.co_names) for code in codes)
        # Nor can we see a child's sleep, on which a test that asks whether it still runs may rely.
        asks_after_child = any(_STILL_RUNNING.intersection(code.co_names) for code in codes)
        self._has_hint |= asks_after_child and any(step.starts_child for step in self._steps)

    def choose(self, stamps: TimeStamps) -> list[Candidate]:
        is_timed = self._has_hint or any(step.is_own or self._is_deadline(step) for step in self._short)
        readings = [step for step in self._telling_readings() if is_timed or self._is_tests(step) or step not in stamps]
        if not (is_timed or readings):
            return []
        found = [Candidate(How.LATE, step) for step in readings]
        found += [
            *self._at_starts(readings),
            *self._at_waits(),
            *self._at_hand_overs(),
            *self._at_signals(),
            *self._at_lone_reading(),
        ]
        return sorted(found, key=self._rank)

    def sites_that_tell_time(self) -> set[int] | None:
        """Return the sites of the short waits, or None if the test can also notice a stall in some other way."""
        if self._readings or self._has_hint or self._has_children:
            return None
        return {step.site for step in self._short}

    def _is_short(self, step: Step) -> bool:
        if step.timeout == math.inf:
            return False
        is_over = step.ran_out and step.due <= self._trace.ended + self._limit
        return is_over or step.due - min(step.ended, self._trace.ended) <= self._limit * _SLACK

    def _is_deadline(self, step: Step) -> bool:
        return step.action is Action.WAIT and not step.ran_out

    def _is_tests(self, step: Step) -> bool:
        return step.caller[0].code.co_filename == self._body.co_filename

    def _telling_readings(self) -> list[Step]:
        """A reading matters only if it is compared with a later one. Of a library's, two for each line will do."""
        own = {step for step in self._readings if step.is_own}
        groups: dict[object, list[Step]] = {}
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=False):
            if step not in own:
                continue
            lines = step.lines_in(self._body.co_filename)
            is_last = step is self._readings[-1]
            if self._is_tests(step):
                if not is_last or len(own) == 1:
                    groups.setdefault(step.site, []).append(step)
            elif not is_last and not self._only_sets_timer(step, following):
                groups.setdefault((lines or step.stack[-1], step.caller[0].package), []).append(step)
        return [step for group in groups.values() for step in _first_and_last(group)]

    def _only_sets_timer(self, reading: Step, following: Step | None) -> bool:
        """A stall at the timer has the same effect."""
        if following is None or not following.is_on_loop or following.thread != reading.thread:
            return False
        return following.stack[-1] == reading.stack[-1]

    def _at_starts(self, readings: Sequence[Step]) -> Iterator[Candidate]:
        for group in _by_site(step for step in self._steps if step.action is Action.START and step.is_own):
            first = group[0]
            later = [step for step in self._short if step.ended > first.began]
            is_measured = any(step.began < first.began for step in readings)
            is_measured = is_measured and any(step.began > first.began for step in self._readings)
            is_polled = any(step.began > first.began for step in readings)
            if not (later or is_measured or is_polled or self._has_hint):
                continue
            yield Candidate(How.START, first)
            if any(first.began < step.began < group[-1].began for step in self._short):
                yield from (Candidate(How.ONE, step) for step in _first_and_last(group))
            has_rival = any(step.thread != first.thread or step.is_on_loop for step in later)
            has_rival |= any(step.thread != first.thread for step in self._readings)
            if has_rival or first.starts_child or (self._has_hint and not later):
                yield Candidate(How.LATE, group[-1])

    def _at_waits(self) -> Iterator[Candidate]:
        for group in _by_site(self._short):
            for step in group[:1] if self._is_poll(group) else _first_and_last(group):
                is_first, is_watched = step is group[0], self._could_be_noticed(step)
                if step.is_main and step.is_own and self._has_company(step):
                    yield Candidate(How.WAKE, step)
                if step.is_on_loop or (step.ran_out and is_watched):
                    yield Candidate(How.LATE, step)
                if not (is_first and is_watched and step.ran_out):
                    continue
                if step.is_on_loop and step.action is Action.SLEEP and step.is_own:
                    yield Candidate(How.FIRE, step)
                elif not step.is_on_loop and step.action is Action.WAIT:
                    yield Candidate(How.BEFORE, step)

    def _is_poll(self, group: Sequence[Step]) -> bool:
        """One round of a loop that does nothing but wait, and for the same time, is as good as another."""
        first, last = group[0], group[-1]
        if last.thread != first.thread or last.timeout != first.timeout or first.is_on_loop:
            return False
        between = (
            step for step in self._steps if step.thread == first.thread and first.began < step.began < last.began
        )
        return all(step.site == first.site for step in between)

    def _could_be_noticed(self, wait: Step) -> bool:
        """Tell whether anything else goes on, or measures time, while `wait` takes longer."""
        if self._has_children or self._has_hint:
            return True
        # A measurement that spans the wait is stalled at its first reading.
        is_measured = any(step.is_own and step.began < wait.began for step in self._readings)
        if not is_measured and any(step.began >= wait.began for step in self._readings):  # Windows' clock is coarse.
            return True
        if any(step.began < wait.ended < step.ended for step in self._short):
            return True
        if not (wait.is_on_loop or is_measured or any(step.action is Action.START for step in self._steps)):
            return wait.action is Action.SLEEP or wait.has_company  # It must sleep for a clock that we cannot see.
        return wait.has_company

    def _at_hand_overs(self) -> Iterator[Candidate]:
        """Quick work is over before the wait for it begins, so the stall must begin when the work is handed over."""
        short, chosen = set(self._short), list[Step]()
        latest = None
        for step in self._steps:
            if step.action is Action.HAND_OVER:
                latest = step
            elif latest is not None and step.is_main and step.is_own and step in short:
                chosen.append(latest)
                latest = None
        if latest is not None and self._has_hint:
            chosen.append(latest)
        for group in _by_site(step for step in chosen if self._has_company(step)):
            yield Candidate(How.WAKE, group[0])

    def _at_signals(self) -> Iterator[Candidate]:
        """A test that waits for a thread to say that it is ready may then only sleep for the rest of its work."""
        waits = {step for step in self._short if step.is_main and step.is_own}
        latest, chosen = None, []
        for step in self._trace.steps:
            if step.action is Action.SIGNAL:
                latest = step
            elif latest is not None and step in waits:
                chosen.append(latest)
                latest = None
        return (Candidate(How.LATE, group[0]) for group in _by_site(chosen))

    def _at_lone_reading(self) -> Iterator[Candidate]:
        """It may be compared with an earlier time that we did not see being read, such as a file's."""
        if self._has_hint and len(self._readings) == 1 and self._is_tests(reading := self._readings[0]):
            yield Candidate(How.BEFORE, reading)

    def _has_company(self, step: Step) -> bool:
        return self._has_children or (step.has_company and self._trace.last_wake > step.began)

    def _rank(self, candidate: Candidate) -> tuple[object, ...]:
        how, step = candidate
        is_in_library = step.action is Action.CLOCK and not self._is_tests(step)
        is_aside = step.is_clean_up or not step.is_own
        return is_aside, is_in_library, step.number > 1, list(How).index(how), not step.is_main, step.began


def _by_site(steps: Iterable[Step]) -> Iterable[list[Step]]:
    groups: dict[int, list[Step]] = {}
    for step in steps:
        groups.setdefault(step.site, []).append(step)
    return groups.values()


def _first_and_last(steps: Sequence[Step]) -> list[Step]:
    return [steps[0], steps[-1]] if len(steps) > 1 else [steps[0]]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
