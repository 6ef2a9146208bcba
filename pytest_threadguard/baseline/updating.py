"""Write the baseline without losing what another run has written meanwhile."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..model import baseline
from ..model.baseline import Baseline, Entry, Update, larger
from ..model.parsing import BadValue
from ..model.report import FAILED_IN_TEARDOWN, PASSED, SKIPPED, Report
from ..model.severity import Severity
from ..model.test_ids import without_parameters
from ..runtime import files
from .matching import can_be_recorded, counts, leak_of


def update_baseline(path: Path, update: Callable[[Baseline], Update]) -> str:
    """Apply `update` to the file, and return a line about the change."""
    try:
        with files.one_writer(path):
            before = baseline.load(path) if path.exists() else {}
            after = update(before).applied_to(before)
            files.write_whole(path, baseline.render(after))
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}.") from None
    new, gone = after.keys() - before.keys(), before.keys() - after.keys()
    # An entry that only gains the name of its fixture's function lets nothing more pass.
    qualified = {entry for entry in new if entry.unqualified in gone}
    added, removed = len(new - qualified), len(gone - {entry.unqualified for entry in qualified})
    recounted = sum(before.get(entry, count) != count for entry, count in after.items())
    counts = f"{len(after)} in all, {added} added, {removed} removed"
    return f"baseline written to {path}: {counts}" + (f", {recounted} with a new count" if recounted else "")


def update_from_reports(before: Baseline, reports: Sequence[Report], is_gone: Callable[[str, str], bool]) -> Update:
    """An entry goes only on evidence, so a shard that is missing or was cut short loses nothing."""
    found: dict[Entry, int | None] = {}
    for report in reports:
        needed = (each for each in report.findings if each.baselined or each.severity > Severity.INFO)
        for entry, count in counts(map(leak_of, filter(can_be_recorded, needed))).items():
            found[entry] = larger(count, found.get(entry, 0))
    if any(report.complete is False or any(each.crash for each in report.unchecked) for report in reports):
        return Update(found, (), ())

    judged = set(filter(_Coverage(reports).has_judged, before))
    unused = before.keys() - found.keys() - {entry for report in reports for entry in report.checked.entries_in_use}
    stale = {line for report in reports for line in report.stale}
    seen = {without_parameters(test) for report in reports for lane in report.timeline for test in lane.tests}
    gone = {entry for entry in unused if entry.owner not in seen and is_gone(*entry.definition)}
    return Update(found, judged, {entry for entry in unused if entry in judged or entry.stale_line in stale} | gone)


class _Coverage:
    """This knows which owners have run in full, in all the reports together."""

    def __init__(self, reports: Sequence[Report]) -> None:
        lanes = [lane for report in reports for lane in report.timeline]
        outcomes = [each for lane in lanes for each in zip(lane.tests, lane.outcomes, strict=True)]
        ran = {test for test, outcome in outcomes if outcome in (PASSED, FAILED_IN_TEARDOWN)}
        ended = ran | {test for test, outcome in outcomes if outcome == SKIPPED}
        in_doubt = {test for test, outcome in outcomes if outcome not in (PASSED, FAILED_IN_TEARDOWN)}
        self._fixtures = {name for report in reports for name in report.checked.fixtures}
        for report in reports:
            in_doubt.update(each.test for each in report.unchecked if each.test)
            if report.checked.left_out is None:
                in_doubt.update(test for lane in report.timeline for test in lane.tests if "[" in test)
            for tests, fixtures in report.checked.left_out or ():
                in_doubt.update(set(tests) - ran)
                if not ended.issuperset(tests):
                    self._fixtures.difference_update(fixtures)
        self._tests = set(map(without_parameters, ran)) - set(map(without_parameters, in_doubt))
        self._kinds = set.intersection(*(set(report.checked.kinds) for report in reports))
        self._definitions = {each for report in reports for each in report.checked.definitions}
        self._definitions |= {(owner, "") for owner, _ in self._definitions}

    def has_judged(self, entry: Entry) -> bool:
        if entry.kind not in self._kinds:
            return False
        if entry.owner_type == "fixture":
            return entry.definition in self._definitions and entry.owner.rpartition("::")[2] in self._fixtures
        return entry.owner in self._tests
