"""Write the baseline without losing what another run has written meanwhile."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..model import baseline
from ..model.baseline import Baseline, Entry, Update, larger
from ..model.baseline_matching import can_be_recorded, counts, leak_of
from ..model.parsing import BadValue
from ..model.report import FAILED_IN_TEARDOWN, PASSED, Report
from ..model.severity import Severity
from ..model.test_ids import without_parameters
from ..runtime import files


def update_baseline(path: Path, update: Callable[[Baseline], Update]) -> str:
    """Gives a line about the change."""
    try:
        with files.one_writer(path):
            before = baseline.load(path) if path.exists() else {}
            after = update(before).applied_to(before)
            files.write_whole(path, baseline.render(after))
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}.") from None
    added, removed = len(after.keys() - before.keys()), len(before.keys() - after.keys())
    recounted = sum(before.get(entry, count) != count for entry, count in after.items())
    counts = f"{len(after)} in all, {added} added, {removed} removed"
    return f"baseline written to {path}: {counts}" + (f", {recounted} with a new count" if recounted else "")


def update_from_reports(before: Baseline, reports: Sequence[Report], is_gone: Callable[[str], bool]) -> Update:
    """An entry goes only on evidence, so a shard that is missing or was cut short loses nothing."""
    found: dict[Entry, int | None] = {}
    for report in reports:
        needed = (each for each in report.findings if each.baselined or each.severity > Severity.INFO)
        for entry, count in counts(map(leak_of, filter(can_be_recorded, needed))).items():
            found[entry] = larger(count, found.get(entry, 0))
    if any(report.complete is False or any(each.crash for each in report.unchecked) for report in reports):
        return Update(found, (), ())

    ran: set[str] = set()
    cut_short: set[str] = set()
    for lane in (lane for report in reports for lane in report.timeline):
        for test, outcome in zip(lane.tests, lane.outcomes, strict=True):
            (ran if outcome in (PASSED, FAILED_IN_TEARDOWN) else cut_short).add(without_parameters(test))
    cut_short |= {without_parameters(each.test) for report in reports for each in report.unchecked if each.test}
    kinds = set.intersection(*(set(report.checked.kinds) for report in reports))
    fixtures = {name for report in reports for name in report.checked.fixtures}
    stale = {line for report in reports for line in report.stale}

    def is_judged(entry: Entry) -> bool:
        if entry.owner_type == "fixture":
            return entry.kind in kinds and entry.owner.rpartition("::")[2] in fixtures
        return entry.kind in kinds and entry.owner in ran and entry.owner not in cut_short

    judged = set(filter(is_judged, before))
    unused = before.keys() - found.keys() - {entry for report in reports for entry in report.checked.entries_in_use}
    seen = ran | cut_short
    dropped = {e for e in unused if e in judged or e.stale_line in stale or (e.owner not in seen and is_gone(e.owner))}
    return Update(found, judged, dropped)
