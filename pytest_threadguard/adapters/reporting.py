"""Hand a run's results to each report: the terminal, files, JUnit XML and GitHub."""

import contextlib
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..model.findings import Severity
from ..model.parsing import BadValue
from ..reports import github, json_report, summary
from ..reports.summary import PLAIN, RED, YELLOW, Line
from ..reports.text import counted, printable
from ..runtime import files
from . import pytest_private
from .results import Results
from .settings import Settings
from .stale import Review

if TYPE_CHECKING:
    from .junit import JUnitEntries

GREEN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def _junit_entries(config: pytest.Config) -> "JUnitEntries | None":
    if (writer := pytest_private.junit_writer(config)) is None:
        return None
    from .junit import JUnitEntries

    entries = JUnitEntries(writer)
    config.pluginmanager.register(entries, "threadguard-junit")
    return entries


class Reporting:
    def __init__(self, config: pytest.Config, settings: Settings, results: Results) -> None:
        self._config = config
        self._settings = settings
        self._results = results
        self._review = Review()
        self._notices: list[Line] = []
        self._reason_for_failing = ""
        # Read now, since tests may change the environment.
        self._is_on_github = settings.github and os.environ.get("GITHUB_ACTIONS", "").lower() == "true"
        self._workspace = os.environ.get("GITHUB_WORKSPACE")
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        self._junit = _junit_entries(config)

    def pytest_report_header(self) -> str:
        policy = self._settings.policy
        parts = [policy.level.value, *(f"{kind}={level}" for kind, level in policy.kind_levels.items())]
        parts.append(f"grace {policy.grace:g} s")
        if self._settings.baseline_path is not None:
            parts.append(f"{counted(len(self._settings.baseline), 'known finding')}")
        return f"threadguard: {', '.join(parts)}"

    def notice(self, text: str, markup: Mapping[str, bool] = PLAIN) -> None:
        """A line for the end of the summary."""
        self._notices.append((printable(text), markup))

    def fail(
        self, session: pytest.Session, reason: str, status: pytest.ExitCode = pytest.ExitCode.TESTS_FAILED
    ) -> None:
        if session.exitstatus in GREEN:
            session.exitstatus = status
            self._reason_for_failing = reason

    def write(self, session: pytest.Session, review: Review, failing_crashes: Sequence[str], complete: bool) -> None:
        """Once, at the end. `complete` is false for a run that was cut short."""
        self._review = review
        self._write_files(session, complete)
        if self._junit is not None:
            self._junit.add_what_no_test_shows(self._results.errors, failing_crashes)

    def write_so_far(self) -> None:
        """Replace the report files, marked as incomplete, in case the run never ends. Any thread, any moment."""
        results, path = self._results, self._settings.json_path
        with contextlib.suppress(OSError):  # the last writing reports it
            if path is not None and not files.is_stream(path):
                files.write_whole(path, json_report.render(results.findings, results.unchecked, [], complete=False))

    def _write_files(self, session: pytest.Session, complete: bool) -> None:
        settings, results = self._settings, self._results
        if settings.write_baseline and settings.baseline_path is not None and self._review.baseline:
            from ..reports.baseline_file import update_baseline

            try:
                self.notice(update_baseline(settings.baseline_path, self._review.baseline.update))
                self._review = self._review._replace(baseline=None)
            except BadValue as error:
                self.notice(str(error), RED)
                self.fail(session, "a baseline that could not be written", pytest.ExitCode.USAGE_ERROR)
        if settings.json_path is not None:
            report = json_report.render(results.findings, results.unchecked, self._review.stale, complete)
            self._write(session, settings.json_path, report)
        if settings.graphs_path is not None:
            self._write_graphs(settings.graphs_path)
        if self._is_on_github and self._step_summary and (table := github.job_summary(results.findings)):
            try:
                with open(self._step_summary, "a", encoding="utf-8") as file:
                    file.write(table)
            except OSError as error:
                self._notices.append((printable(f"cannot append to GITHUB_STEP_SUMMARY: {error}"), YELLOW))

    def _write_graphs(self, folder: Path) -> None:
        from ..reports.graphs import write_graphs

        try:
            self._notices += [(printable(line), PLAIN) for line in write_graphs(self._results.findings, folder)]
        except OSError as error:
            self._notices.append((printable(f"cannot write the graphs: {error}"), YELLOW))

    def _write(self, session: pytest.Session, path: Path, text: str) -> bool:
        try:
            files.write_whole(path, text)
        except OSError as error:
            self._notices.append((printable(f"cannot write {path}: {error.strerror}"), RED))
            self.fail(session, "a report that could not be written", pytest.ExitCode.USAGE_ERROR)
            return False
        return True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = list(self._summary_lines(self._config.getoption("verbose", 0) > 0))
        if lines:
            markup = RED if self._results.errors or self._reason_for_failing else {}
            is_warning = any(finding.severity is Severity.WARN for finding in self._results.findings)
            terminalreporter.write_sep("=", "threadguard", **(markup or (YELLOW if is_warning else {})))
        for text, line_markup in lines:
            terminalreporter.write_line(text, **line_markup)
        if self._is_on_github:
            for command in github.annotations(self._results.findings, self._in_workspace):
                terminalreporter.write_line(command)

    def _summary_lines(self, verbose: bool) -> Iterator[Line]:
        yield from summary.finding_lines(self._results.findings, verbose)
        yield from summary.unchecked_lines(self._results.unchecked, verbose)
        stale = [f"stale: {each}" for each in self._review.stale]
        yield from ((printable(line), YELLOW) for line in summary.first_few(stale, verbose))
        if self._review.baseline and self._review.baseline.stale:
            yield "drop the stale entries with --threadguard-write-baseline", PLAIN
        if verbose:
            yield from ((printable(remark), PLAIN) for remark in self._results.remarks)
            yield from (
                (printable(f"ignore rule matched nothing: {rule}"), PLAIN) for rule in self._review.unused_rules
            )
        yield from self._notices
        yield from summary.tally(self._results.findings, verbose)

    def _in_workspace(self, file: str) -> str:
        path = Path(os.path.normpath(self._config.rootpath / file))
        if self._workspace and path.is_relative_to(self._workspace):
            return path.relative_to(self._workspace).as_posix()
        return file

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_last_line(self) -> Generator[None, object, object]:
        """pytest's own last line counts only tests, so it reads all green when no test failed."""
        result = yield
        reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if self._reason_for_failing and reporter is not None:
            reporter.write_sep("=", f"threadguard failed this run: {self._reason_for_failing}", **RED)
        return result
