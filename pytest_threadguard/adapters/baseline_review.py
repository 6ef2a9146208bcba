"""Compare a finished run with its baseline. Only a run with a baseline imports this.

An entry is stale only when every test that could have used it has run, so each process lists the tests that it knows
of and those that it ran, and the reporting process compares them.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pytest

from ..core.known_leaks import KnownLeaks
from ..core.rating import Rater
from ..model import baseline_matching as matching
from ..model.baseline import Baseline, Entry, Update, larger, owner_key
from ..model.findings import Finding, OwnerName
from ..model.severity import Severity
from ..model.test_ids import without_parameters
from ..runtime.definitions import Definitions
from . import markers

Summaries = Sequence[dict[str, Any]]


class Comparison(NamedTuple):
    findings: list[Finding]
    """At their final levels."""
    stale: list[Entry]
    followed: dict[Entry, Entry]
    """For the entry of an owner that was renamed or moved, the one that the baseline has."""
    update: Update
    in_use_without_finding: list[Entry]


class BaselineReview:
    def __init__(
        self, config: pytest.Config, baseline: Baseline, policies: markers.Policies, rater: Rater, known: KnownLeaks
    ) -> None:
        self._config = config
        self._baseline = baseline
        self._policies = policies
        self._rater = rater
        self._known = known
        self._items: list[pytest.Item] = []
        self._children: dict[str, set[str]] = defaultdict(set)
        self._fixtures: set[str] = set()
        self._has_deselected = False
        self._definitions = Definitions(config.rootpath)
        known.is_gone, known.is_whole_run = functools.cache(self._is_gone), self._is_whole

    # Innermost, to see the tests that --lf or a test id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for node in report.result if report.passed else ():
            self._children[report.nodeid].add(without_parameters(node.nodeid))
            if isinstance(node, pytest.Item):
                self._items.append(node)
        return report

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._has_deselected |= bool(items)

    def pytest_fixture_post_finalizer(self, fixturedef: Any, request: Any) -> None:
        file = self._rater.file_of_fixture(fixturedef.argname, fixturedef.func, request.node.nodeid)
        self._fixtures.add(owner_key(OwnerName("fixture", fixturedef.argname, defined_in=file)))

    def _is_whole(self) -> bool:
        """Whether the run was asked for whole folders, with nothing left out."""
        folder = self._config.invocation_params.dir
        if self._has_deselected or self._config.getoption("lf", False):
            return False
        return all(os.path.isdir(folder / argument) for argument in self._config.args)

    def _is_gone(self, entry: Entry) -> bool:
        if entry.owner_type == "test":
            parts = entry.owner.split("::")
            ancestors = ["::".join(parts[: depth + 1]) for depth in range(len(parts))]
            children = self._children
            if any(parent in children and child not in children[parent] for parent, child in pairwise(ancestors)):
                return True
            if entry.owner in children.get(entry.owner.rpartition("::")[0], ()):
                return False
        return entry.owner not in self._fixtures and self._definitions.lacks(entry.owner)

    def process_summary(self) -> dict[str, Any]:
        """This process's part, as JSON values."""
        known, is_whole = self._known, bool(self._items) and self._is_whole()
        return {
            "is_whole": is_whole,
            "fixtures": sorted(self._fixtures),
            "entry_tests": self._tests_of_entries(is_whole),
            "gone": sorted(known.gone | {entry for entry in self._baseline if is_whole and self._is_gone(entry)}),
            "heirs": sorted(known.heirs),
            "kept": sorted(known.kept),
            "not_seen_to_end": known.not_seen_to_end,
            "former_names": list(known.former_names.items()),
        }

    def _tests_of_entries(self, is_whole: bool) -> list[tuple[Entry, list[str]]]:
        """For each entry whose kind was checked, the tests that have to run before it can be stale."""
        by_owner = defaultdict(list)
        for item in self._items if self._baseline else ():
            by_owner["test", without_parameters(item.nodeid)].append(item)
            by_owner["session", "session"].append(item)
            for name in getattr(item, "fixturenames", ()):
                by_owner["fixture", name].append(item)
        tests = []
        for entry in self._baseline:
            name = entry.owner.rpartition("::")[2] if entry.owner_type == "fixture" else entry.owner
            items = by_owner[entry.owner_type, name] if entry.owner_type != "session" or is_whole else []
            if entry.kind in self._policies.kinds and all(self._is_checked(item, entry.kind) for item in items):
                tests.append((entry, [item.nodeid for item in items]))
        return tests

    def _is_checked(self, item: pytest.Item, kind: str) -> bool:
        return self._policies.policy_of(markers.markers_of(item))[0].severity(kind) is not Severity.OFF

    def compare(
        self, parts: Summaries, findings: Sequence[Finding], ran: set[str], skipped: set[str], finished: bool
    ) -> Comparison:
        """`finished` is false for a run that stopped early."""

        def every(key: str) -> list[Any]:
            return [each for part in parts for each in part[key]]

        baseline, is_whole = self._baseline, any(part["is_whole"] for part in parts)
        unseen = [(Entry(*entry), run) for entry, run in every("not_seen_to_end")]
        recordable = [matching.leak_of(each) for each in findings if each.baselined and matching.can_be_recorded(each)]
        found = matching.counts(recordable + unseen)
        present = {*found, *map(Entry.of_finding, findings), *(Entry(*each) for each in every("kept"))}

        former: dict[Entry, Entry] = {}
        used, renamed = set(present), set()
        for fields, olds in every("former_names"):
            new = Entry(*fields)
            if new in present and (free := {Entry(*old) for old in olds} - present):
                used |= free
                renamed |= free if new in found else set()
                former |= {} if new in baseline else {new: min(free)}
        gone = {Entry(*each) for each in every("gone")} - used
        unknown = {entry: count for entry, count in found.items() if entry not in baseline and entry not in former}
        followed = matching.successors(baseline, gone, unknown, is_whole)

        judged = _judged_entries(every("entry_tests"), set(every("fixtures")), ran, skipped)
        stale = (judged | (gone if is_whole and finished else set())) - used - set(followed.values())
        replaced = {*followed.values(), *(renamed & judged)}
        recorded: dict[Entry, int | None] = dict(found)
        for new, old in (former | followed).items():
            if new in found and old not in judged and not (is_whole and finished):
                # Some of its parameters may not have run, and the old entry is all that is known of them.
                recorded[new] = larger(found[new], baseline[old])
        update = Update(recorded, judged, stale | replaced)
        in_use = sorted(present - set(map(Entry.of_finding, findings)))
        # A process that crashed or was forked did not say why it took a leak for known, so that leak stays known.
        explained = {Entry(*each) for each in (*every("heirs"), *(new for new, _ in every("former_names")))}
        allowed = {**baseline, **dict.fromkeys(unknown.keys() - explained - followed.keys())}
        return Comparison(
            matching.settle(findings, allowed, former | followed), sorted(stale), followed, update, in_use
        )


def _judged_entries(entry_tests: list[Any], fixtures: set[str], ran: set[str], skipped: set[str]) -> set[Entry]:
    """Those whose owner has run in full."""
    ended, judged = ran | skipped, set()
    for fields, tests in entry_tests:
        entry = Entry(*fields)
        if entry.owner_type == "fixture":
            has_run = entry.owner in fixtures and ended.issuperset(tests) and not ran.isdisjoint(tests or ran)
        else:
            has_run = bool(tests) and (ran if entry.owner_type == "test" else ended).issuperset(tests)
        if has_run:
            judged.add(entry)
    return judged
