"""Everything that the reports say about a run, or about the shards of one."""

from collections.abc import Sequence
from typing import NamedTuple

from .baseline import Entry
from .findings import Finding, SharedFindings, Unchecked

PASSED, FAILED, FAILED_IN_TEARDOWN, SKIPPED, UNFINISHED = ".FEs?"


class Span(NamedTuple):
    """Something of this cause was alive from one test to another, given by their positions in a lane."""

    cause: str
    first: int
    last: int


class Lane(NamedTuple):
    """The tests of one process, in the order in which they ran."""

    process: str
    tests: Sequence[str]
    outcomes: str
    """A character for each test."""
    spans: Sequence[Span]


class LeftOut(NamedTuple):
    """Tests that were collected but not selected, and the fixtures that they share with the selected ones."""

    tests: Sequence[str]
    fixtures: Sequence[str]


class Checked(NamedTuple):
    """Beside the tests, this is what tells a leak that is fixed from one that was not looked for."""

    kinds: Sequence[str] = ()
    fixtures: Sequence[str] = ()
    """All the tests of these fixtures ran to their end."""
    entries_in_use: Sequence[Entry] = ()
    """These entries of the baseline are needed, though they have no finding."""
    definitions: Sequence[tuple[str, str]] = ()
    """The fixtures that were set up, as `Entry.definition` names them."""
    left_out: Sequence[LeftOut] | None = None
    """These tests share their function or a fixture with a selected one. It is None if the report does not say."""
    why_nothing: str = ""
    """The reason, if the run checked nothing at all."""


class SettingsFile(NamedTuple):
    name: str = ""
    rules: Sequence[str] = ()


class Report(NamedTuple):
    findings: Sequence[Finding]
    unchecked: Sequence[Unchecked] = ()
    stale: Sequence[str] = ()
    complete: bool | None = True
    """None in a report of the first release, which did not say."""
    timeline: Sequence[Lane] = ()
    checked: Checked = Checked()
    settings: SettingsFile = SettingsFile()

    @property
    def is_clean(self) -> bool:
        return not self.findings and not self.unchecked and self.complete is not False


def cause_name(finding: Finding) -> str:
    """Return the name by which a span refers to its cause."""
    place = finding.origin or next(iter(finding.created), None)
    what = f"{finding.kind} {finding.target if finding.origin else finding.target or finding.name}"
    return f"{what} at {place.file}:{place.line}" if place else what


def _of_shard(name: str, report: Report) -> list[Unchecked]:
    """Name the shard that checked nothing, since the others may have."""
    whole_run = Unchecked(None, report.checked.why_nothing)
    return [each._replace(test=name) if each == whole_run else each for each in report.unchecked]


def merged(shards: dict[str, Report]) -> Report:
    """Make one report from several, which are given by name."""
    reports, shared = list(shards.values()), SharedFindings()
    if len(reports) == 1:
        return reports[0]
    findings = [each for name, report in shards.items() for each in report.findings if not shared.is_repeat(name, each)]
    stale = dict.fromkeys(line for report in reports for line in report.stale)
    # A fixture may leak in one shard and not in another.
    in_use = {Entry.of_finding(each) for each in findings if stale and each.baselined}
    in_use.update(entry for report in reports for entry in report.checked.entries_in_use)
    needed = {each.stale_line for entry in in_use for each in (entry, entry.unqualified)}
    reasons = dict.fromkeys(report.checked.why_nothing for report in reports)
    return Report(
        findings,
        list(dict.fromkeys(each for name, report in shards.items() for each in _of_shard(name, report))),
        [line for line in stale if line not in needed],
        all(report.complete is not False for report in reports),
        [
            lane._replace(process=f"{name} {lane.process}".strip())
            for name, report in shards.items()
            for lane in report.timeline
        ],
        Checked(why_nothing=" or ".join(reasons) if all(reasons) else ""),
        settings=max(report.settings for report in reports),
    )
