"""Report what a leak does after its owner has ended, such as logging.

- An owner gets one such finding of a kind, for its gravest leak. It is never graver than that leak, so it waits for
  the leak's rating.
- What happens within `threadguard_late_log_after` seconds is only noted, at the end of the run.
"""

from typing import NamedTuple

from ..model.detector import Rows
from ..model.findings import Note
from ..model.severity import Severity
from ..ownership.records import Creation, Description, Event
from ..recorder.owners import Owner
from .finding_queue import FindingQueue

_MOST_ACTORS_AN_OWNER = 20
"""Only one is reported. The others are kept in case one of them is rated as graver."""


class _Act(NamedTuple):
    event: Event
    description: Description
    rows: Rows
    place: Creation
    """This has the stack of the act, and the test that was running."""


def notes_of(rows: Rows, *more_lines: str) -> list[Note]:
    return [Note(label, (*lines, *more_lines)) for label, lines in rows().items()]


class Aftermath:
    """Keeps the first act of each thread or task. Any thread may add one, and the foreground flushes."""

    def __init__(self, kind: str, queue: FindingQueue) -> None:
        self._kind = kind
        self._queue = queue
        self._prompt: dict[Owner, dict[Creation, _Act]] = {}
        self._late: dict[Owner, dict[Creation, _Act]] = {}
        self._reported: set[Owner] = set()

    def wants(self, actor: Creation) -> bool:
        if actor.seconds_since_owner_ended is None or actor.owner in self._reported:
            return False
        if actor.rating.severity is Severity.OFF if actor.rating else actor.owner.lifetime.settled:
            return False  # It is an ignored thread, or a callback of an owner that was found clean.
        acts = self._acts_like(actor)
        return actor not in acts and len(acts) < _MOST_ACTORS_AN_OWNER

    def hold(self, event: Event, description: Description, rows: Rows, place: Creation) -> None:
        self._acts_like(event.creation)[event.creation] = _Act(event, description, rows, place)

    def _acts_like(self, actor: Creation) -> dict[Creation, _Act]:
        is_late = (actor.seconds_since_owner_ended or 0) > actor.owner.lifetime.policy.late_log_after
        return (self._late if is_late else self._prompt).setdefault(actor.owner, {})

    def flush(self, last: bool) -> None:
        for owner in list(self._late):
            if last or owner.lifetime.settled or all(actor.rating for actor in self._late[owner].copy()):
                self._report(owner, self._late.pop(owner), Severity.ERROR)
        if last:
            for owner in list(self._prompt):
                self._report(owner, self._prompt.pop(owner), Severity.INFO)

    def _report(self, owner: Owner, acts: dict[Creation, _Act], ceiling: Severity) -> None:
        if owner in self._reported or not acts:
            return
        actor = max(acts.copy(), key=_severity_of_leak)
        severity = min(_severity_of_leak(actor), owner.lifetime.policy.severity(self._kind), ceiling)
        if severity is Severity.OFF:
            return
        self._reported.add(owner)
        self._prompt.pop(owner, None)
        event, description, rows, place = acts[actor]
        stack = [raw for raw in place.stack if raw not in actor.stack]  # It may go on with the actor's own start.
        if stack and not stack[0][0].user:  # The observed module's frames say nothing.
            stack = [raw for raw in stack if raw[0].module != stack[0][0].module]
        when = f"while {place.during} was running" if place.during else "between tests"
        description = description._replace(
            message=f"{description.message} after the end of {owner}", stack=stack, notes=notes_of(rows, when)
        )
        self._queue.report(event._replace(asked_severity=severity), description)


def _severity_of_leak(actor: Creation) -> Severity:
    """A leak that ended within grace has no finding, so what it did is only noted."""
    return Severity.INFO if actor.rating is None else actor.rating.severity
