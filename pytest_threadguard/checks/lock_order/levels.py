"""Keep the locks sorted by their orders, so that a new order needs a search only where it may close a cycle."""

import weakref

from ...runtime.raw_locks import Mutex


class Ranked:
    """Every order leads to a higher level, except one that closed a cycle when it was added."""

    __slots__ = ("__weakref__", "above", "below", "level")

    def __init__(self) -> None:
        self.level: int | None = None
        self.above: weakref.WeakSet[Ranked] | tuple[()] = ()
        self.below: weakref.WeakSet[Ranked] | tuple[()] = ()
        """The orders to these locks closed a cycle."""


class Levels:
    def __init__(self) -> None:
        self._mutex = Mutex()
        self._descending: weakref.WeakSet[Ranked] = weakref.WeakSet()

    def add(self, first: Ranked, second: Ranked) -> bool:
        """Note that `second` was taken under `first`. Return whether that order may lie on a cycle."""
        with self._mutex:
            if first.level is None:
                first.level = (second.level or 0) - 1
            if second in first.below:
                return True
            if not _lift(second, over=first):
                first.below = first.below or weakref.WeakSet()
                first.below.add(second)
                self._descending.add(first)
                return True
            first.above = first.above or weakref.WeakSet()
            first.above.add(second)
            # A cycle through a rising order has to come down again, past the level at which it began.
            return any(
                (low.level or 0) <= first.level < (high.level or 0)
                for high in list(self._descending)
                for low in list(high.below)
            )


def _lift(lock: Ranked, over: Ranked) -> bool:
    """Raise a lock, and all that follow it, above another. If the other one follows it, change nothing."""
    lifted: dict[Ranked, int] = {}
    row, level = {lock}, (over.level or 0) + 1
    while row := {each for each in row if each.level is None or each.level < level}:
        if over in row:
            return False
        lifted.update(dict.fromkeys(row, level))
        row, level = {higher for each in row for higher in list(each.above)}, level + 1
    for each, level in lifted.items():
        each.level = level
    return True
