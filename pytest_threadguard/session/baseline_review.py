"""Compare a finished run with its baseline. Only a run with a baseline imports this.

An entry is stale only when every test that could have used it has run, so each process lists the tests that it knows
of and those that it ran, and the reporting process compares them.
"""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pytest

from ..baseline import matching
from ..baseline.definitions import Definitions
from ..baseline.known_leaks import KnownLeaks
from ..judging.rating import Rater
from ..model.baseline import Baseline, Entry, Update, larger, owner_key
from ..model.findings import Finding
from ..model.test_ids import without_parameters
from ..settings import markers

Summaries = Sequence[dict[str, Any]]


class Comparison(NamedTuple):
    findings: list[Finding]
    """These are at their final levels."""
    stale: list[Entry]
    followed: dict[Entry, Entry]
    """For the entry of a renamed owner or of a changed cause, the one that the baseline has."""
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
        self._classes: dict[str, type] = {}
        self._fixtures: set[tuple[str, str]] = set()
        """These fixtures were set up. They are named as in `Entry.definition`."""
        self._has_deselected = False
        self._definitions = Definitions(config.rootpath)
        known.is_gone, known.is_whole_run = functools.cache(self._is_gone), self._is_whole

    # Innermost, to see the tests that --lf or a test id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed and isinstance(collector, pytest.Class):
            self._classes[report.nodeid] = collector.obj
        for node in report.result if report.passed else ():
            self._children[report.nodeid].add(without_parameters(node.nodeid))
            if isinstance(node, pytest.Item):
                self._items.append(node)
        return report

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._has_deselected |= bool(items)

    def pytest_fixture_post_finalizer(self, fixturedef: Any, request: Any) -> None:
        fixture = self._rater.fixture_name(fixturedef.argname, None, fixturedef.func, request.node.nodeid)
        self._fixtures.update((owner_key(fixture), defined_as or "") for defined_as in (fixture.defined_as, ""))

    def _is_whole(self) -> bool:
        """Tell whether the run was asked for whole folders, with nothing left out."""
        folder = self._config.invocation_params.dir
        if self._has_deselected or self._config.getoption("lf", False):
            return False
        return all(os.path.isdir(folder / argument) for argument in self._config.args)

    def _is_gone(self, entry: Entry) -> bool:
        if entry.owner_type == "test":
            parts = entry.owner.split("::")
            ancestors = ["::".join(parts[: depth + 1]) for depth in range(len(parts))]
            children = self._children
            for parent, child in pairwise(ancestors):
                if parent in children and child not in children[parent]:
                    return not self._may_be_defined_elsewhere(child)
            if entry.owner in children.get(entry.owner.rpartition("::")[0], ()):
                return False
        return entry.definition not in self._fixtures and self._definitions.lacks(*entry.definition)

    def _may_be_defined_elsewhere(self, node: str) -> bool:
        """A test or class that was not collected may stand under an `if`, in its own file or in a base class."""
        file, *names = node.split("::")
        places = [(file, names)]
        for base in getattr(self._classes.get(node.rpartition("::")[0]), "__mro__", ()):
            if base_file := getattr(sys.modules.get(base.__module__), "__file__", None):
                places.append((base_file, [*base.__qualname__.split("."), names[-1]]))
        return any(self._definitions.may_define(*place) for place in places)

    def process_summary(self) -> dict[str, Any]:
        """Return this process's part, as JSON values."""
        known, is_whole = self._known, bool(self._items) and self._is_whole()
        return {
            "is_whole": is_whole,
            "fixtures": sorted(self._fixtures),
            "entry_tests": self._tests_of_entries(is_whole),
            "gone": sorted(known.gone | {entry for entry in self._baseline if is_whole and self._is_gone(entry)}),
            "heirs": sorted(known.heirs),
            "kept": sorted(known.kept),
            "not_seen_to_end": known.not_seen_to_end,
        }

    def _tests_of_entries(self, is_whole: bool) -> list[tuple[Entry, list[str]]]:
        """Return, for each entry whose kind was checked, the tests that have to run before it can be stale."""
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
            is_checked = all(self._policies.looks_for(entry.kind, markers.markers_of(item)) for item in items)
            if entry.kind in self._policies.kinds and is_checked:
                tests.append((entry, [item.nodeid for item in items]))
        return tests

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

        own = {entry: old for entry in present if (old := matching.own_entry(entry, baseline))}
        unknown = {entry: count for entry, count in found.items() if entry not in own}
        gone = {Entry(*each) for each in every("gone")}
        changed: dict[Entry, Entry] = {}
        followed: dict[Entry, Entry] = {}
        used = set(own.values())
        # What may have ended by itself takes no entry away from a finding.
        reported = {entry for entry, _ in recordable}
        for group in (unknown.keys() & reported, unknown.keys() - reported):
            changed |= matching.changed_causes(baseline, baseline.keys() - used, {new: unknown[new] for new in group})
            used.update(changed.values())
            left = {new: unknown[new] for new in group if new not in changed}
            followed |= matching.successors(baseline, gone - used, left, is_whole)
            used.update(followed.values())
        covering = own | changed | followed

        fixtures = {tuple(each) for each in every("fixtures")}
        judged = _judged_entries(every("entry_tests"), fixtures, ran, skipped)
        stale = (judged | (gone if is_whole and finished else set())) - used
        recorded: dict[Entry, int | None] = dict(found)
        for new, old in (changed | followed).items():
            if old not in judged and not (is_whole and finished):
                # Some of its parameters may not have run, and the old entry is all that is known of them.
                recorded[new] = larger(found[new], baseline[old])
        without_finding = present - set(map(Entry.of_finding, findings))
        still_needed = {old for new, old in covering.items() if new == old or new not in found}
        replaced = {*followed.values(), *((used & judged) - still_needed)}
        update = Update(recorded, judged, stale | replaced)
        in_use = sorted({covering.get(entry, entry) for entry in without_finding})

        # A process that crashed or was forked did not say why it took a leak for known, so that leak stays known.
        explained = {Entry(*each) for each in every("heirs")} | set(filter(self._known.similar_to, unknown))
        allowed = {**baseline, **dict.fromkeys(unknown.keys() - explained - covering.keys())}
        return Comparison(
            matching.settle(findings, allowed, covering), sorted(stale), changed | followed, update, in_use
        )


def _judged_entries(entry_tests: list[Any], fixtures: set[Any], ran: set[str], skipped: set[str]) -> set[Entry]:
    """Return the entries whose tests all ran to their end. Only these can be stale."""
    ended, judged = ran | skipped, set()
    for fields, tests in entry_tests:
        entry = Entry(*fields)
        if entry.owner_type == "fixture":
            has_run = entry.definition in fixtures and ended.issuperset(tests) and not ran.isdisjoint(tests or ran)
        else:
            has_run = bool(tests) and (ran if entry.owner_type == "test" else ended).issuperset(tests)
        if has_run:
            judged.add(entry)
    return judged
