"""Answer, in the middle of a test, what has been left running since an earlier moment.

Only what the caller could have cleaned up counts: not what the session or a running fixture owns, nor what an older
leak started.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..model.findings import Finding
from ..model.severity import Severity
from ..ownership.records import Rating, Record
from ..recorder.owners import Owner
from ..runtime.real import pause
from .grace import GracePeriod, LeakGroup, need_grace
from .inventory import Inventory
from .rating import Rater

if TYPE_CHECKING:
    import asyncio
    import threading

Leaks = list[tuple[LeakGroup, Finding]]


class Moment(NamedTuple):
    serial: int
    time: float

    def later(self, records: Iterable[Record], caller: Owner) -> list[Record]:
        """Return the records that were created after this moment, and for which `caller` answers."""
        return [each for each in records if each.created_after(self.serial) and self._concerns(each, caller)]

    def _concerns(self, record: Record, caller: Owner) -> bool:
        owner = record.creation.owner
        if owner is caller:
            return True
        ended_at = owner.lifetime.ended_at
        if ended_at is not None:
            return ended_at > self.time
        return owner.type == "test" or owner.finished


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """What was alive at one moment. It refers to those objects for as long as you keep it."""

    threads: tuple["threading.Thread", ...]
    tasks: tuple["asyncio.Task[Any]", ...]
    processes: tuple[int, ...]
    """Process ids."""
    resources: tuple[object, ...]
    """Registered and must_stop instances that are not stopped."""
    _moment: Moment = field(repr=False)


def moment_of(snapshot: Snapshot) -> Moment:
    return snapshot._moment


def take_snapshot(inventory: Inventory, moment: Moment) -> Snapshot:
    inventory.new_look()
    alive: dict[str, tuple[Any, ...]] = {}
    inventory.notify("snapshot", alive)
    return Snapshot(
        threads=alive.get("thread", ()),
        tasks=alive.get("task", ()),
        processes=alive.get("process", ()),
        resources=alive.get("resource", ()),
        _moment=moment,
    )


class LeakError(AssertionError):
    """Raised by `no_leaks` and `check_lifecycle`."""

    __module__ = "pytest_threadguard"

    def __init__(self, message: str, *, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class LeaksSince:
    """This is what the caller has left since a moment. A coroutine sleeps through `pauses()`, then reads `leaks()`."""

    def __init__(self, period: GracePeriod, rater: Rater, severity: Severity) -> None:
        self._period = period
        self._rater = rater
        self._severity = severity
        self._groups: list[LeakGroup] = []

    def pauses(self) -> Iterator[float]:
        self._look()
        for seconds in self._period.pauses():
            if not need_grace(self._groups):
                return
            yield seconds
            self._look()

    def wait(self) -> Leaks:
        """Sleep through the grace period, and return what is left."""
        for seconds in self.pauses():
            pause(seconds)
        return self.leaks()

    def leaks(self) -> Leaks:
        ratings = [(group, self._rating(group)) for group in self._groups if not group.is_excused]
        return [(group, self._period.finding(group, rating, "the check")) for group, rating in ratings]

    def _rating(self, group: LeakGroup) -> Rating:
        return self._rater.rate(group.root, self._severity)

    def _look(self) -> None:
        groups = (each for each in self._period.look() if not each.root.is_harmless())
        self._groups = [each for each in groups if self._rating(each).severity is not Severity.OFF]
