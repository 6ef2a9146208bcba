"""Report, from another thread, a run that will never reach its end."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import pytest

from ..judging.leak_checker import LeakChecker
from ..model.findings import Finding
from ..model.severity import Severity
from ..reports.text import render
from ..runtime import pytest_private
from ..session.results import Results
from .forced_exit import flush_streams
from .session_end import SessionEnd


class EarlyEnd:
    def __init__(self, config: pytest.Config, results: Results, checker: LeakChecker, session_end: SessionEnd) -> None:
        self._config = config
        self._results = results
        self._checker = checker
        self._session_end = session_end
        self._junit = pytest_private.junit_writer(config)
        self.stderr = pytest_private.duplicate_stderr(config)
        """This is the real one, whatever is being captured."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.stderr)

    def report(self, item: pytest.Item | None, phase: str, findings: Sequence[Finding], reason: str) -> None:
        """Do what the end of the session would, except tear down fixtures."""
        pytest_private.stop_capturing(self._config)
        self._checker.look_again()
        self._results.take_from_queue()
        if self._results.is_worker:
            self._print(findings if item is None else ())
            if item is not None:
                # The findings ride on a report that counts for nothing. xdist then fails the test itself.
                _log(item, "setup", None)
            return
        if item is not None:
            _log(item, phase, render(findings) or f"{reason} ended the run during this test")
        if self._junit is not None:
            self._junit.pytest_sessionfinish()
        self._session_end.report_cut_short(reason)

    def report_at_exit(self, findings: Sequence[Finding]) -> int:
        """Report a hang after the summary has been printed, and return the status to exit with."""
        self._print(findings)
        errors = [each for each in findings if each.severity is Severity.ERROR]
        if self._junit is not None:
            from ..session.junit import JUnitEntries

            JUnitEntries(self._junit).add_what_no_test_shows(errors, [], [])
        return self._session_end.amend(has_failed=bool(errors))

    def print_in_worker(self, findings: Sequence[Finding]) -> None:
        self._print(findings if self._results.is_worker else ())

    def _print(self, findings: Sequence[Finding]) -> None:
        flush_streams()
        if findings:
            os.write(self.stderr, f"\nthreadguard: {render(findings)}\n".encode(errors="backslashreplace"))


def _log(item: pytest.Item, phase: Any, failure: str | None) -> None:
    outcome: Any = "failed" if failure else "passed"
    report = pytest.TestReport(item.nodeid, item.location, {}, outcome, failure, phase or "call")
    item.ihook.pytest_runtest_logreport(report=report)
