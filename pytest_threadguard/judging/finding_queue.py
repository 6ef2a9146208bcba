"""Collect findings from any thread, until whoever reports takes them.

- An event of an owner that still lives is held until the owner ends, so that it fails the right test.
- What could not be checked is queued too, since silence would read as a pass.
- A crash in a detector or check never reaches the user's code. It costs that one look, and its `CrashGuard`
  reports the first as unchecked.
  An exception that a signal handler raises while our code happens to run is the test's, and passes.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import TypeVar

from ..introspection.stacks import Stacks
from ..model.findings import Finding, Link, Note, Unchecked
from ..model.masking import masked_line, masked_prose
from ..model.severity import Severity
from ..ownership.ownership import Ownership
from ..ownership.records import Description, Event, Record
from ..runtime import cpython
from ..runtime.names import describe_error
from .rating import Rater

T = TypeVar("T")
FindHolders = Callable[[Finding, Record], tuple[tuple[Link, ...], str]]

_MOST_CRASHES = 100
"""A detector that crashes this often is at fault itself, and would only slow the run."""


class CrashGuard:
    """`with guard:` keeps a fault in one detector from reaching the user's code or pytest."""

    def __init__(self, name: str, stacks: Stacks, report: Callable[[Unchecked], object]) -> None:
        self.broken = False
        """True once the detector is left out."""
        self._crashes = 0
        self._name = name
        self._stacks = stacks
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.caught(error)
        return True

    def caught(self, error: Exception) -> None:
        """For hot code, where `try` is cheaper than `with`."""
        if cpython.came_from_outside(error):
            raise error
        # Code that runs close to the recursion limit is no fault of the detector's.
        if self.broken or isinstance(error, RecursionError):
            return
        self._crashes += 1
        self.broken = self._crashes >= _MOST_CRASHES
        if self._crashes == 1:
            frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
            where = f"{self._stacks.display_path(frame.f_code.co_filename)}:{line}"
            self._report(
                Unchecked(
                    None, f"{self._name} crashed with {masked_prose(describe_error(error))} at {where}", crash=True
                )
            )


class FindingQueue:
    def __init__(
        self, ownership: Ownership, rater: Rater, stacks: Stacks, find_holders: FindHolders | None = None
    ) -> None:
        self.on_resource: Callable[[Finding, Record], object] | None = None
        """Told of each finding that is about a live resource."""
        self._ownership = ownership
        self._rater = rater
        self._stacks = stacks
        self._find_holders = find_holders
        self._findings: list[Finding] = []
        self._unchecked: list[Unchecked] = []
        self._guards: dict[str, CrashGuard] = {}

    def report(self, event: Event, description: Description) -> None:
        """Rate something that happened, and queue it unless it is ignored."""
        rating = self._rater.rate(event)
        if rating.severity is not Severity.OFF:
            finding = self._rater.finding(event, rating, description)
            lifetime = event.creation.owner.lifetime
            (lifetime.findings if lifetime.ended_at is None else self._findings).append(finding)

    def add(self, finding: Finding, record: Record | None = None) -> None:
        """Queue a finding that is rated already. With its `record`, it can say what holds the resource."""
        if self.on_resource is not None and record is not None:
            self.on_resource(finding, record)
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

    def guard(self, name: str, shown_as: str = "") -> CrashGuard:
        """The one guard of a kind, or of any other part that is named in full."""
        guard = self._guards.get(name)
        return guard or self._guards.setdefault(
            name, CrashGuard(shown_as or name, self._stacks, self._unchecked.append)
        )

    def retire(self, kind: str) -> None:
        """Silence whatever runs inside that kind's guard so far. The next to ask gets a new one."""
        if kind in self._guards:
            self._guards.pop(kind).broken = True

    @contextlib.contextmanager
    def only_crashes(self) -> Iterator[None]:
        """Around a repeat of a test, which would say again what the first run could not check."""
        start = len(self._unchecked)
        try:
            yield
        finally:
            self._unchecked[start:] = [each for each in self._unchecked[start:] if each.crash]

    def is_empty(self) -> bool:
        return not self._findings and not self._unchecked

    def drain(self) -> tuple[list[Finding], list[Unchecked]]:
        unchecked = [each._replace(reason=masked_line(each.reason)) for each in drain(self._unchecked)]
        return drain(self._findings), unchecked


def drain(items: list[T]) -> list[T]:
    """Other threads may append meanwhile."""
    taken = items[:]
    del items[: len(taken)]
    return taken
