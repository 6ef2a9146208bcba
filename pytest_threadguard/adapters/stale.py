"""Which baseline entries, allow_leak markers and ignore rules are no longer needed.

An exemption is stale only when every test that could have used it has run, so each process
lists the tests that it knows of and those that it ran, and the reporting process compares them.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pytest

from ..core.rating import Rater
from ..model.baseline import Entry, owner_key
from ..model.findings import Finding, OwnerName, Severity, without_parameters
from ..model.policy import Allowance
from . import markers
from .settings import Settings


class Review(NamedTuple):
    stale_entries: list[Entry]
    stale_markers: list[str]
    unused_rules: list[str]

    @property
    def stale(self) -> list[str]:
        return [*(f"baseline entry {entry}" for entry in self.stale_entries), *self.stale_markers]


class FinishedTests:
    """Registered only when there are exemptions to review."""

    def __init__(self) -> None:
        self.ran: set[str] = set()
        self.skipped: set[str] = set()
        self.failed: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.when != "teardown":
            self.failed.add(report.nodeid)  # it may have stopped short of its leak
        elif report.skipped and not (report.when == "call" and hasattr(report, "wasxfail")):
            self.skipped.add(report.nodeid)
        elif report.when == "call":
            self.ran.add(report.nodeid)


class CollectedTests:
    """Every test and fixture that collection and setup saw. Registered only with a baseline."""

    def __init__(self, rater: Rater) -> None:
        self.items: list[pytest.Item] = []
        self.children: dict[str, set[str]] = defaultdict(set)
        self.fixtures: set[str] = set()
        self._rater = rater

    # Innermost, to see the tests that --lf or a test id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for node in report.result if report.passed else ():
            self.children[report.nodeid].add(without_parameters(node.nodeid))
            if isinstance(node, pytest.Item):
                self.items.append(node)
        return report

    def pytest_fixture_post_finalizer(self, fixturedef: Any, request: Any) -> None:
        file = self._rater.file_of_fixture(fixturedef.argname, fixturedef.func, request.node.nodeid)
        self.fixtures.add(owner_key(OwnerName("fixture", fixturedef.argname, defined_in=file)))


class StaleExemptions:
    def __init__(self, config: pytest.Config, settings: Settings, policies: markers.Policies, rater: Rater) -> None:
        self._config = config
        self._settings = settings
        self._policies = policies
        self._rater = rater
        self._finished = FinishedTests()
        self._collected = CollectedTests(rater)
        self._deselected: list[pytest.Item] = []
        self._allowing: list[pytest.Item] = []
        if settings.baseline:
            self._config.pluginmanager.register(self._collected, "threadguard-collected-tests")
            self._follow_tests()

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items
        for item in items:
            self.consider(item, markers.markers_of(item))

    def consider(self, item: pytest.Item, marked: markers.Marked) -> None:
        if any(mark.name == "allow_leak" for _, mark in marked):
            self._allowing.append(item)
            self._follow_tests()

    def _follow_tests(self) -> None:
        if not self._config.pluginmanager.has_plugin("threadguard-finished-tests"):
            self._config.pluginmanager.register(self._finished, "threadguard-finished-tests")

    def process_summary(self) -> dict[str, Any]:
        """This process's part, as JSON values."""
        rater, finished_tests = self._rater, self._finished
        return {
            "ran": sorted(finished_tests.ran - finished_tests.failed),
            "skipped": sorted(finished_tests.skipped),
            "fixtures": sorted(self._collected.fixtures),
            "entry_tests": self._tests_of_entries(),
            "removed_entries": self._entries_of_removed_owners(),
            "marker_tests": self._tests_of_markers(),
            "used_entries": sorted(rater.used_entries),
            "used_markers": sorted(map(_marker_name, rater.used_allowances)),
            "used_rules": sorted(map(str, rater.used_rules)),
        }

    def _tests_of_entries(self) -> list[tuple[Entry, list[str]]]:
        """For each entry whose kind was checked, the tests that have to run before it can be stale."""
        by_owner = defaultdict(list)
        for item in self._collected.items:
            by_owner["test", without_parameters(item.nodeid)].append(item)
            by_owner["session", "session"].append(item)
            for name in getattr(item, "fixturenames", ()):
                by_owner["fixture", name].append(item)
        tests = []
        for entry in self._settings.baseline:
            name = entry.owner.rpartition("::")[2] if entry.owner_type == "fixture" else entry.owner
            items = by_owner[entry.owner_type, name] if entry.owner_type != "session" or self._is_whole() else []
            if entry.kind in self._policies.kinds and all(self._is_checked(item, entry.kind) for item in items):
                tests.append((entry, [item.nodeid for item in items]))
        return tests

    def _is_checked(self, item: pytest.Item, kind: str) -> bool:
        return self._policies.policy_of(markers.markers_of(item))[0].severity(kind) is not Severity.OFF

    def _entries_of_removed_owners(self) -> list[Entry]:
        if not self._collected.items or not self._is_whole():
            return []
        return [
            entry for entry in self._settings.baseline if entry.owner_type == "test" and self._is_removed(entry.owner)
        ]

    def _is_removed(self, test: str) -> bool:
        parts = test.split("::")
        if not (self._config.rootpath / parts[0]).exists():
            return True
        ancestors = ["::".join(parts[: depth + 1]) for depth in range(len(parts))]
        children = self._collected.children
        return any(parent in children and child not in children[parent] for parent, child in pairwise(ancestors))

    def _tests_of_markers(self) -> dict[str, list[str]]:
        tests = defaultdict(list)
        arguments = " ".join(self._config.args)
        if self._config.getoption("lf", False) or ("::" in arguments and "[" in arguments):
            return {}  # some tests are left out without being deselected
        for item in self._allowing:
            policy, _ = self._policies.policy_of(markers.markers_of(item))
            for allowance in policy.allowances if policy.strictest is not Severity.OFF else ():
                if "::" not in arguments or allowance.node == item.nodeid:
                    tests[_marker_name(allowance)].append(item.nodeid)
        return tests

    def _is_whole(self) -> bool:
        """Whether the run was asked for whole folders, with nothing left out."""
        folder = self._config.invocation_params.dir
        if self._deselected or self._config.getoption("lf", False):
            return False
        return all((folder / argument).is_dir() for argument in self._config.args)

    def review(self, summaries: Sequence[dict[str, Any]], findings: Iterable[Finding], finished: bool) -> Review:
        """`finished` is false for a run that stopped early."""

        def union(key: str) -> set[Any]:
            return {Entry(*each) if key.endswith("entries") else each for summary in summaries for each in summary[key]}

        ran, fixtures = union("ran"), union("fixtures")
        ended = ran | union("skipped")
        stale = union("removed_entries") if finished else set()
        for fields, tests in (pair for summary in summaries for pair in summary["entry_tests"]):
            entry = Entry(*fields)
            if entry.owner_type == "fixture":
                has_run = (
                    entry.owner in fixtures and ended.issuperset(tests) and (not tests or not ran.isdisjoint(tests))
                )
            else:
                has_run = bool(tests) and (ran if entry.owner_type == "test" else ended).issuperset(tests)
            stale |= {entry} if has_run else set()
        stale -= union("used_entries") | {Entry.of_finding(finding) for finding in findings}
        unused_markers = {
            name for summary in summaries for name, tests in summary["marker_tests"].items() if ran.issuperset(tests)
        }
        unused_rules = {str(rule): None for rule in self._settings.rules if str(rule) not in union("used_rules")}
        return Review(
            sorted(stale),
            [f"{name} allowed nothing" for name in sorted(unused_markers - union("used_markers"))],
            list(unused_rules),
        )


def _marker_name(allowance: Allowance) -> str:
    return f"allow_leak({allowance.rule}) on {without_parameters(allowance.node)}"
