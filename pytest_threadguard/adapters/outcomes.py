"""Put findings into test reports."""

from collections.abc import Generator, Sequence

import pytest

from ..core.engine import Engine
from ..core.findings import Finding, Severity
from ..core.judge import Suspect
from ..core.owners import Verdict
from ..core.snapshots import LeakError
from ..core.tracking import State, Tracked
from ..reports.text import printable
from .results import Results

_EARLIER_LEAKS_SHOWN = 5


class Outcomes:
    """Its hook is registered only once something has leaked, so clean runs do not pay for it."""

    def __init__(self, config: pytest.Config, engine: Engine, results: Results) -> None:
        self._results = results
        self._config = config
        self._engine = engine
        self._registered = False
        self._teardown_failures: dict[pytest.Item, list[str]] = {}
        self._raised: dict[int, Sequence[tuple[Suspect, Finding]]] = {}

    def register(self) -> None:
        if not self._registered:
            self._registered = True
            self._config.pluginmanager.register(self, "threadguard-outcomes")

    def fail_teardown(self, item: pytest.Item, text: str) -> None:
        self.register()
        self._teardown_failures.setdefault(item, []).append(text)

    def expect(self, error: LeakError, leaks: Sequence[tuple[Suspect, Finding]]) -> None:
        """If `error` fails the test, these leaks count as reported. If it is caught, they are judged as usual."""
        self.register()
        self._raised[id(error.findings)] = leaks

    # Outermost, so that xfail has had its say and cannot swallow ours.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            with self._engine.shield("the explanation of failures"):
                if call.excinfo is not None and isinstance(call.excinfo.value, LeakError):
                    self._count_as_reported(call.excinfo.value)
                self._name_earlier_leaks(item, report)
        if call.when == "teardown":
            self._raised.clear()
            if failures := self._teardown_failures.pop(item, None):
                _fail(report, "\n".join(failures))
        return report

    def _count_as_reported(self, error: LeakError) -> None:
        for suspect, finding in self._raised.pop(id(error.findings), ()):
            if finding in error.findings and suspect.root.birth.verdict is None:
                suspect.pronounce(Verdict(finding.severity))
                self._engine.emit(finding, suspect.root)
                self._results.take_from_engine()  # now, or they would fail the teardown as well

    def _name_earlier_leaks(self, item: pytest.Item, report: pytest.TestReport) -> None:
        engine = self._engine
        engine.looks += 1
        leaks = [each for each in engine.everything_tracked() if self._is_earlier_leak(each, item, report.when)]
        lines = [self._describe(each) for each in leaks[-_EARLIER_LEAKS_SHOWN:]]
        if len(leaks) > len(lines):
            lines.append(f"... and {len(leaks) - len(lines)} more")
        if lines:
            title, text = "threadguard: earlier leaks were still running", "\n".join(map(printable, lines))
            _add_section(report, title, text)

    def _is_earlier_leak(self, tracked: Tracked, item: pytest.Item, when: str | None) -> bool:
        lifetime, verdict = tracked.birth.owner.lifetime, tracked.birth.verdict
        if lifetime.ended_at is None or (when == "teardown" and lifetime.test == item.nodeid):
            return False
        if verdict.severity is Severity.OFF if verdict else lifetime not in self._engine.judge.deferred:
            return False
        return self._engine.state_of(tracked) is not State.GONE and tracked.can_interfere()

    def _describe(self, tracked: Tracked) -> str:
        origin = self._engine.sites.origin(tracked.birth.stack)
        started = f", started at {origin.file}:{origin.line}" if origin else ""
        return f"{tracked.kind} '{tracked.name}' left by {self._engine.assessor.whose(tracked.birth.owner)}{started}"


def _fail(report: pytest.TestReport, text: str) -> None:
    if report.failed:
        _add_section(report, "threadguard", text)
        return
    report.outcome = "failed"
    report.longrepr = text
    vars(report).pop("wasxfail", None)


def _add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Part of the failure itself, so that it shows in JUnit XML and with --show-capture=no."""
    add = getattr(report.longrepr, "addsection", None)
    if add is not None:
        add(title, text)
    elif isinstance(report.longrepr, str):
        report.longrepr += f"\n\n{title}\n{text}"
    else:
        report.sections.append((title, text))
