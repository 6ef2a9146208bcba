"""Explain a failing schedule: one sentence on what was read and what changed it, and then a few of its steps."""

import enum
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from ....model.findings import Frame
from .plans import Visit
from .stalls import StallRecord
from .switch_points import PointType, SwitchPoint
from .touches import Touch, on_shared_objects

_TOUCHES_BACK = 40
"""What a thread read longer ago than this before it was held is unlikely to be the cause."""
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
    touches_before: int = 0


class Conflict(NamedTuple):
    sentence: str
    touches: Sequence[Touch]
    """The sentence tells of these."""
    is_overwritten: bool = False
    """The thread went on from what it had read, and wrote over the change."""


class ScheduleLog:
    def __init__(self, count_touches: Callable[[], int]) -> None:
        self._count_touches = count_touches
        self._turns: list[Turn] = []

    def add(self, actor: str, action: Action, frame: Frame | None, remark: str) -> None:
        if action in (Action.DEVIATES, Action.RESUMES) or (frame is not None and len(self._turns) < _LONGEST_RECORD):
            self._turns.append(Turn(actor, action, frame, remark, self._count_touches()))

    def lines_on(self, conflict: Conflict, touches: Sequence[Touch], visits: Sequence[Visit]) -> list[str]:
        """Show each deviation, and between them the steps on the contested data."""
        places = [index for index, touch in enumerate(touches) if touch in conflict.touches]
        steps = {
            (touch.who, frame, touch.visit): Turn(touch.who, Action.RUNS, frame, "", index + 1)
            for index, touch in enumerate(touches)
            if places[0] <= index <= places[-1] and touch.overlaps(conflict.touches[0]) and touch.name
            if (frame := visits[touch.visit][2].frame) and (touch.writes or index in places)
        }
        shown = list(steps.values())
        shown[_LINES_BETWEEN:-_LINES_BETWEEN] = []
        shown += [turn for turn in self._turns if turn.action in (Action.DEVIATES, Action.RESUMES)]
        shown.sort(key=lambda turn: turn.touches_before)
        is_told = [
            later.action is Action.RUNS and (turn.actor, turn.frame) == (later.actor, later.frame)
            for turn, later in pairwise(shown)
        ]
        return _table([turn for turn, told in zip(shown, [False, *is_told], strict=True) if not told])

    def lines(self, touches: Sequence[Touch], visits: Sequence[Visit]) -> list[str]:
        """Show each deviation, and a little of what others did because of it, to shared data if there is any."""
        shared = {visits[touch.visit][2].frame for touch in on_shared_objects(touches) if touch.writes and touch.name}
        turns = [turn for turn in self._turns if turn.action is not Action.RUNS or turn.frame in shared or not shared]
        marks = [index for index, turn in enumerate(turns) if turn.action in (Action.DEVIATES, Action.RESUMES)]
        if not marks:
            return _table(_digest(turns, _LINES_BETWEEN * 2))
        room = min(max((_LINES_SHOWN - len(marks)) // len(marks), 1), _LINES_BETWEEN)
        shown = []
        for mark, following in zip(marks, [*marks[1:], len(turns)], strict=True):
            turn, between = turns[mark], turns[mark + 1 : following]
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


def data_conflict(
    visits: Sequence[Visit], touches: Sequence[Touch], holds: Sequence[int], is_on_time: bool, failed_at: int | None
) -> Conflict | None:
    """`holds` are the visits at which a thread lost its turn. Return None where it cannot be told."""
    touches = on_shared_objects([touch for touch in touches if touch.name])
    found = [conflict for hold in reversed(holds) for conflict in _conflicts_at(visits, touches, hold, failed_at)]
    found.sort(key=lambda conflict: not conflict.is_overwritten)
    found += islice(_lost_updates(visits, touches), int(is_on_time))
    # The data of the line that raised is the best evidence, where another changed it.
    for use in reversed([touch for touch in touches if touch.visit == failed_at]):
        for conflict in found:
            lines = [visits[each.visit][2].frame for each in conflict.touches if each.who == use.who]
            if use.overlaps(conflict.touches[0]) and visits[use.visit][2].frame in lines:
                return conflict
        since = (each for each in reversed(touches) if min(holds, default=use.time) < each.time <= use.time)
        if change := next((each for each in since if each.writes and each.who != use.who and each.overlaps(use)), None):
            return _changed_before(visits, change, use)
    return found[0] if found else None


def _changed_before(visits: Sequence[Visit], change: Touch, use: Touch) -> Conflict:
    changed, used = _at(visits[change.visit][2]), _at(visits[use.visit][2])
    return Conflict(f"{change.who} changed `{change.name}` {changed} before {use.who} used it {used}", (change, use))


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


def during_hold(visits: Sequence[Visit], touches: Sequence[Touch], hold: int) -> list[Touch]:
    thread = visits[hold][1][0]
    resumed = next((index for index in range(hold + 1, len(visits)) if visits[index][1][0] == thread), len(visits))
    return [touch for touch in touches if hold < touch.time <= resumed and touch.visit != hold]


def _conflicts_at(
    visits: Sequence[Visit], touches: Sequence[Touch], hold: int, failed_at: int | None
) -> Iterator[Conflict]:
    """Yield the likeliest cause first."""
    actor, _, stopped, held, _ = visits[hold]
    own = [touch for touch in touches if (touch.actor, touch.who) == (actor, held)]
    done = [touch for touch in own if touch.visit < hold][: -_TOUCHES_BACK - 1 : -1]
    to_do = [touch for touch in own if touch.visit >= hold][:_TOUCHES_BACK]
    others = during_hold(visits, touches, hold)
    changes = [touch for touch in others if touch.writes]

    def at(touch: Touch) -> str:
        return _at(visits[touch.visit][2])

    def closest(one: Touch, theirs: Sequence[Touch]) -> Touch | None:
        # Merely to pass a container on counts as reading all of it, so the touch of one key says more.
        overlapping = filter(one.overlaps, theirs)
        return min(overlapping, key=lambda each: (each.visit != failed_at, each.member != one.member), default=None)

    def matches(mine: Sequence[Touch], theirs: Sequence[Touch]) -> list[tuple[Touch, Touch]]:
        return [(one, other) for one in mine if (other := closest(one, theirs))]

    outdated = matches([touch for touch in done if not touch.writes], changes)
    for read, change in sorted(outdated, key=lambda pair: not any(map(pair[1].overlaps, to_do))):
        sentence = f"{held} read `{change.name}` {at(read)}, {change.who} changed it {at(change)}"
        sentence += f" before {held} went on {_at(stopped)}"
        if visits[read.visit][2].is_loop:
            sentence = f"{held} was iterating {at(read)} when {change.who} changed `{change.name}` {at(change)}"
        uses = [*filter(change.overlaps, to_do)]
        yield Conflict(sentence, (change, read, *uses[:1]), any(use.writes for use in uses))
    for change, read in matches(
        [touch for touch in done if touch.writes], [each for each in others if not each.writes]
    ):
        sentence = f"{read.who} read `{change.name}` {at(read)} when {held} had changed it {at(change)}"
        yield Conflict(f"{sentence} but was still {_at(stopped)}", (change, read))
    for use, change in matches(to_do, changes):
        yield _changed_before(visits, change, use)
    for change, read in matches([touch for touch in to_do if touch.writes], others):
        yield Conflict(
            f"{read.who} read `{change.name}` {at(read)} before {held} changed it {at(change)}", (change, read)
        )


def loses_an_update(visits: Sequence[Visit], touches: Sequence[Touch], stalled_at: int) -> bool:
    """Return whether one function read data, and then wrote over a change that came after the stall began."""
    updates = _lost_updates(visits, [touch for touch in touches if touch.name])
    return any(
        change.time > stalled_at and visits[read.visit][2].code is visits[write.visit][2].code
        for change, read, write in (update.touches for update in updates)
    )


def _lost_updates(visits: Sequence[Visit], touches: Sequence[Touch]) -> Iterator[Conflict]:
    """Describe each lost update between tasks: one reads, another writes, and the first one writes."""
    own: dict[tuple[str, object], list[Touch]] = {}
    changes: dict[object, list[Touch]] = {}
    for touch in touches:
        earlier = own.setdefault((touch.who, touch.holder), [])
        if touch.writes:
            read = next(filter(touch.overlaps, reversed(earlier[-_TOUCHES_BACK:])), None)
            change = next(filter(touch.overlaps, reversed(changes.get(touch.holder, [])[-_TOUCHES_BACK:])), None)
            if read and change and not read.writes and read.time < change.time and change.who != touch.who:
                first, second, third = (_at(visits[each.visit][2]) for each in (read, change, touch))
                sentence = f"{read.who} read `{change.name}` {first}, {change.who} changed it {second}"
                yield Conflict(f"{sentence} before {read.who} wrote it {third}", (change, read, touch))
            changes.setdefault(touch.holder, []).append(touch)
        earlier.append(touch)
