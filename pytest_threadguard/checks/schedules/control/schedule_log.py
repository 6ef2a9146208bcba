"""What happened in a schedule, cut down to a few lines."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ....model.findings import Frame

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
        """Each deviation, and a little of what others did because of it."""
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
