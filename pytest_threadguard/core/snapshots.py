"""Ask, in the middle of a test, what has been left running since an earlier moment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .engine import Engine
from .findings import Finding, Severity
from .judge import Case, Suspect, need_grace, pauses_until
from .owners import Owner, Verdict
from .real import Real
from .tracking import Tracked

if TYPE_CHECKING:
    import asyncio
    import threading


class Moment(NamedTuple):
    serial: int
    time: float

    @classmethod
    def now(cls, engine: Engine) -> "Moment":
        engine.notify("sweep")
        return cls(engine.ownership.next_serial(), Real.monotonic())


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


def take_snapshot(engine: Engine) -> Snapshot:
    moment = Moment.now(engine)
    engine.looks += 1
    alive: dict[str, tuple[Any, ...]] = {}
    for tracker in engine.trackers:
        with engine.shield(tracker.kind):
            alive[tracker.kind] = (*alive.get(tracker.kind, ()), *tracker.alive())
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


class Probe:
    """One question: what did the caller leave since `moment`? Sleep through `pauses()`, then read `leaks()`."""

    def __init__(self, engine: Engine, moment: Moment, grace: float | None, severity: Severity) -> None:
        engine.notify("sweep")
        self._engine = engine
        self._moment = moment
        self._severity = severity
        self._caller = engine.ownership.foreground[-1]
        self._case = Case(engine, self._candidates, self._caller.lifetime.policy.grace if grace is None else grace)
        self._suspects: list[Suspect] = []

    def pauses(self) -> Iterator[float]:
        self._look()
        for seconds in pauses_until(self._case.deadline):
            if not need_grace(self._suspects, self._suspects):
                return
            yield seconds
            self._look()

    def leaks(self) -> list[tuple[Suspect, Finding]]:
        verdicts = [(suspect, self._verdict(suspect)) for suspect in self._suspects if not suspect.is_excused]
        return [(suspect, self._case.finding(suspect, verdict, "the check")) for suspect, verdict in verdicts]

    def _verdict(self, suspect: Suspect) -> Verdict:
        return self._engine.assessor.verdict(suspect.root, self._severity)

    def _look(self) -> None:
        suspects = (each for each in self._case.look() if not each.root.is_harmless())
        self._suspects = [each for each in suspects if self._verdict(each).severity is not Severity.OFF]

    def _candidates(self) -> list[Tracked]:
        tracked = self._engine.everything_tracked()
        return [each for each in tracked if each.born_after(self._moment.serial) and self._concerns(each.birth.owner)]

    def _concerns(self, owner: Owner) -> bool:
        """Not what the session or a running fixture owns, nor the offspring of an older leak."""
        if owner is self._caller:
            return True
        ended_at = owner.lifetime.ended_at
        if ended_at is not None:
            return ended_at > self._moment.time
        return owner.type == "test" or owner.finished
