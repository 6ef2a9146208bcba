"""The sentence that opens a schedule: what was read, what changed it, and what went wrong."""

from collections.abc import Iterator, Sequence

from .plans import Visit
from .stalls import StallRecord
from .switch_points import PointType, SwitchPoint

_LINES_BACK = 12


_Line = tuple[int, str, SwitchPoint]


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
    """Between tasks, which are not held: one reads, another writes, and the first one writes."""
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
