"""The record of what one run of a test did that has to do with time. It keeps no object of the user's."""

import enum
import functools
import math
import sys
import zlib
from collections import Counter
from types import CodeType, FrameType

from ...recorder.code_info import CodeInfo, RawFrame, RawStack
from ...recorder.notes import StartNote
from ...recorder.owners import Owner
from ...recorder.recorder import Recorder
from ...recorder.stack_reading import read_stack
from ...runtime import cpython
from ...runtime.project import INSTALLED
from ...runtime.real import Real

_MOST_STEPS_A_SITE = 100
"""A busy loop may read the clock a million times. Beyond this, only the latest step of a site is kept."""
_CLOCK_GRAIN = 0.002
"""A wait may end this much before its time, since timeouts are rounded."""


class Action(enum.Enum):
    SLEEP = "sleep"
    WAIT = "wait"
    """A wait with a timeout, or a loop's timer that is no sleep."""
    CLOCK = "clock"
    START = "start"
    HAND_OVER = "hand-over"
    """A call of the test's own thread that may wake another thread or process."""
    SIGNAL = "signal"
    """The same from a background thread, as when it says that it is ready."""


class Step:
    """One call. Its `site` and `number` find the same call in another run, also in another process."""

    site = number = 0
    timeout = ended = math.inf
    is_on_loop = False
    """It is a timer, so its thread goes on."""
    starts_child = False
    is_own = True
    """It is false for the work of a wider fixture or an earlier test."""
    is_clean_up = False
    """It was made in the teardown, or while an exception was on its way out."""

    def __init__(self, action: Action, stack: RawStack, is_main: bool) -> None:
        self.action, self.stack, self.is_main = action, stack, is_main
        self.thread = Real.get_ident()
        self.began = Real.monotonic()
        self.has_company = len(cpython.running_threads()) > 1

    @property
    def due(self) -> float:
        return self.began + self.timeout

    @property
    def ran_out(self) -> bool:
        return self.timeout < math.inf and self.due - _CLOCK_GRAIN <= self.ended < math.inf

    @property
    def caller(self) -> RawFrame:
        """Return the innermost frame outside the standard library."""
        return next((raw for raw in self.stack if not _is_standard(raw[0])), self.stack[0])

    def lines_in(self, file: str) -> tuple[tuple[CodeType, int], ...]:
        return tuple(
            (info.code, line_of(info.code, offset)) for info, offset in self.stack if info.code.co_filename == file
        )


class Trace:
    """Any thread may add steps."""

    def __init__(self, recorder: Recorder, owner: Owner) -> None:
        self.owner = owner
        self.main = Real.get_ident()
        self.began, self.ended = Real.monotonic(), math.inf
        self._is_tearing_down = False
        self.last_wake = -math.inf
        """This is when a background thread was last seen at a place where it could be held."""
        self.sleeping_fixtures: set[str] = set()
        """These are the wider fixtures whose set-up slept. It is not run again, so it is never stalled."""
        self._recorder = recorder
        self._counts: Counter[int] = Counter()
        self._first: list[Step] = []
        self._latest: dict[int, Step] = {}

    @property
    def steps(self) -> list[Step]:
        return sorted([*self._first, *self._latest.copy().values()], key=lambda step: step.began)

    def begin_teardown(self) -> None:
        self._is_tearing_down = True

    def add(self, action: Action, frame: FrameType) -> Step | None:
        """Return None for a call that is no part of the test."""
        recorder, is_main = self._recorder, Real.get_ident() == self.main
        if recorder.test is not self.owner:
            return None
        work = recorder.running()
        stack = self._stack_with_starter(frame, work)
        if all(_is_standard(info) for info, _ in stack):
            return None
        if (foreground := recorder.foreground[-1]).is_wide_fixture:
            if action is Action.SLEEP and is_main and _is_in_checkout(stack[0][0]):
                self.sleeping_fixtures.add(foreground.name)
            return None
        step = Step(action, stack, is_main)
        step.is_own = work is None or (work.may_stand_in and is_main) or self._was_started_by_test(work)
        step.is_clean_up = self._is_tearing_down or (is_main and sys.exception() is not None)
        places = [step.caller, *(raw for raw in stack if _is_in_checkout(raw[0]))]
        names = [f"{info.code.co_qualname}:{line_of(info.code, offset)}" for info, offset in places]
        step.site = zlib.crc32(" ".join([action.value, *names]).encode(errors="backslashreplace"))
        step.number = self._counts[step.site] = self._counts[step.site] + 1
        if step.number <= _MOST_STEPS_A_SITE:
            self._first.append(step)
        else:
            self._latest[step.site] = step
        return step

    def stack_at(self, frame: FrameType) -> RawStack:
        return [raw for raw in read_stack(self._recorder.code, frame) if not raw[0].hidden]

    def _stack_with_starter(self, frame: FrameType, work: StartNote | None) -> RawStack:
        """A `threading.Timer`, or the task of `to_thread`, runs none of the user's code. What started it stands in."""
        stack = list(self.stack_at(frame))
        while work is not None and not any(_is_in_checkout(info) for info, _ in stack):
            stack += [raw for raw in work.stack if not raw[0].hidden]
            work = work.parent
        return stack

    def _was_started_by_test(self, work: StartNote) -> bool:
        return work.test is self.owner and not work.foreground.is_wide_fixture


@functools.lru_cache(maxsize=4096)
def line_of(code: CodeType, offset: int) -> int:
    """An offset will not do for a site, since it changes as the interpreter specializes a call."""
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), 0)


def is_standard_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def _is_standard(info: CodeInfo) -> bool:
    return info.package in sys.stdlib_module_names


def _is_in_checkout(info: CodeInfo) -> bool:
    """`CodeInfo.user` knows better, but may read files, which we must not do inside a user's call."""
    return not _is_standard(info) and not any(folder in info.code.co_filename for folder in INSTALLED)
