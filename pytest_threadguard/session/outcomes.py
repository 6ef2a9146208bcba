"""Put findings into test reports."""

import os
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from ..judging.finding_queue import FindingQueue
from ..judging.inventory import Inventory
from ..model.findings import Finding
from ..model.severity import Severity
from ..ownership.records import Rating, Record
from ..reports.text import render
from ..runtime import pytest_private
from .hints import Hints
from .results import Results

if TYPE_CHECKING:
    from ..judging.snapshots import Leaks

_NAME = "the explanation of failures"


class Failing:
    """Fail a report so that other plugins see it fail, and none can take that back.

    Reporters read a report in wrappers of their own, so we edit it inside them all. But xfail is a wrapper too, so it
    is switched off for that one report. Outside them all, we fail the report again if a plugin has passed it meanwhile.
    """

    def __init__(
        self, config: pytest.Config, edit: Callable[[pytest.Item, pytest.CallInfo[None], pytest.TestReport], str]
    ) -> None:
        """`edit` may change the report. It returns the text of our failure, or nothing if we do not fail it."""
        self._config = config
        self._edit = edit
        self._failures: dict[int, str] = {}
        """The key is the id of the call whose report is being made."""
        self._runs_xfail = config.getoption("runxfail", False)

    def register(self, name: str) -> None:
        if not self._config.pluginmanager.has_plugin(name):
            self._config.pluginmanager.register(self, name)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_innermost(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if text := self._edit(item, call, report):
            self._failures[id(call)] = text
            self._config.option.runxfail = True
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_outermost(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        try:
            report = yield
        finally:
            if text := self._failures.pop(id(call), ""):
                self._config.option.runxfail = self._runs_xfail
        if text and not report.failed:
            replace_outcome(report, text)
        return report


class Outcomes:
    """Its hook is registered only once something has leaked, so clean runs do not pay for it."""

    def __init__(
        self, config: pytest.Config, queue: FindingQueue, inventory: Inventory, hints: Hints, results: Results
    ) -> None:
        self._results = results
        self._config = config
        self._queue = queue
        self._hints = hints
        self._registered = False
        self._teardown_failures: dict[pytest.Item, list[str]] = {}
        self._failed_by_us: pytest.TestReport | None = None
        self._raised: dict[int, Leaks] = {}
        self._inventory = inventory
        queue.on_urgent = self._print_now
        inventory.listen("leaked", self._on_leak, queue.guard(_NAME))

    def _print_now(self, finding: Finding) -> None:
        with self._queue.guard(_NAME):
            stderr = pytest_private.duplicate_stderr(self._config)
            os.write(stderr, f"\nthreadguard: {render([finding])}\n".encode(errors="backslashreplace"))
            os.close(stderr)

    def _on_leak(self, record: Record) -> None:
        self._hints.add(record)
        self._register()
        self._inventory.listen("sweep_between_tests", self._hints.test_begins, self._queue.guard(_NAME))

    def _register(self) -> None:
        if not self._registered:
            self._registered = True
            self._config.pluginmanager.register(self, "threadguard-outcomes")
            Failing(self._config, self._fail_teardown_report).register("threadguard-failing-teardowns")

    def after_test(self, item: pytest.Item) -> None:
        found = self._results.take_from_queue()
        errors = [each for each in found if each.severity is Severity.ERROR and each.test == item.nodeid]
        if errors:
            self.fail_teardown(item, render(errors))

    def fail_teardown(self, item: pytest.Item, text: str) -> None:
        self._register()
        self._teardown_failures.setdefault(item, []).append(text)

    def expect(self, findings: list[Finding], leaks: "Leaks") -> None:
        """If the LeakError with these `findings` fails the test, the leaks count as reported. It may be caught."""
        self._register()
        self._raised[id(findings)] = leaks

    def _fail_teardown_report(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> str:
        text = "\n".join(self._teardown_failures.pop(item, ())) if call.when == "teardown" else ""
        if text and report.failed:
            add_section(report, "threadguard", text)
        elif text:
            replace_outcome(report, text)
            self._failed_by_us = report
        return text

    # Outermost, so that xfail has had its say on whether there is a failure to explain.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and report is not self._failed_by_us:
            with self._queue.guard(_NAME):
                if call.excinfo is not None and self._raised:
                    self._count_as_reported(vars(call.excinfo.value).get("findings", ()))
                if hint := self._hints.for_failure(item, report):
                    add_section(report, *hint)
        if call.when == "teardown":
            self._raised.clear()
        return report

    def _count_as_reported(self, findings: Sequence[Finding]) -> None:
        for group, finding in self._raised.pop(id(findings), ()):
            if finding in findings and group.root.creation.rating is None:
                group.mark_rated(Rating(finding.severity))
                self._queue.add(finding, group.root)
                self._results.take_from_queue()  # now, or they would fail the teardown as well


class HangsInReports:
    """Its hook is registered only once something has hung."""

    def __init__(
        self,
        config: pytest.Config,
        interruption: type[BaseException],
        take: Callable[[pytest.Item, str], tuple[Sequence[Finding], bool]],
    ) -> None:
        """`take` gives the hangs of a phase, and whether they fail even a test that caught the interruption."""
        self._interruption = interruption
        self._take = take
        self._failing = Failing(config, self._edit)

    def register(self) -> None:
        self._failing.register("threadguard-hangs-in-reports")

    def _edit(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> str:
        findings, fails = self._take(item, call.when)
        has_own_failure = report.failed and not (call.excinfo is not None and self._is_only_ours(call.excinfo.value))
        if fails and not has_own_failure:
            replace_outcome(report, render(findings))
        elif findings and report.failed:
            add_section(report, "threadguard", render(findings))
        return render(findings) if fails else ""

    def _is_only_ours(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self._is_only_ours, error.exceptions))
        return isinstance(error, self._interruption | pytest.xfail.Exception)  # as unittest's expectedFailure makes it


def replace_outcome(report: pytest.TestReport, text: str) -> None:
    report.outcome = "failed"
    report.longrepr = text
    vars(report).pop("wasxfail", None)


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Make it part of the failure itself, so that it shows in JUnit XML and with --show-capture=no."""
    add = getattr(report.longrepr, "addsection", None)
    if add is not None:
        add(title, text)
    elif isinstance(report.longrepr, str):
        report.longrepr += f"\n\n{title}\n{text}"
    else:
        report.sections.append((title, text))
