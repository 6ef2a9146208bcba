"""The end of a run: the last ratings, the exit status and the exit itself."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..core.forced_exit import SECONDS_AT_MOST, ForcedExit, failed_the_run
from ..core.inventory import Inventory
from ..core.leak_checker import LeakChecker
from ..core.rating import Rater
from ..model.severity import Severity
from ..reports.text import PLAIN, RED, YELLOW, counted, first_few
from . import pytest_private
from .interrupts import Interrupts, ReportsSoFar
from .loader import Loader
from .markers import Policies
from .reporting import GREEN, Reporting
from .results import Results
from .settings import Settings
from .stale import StaleExemptions


class SessionEnd:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        policies: Policies,
        loader: Loader,
        inventory: Inventory,
        checker: LeakChecker,
        rater: Rater,
        results: Results,
        stale: StaleExemptions,
        reporting: Reporting,
    ) -> None:
        self._config = config
        self._settings = settings
        self._policies = policies
        self._loader = loader
        self._inventory = inventory
        self._checker = checker
        self._rater = rater
        self._results = results
        self._stale = stale
        self._reporting = reporting
        self._session: pytest.Session | None = None
        self._may_end_process = results.is_worker or pytest_private.is_command_line_run()
        self.has_reported = self._is_ending = False
        self.before_exit: list[Callable[[float | None], None]] = []
        """Told how long our own forced exit may take, or None if the process is not ours to end."""
        self._interrupts = Interrupts(config, policies, loader, results)
        config.pluginmanager.register(self._interrupts, "threadguard-interrupts")
        self._so_far = None
        if (settings.json_path or settings.html_path) and not results.is_worker:
            self._so_far = ReportsSoFar(config, reporting.write_so_far)
            config.pluginmanager.register(self._so_far, "threadguard-reports-so-far")
        config.add_cleanup(self._stop)

    # Innermost: after the last fixture's teardown, and before the summary or a worker's goodbye.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        try:
            return (yield)
        finally:
            try:
                self._checker.finish()
            finally:  # also after Ctrl-C during the last grace period
                self._report(session)

    def report_cut_short(self, reason: str) -> None:
        """From any thread, just before the process ends."""
        session: Any = self._config.pluginmanager.get_plugin("session")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._interrupts.was_cut_short = self._is_ending = True
        self._reporting.notice(f"the run was cut short by {reason}", RED)
        self._report(session)

    def amend(self, has_failed: bool) -> int:
        """Write the report files again, as the interpreter's exit is cut short. Returns the run's status."""
        if not self._results.is_worker:
            self._reporting.write_so_far()
        return int(self._session.exitstatus if self._session else 0) or int(has_failed)

    def _report(self, session: pytest.Session) -> None:
        results, reporting = self._results, self._reporting
        self.has_reported = True
        if self._so_far is not None:
            self._so_far.stop()
        results.take_from_queue()
        results.close(
            {**self._stale.process_summary(), "exit": self._exit_notice(), "usage_error": results.usage_error}
        )
        if results.is_worker:
            return
        results.take_from_queue()  # a hook may have crashed on the last findings
        crashes = [each.reason for each in results.unchecked if each.crash]
        finished = session.exitstatus in (*GREEN, pytest.ExitCode.TESTS_FAILED)
        finished = finished and not (session.shouldfail or session.shouldstop or self._interrupts.was_cut_short)
        review = self._stale.review(results.process_summaries, results.findings, finished, bool(crashes))
        if review.baseline and not self._settings.write_baseline:
            results.settle(review.baseline.findings)
        for notice in dict.fromkeys(tuple(each["exit"]) for each in results.process_summaries):
            for number, line in enumerate(notice):
                reporting.notice(line, PLAIN if number else YELLOW)
        for message in dict.fromkeys(filter(None, (each["usage_error"] for each in results.process_summaries))):
            reporting.notice(f"ERROR: {message}", RED)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        failing_crashes = crashes if self._policies.base.strictest is Severity.ERROR else []
        if results.errors:
            reporting.fail(session, counted(len(results.errors), "error"))
        elif failing_crashes:
            reporting.fail(session, "a crashed check")
        reporting.write(session, review, failing_crashes, finished)

    def _exit_notice(self) -> list[str]:
        # A library that keeps a thread for the process also stops it at exit.
        stuck = [each for each in self._inventory.exit_blockers() if not self._rater.is_by_design(each)]
        if not stuck or self._is_ending:
            return []
        if not self._may_end_process:
            advice = "pytest runs inside another program, so threadguard leaves the process alone"
        elif self._settings.force_exit or all(map(failed_the_run, stuck)):
            advice = "threadguard will end the process"
        else:
            advice = "stop them, or end the process with --threadguard-force-exit"
        from ..model.masking import masked_name  # not imported in a clean run

        named = [f"  {each.kind} '{masked_name(each.name)}' of {each.creation.owner}" for each in stuck]
        # Threads are joined before the exit handlers run, and children after them.
        doubt = ", unless an exit handler stops them" if all(each.kind == "process" for each in stuck) else ""
        heading = f"these would keep the interpreter from exiting{doubt}; {advice}:"
        return [heading, *first_few(named, self._config.getoption("verbose", 0) > 0)]

    def _stop(self) -> None:
        force = self._settings.force_exit
        may_end = self._may_end_process and self._session is not None
        is_doomed = may_end and any(map(failed_the_run, self._inventory.exit_blockers()))
        if not is_doomed:
            self._loader.stop()  # otherwise the forced exit must still see a leak replace itself
        for listener in self.before_exit:
            listener((SECONDS_AT_MOST if force or is_doomed else 0.0) if may_end else None)
        if self._session is not None and may_end and (force or is_doomed):
            ForcedExit(self._inventory, int(self._session.exitstatus), force).arm()
