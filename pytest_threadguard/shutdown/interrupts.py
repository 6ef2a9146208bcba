"""Keep the reports true when something else ends the run, and load the hang check once there is a use for it."""

import sys
from collections.abc import Callable
from typing import Any

import pytest

from ..model.findings import Unchecked
from ..model.severity import Severity
from ..reports.text import render
from ..runtime.known_code import TIMEOUT_PLUGIN, TIMEOUT_PLUGIN_DUMP
from ..runtime.patching import Function, Patcher
from ..runtime.real import Real
from ..session.loader import Loader
from ..session.results import Results
from ..settings.markers import Policies

_FREE_WRITING_SECONDS = 0.3
_SHARE_FOR_WRITING = 0.02
"""Rewriting the reports may take those seconds, and beyond them this share of the run's time."""


class Interrupts:
    def __init__(self, config: pytest.Config, policies: Policies, loader: Loader, results: Results) -> None:
        self.was_cut_short = False
        self._config = config
        self._policies = policies
        self._loader = loader
        self._results = results
        self._ident = Real.get_ident()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        if self._policies.base.timeout and not self._policies.is_dry_run:
            self._loader.load("hang")
        if self._explains and (module := sys.modules.get(TIMEOUT_PLUGIN)) is not None:
            patcher = Patcher()
            patcher.wrap(module, TIMEOUT_PLUGIN_DUMP, self._after_stack_dump)
            self._config.add_cleanup(patcher.undo)

    @property
    def _explains(self) -> bool:
        return self._policies.base.severity("hang") is not Severity.OFF

    def _hangs(self) -> Any:
        self._loader.load("hang")
        return self._config.pluginmanager.get_plugin("threadguard-hangs")

    def _after_stack_dump(self, original: Function) -> Function:
        def dump_stacks(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if hangs := self._hangs():
                hangs.on_other_timeout(self._ident)

        return dump_stacks

    def on_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.was_cut_short = True  # also by pytest.exit(), whose status may be 0
        if type(excinfo.value) is not KeyboardInterrupt:
            return
        if self._config.pluginmanager.has_plugin("dsession"):
            self._say_unchecked(None, "Ctrl-C came before the xdist workers had judged everything")
        if self._explains and (hangs := self._hangs()):
            hangs.on_keyboard_interrupt(excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """The status does not show this under xdist, or with --continue-on-collection-errors."""
        if report.failed and not self._results.is_worker:  # the controller gets the same report
            self.was_cut_short = True
            self._say_unchecked(report.nodeid or None, "it could not be collected")

    def _say_unchecked(self, node: str | None, reason: str) -> None:
        if self._loader.started:
            self._results.unchecked.append(Unchecked(node, reason))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self.was_cut_short |= error is not None

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """An xdist worker that cannot end a stuck test sends the finding, and exits."""
        if hangs := [each for each in self._results.findings if each.kind == "hang" and each.during == crashitem]:
            report.longrepr = f"{render(hangs)}\n{report.longrepr}"


class ReportsSoFar:
    """SIGKILL gives no warning, so the report files are replaced at the start, and again as findings come."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write
        self._began = Real.monotonic()
        self._seconds_spent = 0.0
        self._is_behind = self._is_over = False
        write()

    def stop(self) -> None:
        self._is_over = True

    def pytest_threadguard_finding(self) -> None:
        self._is_behind = True
        self._write_if_cheap()

    def pytest_runtest_logfinish(self) -> None:
        if self._is_behind:
            self._write_if_cheap()

    def _write_if_cheap(self) -> None:
        """Each writing holds every finding, so thousands of them would take quadratic time."""
        now = Real.monotonic()
        allowed = _FREE_WRITING_SECONDS + _SHARE_FOR_WRITING * (now - self._began)
        if not self._is_over and self._seconds_spent < allowed:
            self._is_behind = False
            self._write()
            self._seconds_spent += Real.monotonic() - now
