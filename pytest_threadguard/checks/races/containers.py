"""Define the recording lists and sets, and the recording type for each plain type."""

import collections
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...runtime.raw_locks import Mutex
from .accesses import ATOMIC, POSITIONS, READ, WRITE
from .mappings import RecordingDict, RecordingMapping
from .recording import PLAIN, Recording

_one_step = Mutex()
"""This keeps an operation and its record together where CPython does the operation in one step."""


class _List(Recording):
    __slots__ = ()

    def __iter__(self: Any) -> Iterator[Any]:
        self._scan()
        if not PLAIN.isdisjoint(map(type, list.__iter__(self))):
            for index in range(list.__len__(self)):
                self.adopt(self, index)
        return self._scan_again_after(list.__iter__(self))  # type: ignore[no-any-return]

    def _touch(self: Any, index: Any, kind: int, verb: str) -> range:
        positions = range(list.__len__(self))
        try:
            touched = positions[index] if type(index) is slice else range(at := positions[index], at + 1)
        except (IndexError, TypeError, ValueError):
            return range(0)  # the list will raise it in its own words
        stack = self.watched.record(POSITIONS, READ, f"{verb} an item of", 3)
        for position in touched:
            stack = self.watched.record(position, kind, verb, 3, stack)
        return touched

    def __getitem__(self: Any, index: Any) -> Any:
        __tracebackhide__ = True
        for position in self._touch(index, READ, "reads"):
            if type(list.__getitem__(self, position)) in PLAIN:
                self.adopt(self, position)
        return list.__getitem__(self, index)

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        __tracebackhide__ = True
        length = list.__len__(self)
        self._touch(index, WRITE, "writes")
        list.__setitem__(self, index, value)
        if type(index) is slice and list.__len__(self) != length:
            self._resize("resizes")

    def append(self: Any, item: object, /) -> None:
        stack = self._resize("appends to")
        with _one_step:
            self.watched.record(list.__len__(self), ATOMIC, "appends", 2, stack)
            list.append(self, item)

    def pop(self: Any, index: Any = -1, /) -> Any:
        __tracebackhide__ = True
        self._resize("pops from")
        if operator.index(index) != -1:
            self.watched.record(POSITIONS, ATOMIC, "moves the items of")
        return list.pop(self, index)


class _Set(Recording):
    __slots__ = ()

    def __repr__(self) -> str:
        return repr(self.copy())

    def __contains__(self: Any, item: Any) -> bool:
        __tracebackhide__ = True
        found = set.__contains__(self, item)
        self.watched.record(_as_member(item), READ, "looks for")
        return found

    def add(self: Any, item: Hashable, /) -> None:
        __tracebackhide__ = True
        self._change(item, not set.__contains__(self, item), "adds")
        set.add(self, item)

    def discard(self: Any, item: Hashable, /) -> None:
        self._change(item, set.__contains__(self, item), "removes")
        set.discard(self, item)

    def remove(self: Any, item: Hashable, /) -> None:
        __tracebackhide__ = True
        self._change(item, set.__contains__(self, item), "removes")
        set.remove(self, item)

    def _change(self, item: Hashable, resizes: bool, verb: str) -> None:
        if resizes:
            stack = self._resize("changes the size of", 4)
            self.watched.record(_as_member(item), ATOMIC, verb, 3, stack)


def _as_member(item: Any) -> Any:
    return frozenset(item) if isinstance(item, set) else item


def _bulk(plain: type, name: str, moves: bool) -> Callable[..., Any]:
    real = getattr(plain, name)

    def change(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        length = plain.__len__(self)  # type: ignore[attr-defined]
        result = real(self, *args, **kwargs)
        if moves or plain.__len__(self) != length:  # type: ignore[attr-defined]
            self._resize("changes")
        if moves:
            self.watched.record(POSITIONS, ATOMIC, "moves the items of")
        return result

    return change


def _search(plain: type, name: str) -> Callable[..., Any]:
    real = getattr(plain, name)

    def search(self: Any, /, *args: Any) -> Any:
        __tracebackhide__ = True
        self._scan()
        return real(self, *args)

    return search


def _recording_type(plain: type) -> type:
    methods: dict[str, Any] = {}
    if plain is list:
        base: type = _List
        moving = ("insert", "remove", "clear", "sort", "reverse", "__delitem__")
        methods |= {name: _bulk(list, name, name in moving) for name in (*moving, "extend", "__iadd__", "__imul__")}
        methods |= {name: _search(list, name) for name in ("__contains__", "__reversed__", "index", "count")}
    elif plain is set:
        base = _Set
        updates = ("update", "difference_update", "intersection_update", "symmetric_difference_update")
        operators = ("__ior__", "__iand__", "__isub__", "__ixor__")
        methods |= {name: _bulk(set, name, False) for name in (*updates, *operators, "pop", "clear")}
    else:
        base = RecordingDict if plain in (dict, collections.defaultdict) else RecordingMapping
        methods["__reversed__"] = _search(plain, "__reversed__")
        if plain is collections.OrderedDict:
            methods["move_to_end"] = _bulk(plain, "move_to_end", True)
    namespace = {"__slots__": ("adopt", "watched"), "__module__": plain.__module__, "plain_type": plain, **methods}
    return type(plain.__name__, (base, plain), namespace)


RECORDING_TYPES = {plain: _recording_type(plain) for plain in PLAIN}
