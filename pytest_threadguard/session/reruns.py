"""Keep the explanation of a failure in the summary when a rerun passes, since the failure itself is then not shown."""

from typing import Any

from ..model.masking import masked_test_id
from ..reports.text import YELLOW, printable


class Reruns:
    """The explanation rides on the report that passed, so it also reaches the controller of pytest-xdist."""

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        passed = terminalreporter.stats.get("passed", ())
        flaky = [report for report in passed if hasattr(report, "threadguard_failed_before")]
        if flaky:
            terminalreporter.write_sep("=", "threadguard: flaky tests", **YELLOW)
        for report in flaky:
            test = printable(masked_test_id(report.nodeid))
            terminalreporter.write_line(f"{test} failed, and then passed when it was run again", **YELLOW)
            for line in report.threadguard_failed_before.splitlines():
                terminalreporter.write_line(f"  {line}")
