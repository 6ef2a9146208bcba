"""Print the progress and the count of a check that runs tests again. Under xdist the controller prints them."""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from ..reports.text import counted, printable

FOUND, PASSED, INCONCLUSIVE, NO_CHOICE = "found", "passed", "inconclusive", "no choice"


def of_failure(text: str, is_reported: bool) -> tuple[str, str]:
    """Return what to tell of a test that was made to fail. A failure that a rule ignores is no finding."""
    return (FOUND, text) if is_reported else (PASSED, f"ignored: {text}")


class Progress:
    def __init__(self, config: pytest.Config, done: str = "explored", passed_over: str = "without a choice") -> None:
        """The count ends with `done` for the tests that were run again, and `passed_over` for those of NO_CHOICE."""
        self._config = config
        self._done, self._passed_over = done, passed_over
        self._on_report = f"threadguard_{done}"
        self._is_worker = hasattr(config, "workerinput")
        self._unsent: list[str] | None = None
        self._counts: Counter[str] = Counter()

    def tell(self, verdict: str, text: str) -> None:
        """Note the verdict on the test that is being torn down."""
        self._unsent = [verdict, printable(text)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unsent is not None and report.when == "teardown":
            setattr(report, self._on_report, self._unsent)
            self._unsent = None
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker or (told := getattr(report, self._on_report, None)) is None:
            return
        verdict, text = told
        self._counts[verdict] += 1
        reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and verdict != NO_CHOICE:
            reporter.ensure_newline()
            if self._config.get_terminal_writer().width_of_current_line:  # the dots of -q
                reporter.write_line("")
            number = self._counts.total() - self._counts[NO_CHOICE]
            reporter.write_line(f"threadguard [{number}] {printable(report.nodeid)}: {text}")

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, object, object]:
        result = yield
        counts = self._counts
        explored = f"{counted(counts[FOUND] + counts[PASSED], 'test')} {self._done} ({counts[FOUND]} with a finding)"
        rest = f"{counts[INCONCLUSIVE]} inconclusive, {counts[NO_CHOICE]} {self._passed_over}"
        terminalreporter.write_line(f"threadguard: {explored}, {rest}")
        return result
