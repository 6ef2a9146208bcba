"""Print the progress and the summary of `--threadguard-explore`. Under xdist the controller prints them."""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from ...reports.text import counted, printable

FOUND, PASSED, INCONCLUSIVE, NO_CHOICE = "found", "passed", "inconclusive", "no choice"
_ON_REPORT = "threadguard_explored"


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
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
            setattr(report, _ON_REPORT, self._unsent)
            self._unsent = None
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker or (told := getattr(report, _ON_REPORT, None)) is None:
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
        explored = f"{counted(counts[FOUND] + counts[PASSED], 'test')} explored ({counts[FOUND]} with a finding)"
        rest = f"{counts[INCONCLUSIVE]} inconclusive, {counts[NO_CHOICE]} without a choice"
        terminalreporter.write_line(f"threadguard: {explored}, {rest}")
        return result
