"""Define the methods of a recording dict."""

from collections.abc import Hashable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from .accesses import ATOMIC, READ, WRITE
from .recording import PLAIN, Recording

_MISSING = object()


class _View:
    """A view records when it is iterated, which may be long after it was made and its lock released."""

    __slots__ = ()
    _mapping: Any
    _method: str

    def _real(self) -> Any:
        return getattr(self._mapping.plain_type, self._method)(self._mapping)

    def __iter__(self) -> Iterator[Any]:
        self._mapping._scan()
        if self._method != "keys":
            self._mapping._adopt_values()
        items: Iterator[Any] = self._mapping._scan_again_after(iter(self._real()))
        return items

    def __reversed__(self) -> Iterator[Any]:
        self._mapping._scan()
        items: Iterator[Any] = reversed(self._real())
        return items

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


class _Items(_View, ItemsView[Any, Any]):
    _method = "items"


class RecordingMapping(Recording):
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
            watched.log.ordering.learn(watched.hand_overs[key])
        watched.record(key, READ, "reads", 3)
        if kind in PLAIN:
            self.adopt(self, key)

    def __setitem__(self: Any, key: Hashable, value: object) -> None:
        stack = None if dict.__contains__(self, key) else self._resize("adds a key to")
        self.watched.record(key, WRITE, "writes", 2, stack)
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
                watched.log.ordering.learn(watched.hand_overs[key])
            watched.record(key, READ, "reads", 3)
            return
        self._resize("adds a key to", 4)
        watched.record(key, ATOMIC, "inserts", 3)
        if watched.log.is_active:
            watched.log.ordering.publish(watched.hand_overs.setdefault(key, {}))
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


class RecordingDict(RecordingMapping):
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
