"""Keep a CI page from being all green when we fail the run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from ..model.findings import Finding
from ..reports.text import by_cause, headline, printable, render


class JUnitEntries:
    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._failures: dict[str | None, str] = defaultdict(str)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failures[report.nodeid] += report.longreprtext

    def add_what_no_test_shows(self, errors: Sequence[Finding], crashes: Sequence[str], stale: Sequence[str]) -> None:
        by_owner = defaultdict(list)
        for finding in errors:
            by_owner[finding.test, finding.test or str(finding.owner)].append(finding)
        entries = [("crash", printable(crash)) for crash in crashes]
        entries += [("stale", "\n".join(printable(f"stale: {each}") for each in stale))] if stale else []
        for (test, owner), findings in by_owner.items():
            for group in by_cause(findings):
                if headline(group[0]) not in self._failures[test]:
                    entries.append((f"{group[0].kind} of {owner}", render(group)))
        for number, (title, text) in enumerate(entries, 1):
            self._add(f"threadguard::threadguard-{number}[{printable(title)}]", text)
        if entries:
            self._writer.pytest_sessionfinish()  # it has written the file once already

    def _add(self, nodeid: str, text: str) -> None:
        """Only the XML writer is told: for --lf, -x and the counts this is no test."""
        phases: tuple[tuple[Literal["call", "teardown"], Literal["failed", "passed"], str | None], ...]
        phases = (("call", "failed", text), ("teardown", "passed", None))
        for when, outcome, longrepr in phases:
            report = pytest.TestReport(nodeid, ("threadguard", None, nodeid), {}, outcome, longrepr, when)
            self._writer.pytest_runtest_logreport(report)
