"""What one process does with the baseline while the tests run. Only a run with a baseline imports this.

- A leak is baselined if an entry covers it or may yet turn out to: matching.py has the rules.
- The run does not wait out a known leak's grace, so a later test may end it first. Its entry is then not stale.
- To tell that from a thread that was just ending, the run waits a moment for each known leak: longer if it writes the
  baseline or fails on stale entries, and shorter once the cause has outlasted a wait.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from ..model.baseline import Baseline, Entry, Leak
from ..model.findings import Note
from .matching import by_key, keys_of_change, keys_of_move, own_entry

_SECONDS_WHEN_EXACT = (0.1, 0.003)
_SECONDS_OTHERWISE = (0.003, 0.0005)
"""Each pair is the longer and the shorter wait."""
_MOST_LONGER_WAITS = 10
"""Once this many causes have outlasted the longer wait, all get the shorter, so a large baseline costs little."""


class KnownLeaks:
    def __init__(self, baseline: Baseline, writing: bool = False, fail_stale: bool = False) -> None:
        self.is_gone: Callable[[Entry], bool] = lambda entry: False
        """Whether an entry's owner is no longer defined."""
        self.is_whole_run: Callable[[], bool] = lambda: False
        self.kept: set[Entry] = set()
        """These leaks are still there, though they have no finding of their own."""
        self.not_seen_to_end: list[tuple[Entry, str | None]] = []
        self.gone: set[Entry] = set()
        """A leak of this run could take over these entries, since their owners are gone."""
        self.heirs: set[Entry] = set()
        """These are the entries of the leaks that could."""
        self._baseline = baseline
        self._writing = writing
        self._seconds = _SECONDS_WHEN_EXACT if writing or fail_stale else _SECONDS_OTHERWISE
        self._covered: dict[Entry, bool] = {}
        self._in_use: set[Entry] = set()
        self._outlasting: set[tuple[str, ...]] = set()
        self._by_cause = {entry.cause: entry for entry in sorted(baseline, reverse=True)}
        self._by_change = by_key(baseline, keys_of_change)
        self._by_move: dict[Hashable, list[Entry]] | None = None
        self._has_gone: dict[Hashable, bool] = {}

    def covers(self, leak: Leak) -> bool:
        entry = leak.entry
        if entry not in self._covered:
            self._covered[entry] = self._may_cover(entry)
        return self._covered[entry] or self._writing

    def _may_cover(self, entry: Entry) -> bool:
        if own := own_entry(entry, self._baseline):
            self._in_use.add(own)
            return True
        return self._may_follow(entry) or not self._in_use.issuperset(self.similar_to(entry))

    def similar_to(self, entry: Entry) -> list[Entry]:
        """Return the entries of the same owner and kind that have its target or its origin."""
        keys = {*keys_of_change(entry), *keys_of_change(entry.unqualified)}
        return [old for key in keys for old in self._by_change.get(key, ())]

    def _may_follow(self, entry: Entry) -> bool:
        if self._by_move is None:
            self._by_move = by_key(self._baseline, lambda old: keys_of_move(old, whole_run=True))
        keys = keys_of_move(entry, self.is_whole_run())
        for key in keys:
            if key not in self._has_gone:
                gone = list(filter(self.is_gone, self._by_move.get(key, ())))
                self.gone.update(gone)
                self._has_gone[key] = bool(gone)
        if any(self._has_gone[key] for key in keys):
            self.heirs.add(entry)
        return entry in self.heirs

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
            f"the baseline knows this cause under another owner, {known.owner_text}",
            "if it is a once-per-process singleton, it follows the test order: use the ignore rule below",
        )
        return (Note("known", lines),)
