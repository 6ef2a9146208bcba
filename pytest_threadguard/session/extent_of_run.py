"""Record what a run left out, so that its report passes neither for a clean one nor for the whole suite's."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from ..judging.rating import Rater
from ..model.baseline import owner_key
from ..model.report import Checked, LeftOut
from ..model.test_ids import without_parameters


class ExtentOfRun:
    def __init__(self, config: pytest.Config, rater: Rater, is_dry_run: bool) -> None:
        self._config = config
        self._rater = rater
        self._is_dry_run = is_dry_run
        self._collected: list[pytest.Item] = []
        self._left_out: list[LeftOut] = []
        self._definitions: dict[object, tuple[str, str]] = {}
        self._begun = 0
        """This counts the tests of xdist workers too, as does `_skipped`."""
        self._skipped = 0

    # Innermost, to see the tests that --lf or a test id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._collected += [node for node in (report.result if report.passed else ()) if isinstance(node, pytest.Item)]
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selected = {item.nodeid for item in session.items}
        functions = set(map(without_parameters, selected))
        fixtures = {name for item in session.items for name in getattr(item, "fixturenames", ())}
        by_fixtures = defaultdict(list)
        for item in self._collected:
            if item.nodeid not in selected:
                shared = frozenset(fixtures.intersection(getattr(item, "fixturenames", ())))
                if shared or without_parameters(item.nodeid) in functions:
                    by_fixtures[shared].append(item.nodeid)
        self._left_out = [LeftOut(tuple(tests), tuple(sorted(shared))) for shared, tests in by_fixtures.items()]
        self._collected.clear()

    def pytest_fixture_post_finalizer(self, fixturedef: Any, request: Any) -> None:
        if fixturedef not in self._definitions:
            name = self._rater.fixture_name(fixturedef.argname, None, fixturedef.func, request.node.nodeid)
            self._definitions[fixturedef] = owner_key(name), name.defined_as or ""

    def pytest_runtest_logstart(self) -> None:
        self._begun += 1

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._skipped += report.skipped and report.when == "setup"

    def process_summary(self) -> dict[str, Any]:
        """Return this process's part, as JSON values."""
        return {
            "has_run_a_test": self._begun > self._skipped and not self._is_dry_run,
            "definitions": [*self._definitions.values()],
            "left_out": self._left_out,
        }


def with_extent(checked: Checked, parts: Sequence[dict[str, Any]]) -> Checked:
    """Add the summaries of the processes that have finished."""
    if not parts:
        return checked
    definitions = {(owner, defined_as) for part in parts for owner, defined_as in part["definitions"]}
    left_out = {LeftOut(tuple(tests), tuple(fixtures)) for part in parts for tests, fixtures in part["left_out"]}
    why_nothing = ""
    if not any(part["has_run_a_test"] for part in parts):
        why_nothing = "no test ran"
    elif not any(part["was_on"] for part in parts):
        why_nothing = "threadguard was off"
    return checked._replace(definitions=sorted(definitions), left_out=sorted(left_out), why_nothing=why_nothing)
