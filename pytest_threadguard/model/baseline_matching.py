"""Which entry of the baseline covers a finding.

An entry covers the findings that have its six fields. One that no finding of the run has may cover others instead:
- Without a count it was written by the first release, which named some origins and targets less well. It covers the
  findings of its owner that it describes in those terms.
- If its owner is gone, it follows one other owner with the same cause: the test was renamed or moved.

That is known only when the run is over. So such findings count as baselined at first, and `settle` takes back those
that are left without an entry or that outnumber it. Neither depends on the order of the tests.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from .baseline import Baseline, Entry, Leak
from .findings import Finding, Note


def most_allowed(count: int) -> int:
    """Timing and the machine move a count by a few. Beyond this, the leak has grown."""
    return 2 * count + 2


def counts(leaks: Iterable[tuple[Entry, str | None]]) -> dict[Entry, int]:
    """For each entry, the most that one run of its owner left, so that shards and partial runs count alike."""
    most: dict[Entry, int] = {}
    for (entry, _), count in Counter(leaks).items():
        most[entry] = max(count, most.get(entry, 0))
    return most


def leak_of(finding: Finding) -> tuple[Entry, str | None]:
    """Its entry, and what tells apart the runs of its owner."""
    return Entry.of_finding(finding), finding.test or finding.during


def can_be_recorded(finding: Finding) -> bool:
    """A late log record is covered through the leak that wrote it, and nothing covers a hang."""
    return finding.kind not in ("late-log", "hang")


def was_named(old: Entry, leak: Leak) -> bool:
    """Whether the first release could have written `old` for this leak of the same owner."""
    frames = (*leak.created, *(frame for _, frame in leak.wrappers))
    if old.file and (old.file, old.function) not in {(frame.file, frame.function) for frame in frames}:
        return False
    is_wrappers = old.target == "threading.Thread.run" or old.target.startswith(
        tuple(f"{scope}." for scope, _ in leak.wrappers)
    )
    return old.target in (leak.entry.target, leak.former_target) or (bool(leak.wrappers) and is_wrappers)


def could_follow(old: Entry, new: Entry, whole_run: bool) -> bool:
    """Whether `new` could be `old` under another owner's name.

    A run of part of the suite may not see the true successor, so there the owner must have kept its file or its name.
    """
    if (old.kind, old.owner_type) != (new.kind, new.owner_type) or old.owner == new.owner:
        return False
    fields = zip(old.cause[1:], new.cause[1:], _without_owner(old), _without_owner(new), strict=True)
    is_same_cause = all(a == b or relative_a == relative_b for a, b, relative_a, relative_b in fields)
    return is_same_cause and (whole_run or any(_likeness(old, new)[:2]))


@functools.cache
def _without_owner(entry: Entry) -> tuple[str, str, str]:
    """A leak in the test's own body has the test's names in its origin and target."""
    file, *names = entry.owner.split("::")
    parts = entry.target.split(".")
    if (module := PurePosixPath(file).stem) in parts:
        parts = ["<module>", *(part for part in parts[parts.index(module) + 1 :] if part not in names)]
    function = "<owner>" if entry.function in names else entry.function
    return "<owner>" if entry.file == file else entry.file, function, ".".join(parts)


@functools.cache
def _parts(owner: str) -> tuple[str, str, frozenset[str]]:
    return owner.rpartition("::")[2], owner.partition("::")[0], frozenset(re.split(r"[\W_]+", owner))


def _likeness(old: Entry, new: Entry) -> tuple[bool, bool, float]:
    (name, file, words), (new_name, new_file, new_words) = _parts(old.owner), _parts(new.owner)
    return name == new_name, file == new_file, len(words & new_words) / len(words | new_words)


def successors(
    baseline: Baseline, gone: Collection[Entry], unknown: Mapping[Entry, int], whole_run: bool
) -> dict[Entry, Entry]:
    """For findings' entries, the entry of a gone owner that each takes over. The most alike are paired first."""

    def closeness(pair: tuple[Entry, Entry]) -> tuple[object, ...]:
        old, new = pair
        same_name, same_file, shared_words = _likeness(old, new)
        count = baseline[old]
        return same_name, same_file, count is None or unknown[new] <= most_allowed(count), shared_words, pair

    pairs = [(old, new) for old in gone for new in unknown if could_follow(old, new, whole_run)]
    taken: dict[Entry, Entry] = {}
    free = set(gone)
    for old, new in sorted(pairs, key=closeness, reverse=True):
        if old in free and new not in taken:
            free.remove(old)
            taken[new] = old
    return taken


def settle(findings: Sequence[Finding], baseline: Baseline, covering: Mapping[Entry, Entry]) -> list[Finding]:
    """The findings at their final levels. `covering` gives the baseline's entry where it is not the finding's own."""
    runs = defaultdict(list)
    for index, finding in enumerate(findings):
        if finding.severity_if_new is not None and finding.baselined:
            runs[leak_of(finding)].append(index)
    settled = list(findings)
    for (entry, _), indexes in runs.items():
        known = covering.get(entry, entry)
        if known not in baseline:
            why = "the baseline's entries for this cause cover other owners; write it again if this one was renamed"
        elif (count := baseline[known]) is not None and len(indexes) > most_allowed(count):
            why = f"the baseline has a count of {count} for this leak, and it has grown to {len(indexes)}"
        else:
            continue
        for index in indexes:
            finding = findings[index]
            level, notes = finding.severity_if_new or finding.severity, (*finding.notes, Note("known", (why,)))
            settled[index] = replace(finding, severity=level, baselined=False, severity_if_new=None, notes=notes)
    return settled
