"""Hand a run's results to each report: the terminal, files, JUnit XML and GitHub.

Each format is imported only by a run that needs it.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..model.findings import Finding, Unchecked
from ..model.masking import masked_test_id
from ..model.parsing import BadValue
from ..model.severity import Severity
from ..reports.text import PLAIN, RED, YELLOW, Line, counted, printable, render
from ..runtime import files, pytest_private
from ..settings.settings import Settings
from .results import Results
from .stale import Review

if TYPE_CHECKING:
    from ..model.report import Report
    from .baseline_review import Comparison
    from .junit import JUnitEntries

GREEN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def _junit_entries(config: pytest.Config) -> "JUnitEntries | None":
    if (writer := pytest_private.junit_writer(config)) is None:
        return None
    from .junit import JUnitEntries

    entries = JUnitEntries(writer)
    config.pluginmanager.register(entries, "threadguard-junit")
    return entries


def _report_files(settings: Settings) -> "Iterator[tuple[Path, Callable[[Report], str]]]":
    if settings.json_path is not None:
        from ..reports import json_report

        yield settings.json_path, json_report.render
    if settings.html_path is not None:
        from ..reports import html_report

        yield settings.html_path, html_report.render


class Reporting:
    def __init__(self, config: pytest.Config, settings: Settings, results: Results) -> None:
        self._config = config
        self._settings = settings
        self._results = results
        self._review = Review()
        self._notices: list[Line] = []
        self.reason_for_failing = ""
        """This is set if the run would be green without us."""
        self._is_complete = False
        self._is_on_github, self._workspace, self._step_summary = settings.github
        self._junit = _junit_entries(config)
        self._files = list(_report_files(settings))
        self._has_summarized = False

    def notice(self, text: str, markup: Mapping[str, bool] = PLAIN) -> None:
        """Add a line for the end of the summary."""
        self._notices.append((printable(text), markup))

    def fail(
        self, session: pytest.Session, reason: str, status: pytest.ExitCode = pytest.ExitCode.TESTS_FAILED
    ) -> None:
        if session.exitstatus in GREEN:
            session.exitstatus = status
            self.reason_for_failing = reason

    def write(self, session: pytest.Session, review: Review, failing_crashes: Sequence[str], complete: bool) -> None:
        """Write every report, once, at the end. `complete` is false for a run that was cut short."""
        self._review, self._is_complete = review, complete
        if self._settings.write_baseline and self._settings.baseline_path and review.baseline:
            self._write_baseline(session, self._settings.baseline_path, review.baseline)
        failing_stale = self._review.stale if self._settings.fail_stale else []
        if failing_stale:
            self.fail(session, counted(len(failing_stale), "stale exemption"))
        for path, to_text in self._files:
            self._write(session, path, to_text(self._report(complete)))
        if self._settings.graphs_path is not None:
            self._write_graphs(self._settings.graphs_path)
        if self._is_on_github and self._step_summary and self._results.findings:
            self._append_job_summary(self._step_summary)
        if self._junit is not None:
            self._junit.add_what_no_test_shows(self._results.errors, failing_crashes, failing_stale)

    def write_so_far(self, complete: bool = False) -> None:
        """Replace the report files, marked as incomplete, in case the run never ends. Any thread, any moment."""
        for path, to_text in self._files:
            with contextlib.suppress(OSError):  # the last writing reports it
                if not files.is_stream(path):
                    files.write_whole(path, to_text(self._report(complete)))

    def add_after_summary(
        self, findings: Sequence[Finding], unchecked: Sequence[Unchecked], notices: Sequence[Line]
    ) -> None:
        """Report what could be judged only after pytest_unconfigure. A worker can no longer send it, so only prints."""
        from ..reports.summary import unchecked_lines

        if not self._results.is_worker:
            self.write_so_far(self._is_complete and not unchecked)
        text = render(each for each in findings if each.severity > Severity.INFO)
        lines = [*((line, PLAIN) for line in text.splitlines()), *unchecked_lines(unchecked, verbose=False)]
        lines += [(printable(line), markup) for line, markup in notices]
        if lines:
            self._print([("threadguard, after pytest's end:", YELLOW), *lines])

    def _print(self, lines: Iterable[Line]) -> None:
        reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        for text, markup in lines:
            if reporter is None or self._results.is_worker:  # a worker's standard output goes nowhere
                print(text, file=sys.stderr, flush=True)
            else:
                reporter.write_line(text, **markup)

    def _report(self, complete: bool = True) -> "Report":
        from ..model.report import Report, SettingsFile

        results, ini = self._results, self._config.inipath
        settings = SettingsFile(ini.name if ini else "", self._settings.rules_in_file)
        report = Report(results.findings[:], results.unchecked[:], self._review.stale, complete, settings=settings)
        if results.timeline is None:
            return report
        in_use = self._review.baseline.in_use_without_finding if self._review.baseline else ()
        timeline, checked = results.timeline.of_all(results.process_summaries)
        return report._replace(timeline=timeline, checked=checked._replace(entries_in_use=in_use))

    def _write_baseline(self, session: pytest.Session, path: Path, comparison: "Comparison") -> None:
        from ..baseline.updating import update_baseline

        try:
            self.notice(update_baseline(path, lambda before: comparison.update))
            self._review = self._review._replace(baseline=comparison._replace(stale=[], followed={}))
        except BadValue as error:
            self.notice(str(error), RED)
            self.fail(session, "a baseline that could not be written", pytest.ExitCode.USAGE_ERROR)

    def _append_job_summary(self, path: str) -> None:
        from ..reports.github import job_summary

        try:
            if table := job_summary(self._results.findings):
                with open(path, "a", encoding="utf-8") as file:
                    file.write(table)
        except OSError as error:
            self.notice(f"cannot append to GITHUB_STEP_SUMMARY: {error}", YELLOW)

    def _write_graphs(self, folder: Path) -> None:
        from ..reports.graphs import write_graphs

        try:
            for line in write_graphs(self._results.findings, folder):
                self.notice(line)
        except OSError as error:
            self.notice(f"cannot write the graphs: {error}", YELLOW)

    def _write(self, session: pytest.Session, path: Path, text: str) -> None:
        try:
            files.write_whole(path, text)
        except OSError as error:
            self.notice(f"cannot write {path}: {error.strerror}", RED)
            self.fail(session, "a report that could not be written", pytest.ExitCode.USAGE_ERROR)

    # Outermost, to be around pytest's own list of errors.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_errors(self, terminalreporter: Any) -> Generator[None, object, object]:
        if not self._results.errors:
            return (yield)
        from .terminal import brief_errors

        with brief_errors(terminalreporter, self._results.errors):
            return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        self._has_summarized = True
        results, verbose = self._results, self._config.getoption("verbose", 0) > 0
        remarks = [(printable(remark), PLAIN) for remark in results.remarks if verbose]
        if not (results.findings or results.unchecked or remarks or self._notices or any(self._review)):
            return
        from .terminal import next_step, review_lines, write_summary

        notices = [*review_lines(self._review, verbose), *remarks, *self._notices]
        notices += next_step(self._settings, results.findings, self._config.inipath)
        has_failed = bool(results.errors or self.reason_for_failing)
        write_summary(terminalreporter, self._report(), notices, verbose, has_failed)
        if self._is_on_github:
            from ..reports.github import annotations

            for command in annotations(results.findings, self._in_workspace):
                terminalreporter.write_line(command)

    def _in_workspace(self, file: str) -> str:
        path = Path(os.path.normpath(self._config.rootpath / file))
        if self._workspace and path.is_relative_to(self._workspace):
            return path.relative_to(self._workspace).as_posix()
        return file

    def explain_failure(self) -> None:
        """See that a run that we fail says why, whatever became of pytest's summary."""
        if self._results.is_worker:
            return
        reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        is_red = self._results.errors or self.reason_for_failing or any(mark is RED for _, mark in self._notices)
        if is_red and not self._has_summarized:
            if reporter is None:  # another plugin has taken its place
                from ..reports import summary

                self._print(summary.lines(self._report(), self._config.getoption("verbose", 0) > 0, self._notices))
            else:
                self.pytest_terminal_summary(reporter)  # before pytest 9.2, --no-summary drops plugins' sections too
        if self.reason_for_failing:
            last_line = printable(f"threadguard failed this run: {self.reason_for_failing}")
            if reporter is None:
                self._print([(last_line, RED)])
            else:
                reporter.write_sep("=", last_line, **RED)


class Reruns:
    """Keep the explanation of a failure in the summary when a rerun passes, since the failure is then not shown.

    The explanation rides on the report that passed, so it also reaches the controller of pytest-xdist.
    """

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
