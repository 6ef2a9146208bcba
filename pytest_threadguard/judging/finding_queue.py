"""Collect findings from any thread, until whoever reports takes them.

- An event of an owner that still lives is held until the owner ends, so that it fails the right test.
- What could not be checked is queued too, since silence would read as a pass.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ..introspection.stacks import Stacks
from ..model.findings import Finding, Link, Note, Unchecked
from ..model.masking import masked_line, masked_prose
from ..model.severity import Severity
from ..ownership.ownership import Ownership
from ..ownership.records import Description, Event, Record
from .rating import Rater

T = TypeVar("T")
FindHolders = Callable[[Finding, Record], tuple[tuple[Link, ...], str]]


class FindingQueue:
    def __init__(
        self, ownership: Ownership, rater: Rater, stacks: Stacks, find_holders: FindHolders | None = None
    ) -> None:
        self.on_resource: Callable[[Finding, Record], object] | None = None
        """This is told of each finding that is about a live resource."""
        self.on_urgent: Callable[[Finding], object] = lambda finding: None
        """This is told of each finding that cannot wait for the summary."""
        self._ownership = ownership
        self._rater = rater
        self._stacks = stacks
        self._find_holders = find_holders
        self._findings: list[Finding] = []
        self._unchecked: list[Unchecked] = []
        self.guard = ownership.recorder.guard

    def report(self, event: Event, description: Description) -> bool:
        """Rate something that happened, and queue it unless it is ignored. Return whether it was queued."""
        rating = self._rater.rate(event)
        if rating.severity is not Severity.OFF:
            finding = self._rater.finding(event, rating, description)
            lifetime = event.creation.owner.lifetime
            (lifetime.findings if lifetime.ended_at is None else self._findings).append(finding)
        return rating.severity is not Severity.OFF

    def add(self, finding: Finding, record: Record | None = None) -> None:
        """Queue a finding that is rated already. With its `record`, it can say what holds the resource."""
        if self.on_resource is not None and record is not None:
            self.on_resource(finding, record)
        if record is not None and record.is_urgent() and finding.severity >= Severity.WARN:
            self.on_urgent(finding)
        if self._find_holders is not None and record is not None:
            with self.guard("the search for referrers"):
                chain, why_not = self._find_holders(finding, record)
                notes = finding.notes if chain else (*finding.notes, Note("held by", (why_not,)))
                finding = replace(finding, held_by=chain, notes=notes)
        self._findings.append(finding)

    def cannot_check(self, reason: str, test: str | None = None) -> None:
        running = self._ownership.test
        self._unchecked.append(Unchecked(test or (running.name if running else None), reason))

    def crashed(self, reason: str) -> None:
        self._unchecked.append(Unchecked(None, reason, crash=True))

    @contextlib.contextmanager
    def only_crashes(self) -> Iterator[None]:
        """Drop the unchecked of a test's repeat, which only says again what its first run said. Crashes are kept."""
        start = len(self._unchecked)
        try:
            yield
        finally:
            self._unchecked[start:] = [each for each in self._unchecked[start:] if each.crash]

    def is_empty(self) -> bool:
        return not (self._findings or self._unchecked or self._ownership.recorder.crashes)

    def drain(self) -> tuple[list[Finding], list[Unchecked]]:
        for name, error, file, line in drain(self._ownership.recorder.crashes):
            self.crashed(f"{name} crashed with {masked_prose(error)} at {self._stacks.display_path(file)}:{line}")
        unchecked = [each._replace(reason=masked_line(each.reason)) for each in drain(self._unchecked)]
        return drain(self._findings), unchecked


def drain(items: list[T]) -> list[T]:
    """Empty the list and return what it had. Other threads may append meanwhile."""
    taken = items[:]
    del items[: len(taken)]
    return taken
