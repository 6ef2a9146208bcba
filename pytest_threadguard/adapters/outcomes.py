"""Put findings into test reports."""

from collections.abc import Generator, Sequence

import pytest

from ..core.finding_queue import FindingQueue
from ..core.grace import LeakGroup
from ..core.inventory import Inventory
from ..core.records import Rating, Record
from ..model.findings import Finding
from ..model.severity import Severity
from ..reports.text import render
from .hints import Hints
from .results import Results

_NAME = "the explanation of failures"


class Outcomes:
    """Its hook is registered only once something has leaked, so clean runs do not pay for it."""

    def __init__(
        self,
        config: pytest.Config,
        queue: FindingQueue,
        inventory: Inventory,
        hints: Hints,
        results: Results,
    ) -> None:
        self._results = results
        self._config = config
        self._queue = queue
        self._hints = hints
        self._registered = False
        self._teardown_failures: dict[pytest.Item, list[str]] = {}
        self._raised: dict[int, Sequence[tuple[LeakGroup, Finding]]] = {}
        self._inventory = inventory
        inventory.listen("leaked", self._on_leak, queue.guard(_NAME))

    def _on_leak(self, record: Record) -> None:
        self._hints.add(record)
        self._register()
        self._inventory.listen("sweep_between_tests", self._hints.test_begins, self._queue.guard(_NAME))

    def _register(self) -> None:
        if not self._registered:
            self._registered = True
            self._config.pluginmanager.register(self, "threadguard-outcomes")

    def after_test(self, item: pytest.Item) -> None:
        found = self._results.take_from_queue()
        errors = [each for each in found if each.severity is Severity.ERROR and each.test == item.nodeid]
        if errors:
            self.fail_teardown(item, render(errors))

    def fail_teardown(self, item: pytest.Item, text: str) -> None:
        self._register()
        self._teardown_failures.setdefault(item, []).append(text)

    def expect(self, findings: list[Finding], leaks: Sequence[tuple[LeakGroup, Finding]]) -> None:
        """If the LeakError with these `findings` fails the test, the leaks count as reported. It may be caught."""
        self._register()
        self._raised[id(findings)] = leaks

    # Outermost, so that xfail has had its say and cannot swallow ours.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            with self._queue.guard(_NAME):
                if call.excinfo is not None and self._raised:
                    self._count_as_reported(vars(call.excinfo.value).get("findings", ()))
                if hint := self._hints.for_failure(item, report):
                    add_section(report, *hint)
        if call.when == "teardown":
            self._raised.clear()
            if failures := self._teardown_failures.pop(item, None):
                _fail(report, "\n".join(failures))
        return report

    def _count_as_reported(self, findings: Sequence[Finding]) -> None:
        for group, finding in self._raised.pop(id(findings), ()):
            if finding in findings and group.root.creation.rating is None:
                group.mark_rated(Rating(finding.severity))
                self._queue.add(finding, group.root)
                self._results.take_from_queue()  # now, or they would fail the teardown as well


def _fail(report: pytest.TestReport, text: str) -> None:
    if report.failed:
        add_section(report, "threadguard", text)
        return
    report.outcome = "failed"
    report.longrepr = text
    vars(report).pop("wasxfail", None)


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Part of the failure itself, so that it shows in JUnit XML and with --show-capture=no."""
    add = getattr(report.longrepr, "addsection", None)
    if add is not None:
        add(title, text)
    elif isinstance(report.longrepr, str):
        report.longrepr += f"\n\n{title}\n{text}"
    else:
        report.sections.append((title, text))
