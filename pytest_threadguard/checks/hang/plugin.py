"""Put each phase under its limit, and explain a stuck test when we, another plugin or a signal ends it."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from ...introspection.tracebacks import frames_of, outwards_from
from ...model.findings import Finding
from ...model.severity import Severity
from ...recorder.owners import Lifetime, Owner
from ...reports.text import render
from ...run import RUN
from ...runtime import cpython, pytest_private
from ...runtime.real import Real
from ...session.outcomes import HangsInReports, replace_outcome
from ...settings.markers import markers_of
from ...shutdown.early_end import EarlyEnd
from ...shutdown.forced_exit import end_now
from .last_resort import ExitTimer
from .watchdog import BETWEEN_PHASES, BodyPhase, Phase, Watchdog, is_debugged, stops_the_clock

if TYPE_CHECKING:
    from .explainer import Explainer

_SECONDS_TO_BE_STUCK = 1.0
"""Ctrl-C and SIGTERM also end healthy tests."""
_REQUESTS = 3
"""A runtime that has ignored this many requests to end a wait is held up itself, so the signal takes over."""


class OverTimeLimit(BaseException):
    """This interrupts a stuck test. Neither `except Exception` nor Hypothesis catches it."""

    def __init__(self) -> None:
        super().__init__("threadguard: over the time limit")


class Stuck(OverTimeLimit, pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """After this one, pytest goes on to the next finalizer."""


class _LateHangs:
    """A plugin may run a test again while it makes the report, after our hook for that report has had its turn.

    This hook is the outermost, so what it raises to end a test's subtests passes through no other plugin's.
    """

    def __init__(self, take: Callable[[str], list[Finding]]) -> None:
        self._take = take

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if findings := self._take(report.nodeid):
            replace_outcome(report, render(findings))
        return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if config.stash[RUN].policies.base.kind_levels.get("hang") is not Severity.OFF:
        config.pluginmanager.register(Hangs(config), "threadguard-hangs")


class Hangs:
    def __init__(self, config: pytest.Config) -> None:
        run = config.stash[RUN]
        self._config = config
        self._policies, self._base = run.policies, run.policies.base
        self._ownership = run.ownership
        self._session_end = run.session_end
        self._queue, self._results = run.queue, run.results
        self._guard = self._queue.guard("the check for hangs")
        self._early_end = EarlyEnd(config, self._results, run.checker, self._session_end)
        self._in_reports = HangsInReports(config, OverTimeLimit, self._take_hangs)
        self._stuck: list[Phase] = []
        """These have reached their limits, and no report has told of it yet."""
        self._dump_after = self._dump_at = 0.0
        if config.pluginmanager.has_plugin("faulthandler"):
            self._dump_after = float(config.getini("faulthandler_timeout") or 0)
        self._timer = ExitTimer(self._early_end.stderr, shares_faulthandler=bool(self._dump_after))
        self._watchdog = Watchdog(self, run, self._timer, self._guard, Stuck)
        self._item: pytest.Item | None = None
        self._limit, self._exit_limit = 0.0, self._base.timeout
        self._level = self._base.kind_levels.get("hang", Severity.ERROR)
        self._level_of_others = max(min(self._base.severity("hang"), Severity.WARN), Severity.INFO)
        """Where the limit is not ours, we explain and do not judge."""
        self._ended_by_others: dict[object, list[Finding]] = {}
        self._session_end.before_exit.append(self._limit_exit)

    @functools.cached_property
    def _explainer(self) -> "Explainer":
        from .explainer import Explainer  # most of this check, which a run without a hang never needs

        return Explainer(self._config.stash[RUN], self._guard, self._watchdog.fork_notes)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._watchdog.bodies.items = session.items
        if self._base.timeout and session.items and not is_debugged():
            self._watchdog.begin(BETWEEN_PHASES, session, self._base.timeout)
        try:
            return (yield)
        except BaseException as error:
            is_ours = BaseExceptionGroup("", [error]).subgroup(OverTimeLimit) is not None
            if is_ours and self._stuck:
                self.on_giving_up(self._stuck[-1], "a hang in a plugin's own way of running tests")
            raise

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._turn_to(item)
        if self._dump_after:
            self._take_over_faulthandler_timeout()
        if self._limit or (self._watchdog.is_running and self._ownership.test is None and not is_debugged()):
            self._watchdog.begin("setup", item, self._limit)  # Tests that run beside this one keep their limits.
        else:
            self._watchdog.stop()

    def _turn_to(self, item: pytest.Item) -> None:
        """A test that runs beside others has no owner, and their phases may come between its own."""
        test = self._ownership.test
        policy = self._policies.policy_of(markers_of(item))[0] if test is None else test.lifetime.policy
        self._item, self._limit = item, 0.0 if is_debugged() else policy.timeout

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if item is not self._item:
            self._turn_to(item)
        if self._limit:
            self._watchdog.begin("call", item, self._limit)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if item is not self._item:
            self._turn_to(item)
        if self._limit or (self._base.timeout and not is_debugged()):  # a wider fixture has its own
            self._watchdog.begin("teardown", item, self._limit)

    # pytest tears down here what Ctrl-C has left.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        if self._watchdog.is_running:
            self._watchdog.begin("finish", None, 0.0)
        try:
            return (yield)
        finally:
            self._watchdog.stop()

    def _limit_exit(self, forced_exit_seconds: float | None) -> None:
        self._watchdog.stop()
        if forced_exit_seconds is None or not self._exit_limit:
            self._early_end.close()
            return
        self._exit_limit = max(self._exit_limit, forced_exit_seconds)
        self._watchdog.begin("finish", None, 0.0)  # now, because 3.12 refuses new threads during shutdown
        cpython.before_joining_threads(self._begin_exit)

    def _begin_exit(self) -> None:
        if self._watchdog.is_running:  # not in a forked child
            self._watchdog.begin("exit", None, self._exit_limit)

    def _take_over_faulthandler_timeout(self) -> None:
        """faulthandler has one timer. We need it, so we do what pytest had set it for."""
        if self._limit:
            self._timer.cancel_faulthandlers()
        self._watchdog.prepare_again()
        self._dump_at = Real.monotonic() + self._dump_after
        self._watchdog.also_on_tick = self._dump_if_due if self._limit else None

    def _dump_if_due(self, phase: Phase) -> None:
        if phase.item is not None and Real.monotonic() >= self._dump_at:
            self._watchdog.also_on_tick = None
            self._timer.dump_now(self._dump_after)
            if pytest_private.exits_on_faulthandler_timeout(self._config):
                self._explain(phase, "was stuck when faulthandler_timeout ended it", self._level_of_others)
                self.on_giving_up(phase, "faulthandler_timeout")

    def pytest_exception_interact(self) -> None:
        self._watchdog.prepare_again()

    def pytest_enter_pdb(self) -> None:
        self._watchdog.prepare_again()

    def _explain(self, phase: Phase, state: str, level: Severity) -> None:
        owner = None
        if isinstance(phase, BodyPhase):
            owner = Owner("test", phase.item.nodeid, Lifetime(self._base, phase.item.nodeid), phase.item)
        phase.hangs.append(self._explainer.of_thread(self._watchdog.ident, phase.name, state, level, owner))

    def on_limit(self, phase: Phase) -> None:
        if not self._config.pluginmanager.has_plugin("threadguard-late-hangs"):
            self._config.pluginmanager.register(_LateHangs(self._take_late_hangs), "threadguard-late-hangs")
        self._in_reports.register()
        self._stuck += [] if phase in self._stuck else [phase]
        self._explain(phase, f"has been stuck for {phase.limit:g} s", self._level)
        self._exit_limit = self._exit_limit or phase.limit  # what it waited for may hold up the exit as well

    def error_for(self, phase: Phase) -> BaseException:
        """A test's call has no finalizers to spare, and Hypothesis would try again after pytest's own failure."""
        is_insisting = phase.name == "call" and phase.interrupts > 1
        return OverTimeLimit() if is_insisting else Stuck()

    def end_wait(self, phase: Phase) -> bool:
        def error_if_still_stuck() -> BaseException | None:
            is_stuck = self._watchdog.phase is phase and phase.hangs and phase.owner is owner
            return self.error_for(phase) if is_stuck else None

        owner = phase.owner
        if not phase.hangs:
            return False
        hang = phase.hangs[-1]
        if isinstance(phase, BodyPhase) and phase.interrupts == 1 and hang.fail_task(error_if_still_stuck):
            return True  # the loop runs other tests too
        return hang.end is not None and phase.interrupts <= _REQUESTS and hang.end(error_if_still_stuck)

    def _take_hangs(self, item: pytest.Item, when: str) -> tuple[Sequence[Finding], bool]:
        phases = [each for each in self._stuck if each.hangs and (each.item, each.name) == (item, when)]
        if phases and not self._is_inside(phases):
            return self._take(phases), True
        return self._ended_by_others.pop(item, ()), False

    def _take_late_hangs(self, test_id: str) -> list[Finding]:
        __tracebackhide__ = True
        phases = [each for each in self._stuck if each.hangs and each.item is not None and each.item.nodeid == test_id]
        if self._is_inside(phases):
            raise Stuck  # A subtest has caught the interruption, and is being reported. The next would hang too.
        return self._take([each for each in phases if not each.includes(cpython.get_frame())])

    def _is_inside(self, phases: list[Phase]) -> bool:
        return any(each is self._watchdog.phase and each.includes(cpython.get_frame()) for each in phases)

    def _take(self, phases: list[Phase]) -> list[Finding]:
        for phase in phases:
            self._stuck.remove(phase)
            phase.hangs[0].end_task(Stuck())
        return [finding for phase in phases for finding in self._record_hangs(phase)]

    def on_giving_up(self, phase: Phase, reason: str = "a hang that could not be interrupted") -> NoReturn:
        def write_reports() -> int | None:
            if phase.name == "exit":
                return self._early_end.report_at_exit(self._record_hangs(phase))
            self._early_end.report(phase.item, phase.name, self._record_hangs(phase), reason)
            return None

        end_now(pytest.ExitCode.TESTS_FAILED, write_reports)  # the ExitTimer is the deadline, and needs no GIL

    def on_sigterm(self, phase: Phase | None) -> None:
        phase = phase or Phase("", None, 0.0, Real.monotonic())
        seconds = Real.monotonic() - phase.began
        if not phase.hangs and seconds >= _SECONDS_TO_BE_STUCK:
            self._explain(phase, f"had run for {seconds:.0f} s when SIGTERM ended it", self._level)
        findings = self._record_hangs(phase)
        if self._session_end.has_reported:
            self._early_end.report_at_exit(findings)
        else:
            self._early_end.print_in_worker(findings)  # the controller may have had the signal too
            self._early_end.report(phase.item, phase.name, findings, "SIGTERM")

    def on_other_timeout(self, ident: int) -> None:
        """pytest-timeout fails the test from a signal handler in thread `ident`, or ends the process from another."""
        if (test := self._ownership.test) is None:
            return
        item: Any = test.body
        with self._guard:
            frames = outwards_from(cpython.current_frames()[ident])
            name, state = pytest_private.running_phase(frames)[0] or "call", "was stuck when pytest-timeout ended it"
            findings = self._record([self._explainer.of_thread(ident, name, state, self._level_of_others).finding])
            if Real.get_ident() == ident:
                self._ended_by_others[item] = findings
                self._in_reports.register()
            else:
                self._early_end.report(item, name, findings, "pytest-timeout")

    def on_keyboard_interrupt(self, error: BaseException) -> None:
        with self._guard:
            frames = [frame for frame, _ in reversed(frames_of(error))]
            name, seconds = pytest_private.running_phase(frames)
            is_stuck = seconds >= _SECONDS_TO_BE_STUCK and not any(map(stops_the_clock, frames))
            if self._ownership.test is not None and is_stuck:
                state = f"had run for {seconds:.0f} s when Ctrl-C ended it"
                if hang := self._explainer.of_interrupt(error, name, state, self._level_of_others):
                    self._early_end.print_in_worker(self._record([hang.finding]))  # the controller has stopped

    def _record_hangs(self, phase: Phase) -> list[Finding]:
        hangs, phase.hangs = phase.hangs, []
        return self._record([hang.finding for hang in hangs])

    def _record(self, findings: list[Finding]) -> list[Finding]:
        """No rule, marker or baseline excuses a hang."""
        for finding in findings:
            self._queue.add(finding)
        self._results.take_from_queue()
        return findings
