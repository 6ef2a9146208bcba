"""The kinds of stall, the token that names one, and the making of one in a run."""

import enum
import math
import re
import zlib
from types import FrameType
from typing import NamedTuple

from ...model.parsing import BadValue, unquote
from ...recorder.code_info import RawStack
from ...runtime import cpython
from ...runtime.real import Real
from .children import Children
from .steps import Step, Trace

_SLICE = 0.01
"""A thread that is held looks this often whether the run has ended."""
_TIME_TO_LOOK = 0.05
"""After its wait has run out, the test gets this long to look at the work that is held."""


class How(enum.Enum):
    """They stand in the order in which they are tried."""

    START = "start"
    """All that the line starts begins late."""
    WAKE = "wake"
    """Up to the end of the test's wait, other threads are held as they wake, and children are stopped."""
    LATE = "late"
    """The thread or loop stands still just after the call."""
    BEFORE = "before"
    """The thread stands still just before a timed wait or a clock reading."""
    FIRE = "fire"
    """The loop stands still as a sleep ends."""
    ONE = "one"
    """Only one of the things that the line starts begins late, so that its rivals overtake it."""


class Stall(NamedTuple):
    how: How
    site: int
    number: int
    seconds: float


class Token(NamedTuple):
    test: int
    stall: Stall

    def __str__(self) -> str:
        how, site, number, seconds = self.stall
        text = f"stall-{how.value}-{math.ceil(seconds * 1000)}ms-{self.test:x}-{site:x}-{number}"
        return f"{text}-{zlib.crc32(text.encode()) % 256:02x}"

    @classmethod
    def parse(cls, text: str) -> "Token":
        text, kinds = unquote(text).lower(), "|".join(how.value for how in How)
        match = re.fullmatch(rf"(stall-({kinds})-(\d+)ms-([0-9a-f]+)-([0-9a-f]+)-(\d+))-([0-9a-f]{{2}})", text, re.A)
        if match is None or zlib.crc32(match[1].encode()) % 256 != int(match[7], 16):
            raise BadValue(f"{text!r} is not a whole token. Copy the command from the finding's replay line.")
        return cls(int(match[4], 16), Stall(How(match[2]), int(match[5], 16), int(match[6]), int(match[3]) / 1000))


class Held(NamedTuple):
    subject: str
    stack: RawStack = ()


class Staller:
    """Makes one stall. Nothing is held for longer than its seconds, and nothing is held after it, so none add up.

    It takes no lock, since a suite may forbid that on its loop.
    """

    def __init__(self, stall: Stall, trace: Trace, children: Children) -> None:
        self.stall = stall
        self.step: Step | None = None
        """This is the step at which the stall was made, once the run has reached it."""
        self.opens = self.closes = math.inf
        self.held: list[Held] = []
        self.holding: set[int] = set()
        """These threads are being held now."""
        self.was_cut_off = False
        """It is true if the run ended while something was still held."""
        self._trace, self._children = trace, children
        self._is_released = False
        self._has_stopped_children = False
        self._children_due: dict[int, float] = {}

    def is_at(self, step: Step | None, *kinds: How) -> bool:
        stall = self.stall
        return step is not None and stall.how in kinds and (step.site, step.number) == (stall.site, stall.number)

    def before(self, step: Step | None) -> None:
        if step is not None and self.is_at(step, How.BEFORE):
            self.stand_still(step)
            step.began = Real.monotonic()
        elif step is not None and self.is_at(step, How.WAKE):
            seconds = self.stall.seconds
            wait = 0 if step.timeout == math.inf else step.timeout + min(_TIME_TO_LOOK, seconds / 5)
            self._open(step, step.began + max(0, wait - seconds))
            self.tick()

    def after(self, step: Step | None) -> None:
        if step is not None and self.is_at(step, How.LATE):
            self.stand_still(step)

    def stand_still(self, step: Step) -> None:
        self._open(step, Real.monotonic())
        subject = "its event loop" if step.is_on_loop else "the test itself"
        self.hold(self.closes, Held(subject if step.is_main else _this_thread(), step.stack))

    def on_wake(self, frame: FrameType) -> None:
        """A background thread calls this."""
        if self.stall.how is How.WAKE and self.opens <= Real.monotonic() < self.closes:
            self.hold(self.closes, Held(_this_thread(), self._trace.stack_at(frame)))

    def late_until(self, step: Step | None) -> float | None:
        """Return the time at which what `step` starts may begin. Rivals keep their order."""
        if step is None:
            return None
        if self.is_at(step, How.START, How.ONE):
            self._open(step, step.began)
        elif not (self.stall.how is How.START and step.site == self.stall.site and step.began < self.closes < math.inf):
            return None
        return Real.monotonic() + self.stall.seconds

    def hold(self, until: float, held: Held) -> None:
        self.held.append(held)
        self.holding.add(Real.get_ident())
        while not self._is_released and (left := until - Real.monotonic()) > 0:
            Real.sleep(min(left, _SLICE))
        self.holding.discard(Real.get_ident())

    def hold_child(self, pid: int, until: float, is_new: bool = False) -> None:
        if not self._is_released and pid not in self._children_due and self._children.stop(pid, is_new):
            self.held.append(Held(self._children.name_of(pid)))
            self._children_due[pid] = until

    def tick(self) -> None:
        """Stop and continue children on time. A thread of ours calls this often."""
        now = Real.monotonic()
        if self.stall.how is How.WAKE and self.opens <= now < self.closes and not self._has_stopped_children:
            self._has_stopped_children = True
            for pid in self._children.running():
                self.hold_child(pid, self.closes)
        for pid, until in self._children_due.copy().items():
            if until <= now and self._children_due.pop(pid, None) is not None:
                self._children.resume(pid)

    def is_holding(self) -> bool:
        return bool(self.holding or self._children_due)

    def release(self) -> None:
        self._is_released = True
        self._children.resume_all()

    def _open(self, step: Step, moment: float) -> None:
        self.step, self.closes, self.opens = step, moment + self.stall.seconds, moment


def _this_thread() -> str:
    thread = cpython.running_threads().get(Real.get_ident())
    return "a thread" if thread is None else f"thread '{cpython.thread_name(thread)}'"
