"""What one process does with the baseline while the tests run. Only a run with a baseline imports this.

- A leak is baselined if an entry covers it or may yet turn out to: model/baseline_matching.py has the rules.
- The run does not wait out a known leak's grace, so a later test may end it first. Its entry is then not stale.
- To tell that from a thread that was just ending, the run waits a moment for each known leak: longer if it writes the
  baseline or fails on stale entries, and shorter once the cause has outlasted a wait.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..model.baseline import Baseline, Entry, Leak
from ..model.baseline_matching import could_follow, was_named
from ..model.findings import Note

_SECONDS_WHEN_EXACT = (0.1, 0.003)
_SECONDS_OTHERWISE = (0.003, 0.0005)
"""The longer and the shorter wait."""
_MOST_LONGER_WAITS = 10


class KnownLeaks:
    def __init__(self, baseline: Baseline, writing: bool = False, fail_stale: bool = False) -> None:
        self.is_gone: Callable[[Entry], bool] = lambda entry: False
        """Whether an entry's owner is no longer defined."""
        self.is_whole_run: Callable[[], bool] = lambda: False
        self.kept: set[Entry] = set()
        """Still there, though they have no finding of their own."""
        self.not_seen_to_end: list[tuple[Entry, str | None]] = []
        self.former_names: dict[Entry, list[Entry]] = {}
        """For a leak's entry, those of the first release that describe it."""
        self.gone: set[Entry] = set()
        """The entries that a leak of this run could take over."""
        self.heirs: set[Entry] = set()
        """The entries of those leaks."""
        self._baseline = baseline
        self._writing = writing
        self._seconds = _SECONDS_WHEN_EXACT if writing or fail_stale else _SECONDS_OTHERWISE
        self._covered: dict[tuple[Entry, str], bool] = {}
        self._outlasting: set[tuple[str, ...]] = set()
        self._by_cause = {entry.cause: entry for entry in sorted(baseline, reverse=True)}
        self._countless: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry, count in baseline.items():
            if count is None:
                self._countless[entry.owner, entry.owner_type, entry.kind].append(entry)

    def covers(self, leak: Leak) -> bool:
        entry = leak.entry
        key = (entry, leak.former_target)
        if key not in self._covered:
            self._covered[key] = self._has_former_name(leak) or entry in self._baseline or self._may_follow(entry)
        return self._covered[key] or self._writing

    def _has_former_name(self, leak: Leak) -> bool:
        entry = leak.entry
        candidates = self._countless.get((entry.owner, entry.owner_type, entry.kind), [])
        if entry in self._baseline:
            # A test's parameters may have had several names for what is now one. Its other origins are other leaks.
            candidates = [old for old in candidates if old.target != entry.target]
        if former := [old for old in candidates if was_named(old, leak)]:
            self.former_names.setdefault(entry, []).extend(former)
        return bool(former)

    def _may_follow(self, entry: Entry) -> bool:
        whole_run = self.is_whole_run()
        gone = [old for old in self._baseline if could_follow(old, entry, whole_run) and self.is_gone(old)]
        self.gone.update(gone)
        self.heirs.update([entry] if gone else ())
        return bool(gone)

    def keep(self, leaks: Iterable[Leak]) -> None:
        self.kept.update(leak.entry for leak in leaks if self.covers(leak))

    def lose_sight_of(self, leaks: Iterable[Leak]) -> None:
        self.not_seen_to_end += [(leak.entry, leak.owner_run) for leak in leaks]

    def seconds_to_wait(self, leak: Leak) -> float:
        longer, shorter = self._seconds
        return (
            shorter if leak.entry.cause in self._outlasting or len(self._outlasting) >= _MOST_LONGER_WAITS else longer
        )

    def outlasted_the_wait(self, leak: Leak) -> None:
        self._outlasting.add(leak.entry.cause)

    def notes_on_new(self, leak: Leak) -> Sequence[Note]:
        known = self._by_cause.get(leak.entry.cause)
        if known is None:
            return ()
        lines = (
            f"the baseline knows this cause under another owner, {known.owner}",
            "if it is a once-per-process singleton, it follows the test order: use the ignore rule below",
        )
        return (Note("known", lines),)
