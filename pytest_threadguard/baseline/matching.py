"""Which entry of the baseline covers a finding.

An entry covers the findings that have its fields. One that no finding of the run has may cover one other cause:
- A cause of the same owner and kind that has kept its target or its origin: the code around the leak has changed.
- If its owner is gone, the same cause under another owner: the test was renamed or moved.

That is known only when the run is over. So such findings count as baselined at first, and `settle` takes back those
that are left without an entry or that outnumber it. Neither depends on the order of the tests.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePosixPath

from ..model.baseline import Baseline, Entry
from ..model.findings import Finding, Note

Keys = Callable[[Entry], Iterable[Hashable]]
"""An entry of the baseline can pass to a finding's entry if the two have a key in common."""

_MOST_PAIRS_COMPARED = 100
"""Comparing every old entry with every new one would take quadratic time when a whole folder has moved."""


def most_allowed(count: int) -> int:
    """Timing and the machine move a count by a few. Beyond this, the leak has grown."""
    return 2 * count + 2


def counts(leaks: Iterable[tuple[Entry, str | None]]) -> dict[Entry, int]:
    """Return for each entry the most that one run of its owner left, so that shards and partial runs count alike."""
    most: dict[Entry, int] = {}
    for (entry, _), count in Counter(leaks).items():
        most[entry] = max(count, most.get(entry, 0))
    return most


def leak_of(finding: Finding) -> tuple[Entry, str | None]:
    """Return its entry, and the test that tells apart the runs of its owner."""
    return Entry.of_finding(finding), finding.test or finding.during


def can_be_recorded(finding: Finding) -> bool:
    """A late log record is covered through the leak that wrote it, and nothing covers a hang."""
    return finding.kind not in ("late-log", "hang")


def own_entry(entry: Entry, baseline: Baseline) -> Entry | None:
    """Return the entry of the baseline that covers `entry` as it stands."""
    return next((each for each in (entry, entry.unqualified) if each in baseline), None)


def by_key(entries: Iterable[Entry], keys: Keys) -> dict[Hashable, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        for key in keys(entry):
            groups[key].append(entry)
    return groups


def _same_target(entry: Entry) -> list[Hashable]:
    return [(entry.definition, entry.kind, entry.target)] if entry.target else []


def _same_origin(entry: Entry) -> list[Hashable]:
    return [(entry.definition, entry.kind, entry.file, entry.function)] if entry.file else []


def keys_of_change(entry: Entry) -> list[Hashable]:
    return [*_same_target(entry), *_same_origin(entry)]


def keys_of_move(entry: Entry, whole_run: bool) -> list[Hashable]:
    """A run of part of the suite may not see the true successor, so there the owner must keep its file or its name."""
    return [key for keys in _ways_to_move(whole_run) for key in keys(entry)]


def _ways_to_move(whole_run: bool) -> list[Keys]:
    """Return the keys by which an entry may follow its owner, the likeliest first."""
    ways = [(True, True), (True, False), (False, True), *([(False, False)] if whole_run else [])]
    return [functools.partial(_same_cause, *way) for way in ways]


def _same_cause(keeps_name: bool, keeps_file: bool, entry: Entry) -> list[Hashable]:
    name, file, _ = _parts(entry.owner)
    kept = (name if keeps_name else None, file if keeps_file else None)
    return [(entry.owner_type, entry.kind, kept, spelling) for spelling in _spellings(entry)]


@functools.cache
def _spellings(entry: Entry) -> set[tuple[str, ...]]:
    """A leak in the test's own body has the test's names in its origin and target, so each may also be left out."""
    file, *names = entry.owner.split("::")
    names += filter(None, entry.defined_as.split("."))
    parts = entry.target.split(".")
    if (module := PurePosixPath(file).stem) in parts:
        parts = ["<module>", *(part for part in parts[parts.index(module) + 1 :] if part not in names)]
    files = {entry.file, "<owner>" if entry.file == file else entry.file}
    functions = {entry.function, "<owner>" if entry.function in names else entry.function}
    return set(product(files, functions, {entry.target, ".".join(parts)}))


@functools.cache
def _parts(owner: str) -> tuple[str, str, frozenset[str]]:
    return owner.rpartition("::")[2], owner.partition("::")[0], frozenset(re.split(r"[\W_]+", owner))


def changed_causes(baseline: Baseline, unused: Collection[Entry], unknown: Mapping[Entry, int]) -> dict[Entry, Entry]:
    """Return, for findings' entries, the unused entry of the same owner that each takes over."""
    pairing = _Pairing(baseline, unused, unknown)
    for keys in (_same_target, _same_origin):
        pairing.pair_by(keys)
    return pairing.taken


def successors(
    baseline: Baseline, gone: Collection[Entry], unknown: Mapping[Entry, int], whole_run: bool
) -> dict[Entry, Entry]:
    """Return, for findings' entries, the entry of a gone owner that each takes over."""
    pairing = _Pairing(baseline, gone, unknown)
    for keys in _ways_to_move(whole_run):
        pairing.pair_by(keys)
    return pairing.taken


class _Pairing:
    """Gives each free entry of the baseline to at most one unknown entry. The most alike are paired first."""

    def __init__(self, baseline: Baseline, free: Collection[Entry], unknown: Mapping[Entry, int]) -> None:
        self.taken: dict[Entry, Entry] = {}
        self._baseline = baseline
        self._free = set(free)
        self._unknown = unknown

    def pair_by(self, keys: Keys) -> None:
        olds = by_key(sorted(self._free), keys)
        news = by_key(
            sorted(self._unknown.keys() - self.taken.keys()), lambda new: {*keys(new), *keys(new.unqualified)}
        )
        groups = sorted((olds[key], news[key]) for key in olds.keys() & news.keys())
        likely = {pair for group in groups for pair in _likely_pairs(*group)}
        self._take(sorted(likely, key=self._closeness, reverse=True))
        for old_ones, new_ones in groups:
            # Their names tell nothing, so the largest leak gets the largest count.
            free = sorted((old for old in old_ones if old in self._free), key=self._allowed, reverse=True)
            left = sorted((new for new in new_ones if new not in self.taken), key=lambda new: -self._unknown[new])
            self._take(zip(free, left, strict=False))

    def _take(self, pairs: Iterable[tuple[Entry, Entry]]) -> None:
        for old, new in pairs:
            if old in self._free and new not in self.taken:
                self._free.remove(old)
                self.taken[new] = old

    def _allowed(self, old: Entry) -> float:
        count = self._baseline[old]
        return float("inf") if count is None else most_allowed(count)

    def _closeness(self, pair: tuple[Entry, Entry]) -> tuple[object, ...]:
        old, new = pair
        words, new_words = _words(old), _words(new)
        return self._unknown[new] <= self._allowed(old), len(words & new_words) / len(words | new_words), pair


def _words(entry: Entry) -> frozenset[str]:
    return _parts(f"{entry.owner} {entry.defined_as}".rstrip())[2]


def _likely_pairs(olds: Sequence[Entry], news: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """In a large group, only owners that share a rare word are compared."""
    groups = [(olds, news)]
    if len(olds) * len(news) > _MOST_PAIRS_COMPARED:
        old_with, new_with = by_key(olds, _words), by_key(news, _words)
        groups = [(old_with[word], new_with[word]) for word in old_with.keys() & new_with.keys()]
    for old_ones, new_ones in groups:
        is_linear = min(len(old_ones), len(new_ones)) == 1
        if is_linear or len(old_ones) * len(new_ones) <= _MOST_PAIRS_COMPARED:
            yield from product(old_ones, new_ones)


def settle(findings: Sequence[Finding], baseline: Baseline, covering: Mapping[Entry, Entry]) -> list[Finding]:
    """Return the findings at their final levels. `covering` has the entry of each that is covered by another's."""
    runs = defaultdict(list)
    for index, finding in enumerate(findings):
        if finding.severity_if_new is not None and finding.baselined:
            runs[leak_of(finding)].append(index)
    settled = list(findings)
    for (entry, _), indexes in runs.items():
        known = covering.get(entry, entry)
        if known not in baseline:
            why = "the baseline's similar entries cover other leaks; write it again if this one is not new"
        elif (count := baseline[known]) is not None and len(indexes) > most_allowed(count):
            why = f"the baseline has a count of {count} for this leak, and it has grown to {len(indexes)}"
        else:
            continue
        for index in indexes:
            finding = findings[index]
            level, notes = finding.severity_if_new or finding.severity, (*finding.notes, Note("known", (why,)))
            settled[index] = replace(finding, severity=level, baselined=False, severity_if_new=None, notes=notes)
    return settled
