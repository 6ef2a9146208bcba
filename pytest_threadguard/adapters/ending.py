"""The end of a run: the last verdicts, the reports, the exit status and the exit itself."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core import baseline, exit_rule, files
from ..core.baseline import Entry
from ..core.findings import Severity
from ..reports import github, json_report, summary
from ..reports.summary import PLAIN, RED, YELLOW, Line
from ..reports.text import counted, printable
from . import pytest_private
from .exemptions import Review

if TYPE_CHECKING:
    from .junit import JUnitEntries
    from .run import Run

_GREEN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def _junit_entries(config: pytest.Config) -> "JUnitEntries | None":
    if (writer := pytest_private.junit_writer(config)) is None:
        return None
    from .junit import JUnitEntries

    entries = JUnitEntries(writer)
    config.pluginmanager.register(entries, "threadguard-junit")
    return entries


class Ending:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._config = config = run.config
        self._results = run.results
        self._session: pytest.Session | None = None
        self._review = Review([], [], [])
        self._notices: list[Line] = []
        self._reason_for_failing = ""
        self._may_end_process = run.results.is_worker or pytest_private.is_command_line_run()
        # Read now, since tests may change the environment.
        self._is_on_github = run.settings.github and os.environ.get("GITHUB_ACTIONS", "").lower() == "true"
        self._workspace = os.environ.get("GITHUB_WORKSPACE")
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        self._junit = _junit_entries(config)
        config.add_cleanup(self._stop)

    # Innermost: after the last fixture's teardown, and before the summary or a worker's goodbye.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        try:
            return (yield)
        finally:
            try:
                self._run.engine.finish()
            finally:  # also after Ctrl-C during the last grace period
                self._report(session)

    def _report(self, session: pytest.Session) -> None:
        run, results = self._run, self._results
        results.take_from_engine()
        exit_notice = self._exit_notice()
        results.close({**run.exemptions.closing_word(), "exit": exit_notice, "usage_error": run.usage_error})
        if results.is_worker:
            return
        results.take_from_engine()  # a hook may have crashed on the last findings
        crashes = [each.reason for each in results.unchecked if each.crash]
        if not crashes:
            finished = session.exitstatus in (*_GREEN, pytest.ExitCode.TESTS_FAILED)
            finished = finished and not (session.shouldfail or session.shouldstop)
            self._review = run.exemptions.review(results.closing_words, results.findings, finished)
        for notice in dict.fromkeys(tuple(word["exit"]) for word in results.closing_words):
            self._notices += [(printable(line), PLAIN if number else YELLOW) for number, line in enumerate(notice)]
        for message in dict.fromkeys(filter(None, (word["usage_error"] for word in results.closing_words))):
            self._notices.append((printable(f"ERROR: {message}"), RED))
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        failing_crashes = crashes if run.policy.strictest is Severity.ERROR else []
        if results.errors:
            self._fail(session, counted(len(results.errors), "error"), pytest.ExitCode.TESTS_FAILED)
        elif failing_crashes:
            self._fail(session, "a crashed check", pytest.ExitCode.TESTS_FAILED)
        self._write_files(session)
        if self._junit is not None:
            self._junit.add_what_no_test_shows(results.errors, failing_crashes)

    def _fail(self, session: pytest.Session, reason: str, status: pytest.ExitCode) -> None:
        if session.exitstatus in _GREEN:
            session.exitstatus = status
            self._reason_for_failing = reason

    def _write_files(self, session: pytest.Session) -> None:
        settings, results = self._run.settings, self._results
        if settings.write_baseline and settings.baseline_path is not None:
            found = {Entry.of_finding(each) for each in results.findings if each.baselined and each.kind != "late-log"}
            entries = (settings.baseline - set(self._review.stale_entries)) | found
            if self._write(session, settings.baseline_path, baseline.render(entries)):
                added, removed = len(entries - settings.baseline), len(settings.baseline - entries)
                counts = f"{len(entries)} in all, {added} added, {removed} removed"
                self._notices.append((printable(f"baseline written to {settings.baseline_path}: {counts}"), PLAIN))
                self._review = Review([], self._review.stale_markers, self._review.unused_rules)
        if settings.json_path is not None:
            report = json_report.render(results.findings, results.unchecked, self._review.stale)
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
            self._fail(session, "a report that could not be written", pytest.ExitCode.USAGE_ERROR)
            return False
        return True

    def _exit_notice(self) -> list[str]:
        engine = self._run.engine
        # A library that keeps a thread for the process also stops it at exit.
        stuck = [each for each in exit_rule.blockers(engine) if not engine.assessor.is_by_design(each)]
        if not stuck:
            return []
        if not self._may_end_process:
            advice = "pytest runs inside another program, so threadguard leaves the process alone"
        elif self._run.settings.force_exit or all(map(exit_rule.failed_the_run, stuck)):
            advice = "threadguard will end the process"
        else:
            advice = "stop them, or end the process with --threadguard-force-exit"
        named = [f"  {each.kind} '{each.name}' of {engine.assessor.whose(each.birth.owner)}" for each in stuck]
        heading = f"these would keep the interpreter from exiting; {advice}:"
        return [heading, *summary.first_few(named, self._config.getoption("verbose", 0) > 0)]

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
        if self._review.stale_entries:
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

    def _stop(self) -> None:
        engine, force = self._run.engine, self._run.settings.force_exit
        may_end = self._may_end_process and self._session is not None
        stuck = exit_rule.blockers(engine) if may_end else []
        is_doomed = any(map(exit_rule.failed_the_run, stuck))
        if not is_doomed:
            engine.stop()  # otherwise the watchdog must still see a leak replace itself
        if self._session is not None and may_end and (force or is_doomed):
            exit_rule.Watchdog(engine, int(self._session.exitstatus), force).arm()
