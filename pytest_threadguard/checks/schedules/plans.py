"""A schedule is the default one plus a few deviations. A token carries that to another process."""

import base64
import enum
import random
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...model.parsing import BadValue, unquote
from .switch_points import SwitchPoint

Step = tuple[int, int, int]
"""A thread, a place, and which of that thread's visits there. It survives changes elsewhere in the run."""
PARK, YIELD = 1, 2
"""A parked thread waits until all the others are blocked. One that yields goes to the back of the queue."""

_MOST_DEVIATIONS = 12
_VISITS_OFFERED = 4
_FORMAT = 1
_HEAD, _DEVIATION = struct.Struct(">BBII"), struct.Struct(">HIIB")


class Start(enum.IntEnum):
    """Who runs after a thread is started."""

    CHILD_FIRST = 0
    NEWEST_FIRST = 1
    OLDEST_FIRST = 2


@dataclass(frozen=True)
class Plan:
    start: Start = Start.CHILD_FIRST
    deviations: Mapping[Step, int] = field(default_factory=dict)
    paced: bool = False
    """Waits take their real time, because something that we do not control takes part."""


class Offer(NamedTuple):
    step: Step
    point: SwitchPoint
    options: int


class Chooser:
    """Follows a plan through one run, and notes what else could have been chosen."""

    def __init__(self, plan: Plan, dice: random.Random | None = None) -> None:
        self.plan = plan
        self.taken: dict[Step, int] = {}
        self._dice = dice
        self._odds = dice.choice((0.03, 0.1, 0.3)) if dice else 0.0
        self._offers: dict[tuple[int, int], list[tuple[Step, SwitchPoint, int]]] = {}

    def choose(self, step: Step, point: SwitchPoint, options: int) -> int:
        """0 for the default, else 1 to `options`."""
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
            offers[_VISITS_OFFERED - 1 :] = [(step, point, options)]
        return choice

    @property
    def offers(self) -> list[Offer]:
        """Since the last deviation: each thread's first few visits to each place, and its last."""
        return [Offer(*offer) for offers in self._offers.values() for offer in offers]

    @property
    def followed(self) -> Plan:
        return Plan(self.plan.start, dict(self.taken), self.plan.paced)


@dataclass(frozen=True)
class Token:
    test: int
    code: int
    """A checksum of the lines that the failing run went through."""
    plan: Plan

    def __str__(self) -> str:
        data = _HEAD.pack(_FORMAT, self.plan.start * 2 + self.plan.paced, self.test, self.code)
        data += b"".join(_DEVIATION.pack(*step, choice) for step, choice in self.plan.deviations.items())
        return base64.b32encode(data + _seal(data)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str) -> "Token":
        letters = unquote(text).upper()
        try:
            sealed = base64.b32decode(letters + "=" * (-len(letters) % 8))
            data = sealed[:-2]
            version, flags, test, code = _HEAD.unpack_from(data)
            deviations = {fields[:3]: fields[3] for fields in _DEVIATION.iter_unpack(data[_HEAD.size :])}
            if version == _FORMAT and sealed[-2:] == _seal(data):
                return cls(test, code, Plan(Start(flags // 2), deviations, bool(flags % 2)))
        except (ValueError, struct.error):
            pass
        raise BadValue(f"{text!r} is not a replay token. Copy the whole of it from the finding.")


def _seal(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)[:2]
