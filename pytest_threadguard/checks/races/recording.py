"""Define what every recording container has in common."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .accesses import ATOMIC, READ, SIZE, Locations, Stack

PLAIN: frozenset[type] = frozenset(
    {dict, list, set, collections.defaultdict, collections.OrderedDict, collections.Counter}
)


class Recording:
    """This is the base of every recording container. The methods of `plain_type` do the work."""

    __slots__ = ()
    plain_type: Any
    watched: Locations
    adopt: Callable[[Any, Hashable], None]
    """This makes the plain container under a key a recording one, if nothing else holds it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_type(*args, **kwargs)  # for code that builds another with type(container)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.plain_type

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._scan()  # pickle and deepcopy iterate over a plain one
        empty = (self.default_factory,) if self.plain_type is collections.defaultdict else ()  # type: ignore[attr-defined]
        if isinstance(self, set):
            return set, (list(set.__iter__(self)),)
        if isinstance(self, list):
            return list, (), None, iter(list.copy(self))
        return self.plain_type, empty, None, None, iter(list(self.plain_type.items(self)))

    def copy(self) -> Any:
        return refill(self.plain_type, self)

    __copy__ = copy

    def __len__(self) -> int:
        # Reading the length is safe. Changing it on the strength of that reading is not.
        if self.watched.log.is_active:
            strand = self.watched.log.ordering.strand()
            strand.measured = (id(self), strand.epoch)
        return self.plain_type.__len__(self)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        self._scan()
        return self._scan_again_after(self.plain_type.__iter__(self))

    def _scan_again_after(self, items: Iterator[Any]) -> Iterator[Any]:
        """Its lock may be gone by the last step. No Python runs between items, so `list(d)` stays one step."""
        return itertools.chain(items, iter(self._end_scan, None))

    def _end_scan(self) -> None:
        self.watched.record(SIZE, READ, "iterates over")

    def _scan(self) -> None:
        self.watched.record(SIZE, READ, "iterates over", 3)

    def _resize(self, verb: str, depth: int = 3) -> Stack:
        watched = self.watched
        stack = watched.record(SIZE, ATOMIC, verb, depth)
        strand = watched.log.ordering.current.strand
        if strand is not None and strand.measured is not None:
            if strand.measured[0] == id(self) and strand.measured[1] in (0, strand.epoch):
                watched.record(SIZE, READ, "reads the length of, then changes", depth)
            strand.measured = None
        return stack


def refill(cls: Any, source: Any) -> Any:
    """Return a shallow copy of `source` as `cls`, made without recording anything."""
    plain = getattr(cls, "plain_type", cls)
    copy = plain.__new__(cls)
    if plain is list:
        list.extend(copy, list.copy(source))
    elif plain is set:
        set.update(copy, source)
    elif plain is collections.OrderedDict:
        for key in list(plain.__iter__(source)):
            plain.__setitem__(copy, key, dict.__getitem__(source, key))
    else:
        dict.update(copy, dict.items(source))
    if plain is collections.defaultdict:
        copy.default_factory = source.default_factory
    return copy
