"""The hooks before and after the tests. They are there from the start, and call the judge only if it has work."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest

from ..recorder.recorder import Recorder
from ..runtime import pytest_private
from ..runtime.names import code_of
from ..settings import markers
from ..settings.extensions import is_extended
from ..settings.settings import Settings


class Edges:
    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        self._recorder = recorder
        self._settings = settings
        self._items: Sequence[pytest.Item] = ()
        """A plugin that runs some tests by itself may take them out of the session's list."""

    def pytest_report_header(self) -> str:
        return self._settings.header

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        # pytest-testmon passes placeholders, which only serve to be counted.
        for item, marked in markers.marked_among(each for each in items if isinstance(each, pytest.Item)):
            self._recorder.load_judge().stale.consider(item, marked)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        recorder, items = self._recorder, session.items
        recorder.boundaries.notify("sweep")  # What collection started is the session's.
        recorder.code_outside_tests.clear()
        self._items = items[:]
        # Under a level of off, the fixture asks for checks, and they must start before any wider fixture does.
        is_asked = not recorder.is_watching and any(
            "threadguard" in getattr(each, "fixturenames", ()) for each in items
        )
        if recorder.judge or is_asked or is_extended(session.config) or any(markers.marked_among(items)):
            recorder.load_judge().collection.finish(session, self._settings, is_asked)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._recorder.load_judge().session_end.interrupts.on_keyboard_interrupt(excinfo)

    # Outermost, so that the count of failures includes what other plugins add to it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        if self._recorder.judge:
            self._recorder.judge.session_end.foresee_failure(session)
        return result

    # Innermost: after the last fixture's teardown, and before the summary or a worker's goodbye.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        has_raised = True
        try:
            result = yield
            has_raised = False
            return result
        finally:
            self._finish(session, has_raised)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_last_line(self) -> Generator[None, object, object]:
        """pytest's own last line counts only tests, so it reads all green when no test failed."""
        result = yield
        if self._recorder.judge:
            self._recorder.judge.reporting.explain_failure()
        return result

    def _finish(self, session: pytest.Session, has_raised: bool) -> None:
        recorder = self._recorder
        for name in recorder.patcher.removed():
            reason = f"other code took our patch off {name}, so findings or their lines may be missing"
            recorder.load_judge().queue.cannot_check(reason)
        # A plugin may run the bodies of tests by itself, and use pytest's phases only to report them.
        if recorder.code_outside_tests and (tests := self._run_outside_phases(session)):
            recorder.load_judge().collection.note_run_outside_phases(tests)
        recorder.boundaries.notify("sweep")
        if recorder.judge or recorder.test or recorder.has_work_for_the_judge():
            recorder.load_judge().session_end.finish(session, has_raised)

    def _run_outside_phases(self, session: pytest.Session) -> list[str]:
        # After Ctrl-C, pytest itself tears down fixtures outside any test.
        was_interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        tests = []
        for item in self._items:
            fixtures = () if was_interrupted else pytest_private.fixture_functions(item)
            functions = (getattr(item, "function", None), *fixtures)
            if any(id(code_of(each)) in self._recorder.code_outside_tests for each in functions):
                tests.append(item.nodeid)
        return tests
