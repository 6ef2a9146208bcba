"""The end of a run: the last ratings, the exit status and the exit itself."""

import contextlib
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import pytest

from ..judging.leak_checker import LeakChecker
from ..model.findings import Unchecked
from ..model.severity import Severity
from ..ownership.records import Rating, Record
from ..recorder.owners import Owner
from ..reports.text import PLAIN, RED, YELLOW, Line, counted
from ..runtime import pytest_private
from ..session.loader import Loader
from ..session.reporting import GREEN, Reporting
from ..session.results import Results
from ..session.stale import StaleExemptions
from ..settings.markers import Policies
from ..settings.settings import Settings
from . import forced_exit
from .forced_exit import Ending, failed_the_run
from .interrupts import Interrupts, ReportsSoFar

_POSTPONED = Rating(Severity.OFF)
"""Keeps a record, and keeps it out of the last wait."""


class Closing(NamedTuple):
    """These are what the end of a run calls on."""

    settings: Settings
    policies: Policies
    loader: Loader
    checker: LeakChecker
    results: Results
    stale: StaleExemptions
    reporting: Reporting


class SessionEnd:
    def __init__(self, config: pytest.Config, parts: Closing, began: float, command_line: FrameType | None) -> None:
        self._config = config
        self._settings, self._policies, loader, self._checker, self._results, self._stale, self._reporting = parts
        ownership, _, self._inventory, self._rater, _ = loader.parts
        self._recorder = ownership.recorder
        settings, results = parts.settings, parts.results
        self.session: pytest.Session | None = None
        self._began = began
        self._command_line = command_line
        seconds = forced_exit.SECONDS_TO_FINISH_IN_A_WORKER if results.is_worker else forced_exit.SECONDS_TO_FINISH
        self.ending = Ending(
            self._inventory, results.is_worker or self._command_line is not None, seconds, self._status
        )
        self.ending.forces_any = settings.force_exit
        self._postponed: list[Record] = []
        self.has_reported = self._is_ending = self._has_late_error = False
        self.before_exit: list[Callable[[float | None], None]] = []
        """Each is told how long our own forced exit may take, or None if the process is not ours to end."""
        self.interrupts = Interrupts(config, parts.policies, loader, results)
        config.pluginmanager.register(self.interrupts, "threadguard-interrupts")
        self._so_far = None
        if (settings.json_path or settings.html_path) and not results.is_worker:
            self._so_far = ReportsSoFar(parts.reporting.write_so_far)
            config.pluginmanager.register(self._so_far, "threadguard-reports-so-far")

    def foresee_failure(self, session: pytest.Session) -> None:
        """Fail the run now if we know that we will, since reporters are given the status before our last word."""
        if not session.testsfailed and not self._results.is_worker and (reason := self._foreseen_failure()):
            session.testsfailed += 1  # as pytest-cov does; pytest takes its status from this
            self._reporting.reason_for_failing = reason

    def _foreseen_failure(self) -> str:
        results, settings = self._results, self._settings
        # There may be more of a known leak than the baseline allows, which shows only once they are all counted.
        is_strict = self._policies.base.strictest is Severity.ERROR
        counts_known_leaks = is_strict and bool(settings.baseline) and not settings.write_baseline
        if counts_known_leaks:
            self._checker.end_grace()
        results.take_from_queue()
        findings = results.findings
        if counts_known_leaks and any(each.baselined for each in findings):
            summaries = [*results.process_summaries, self._stale.process_summary()]
            comparison = self._stale.review(summaries, findings, finished=False, has_crashed=False).baseline
            findings = comparison.findings if comparison else findings
        return self._reason_for_failing(sum(each.severity is Severity.ERROR for each in findings))

    def _reason_for_failing(self, errors: int) -> str:
        if errors:
            return counted(errors, "error")
        return "a crashed check" if self._failing_crashes() else ""

    def _failing_crashes(self) -> list[str]:
        is_strict = self._policies.base.strictest is Severity.ERROR
        return [each.reason for each in self._results.unchecked if each.crash and is_strict]

    def finish(self, session: pytest.Session, was_cut_short: bool) -> None:
        self.session = session
        self.interrupts.was_cut_short |= was_cut_short
        try:
            self._postpone_the_sessions_blockers()
            self._wait_unless_interrupted(session, self._checker.finish)
        finally:
            self._report(session)

    def _wait_unless_interrupted(self, session: pytest.Session, wait: Callable[[], None]) -> None:
        """Ctrl-C ends only our wait, so that the summary is still printed."""
        try:
            wait()
        except KeyboardInterrupt:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
            self.interrupts.was_cut_short = True
            self._take_postponed()
            unjudged = (each.creation.owner for each in self._inventory.records() if each.creation.rating is None)
            for test in dict.fromkeys(owner.lifetime.test for owner in unjudged) or [None]:
                self._results.unchecked.append(Unchecked(test, "Ctrl-C came before its leftovers were judged"))

    def _postpone_the_sessions_blockers(self) -> None:
        """They get a warning only because they would hang the exit, and their plugin may stop them at unconfigure."""
        if self._settings.write_baseline:
            return  # the file is written before then
        for record in filter(_is_the_sessions, self._inventory.exit_blockers()):
            if record.creation.rating is None and self._rater.rate(record).severity is Severity.WARN:
                record.creation.rating = _POSTPONED
                self._postponed.append(record)

    def _judge_after_unconfigure(self, session: pytest.Session) -> None:
        results = self._results
        findings_before, unchecked_before = len(results.findings), len(results.unchecked)
        if postponed := self._take_postponed():
            self._wait_unless_interrupted(session, lambda: self._judge_again(postponed[0].creation.owner))
            results.take_from_queue()
        findings, unchecked = results.findings[findings_before:], results.unchecked[unchecked_before:]
        if any(each.severity is Severity.ERROR for each in findings):
            self._reporting.fail(session, counted(len(results.errors), "error"))
        stuck = self._exit_blockers()
        notice = self._exit_notice(stuck) if any(map(_is_the_sessions, stuck)) else []
        if findings or unchecked or notice:
            self._reporting.add_after_summary(findings, unchecked, _as_notice(notice))

    def _take_postponed(self) -> list[Record]:
        postponed, self._postponed = self._postponed, []
        for record in postponed:
            record.creation.rating = None
        return postponed

    def _judge_again(self, owner: Owner) -> None:
        self._recorder.end(owner)
        self._checker.judge()
        self._checker.end_grace()

    def report_cut_short(self, reason: str) -> None:
        """Write the reports and the summary just before the process ends. Any thread may call this."""
        session: Any = self._config.pluginmanager.get_plugin("session")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self.interrupts.was_cut_short = self._is_ending = True
        self._reporting.notice(f"the run was cut short by {reason}", RED)
        self._report(session)
        if (reporter := self._config.pluginmanager.get_plugin("terminalreporter")) is not None:
            pytest_private.print_summary(self._config, reporter)
        self._reporting.explain_failure()

    def amend(self, has_failed: bool) -> int:
        """Write the report files again, as the interpreter's exit is cut short. Returns the run's status."""
        if not self._results.is_worker:
            self._reporting.write_so_far()
        return self._status() or int(has_failed)

    def _status(self) -> int:
        if self._command_line is not None:
            return pytest_private.status_returned_by(self._command_line) or int(self._has_late_error)
        return int(self.session.exitstatus if self.session else 0)

    def _report(self, session: pytest.Session) -> None:
        results, reporting = self._results, self._reporting
        self.has_reported = True
        if self._so_far is not None:
            self._so_far.stop()
        results.take_from_queue()
        stuck = [] if self._is_ending else [each for each in self._exit_blockers() if not _is_the_sessions(each)]
        own = {
            "exit": self._exit_notice(stuck),
            "was_on": self._recorder.is_watching,
            "usage_error": results.usage_error,
            "was_cut_short": self.interrupts.was_cut_short,
            "was_interrupted": session.exitstatus == pytest.ExitCode.INTERRUPTED,
        }
        results.close({**self._stale.process_summary(), **own})
        if results.is_worker:
            return
        results.take_from_queue()  # a hook may have crashed on the last findings
        if any(each["was_interrupted"] for each in results.process_summaries):  # xdist misses it in the last wait
            reporting.fail(session, "Ctrl-C in a worker", pytest.ExitCode.INTERRUPTED)
        has_crashed = any(each.crash for each in results.unchecked)
        was_cut_short = any(each["was_cut_short"] for each in results.process_summaries)
        was_stopped = session.shouldfail or session.shouldstop or was_cut_short
        finished = session.exitstatus in (*GREEN, pytest.ExitCode.TESTS_FAILED) and not was_stopped
        review = self._stale.review(results.process_summaries, results.findings, finished, has_crashed)
        if review.baseline and not self._settings.write_baseline:
            results.settle(review.baseline.findings)
        for notice in dict.fromkeys(tuple(each["exit"]) for each in results.process_summaries):
            for line, markup in _as_notice(notice):
                reporting.notice(line, markup)
        for message in dict.fromkeys(filter(None, (each["usage_error"] for each in results.process_summaries))):
            reporting.notice(f"ERROR: {message}", RED)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if reason := self._reason_for_failing(len(results.errors)):
            reporting.fail(session, reason)
            if reporting.reason_for_failing:  # there may be more errors than were foreseen
                reporting.reason_for_failing = reason
        reporting.write(session, review, self._failing_crashes(), finished)

    def _exit_blockers(self) -> list[Record]:
        # A library that keeps a thread for the process also stops it at exit.
        return [each for each in self._inventory.exit_blockers() if not self._rater.is_by_design(each)]

    def _exit_notice(self, stuck: Sequence[Record]) -> list[str]:
        if not stuck:
            return []
        from .exit_wait import named

        if not self.ending.is_ours:
            advice = "pytest runs inside another program, so threadguard leaves the process alone"
        elif self._settings.force_exit or all(map(failed_the_run, stuck)):
            advice = "threadguard will end the process"
        else:
            advice = "stop them, or end the process with --threadguard-force-exit"
        # Threads are joined before the exit handlers run, and children after them.
        doubt = ", unless an exit handler stops them" if all(each.kind == "process" for each in stuck) else ""
        heading = f"these would keep the interpreter from exiting{doubt}; {advice}:"
        return [heading, *named(stuck, self._config.getoption("verbose", 0) > 0)]

    def stop(self) -> None:
        try:
            if self.session is not None:
                self._judge_after_unconfigure(self.session)
        finally:
            self._prepare_exit()

    def _prepare_exit(self) -> None:
        ending = self.ending
        may_end = ending.is_ours and self.session is not None
        is_doomed = may_end and any(map(failed_the_run, self._inventory.exit_blockers()))
        is_forced = is_doomed or (may_end and ending.forces_any)
        if not is_forced:
            self._recorder.stop()  # otherwise the forced exit must still see a leak fail or replace itself
        for listener in self.before_exit:
            listener((ending.seconds_at_most if is_forced else 0.0) if may_end else None)
        if is_forced:
            from .exit_wait import ExitWait  # Most runs never need it.

            ending.force(
                ExitWait(ending.idle_threads, self._inventory, self._rater, self._began), self._has_failed_late
            )

    def _has_failed_late(self) -> bool:
        """Report what failed while the exit waited, and return whether that turns a green run red."""
        results, was_green = self._results, not self._status()
        self._recorder.boundaries.notify("flush", True)
        findings = results.take_from_queue()
        self._has_late_error = any(each.severity is Severity.ERROR for each in findings)
        if findings:
            with contextlib.suppress(OSError, ValueError):  # Nobody reads the stream any longer.
                self._reporting.add_after_summary(findings, (), ())
        return was_green and self._has_late_error


def _is_the_sessions(record: Record) -> bool:
    return record.creation.owner.type == "session"


def _as_notice(lines: Sequence[str]) -> list[Line]:
    return [(line, PLAIN if number else YELLOW) for number, line in enumerate(lines)]
