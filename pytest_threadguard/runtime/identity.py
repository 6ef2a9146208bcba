"""A weak map that never hashes or compares the user's objects."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class WeakEntry(weakref.ref[Any], Generic[V]):
    """Calling it gives the object, or None once that is gone."""

    __slots__ = ("key", "value")
    key: int
    value: V


class IdentityMap(Generic[V]):
    def __init__(self, on_collected: Callable[[int, V], object] | None = None) -> None:
        self.entries: dict[int, WeakEntry[V]] = {}
        self._on_collected = on_collected
        self._on_death = self._drop  # one bound method for all entries

    def add(self, obj: object, value: V) -> WeakEntry[V]:
        entry: WeakEntry[V] = WeakEntry(obj, self._on_death)
        entry.key = key = id(obj)
        entry.value = value
        self.entries[key] = entry
        return entry

    def get(self, obj: object) -> V | None:
        entry = self.entries.get(id(obj))
        return None if entry is None else entry.value

    def pop(self, obj: object) -> V | None:
        entry = self.entries.pop(id(obj), None)
        return None if entry is None else self._release(entry)

    def stop_calling_back(self) -> None:
        """What is collected during interpreter shutdown must not run our code."""
        self._on_collected = None

    def values(self) -> list[V]:
        # On 3.11, a collection in the middle of `dict.copy()` can leave the copy broken.
        return [value for entry in list(self.entries.values()) if (value := getattr(entry, "value", None))]

    def _drop(self, entry: WeakEntry[V]) -> None:
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key]
            value = entry.value
            del entry.value
            if self._on_collected is not None:
                self._on_collected(entry.key, value)

    @staticmethod
    def _release(entry: WeakEntry[V]) -> V:
        # Values often keep their entry; without this the pair would wait for the cycle collector.
        value = entry.value
        del entry.value
        return value
