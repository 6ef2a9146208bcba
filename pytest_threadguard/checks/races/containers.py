"""Dicts, lists and sets that record how they are used."""

import collections
import operator
from collections.abc import Callable, Hashable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from ..sync.plain import Mutex
from .accesses import ATOMIC, POSITIONS, READ, SIZE, WRITE, Locations

PLAIN = frozenset({dict, list, set, collections.defaultdict, collections.OrderedDict, collections.Counter})
_MISSING = object()
_one_step = Mutex()
"""Keeps an operation and its record together where CPython does the operation in one step."""


class Recording:
    """The base of every recording container. The methods of `plain_type` do the work."""

    __slots__ = ()
    plain_type: Any
    watched: Locations
    adopt: Callable[[Any, Hashable], None]
    """Makes the plain container under a key a recording one, if nothing else holds it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_type(*args, **kwargs)  # for code that builds another with type(container)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.plain_type

    def __reduce_ex__(self, protocol: Any) -> Any:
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
        if self.watched.recorder.is_active:
            strand = self.watched.recorder.ordering.strand()
            strand.measured = (id(self), strand.epoch)
        return self.plain_type.__len__(self)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        self._scan()
        return self.plain_type.__iter__(self)  # type: ignore[no-any-return]

    def _scan(self) -> None:
        self.watched.record(SIZE, READ, "iterates over", 3)

    def _resize(self, verb: str, depth: int = 3) -> None:
        watched = self.watched
        watched.record(SIZE, ATOMIC, verb, depth)
        strand = watched.recorder.ordering.current.strand
        if strand is not None and strand.measured is not None:
            if strand.measured[0] == id(self) and strand.measured[1] in (0, strand.epoch):
                watched.record(SIZE, READ, "reads the length of, then changes", depth)
            strand.measured = None


def refill(cls: Any, source: Any) -> Any:
    """A shallow copy of `source` as `cls`, made without recording anything."""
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


class _View:
    """Iterates when it is iterated, which may be long after it was made and its lock released."""

    __slots__ = ()
    _mapping: Any
    _method: str

    def _real(self) -> Any:
        return getattr(self._mapping.plain_type, self._method)(self._mapping)

    def __iter__(self) -> Iterator[Any]:
        self._mapping._scan()
        if self._method != "keys":
            self._mapping._adopt_values()
        return iter(self._real())

    def __reversed__(self) -> Iterator[Any]:
        self._mapping._scan()
        return reversed(self._real())

    def __len__(self) -> int:
        return dict.__len__(self._mapping)

    def __contains__(self, item: object) -> bool:
        return item in (self._mapping if self._method == "keys" else self._real())

    def __repr__(self) -> str:
        return repr(self._real())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


class _Keys(_View, KeysView[Any]):
    _method = "keys"


class _Values(_View, ValuesView[Any]):
    _method = "values"


class _Items(_View, ItemsView[Any, Any]):  # type: ignore[misc]
    _method = "items"


class _Mapping(Recording):
    __slots__ = ()

    def _adopt_values(self: Any) -> None:
        if not PLAIN.isdisjoint(map(type, dict.values(self))):
            for key in [key for key, value in list(dict.items(self)) if type(value) in PLAIN]:
                self.adopt(self, key)

    def __getitem__(self: Any, key: Hashable) -> Any:
        __tracebackhide__ = True
        kind = type(dict.get(self, key, _MISSING))
        if kind is object and getattr(self, "default_factory", None) is not None and not dict.__contains__(self, key):
            self._insert_once(key, self.default_factory())
        else:
            self._read(key, kind)
        return self.plain_type.__getitem__(self, key)

    def get(self: Any, key: Hashable, default: object = None, /) -> Any:
        self._read(key, type(dict.get(self, key)))
        return dict.get(self, key, default)

    def __contains__(self: Any, key: Hashable) -> bool:
        self._read(key, None)
        return dict.__contains__(self, key)

    def _read(self, key: Hashable, kind: type | None) -> None:
        watched = self.watched
        if watched.hand_overs and key in watched.hand_overs:
            watched.recorder.ordering.learn(watched.hand_overs[key])
        watched.record(key, READ, "reads", 3)
        if kind in PLAIN:
            self.adopt(self, key)

    def __setitem__(self: Any, key: Hashable, value: object) -> None:
        if not dict.__contains__(self, key):
            self._resize("adds a key to")
        self.watched.record(key, WRITE, "writes")
        self.plain_type.__setitem__(self, key, value)

    def setdefault(self: Any, key: Hashable, default: object = None) -> Any:
        self._insert_once(key, default)
        del default
        if type(dict.get(self, key)) in PLAIN:
            self.adopt(self, key)
        return dict.get(self, key)

    def _insert_once(self: Any, key: Hashable, value: object) -> None:
        """Whoever finds the key there comes after whoever inserted it."""
        watched = self.watched
        if dict.__contains__(self, key):
            if key in watched.hand_overs:
                watched.recorder.ordering.learn(watched.hand_overs[key])
            watched.record(key, READ, "reads", 3)
            return
        self._resize("adds a key to", 4)
        watched.record(key, ATOMIC, "inserts", 3)
        if watched.recorder.is_active:
            watched.recorder.ordering.publish(watched.hand_overs.setdefault(key, {}))
        self.plain_type.setdefault(self, key, value)

    def __delitem__(self: Any, key: Hashable) -> None:
        __tracebackhide__ = True
        self._remove(key, WRITE)
        self.plain_type.__delitem__(self, key)

    def pop(self: Any, key: Hashable, *default: object, **named: object) -> Any:
        __tracebackhide__ = True
        self._remove(key, ATOMIC)
        return self.plain_type.pop(self, key, *default, **named)

    def _remove(self: Any, key: Hashable, kind: int) -> None:
        if dict.__contains__(self, key):
            self._resize("removes a key from", 4)
        self.watched.record(key, kind, "removes", 3)

    def popitem(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        item = self.plain_type.popitem(self, *args, **kwargs)
        self._resize("removes a key from")
        self.watched.record(item[0], ATOMIC, "removes")
        return item

    def clear(self: Any) -> None:
        for key in list(dict.keys(self)):
            self._remove(key, WRITE)
        self.plain_type.clear(self)

    def keys(self: Any) -> Any:
        return _Keys(self)

    def values(self: Any) -> Any:
        return _Values(self)

    def items(self: Any) -> Any:
        return _Items(self)


class _Dict(_Mapping):
    """OrderedDict and Counter update through __setitem__; these two do not."""

    __slots__ = ()

    def update(self: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        changes = dict(*args, **kwargs)
        for key in changes:
            if not dict.__contains__(self, key):
                self._resize("adds a key to")
            self.watched.record(key, WRITE, "writes")
        dict.update(self, changes)

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self


class _List(Recording):
    __slots__ = ()

    def __iter__(self: Any) -> Iterator[Any]:
        self._scan()
        if not PLAIN.isdisjoint(map(type, list.__iter__(self))):
            for index in range(list.__len__(self)):
                self.adopt(self, index)
        return list.__iter__(self)

    def _touch(self: Any, index: Any, kind: int, verb: str) -> range:
        positions = range(list.__len__(self))
        try:
            touched = positions[index] if type(index) is slice else range(at := positions[index], at + 1)
        except (IndexError, TypeError, ValueError):
            return range(0)  # the list will raise it in its own words
        self.watched.record(POSITIONS, READ, f"{verb} an item of", 3)
        for position in touched:
            self.watched.record(position, kind, verb, 3)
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
        self._resize("appends to")
        with _one_step:
            self.watched.record(list.__len__(self), ATOMIC, "appends")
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
            self._resize("changes the size of", 4)
            self.watched.record(_as_member(item), ATOMIC, verb, 3)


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
        base = _Dict if plain in (dict, collections.defaultdict) else _Mapping
        methods["__reversed__"] = _search(plain, "__reversed__")
    namespace = {"__slots__": ("adopt", "watched"), "__module__": plain.__module__, "plain_type": plain, **methods}
    return type(plain.__name__, (base, plain), namespace)


RECORDING_TYPES = {plain: _recording_type(plain) for plain in PLAIN}
