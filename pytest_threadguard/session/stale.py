"""Which baseline entries, allow_leak markers and ignore rules are no longer needed.

An exemption is stale only when every test that could have used it has run, so each process
lists the tests that it knows of and those that it ran, and the reporting process compares them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from ..judging.rating import Rater
from ..model.findings import Finding
from ..model.rules import Allowance
from ..model.severity import Severity
from ..model.test_ids import without_parameters
from ..settings import markers
from ..settings.settings import Settings

if TYPE_CHECKING:
    from .baseline_review import BaselineReview, Comparison
    from .extent_of_run import ExtentOfRun


class Review(NamedTuple):
    baseline: "Comparison | None" = None
    stale_markers: Sequence[str] = ()
    unused_rules: Sequence[str] = ()

    @property
    def stale(self) -> list[str]:
        entries = self.baseline.stale if self.baseline else ()
        return [*(entry.stale_line for entry in entries), *self.stale_markers]


class FinishedTests:
    """Registered only when there are exemptions to review."""

    def __init__(self) -> None:
        self.ran: set[str] = set()
        self.skipped: set[str] = set()
        self.failed: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "node"):
            return  # an xdist worker tells of its own tests, unless it crashed and their leaks were never judged
        if report.failed and report.when != "teardown":
            self.failed.add(report.nodeid)  # it may have stopped short of its leak
        elif report.skipped and not (report.when == "call" and hasattr(report, "wasxfail")):
            self.skipped.add(report.nodeid)
        elif report.when == "call":
            self.ran.add(report.nodeid)


class StaleExemptions:
    def __init__(self, config: pytest.Config, settings: Settings, policies: markers.Policies, rater: Rater) -> None:
        self._config = config
        self._settings = settings
        self._policies = policies
        self._rater = rater
        self._finished = FinishedTests()
        self._allowing: list[pytest.Item] = []
        self._baseline: BaselineReview | None = None
        self._extent: ExtentOfRun | None = None
        """From a report, `threadguard baseline` must tell an entry that is stale from one that was not tried."""
        if settings.json_path or settings.html_path:
            from . import extent_of_run

            self._extent = extent_of_run.ExtentOfRun(config, rater, policies.is_dry_run)
            config.pluginmanager.register(self._extent, "threadguard-extent-of-run")
        if rater.known:
            from . import baseline_review

            self._baseline = baseline_review.BaselineReview(config, settings.baseline, policies, rater, rater.known)
            config.pluginmanager.register(self._baseline, "threadguard-baseline")
            self._follow_tests()

    def consider(self, item: pytest.Item, marked: markers.Marked) -> None:
        if any(mark.name == "allow_leak" for _, mark in marked):
            self._allowing.append(item)
            self._follow_tests()

    def lose_sight_of(self, test: str) -> None:
        """Nothing of that test's is called stale."""
        self._finished.failed.add(test)

    def _follow_tests(self) -> None:
        if not self._config.pluginmanager.has_plugin("threadguard-finished-tests"):
            self._config.pluginmanager.register(self._finished, "threadguard-finished-tests")

    def process_summary(self) -> dict[str, Any]:
        """Return this process's part, as JSON values."""
        rater, finished_tests = self._rater, self._finished
        return {
            "ran": sorted(finished_tests.ran - finished_tests.failed),
            "skipped": sorted(finished_tests.skipped),
            "baseline": self._baseline and self._baseline.process_summary(),
            "extent": self._extent and self._extent.process_summary(),
            "marker_tests": self._tests_of_markers(),
            "used_markers": sorted(map(_marker_name, rater.used_allowances)),
            "used_rules": sorted(map(str, rater.used_rules)),
        }

    def _tests_of_markers(self) -> dict[str, list[str]]:
        tests = defaultdict(list)
        arguments = " ".join(self._config.args)
        if self._config.getoption("lf", False) or ("::" in arguments and "[" in arguments):
            return {}  # some tests are left out without being deselected
        for item in self._allowing:
            marked = markers.markers_of(item)
            policy, _ = self._policies.policy_of(marked)
            for allowance in policy.allowances if policy.strictest is not Severity.OFF else ():
                kinds = filter(allowance.rule.covers_kind, self._policies.kinds)
                could_be_used = any(self._policies.looks_for(kind, marked) for kind in kinds)
                if could_be_used and ("::" not in arguments or allowance.node == item.nodeid):
                    tests[_marker_name(allowance)].append(item.nodeid)
        return tests

    def review(
        self, summaries: Sequence[dict[str, Any]], findings: Sequence[Finding], finished: bool, has_crashed: bool
    ) -> Review:
        """`finished` is false for a run that stopped early. After a crash in a check, silence means nothing."""

        def union(key: str) -> set[str]:
            return {each for summary in summaries for each in summary[key] if not has_crashed}

        ran, parts = union("ran"), [summary["baseline"] for summary in summaries]
        finished = finished and not has_crashed
        baseline = self._baseline.compare(parts, findings, ran, union("skipped"), finished) if self._baseline else None
        if has_crashed:
            return Review(baseline)
        unused_markers = {
            name for summary in summaries for name, tests in summary["marker_tests"].items() if ran.issuperset(tests)
        }
        unused_rules = {str(rule): None for rule in self._settings.rules if str(rule) not in union("used_rules")}
        return Review(
            baseline,
            [f"{name} allowed nothing" for name in sorted(unused_markers - union("used_markers"))],
            list(unused_rules),
        )


def _marker_name(allowance: Allowance) -> str:
    return f"allow_leak({allowance.rule}) on {without_parameters(allowance.node)}"
