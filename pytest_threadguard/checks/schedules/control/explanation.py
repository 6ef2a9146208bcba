"""Explain a failing schedule: one sentence on what was read and what changed it, and then a few of its steps."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....model.findings import Frame
from .plans import Visit
from .stalls import StallRecord
from .switch_points import PointType, SwitchPoint

_LINES_BACK = 12


_Line = tuple[int, str, SwitchPoint]
_LONGEST_RECORD = 20_000
_LINES_SHOWN = 14
_LINES_BETWEEN = 4


class Action(enum.Enum):
    RUNS = enum.auto()
    WAITS = enum.auto()
    DEVIATES = enum.auto()
    RESUMES = enum.auto()


class Turn(NamedTuple):
    actor: str
    action: Action
    frame: Frame | None
    remark: str


class ScheduleLog:
    def __init__(self) -> None:
        self._turns: list[Turn] = []

    def add(self, actor: str, action: Action, frame: Frame | None, remark: str) -> None:
        if action in (Action.DEVIATES, Action.RESUMES) or (frame is not None and len(self._turns) < _LONGEST_RECORD):
            self._turns.append(Turn(actor, action, frame, remark))

    def lines(self) -> list[str]:
        """Show each deviation, and a little of what others did because of it."""
        marks = [index for index, turn in enumerate(self._turns) if turn.action in (Action.DEVIATES, Action.RESUMES)]
        if not marks:
            return _table(_digest(self._turns, _LINES_BETWEEN * 2))
        room = min(max((_LINES_SHOWN - len(marks)) // len(marks), 1), _LINES_BETWEEN)
        shown = []
        for mark, following in zip(marks, [*marks[1:], len(self._turns)], strict=True):
            turn, between = self._turns[mark], self._turns[mark + 1 : following]
            if turn.action is Action.RESUMES:
                between = [each for each in between[:3] if each.actor == turn.actor and each.frame != turn.frame]
                between = [each for each in between if each.action is Action.RUNS]
            shown += [turn, *_digest(between, room)]
        return _table(shown)


def _digest(turns: Sequence[Turn], most: int) -> list[Turn]:
    distinct = list({(turn.frame, turn.action): turn for turn in turns}.values())
    telling = [turn for turn in distinct if turn.action is Action.RUNS or "a lock" in turn.remark] or distinct
    return telling[-most:]


def _table(turns: Sequence[Turn]) -> list[str]:
    rows = [
        (turn.actor, f"{turn.frame.file}:{turn.frame.line}", turn.frame.source, turn.remark)
        if turn.frame
        else (turn.actor, "(in a library)", "", turn.remark)
        for turn in turns
    ]
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(3)]
    return [
        f"{actor:{widths[0]}}  {place:{widths[1]}}  {source:{min(widths[2], 50)}}  {remark and f'<- {remark}'}".rstrip()
        for actor, place, source, remark in rows
    ]


def data_conflict(visits: Sequence[Visit], holds: Sequence[int], is_on_time: bool) -> str | None:
    """`holds` are the visits at which a thread lost its turn. None where it cannot be told."""
    lines = [(index, who, point) for index, (_, _, point, who, _) in enumerate(visits) if point.frame is not None]
    if not holds and is_on_time:
        return next(_lost_updates(lines), None)
    return next((found for index in reversed(holds) if (found := _conflict_at(lines, index, visits[index][3]))), None)


def early_end(visits: Sequence[Visit], stall: StallRecord | None) -> str | None:
    if stall is None or stall.timer is None or stall.stalled_at is None:
        return None
    timer, (_, _, point, who, _) = stall.timer.point, visits[stall.stalled_at]
    if stall.cancelled is not None:
        return f"The deadline set {_at(timer)} cancelled {stall.cancelled[0]} {_at(stall.cancelled[1])}"
    doing = "the event loop was held up" if point.kind is PointType.TURN else f"{who} was {_at(point)}"
    return f"{f'The timer set {_at(timer)}' if timer.frame else 'A timer'} ran out while {doing}"


def _at(point: SwitchPoint) -> str:
    return f"at {point.frame.file}:{point.frame.line}" if point.frame else "in a library"


def _conflict_at(lines: Sequence[_Line], index: int, held: str) -> str | None:
    done = [point for at, who, point in lines if who == held and at < index and point.kind is not PointType.SYNC]
    to_do = [point for at, who, point in lines if who == held and at >= index]
    resumed = next((at for at, who, _ in lines if who == held and at > index), lines[-1][0] + 1 if lines else 0)
    others = [(who, point) for at, who, point in lines if index < at < resumed and point.kind is not PointType.SYNC]
    if not to_do:
        return None
    for mine in reversed(done[-_LINES_BACK:]):
        for other, theirs in others:
            if names := (mine.data.uses - mine.data.writes) & theirs.data.writes:
                change = f"{other} changed it {_at(theirs)} before {held} went on {_at(to_do[0])}"
                return f"{held} read `{min(names)}` {_at(mine)}, {change}"
    for mine in reversed(done[-_LINES_BACK:]):
        for other, theirs in others:
            if names := mine.data.writes & theirs.data.uses:
                change = f"{held} had changed it {_at(mine)} but was still {_at(to_do[0])}"
                return f"{other} read `{min(names)}` {_at(theirs)} when {change}"
    loop = next((mine for mine in [to_do[0], *reversed(done)][:_LINES_BACK] if mine.is_loop and mine.is_standard), None)
    changes = [(other, theirs) for other, theirs in others if theirs.data.writes and not theirs.is_standard]
    if loop is not None and changes:
        other, theirs = changes[0]
        return f"{held} was iterating {_at(loop)} when {other} changed `{min(theirs.data.writes)}` {_at(theirs)}"
    return None


def _lost_updates(lines: Sequence[_Line]) -> Iterator[str]:
    """Describe each lost update between tasks: one reads, another writes, and the first one writes."""
    reads: dict[str, dict[str, SwitchPoint]] = {}
    outdated: dict[tuple[str, str], str] = {}
    for _, who, point in lines:
        for name in sorted(point.data.writes):
            if (who, name) in outdated:
                yield f"{outdated[who, name]} before {who} wrote it {_at(point)}"
            for reader, read in reads.pop(name, {}).items():
                if reader != who:
                    outdated[reader, name] = f"{reader} read `{name}` {_at(read)}, {who} changed it {_at(point)}"
        for name in point.data.uses - point.data.writes:
            reads.setdefault(name, {})[who] = point
            outdated.pop((who, name), None)
