"""Tell a failing test which earlier leaks may have caused its failure."""

import pytest

from ..core.inventory import Inventory
from ..core.leak_checker import LeakChecker
from ..core.records import Record, State
from ..model.findings import Severity
from ..reports.text import printable
from ..runtime.stacks import Stacks

_EARLIER_LEAKS_SHOWN = 5


class Hints:
    def __init__(self, inventory: Inventory, checker: LeakChecker, stacks: Stacks) -> None:
        self._inventory = inventory
        self._checker = checker
        self._stacks = stacks

    def for_failure(self, item: pytest.Item, report: pytest.TestReport) -> tuple[str, str] | None:
        """The title and text of a section for the report, if there is something to say."""
        self._inventory.new_look()
        leaks = [each for each in self._inventory.records() if self._is_earlier_leak(each, item, report.when)]
        lines = [self._describe(each) for each in leaks[-_EARLIER_LEAKS_SHOWN:]]
        if len(leaks) > len(lines):
            lines.append(f"... and {len(leaks) - len(lines)} more")
        return ("threadguard: earlier leaks were still running", "\n".join(map(printable, lines))) if lines else None

    def _is_earlier_leak(self, record: Record, item: pytest.Item, when: str | None) -> bool:
        lifetime, rating = record.creation.owner.lifetime, record.creation.rating
        if lifetime.ended_at is None or (when == "teardown" and lifetime.test == item.nodeid):
            return False
        if rating.severity is Severity.OFF if rating else not self._checker.is_in_grace(record.creation.owner):
            return False
        return self._inventory.state_of(record) is not State.GONE and record.can_interfere()

    def _describe(self, record: Record) -> str:
        origin = self._stacks.origin(record.creation.stack)
        started = f", started at {origin.file}:{origin.line}" if origin else ""
        return f"{record.kind} '{record.name}' left by {record.creation.owner}{started}"
