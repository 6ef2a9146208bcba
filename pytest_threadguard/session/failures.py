"""Add to a failure what may explain it. This is loaded by the first failure, so a run that passes pays nothing."""

import sys
from collections.abc import Generator

import pytest

from ..recorder.moments import Moment
from ..recorder.recorder import Recorder

_NAME = "threadguard-failures"
_GUARD = "the explanation of failures"


class Failures:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._moments: dict[int, Moment] = {}
        """They go by the id of the exception, until its report is made."""
        self._explained: dict[str, str] = {}
        """By test, this has what we said of its latest failure."""
        self._before_rerun = ""
        """This is what we said of the running test in an earlier attempt."""

    @classmethod
    def expect(cls, config: pytest.Config, recorder: Recorder, error: BaseException, moment: Moment) -> None:
        """Say that a report of `error` is about to be made."""
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(recorder), _NAME)
        plugin = config.pluginmanager.get_plugin(_NAME)
        if isinstance(plugin, cls):
            plugin._moments[id(error)] = moment

    # Outermost, so that xfail has had its say on whether there is a failure to explain.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "setup":
            self._before_rerun = self._explained.get(item.nodeid, "")
        if report.failed and call.excinfo is not None:
            with self._recorder.guard(_GUARD):
                self._explain(item, report, call.excinfo.value)
        elif call.when == "call" and self._before_rerun and call.excinfo is None:
            # A rerun has passed. Plugins that rerun tests hide or drop the failure, and the summary reads this.
            vars(report)["threadguard_failed_before"] = self._before_rerun
        if call.when == "teardown":
            self._moments.clear()
        return report

    def _explain(self, item: pytest.Item, report: pytest.TestReport, error: BaseException) -> None:
        moment = self._moments.pop(id(error), None)
        may_be_about_a_loop = "asyncio" in sys.modules
        if not moment and not may_be_about_a_loop:
            return
        from . import loop_hints

        changes = loop_hints.changes_behind(self._recorder, error, item.nodeid) if may_be_about_a_loop else []
        if not moment and not changes:
            return
        from . import still_running
        from .outcomes import add_section

        run = self._recorder.load_judge()
        sections = {
            still_running.TITLE: still_running.lines(run.loader.parts, moment or {}, error),
            loop_hints.TITLE: loop_hints.lines(changes, run.stacks, item),
        }
        texts = {title: "\n".join(lines) for title, lines in sections.items() if lines}
        for title, text in texts.items():
            add_section(report, title, text)
        if texts:
            self._explained[item.nodeid] = "\n".join(f"{title}\n{text}" for title, text in texts.items())
