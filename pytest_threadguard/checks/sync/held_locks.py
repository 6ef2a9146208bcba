"""Keep track of who holds which lock. Each check has its own table, since each counts other uses of a lock."""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ...recorder.code_info import RawFrame


class LockHolder(Protocol):
    held: "list[Holding[Any]]"
    """The outermost comes first. Only the table changes this, from the holder's thread or one that releases for it."""


H = TypeVar("H", bound=LockHolder)


@dataclass(slots=True, eq=False)
class Holding(Generic[H]):
    """A holding is one acquisition. An RLock has one for each time that it was taken."""

    holder: H
    lock: weakref.ref[object]
    key: int
    """This is the lock's id."""
    taken_at: RawFrame


class HeldLocks(Generic[H]):
    def __init__(self) -> None:
        self._by_id: dict[int, Holding[H]] = {}

    def holder_of(self, lock: object) -> H | None:
        holding = self._by_id.get(id(lock))
        return holding.holder if holding is not None and holding.lock() is lock else None

    def all(self) -> list[tuple[object, Holding[H]]]:
        return [(lock, each) for each in self._by_id.copy().values() if (lock := each.lock()) is not None]

    def take(self, holder: H, lock: object, taken_at: RawFrame) -> None:
        if self.holder_of(lock) not in (None, holder):
            self.release(lock, fully=True)  # we have missed its release
        if holder.held:
            # A lock that serves as a signal is often never released, and those would pile up.
            _forget(holder, [each for each in holder.held if each.lock() is None])
        holding = self._by_id[id(lock)] = Holding(holder, weakref.ref(lock), id(lock), taken_at)
        holder.held.append(holding)

    def release(self, lock: object, fully: bool) -> H | None:
        """Return who held it. Without `fully`, an RLock that was taken twice is still held afterwards."""
        if (holder := self.holder_of(lock)) is not None:
            holdings = [each for each in holder.held.copy() if each.lock() is lock]
            _forget(holder, holdings if fully else holdings[-1:])
            if fully or len(holdings) <= 1:
                self._by_id.pop(id(lock), None)
        return holder


def _forget(holder: LockHolder, holdings: list[Holding[Any]]) -> None:
    for holding in holdings:
        with contextlib.suppress(ValueError):  # a finalizer or another thread may have come between
            holder.held.remove(holding)
