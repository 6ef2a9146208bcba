"""Put each phase under its limit, and explain a stuck test when we, another plugin or a signal ends it."""

import dis
import sys
import traceback
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from ...adapters import markers, pytest_private, stash
from ...adapters.early_end import EarlyEnd, HangsInReports
from ...model.findings import Finding, Severity
from ...runtime import cpython
from ...runtime.known_code import TIMEOUT_PLUGIN, TRACING_DEBUGGERS
from ...runtime.names import dotted_name
from ...runtime.real import Real
from .actors import places_from
from .explainer import Explainer, places_of_error
from .last_resort import ExitTimer, exit_now
from .source import Place
from .watchdog import INTERRUPTIBLE, Phase, Watchdog

_SECONDS_TO_BE_STUCK = 1.0
"""Ctrl-C and SIGTERM also end healthy tests."""


class Stuck(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """No `except Exception` catches it, and pytest goes on to the next finalizer."""

    def __init__(self) -> None:
        super().__init__("threadguard: over the time limit")


def pytest_configure(config: pytest.Config) -> None:
    if config.stash[stash.POLICIES].base.kind_levels.get("hang") is not Severity.OFF:
        config.pluginmanager.register(Hangs(config), "threadguard-hangs")


class Hangs:
    def __init__(self, config: pytest.Config) -> None:
        keep = config.stash
        self._config = config
        self._policies = keep[stash.POLICIES]
        self._ownership = ownership = keep[stash.OWNERSHIP]
        self._session_end = keep[stash.SESSION_END]
        self._queue, self._results, inventory = keep[stash.QUEUE], keep[stash.RESULTS], keep[stash.INVENTORY]
        guard = self._queue.guard("hang", "the explanation of hangs")
        self._explainer = Explainer(ownership, inventory, keep[stash.RATER], keep[stash.STACKS], guard)
        self._early_end = EarlyEnd(config, self._results, keep[stash.CHECKER], self._session_end)
        self._in_reports = HangsInReports(config, Stuck)
        self._timer = ExitTimer(self._early_end.stderr)
        self._watchdog = Watchdog(self, ownership, inventory, self._timer, guard, Stuck)
        self._limit = self._exit_limit = self._policies.base.timeout
        self._severity = self._policies.base.kind_levels.get("hang", Severity.ERROR)
        self._dump_after = self._dump_at = 0.0
        if config.pluginmanager.has_plugin("faulthandler"):
            self._dump_after = float(config.getini("faulthandler_timeout") or 0)
        self._session_end.before_exit.append(self._limit_exit)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        marked = markers.markers_of(item)
        self._limit = (self._policies.policy_of(marked)[0] if marked else self._policies.base).timeout
        if (trace := sys.gettrace()) is not None and dotted_name(trace).startswith(TRACING_DEBUGGERS):
            self._limit = 0.0
        if self._dump_after:
            self._take_over_faulthandler_timeout()
        return (yield from self._limited("setup", item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        return (yield from self._limited("call", item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            return (yield from self._limited("teardown", item))
        finally:
            if not self._policies.base.timeout:
                self._watchdog.stop()

    # pytest tears down here what Ctrl-C has left.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        if self._watchdog.is_running:
            self._watchdog.begin(Phase("finish", 0.0))
        try:
            return (yield)
        finally:
            self._watchdog.stop()

    def _limited(self, name: str, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if not self._limit and not self._watchdog.is_running:
            return (yield)
        phase = Phase(name, self._limit, item)
        self._watchdog.begin(phase)
        try:
            return (yield)
        finally:
            self._watchdog.end()
            if phase.hangs:
                self._in_reports.add(item, self._record([hang.finding for hang in phase.hangs]), fails=True)
                _cancel(phase.hangs[0].task)

    def _limit_exit(self, forced_exit_seconds: float | None) -> None:
        self._watchdog.stop()
        if forced_exit_seconds is None or not self._exit_limit:
            self._early_end.close()
            return
        self._exit_limit = max(self._exit_limit, forced_exit_seconds)
        self._watchdog.begin(Phase("finish", 0.0))  # now, because 3.12 refuses new threads during shutdown
        cpython.before_joining_threads(self._begin_exit)

    def _begin_exit(self) -> None:
        if self._watchdog.is_running:  # not in a forked child
            self._watchdog.begin(Phase("exit", self._exit_limit))

    def _take_over_faulthandler_timeout(self) -> None:
        """faulthandler has one timer. We need it, so we print what pytest had set it for."""
        self._watchdog.also_on_tick = None
        if self._limit:
            self._timer.forget()
            self._dump_at = Real.monotonic() + self._dump_after
            self._watchdog.also_on_tick = self._dump_if_due

    def _dump_if_due(self) -> None:
        phase = self._watchdog.phase
        if phase is not None and phase.item is not None and Real.monotonic() >= self._dump_at:
            self._watchdog.also_on_tick = None
            self._timer.dump_now(self._dump_after)
            if pytest_private.exits_on_faulthandler_timeout(self._config):
                self._end_run(phase, self._explain_for("faulthandler_timeout", self._watchdog.ident, phase.name))

    def pytest_exception_interact(self) -> None:
        self._timer.forget()  # pytest has cancelled it

    def pytest_enter_pdb(self) -> None:
        self._timer.forget()

    def on_limit(self, phase: Phase) -> None:
        ident, state = self._watchdog.ident, f"has been stuck for {phase.limit:g} s"
        phase.hangs += (self._explainer.explain(ident, _places_of(ident), phase.name, state, self._severity),)
        self._exit_limit = self._exit_limit or phase.limit  # what it waited for may hold up the exit as well

    def on_interrupt(self, phase: Phase) -> None:
        __tracebackhide__ = True
        if not any(frame.f_code is Watchdog.end.__code__ for frame, _ in places_from(cpython.get_frame())):
            raise Stuck

    def on_giving_up(self, phase: Phase) -> NoReturn:
        self._end_run(phase, None)

    def _end_run(self, phase: Phase, finding: Finding | None) -> NoReturn:
        status = int(pytest.ExitCode.TESTS_FAILED)
        try:
            findings = [*(hang.finding for hang in phase.hangs), *filter(None, [finding])]
            if phase.name == "exit":
                status = self._early_end.report_at_exit(self._record(findings))
            else:
                self._early_end.report(
                    phase.item, phase.name, self._record(findings), "a hang that could not be interrupted"
                )
        finally:
            self._early_end.flush()
            exit_now(status)

    def on_sigterm(self, phase: Phase | None) -> None:
        findings = [hang.finding for hang in phase.hangs] if phase else []
        seconds = Real.monotonic() - phase.began if phase else 0
        if phase is not None and not findings and seconds >= _SECONDS_TO_BE_STUCK:
            ident, state = self._watchdog.ident, f"had run for {seconds:.0f} s when SIGTERM ended it"
            findings = [self._explainer.explain(ident, _places_of(ident), phase.name, state, self._severity).finding]
        if self._session_end.has_reported:
            self._early_end.report_at_exit(self._record(findings))
        else:
            item, name = (phase.item, phase.name) if phase else (None, "")
            self._early_end.report(item, name, self._record(findings), "SIGTERM")

    def on_other_timeout(self, ident: int) -> None:
        """pytest-timeout fails the test from a signal handler in thread `ident`, or ends the process from another."""
        test = self._ownership.test
        if test is None:
            return
        name = pytest_private.running_phase([frame for frame, _ in _places_of(ident)])[0]
        finding = self._explain_for("pytest-timeout", ident, name)
        self._record([finding])
        item: Any = test.body
        if Real.get_ident() == ident:
            self._in_reports.add(item, [finding], fails=False)
        else:
            self._early_end.report(item, name, [finding], "pytest-timeout")

    def on_keyboard_interrupt(self, error: BaseException) -> None:
        places = places_of_error(error)
        name, seconds = pytest_private.running_phase(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if name in INTERRUPTIBLE and seconds >= _SECONDS_TO_BE_STUCK and not _was_raised_on_purpose(places[0]):
            state = f"had run for {seconds:.0f} s when Ctrl-C ended it"
            finding = self._explainer.explain(Real.get_ident(), places, name, state, self._level_of_others()).finding
            self._early_end.print_in_worker(self._record([finding]))  # the controller has stopped listening

    def _explain_for(self, plugin: str, ident: int, phase: str) -> Finding:
        places = _places_of(ident)
        handler = [n for n, (frame, _) in enumerate(places) if frame.f_globals.get("__name__") == TIMEOUT_PLUGIN]
        places = places[handler[-1] + 1 :] if handler else places
        state = f"was stuck when {plugin} ended it"
        return self._explainer.explain(ident, places, phase, state, self._level_of_others()).finding

    def _level_of_others(self) -> Severity:
        """Where the limit is not ours, we explain and do not judge."""
        return max(min(self._policies.base.severity("hang"), Severity.WARN), Severity.INFO)

    def _record(self, findings: list[Finding]) -> list[Finding]:
        """No rule, marker or baseline excuses a hang."""
        for finding in findings:
            self._queue.add(finding)
        self._results.take_from_queue()
        return findings


def _places_of(ident: int) -> list[Place]:
    return places_from(cpython.current_frames().get(ident))


def _was_raised_on_purpose(place: Place) -> bool:
    is_raise = dis.opname[place.frame.f_code.co_code[place.offset]] == "RAISE_VARARGS"
    return is_raise and not str(place.frame.f_globals.get("__name__")).startswith("asyncio.")


def _cancel(task: Any) -> None:
    """On a loop that outlives the test, its task would otherwise wake during a later one."""
    if task is not None and not task.get_loop().is_closed() and not task.get_loop().is_running():
        task.cancel()
