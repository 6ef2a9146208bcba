"""A schedule is the default one plus a few deviations. A token carries that to another process."""

import base64
import enum
import random
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ....model.parsing import BadValue, unquote
from .switch_points import PointType, SwitchPoint

Step = tuple[int, int, int]
"""A step is a thread, a place, and which of that thread's visits there. It survives changes elsewhere in the run."""
Visit = tuple[int, Step, SwitchPoint, str, int]
"""A visit is a step that a run took: the thread or pool job, the step, its place, a name, and the locks held."""
PARK, YIELD = 1, 2
"""A parked thread waits until all the others are blocked. One that yields goes to the back of the queue."""

_MOST_DEVIATIONS = 12
"""Each one lengthens the token, and costs a run when a failing schedule is cut down."""
_VISITS_OFFERED, _TURNS_OFFERED = 4, 8
_FORMAT = 1
_FIRST_USE = 8
_STALL, _STALL_TIMER = 254, 255
"""In a token, these choices mark the two entries that hold a stall."""
_HEAD, _DEVIATION = struct.Struct(">BBII"), struct.Struct(">HIIB")


class Start(enum.IntEnum):
    """This says who runs after a thread is started."""

    CHILD_FIRST = 0
    NEWEST_FIRST = 1
    OLDEST_FIRST = 2
    LAST_JOB_FIRST = 3
    """This is NEWEST_FIRST, except that a worker that has taken a job lets the later jobs go first."""


class Control(enum.Enum):
    """A change to a stall's timer, which shows whether the timer is what fails the test."""

    POSTPONED = enum.auto()
    AT_ONCE = enum.auto()
    """Setting the deadline raises TimeoutError, so that none of the work begins."""
    ALREADY_DUE = enum.auto()
    BEFORE_WORK = enum.auto()
    """The cancellation is raised at the first line under the deadline, for a scope that knows no TimeoutError."""
    PROLONGED = enum.auto()
    """The thread stands still for as long as the others can go on without it."""


class Stall(NamedTuple):
    """A thread or event loop stands still at `step` until `timer` has ended."""

    step: Step
    timer: int
    after: int = 0
    """A thread may first sit out this other timer."""
    control: Control | None = None
    cancellation: BaseException | None = None


@dataclass(frozen=True)
class Plan:
    start: Start = Start.CHILD_FIRST
    deviations: Mapping[Step, int] = field(default_factory=dict)
    paced: bool = False
    """Waits take their real time, because something that we do not control takes part."""
    stall: Stall | None = None
    first_use: bool = False
    """What the normal run set up on first use is undone beforehand."""
    keeps_containers: bool = False
    """No list or dict that is touched is freed, so none is taken for another that gets its id."""
    long_pauses: bool = False
    """In this control run, the test function's own asyncio sleeps last much longer."""


class Offer(NamedTuple):
    step: Step
    point: SwitchPoint
    options: int
    timer: int | None = None
    """This is set in an offer to stall."""


class Chooser:
    """Follows a plan through one run, and notes what else could have been chosen."""

    def __init__(self, plan: Plan, dice: random.Random | None = None) -> None:
        self.plan = plan
        self.taken: dict[Step, int] = {}
        self._dice = dice
        self._odds = dice.choice((0.03, 0.1, 0.3)) if dice else 0.0
        self._offers: dict[tuple[int, ...], list[tuple[Step, SwitchPoint, int, int | None]]] = {}
        self._stalled: SwitchPoint | None = None
        self._has_stalled_twice = False

    def choose(self, step: Step, point: SwitchPoint, options: int) -> int:
        """Return 0 for the default, or else a number from 1 to `options`."""
        choice = min(self.plan.deviations.get(step, 0), options)
        dice = self._dice
        # Falling odds, or a hot loop would use up every deviation.
        if dice is not None and len(self.taken) < _MOST_DEVIATIONS and dice.random() * step[2] < self._odds:
            choice = dice.randint(1, options)
        if choice:
            self.taken[step] = choice
            self._offers.clear()  # the plans that led here have offered those
        else:
            offers = self._offers.setdefault(step[:2], [])
            offers[_VISITS_OFFERED - 1 :] = [(step, point, options, None)]
        return choice

    def offer_stall(self, step: Step, point: SwitchPoint, timer: int) -> None:
        if self.plan.stall is None or self._may_add(self.plan.stall, step, point, timer):
            offers = self._offers.setdefault((*step[:2], timer), [])
            most = _TURNS_OFFERED if point.kind is PointType.TURN else _VISITS_OFFERED
            offers[most - 1 :] = [(step, point, 1, timer)]

    def _may_add(self, stall: Stall, step: Step, point: SwitchPoint, timer: int) -> bool:
        """A stalled loop goes together with a stalled thread, and a thread's stall can last for one more timer."""
        if self._stalled is None or self._has_stalled_twice or stall.after or timer == stall.timer:
            return False
        return step == stall.step or (point.kind is PointType.TURN) != (self._stalled.kind is PointType.TURN)

    def take_stall(self, point: SwitchPoint) -> None:
        self._stalled = point
        self._offers.clear()

    def stalls_loop_too(self, step: Step) -> bool:
        """Beside a thread's stall, that of a loop is a deviation."""
        if is_planned := step in self.plan.deviations:
            self.taken[step], self._has_stalled_twice = 1, True
        return is_planned

    @property
    def offers(self) -> list[Offer]:
        """List each thread's first few visits to each place since the last deviation, and its last visit."""
        return [Offer(*offer) for offers in self._offers.values() for offer in offers]

    @property
    def followed(self) -> Plan:
        plan = self.plan
        return Plan(plan.start, dict(self.taken), plan.paced, plan.stall if self._stalled else None, plan.first_use)


@dataclass(frozen=True)
class Token:
    test: int
    code: int
    """This is a checksum of the lines that the failing run went through."""
    plan: Plan

    def __str__(self) -> str:
        plan, entries = self.plan, list(self.plan.deviations.items())
        if plan.stall is not None:
            entries += [(plan.stall.step, _STALL), ((0, plan.stall.timer, plan.stall.after), _STALL_TIMER)]
        data = _HEAD.pack(_FORMAT, plan.first_use * _FIRST_USE + plan.start * 2 + plan.paced, self.test, self.code)
        data += b"".join(_DEVIATION.pack(*step, choice) for step, choice in entries)
        return base64.b32encode(data + _seal(data)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str) -> "Token":
        letters = unquote(text).upper()
        try:
            sealed = base64.b32decode(letters + "=" * (-len(letters) % 8))
            data = sealed[:-2]
            version, flags, test, code = _HEAD.unpack_from(data)
            entries, stall = list(_DEVIATION.iter_unpack(data[_HEAD.size :])), None
            if [fields[3] for fields in entries[-2:]] == [_STALL, _STALL_TIMER]:
                entries, stall = entries[:-2], Stall(entries[-2][:3], *entries[-1][1:3])
            if version == _FORMAT and sealed[-2:] == _seal(data):
                start, deviations = Start(flags % _FIRST_USE // 2), {fields[:3]: fields[3] for fields in entries}
                return cls(test, code, Plan(start, deviations, bool(flags % 2), stall, flags >= _FIRST_USE))
        except (ValueError, struct.error):
            pass
        raise BadValue(f"{text!r} is not a replay token. Copy the whole of it from the finding.")


def _seal(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)[:2]
