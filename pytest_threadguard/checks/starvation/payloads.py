"""Tell an item that comes back to a queue from a new one, without running its code or prolonging its life."""

import datetime
import enum
import numbers
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ...runtime.attributes import own_attributes

_WIDTH = 12
"""Each put reads its item while the queue's lock is held, so we read only this many fields, to `_DEPTH`."""
_DEPTH = 3
_LONGEST_TEXT = 60
_SCALARS = frozenset({int, float, bool, type(None), complex})
_TEXTS = (str, bytes)
_COLLECTIONS = (tuple, list, set, frozenset, deque)
_BRACKETS: dict[type, str] = {tuple: "()", list: "[]", set: "{}", frozenset: "{}", deque: "[]"}
_VALUES = (enum.Enum, datetime.date, datetime.time, datetime.timedelta, int, float)
_VALUE_MODULES = ("decimal", "fractions", "uuid", "numpy")
_CODE = (FunctionType, MethodType, BuiltinFunctionType, type, ModuleType)


def _is_value(kind: type) -> bool:
    """Priorities, counters and tie-breakers are made of these types. Their identity means nothing."""
    if kind in _SCALARS or issubclass(kind, _VALUES):
        return True
    return kind.__module__ in _VALUE_MODULES and (kind.__name__ == "UUID" or issubclass(kind, numbers.Number))


def fields_of(obj: Any) -> list[tuple[object, object]]:
    """Return the first few (name, value) pairs inside `obj`. The members of a collection have no name."""
    kind = type(obj)
    try:
        if issubclass(kind, dict):
            return list(islice(dict.items(obj), _WIDTH))
        for base in _COLLECTIONS:
            if issubclass(kind, base):
                return [(None, member) for member in islice(base.__iter__(obj), _WIDTH)]
        if issubclass(kind, _CODE):
            return []
        return list(islice(own_attributes(obj), _WIDTH))
    except RuntimeError:  # another thread is changing it
        return []


def sketch(obj: Any, depth: int = _DEPTH) -> str:
    """Describe an object without its repr, which may do anything while the queue's lock is held."""
    kind = type(obj)
    if kind in _SCALARS:
        return "..." if kind is int and obj.bit_length() > 200 else repr(obj)
    for base in _TEXTS:
        if issubclass(kind, base):
            return repr(base.__getitem__(obj, slice(_LONGEST_TEXT)))
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{vars(obj).get('_name_')}"
    if kind in (FunctionType, MethodType, BuiltinFunctionType, type):
        return f"<{getattr(obj, '__name__', kind.__name__)}>"
    fields = fields_of(obj) if depth else []
    if not fields:
        return f"<{kind.__name__}>"
    if issubclass(kind, dict):
        return "{" + ", ".join(f"{sketch(key, 0)}: {sketch(value, depth - 1)}" for key, value in fields) + "}"
    inside = ", ".join((f"{name}=" if type(name) is str else "") + sketch(value, depth - 1) for name, value in fields)
    brackets = _BRACKETS.get(kind)
    return f"{brackets[0]}{inside}{brackets[1]}" if brackets else f"{kind.__name__}({inside})"


def _is_plain_data(obj: object, depth: int = _DEPTH) -> bool:
    """Return whether we can keep the object alive without anybody noticing."""
    kind = type(obj)
    if _is_value(kind) or kind in _TEXTS:
        return True
    if kind.__weakrefoffset__ or hasattr(kind, "__del__") or not depth:
        return False
    is_transparent = issubclass(kind, (dict, *_COLLECTIONS)) or hasattr(kind, "__slots__")
    return is_transparent and all(_is_plain_data(value, depth - 1) for _, value in fields_of(obj))


class Payload:
    """A payload is an object that has been in the queue, as an item or inside one."""

    __slots__ = ("held", "key", "labels", "ref", "served", "shared", "waiting")

    def __init__(self, obj: object) -> None:
        self.key = id(obj)
        self.ref = weakref.ref(obj) if type(obj).__weakrefoffset__ else None
        self.held = obj if self.ref is None else None
        """Plain data takes no weak reference, and once it is freed a new item would get its id."""
        self.labels = 0
        self.waiting = 0
        self.served = False
        self.shared = False
        """It was in two waiting items at once, so it is their context and not what they are."""

    def get(self) -> object:
        return self.held if self.ref is None else self.ref()

    def release_if_unused(self) -> bool:
        if self.held is not None and sys.getrefcount(self.held) <= 2:  # the slot and the argument
            self.held = None
        return self.get() is None


class Payloads:
    """Tracks the payloads of one queue."""

    def __init__(self) -> None:
        self._by_id: dict[int, Payload] = {}
        self._rota: deque[Payload] = deque()

    def arrive(self, item: object) -> tuple[list[Payload], Payload | None]:
        """Return the payloads of an item that is put, and the one that makes it a re-queued item, if any."""
        kind = type(item)
        if _is_value(kind) or issubclass(kind, _TEXTS):
            return [], None
        texts: list[object] = []
        parts = list({id(part): part for part in self._parts(item, texts, _DEPTH)}.values())
        if not parts:
            # Each look-up makes a new bound method, so one that comes again was put back.
            parts = [part for _, part in fields_of(item) if type(part) is MethodType]
        labels = hash(tuple(texts))
        self._forget_some(len(parts) + 2)
        whole = self._payload(item) if self._known(item) or _has_identity(item) else None
        inner = [self._payload(part) for part in parts if part is not item]
        everything = [whole, *inner] if whole else inner
        for payload in everything:
            payload.shared = payload.shared or payload.waiting > 0
            payload.waiting += 1
        returning = whole if whole and whole.served and not whole.shared else None
        # A new envelope around old contents. New contents or another name make it new work.
        if returning is None and all(payload.served for payload in inner):
            returning = next((each for each in inner if not each.shared and each.labels == labels), None)
        for payload in everything:
            payload.labels = labels
        return everything, returning

    def release_unused(self) -> None:
        for payload in self._rota.copy():
            payload.release_if_unused()

    def _parts(self, envelope: object, texts: list[object], depth: int) -> Iterable[object]:
        fields = fields_of(envelope)
        is_tuple = issubclass(type(envelope), tuple)
        for position, (_, part) in enumerate(fields, 1):
            kind = type(part)
            is_last = position == len(fields)
            if kind in _TEXTS:
                texts.append(hash(part))
            elif _is_value(kind) or (kind in (tuple, list, dict, set) and not part):
                continue
            elif issubclass(kind, _CODE) and not (is_last and depth == _DEPTH and kind is FunctionType):
                texts.append(sketch(part))
            elif is_tuple and position == 1 and not is_last and depth == _DEPTH and kind in (tuple, list):
                yield from self._parts(part, texts, depth - 1)  # a sort key, made anew for each put
            elif self._known(part) or _has_identity(part):
                yield part
            elif depth > 1:
                yield from self._parts(part, texts, depth - 1)

    def _known(self, obj: object) -> Payload | None:
        payload = self._by_id.get(id(obj))
        return payload if payload is not None and payload.get() is obj else None

    def _payload(self, obj: object) -> Payload:
        payload = self._known(obj)
        if payload is None:
            payload = self._by_id[id(obj)] = Payload(obj)
            self._rota.append(payload)
        return payload

    def _forget_some(self, count: int) -> None:
        """Look at more payloads than each put adds, so that the table stays in proportion to what is alive."""
        for _ in range(min(count, len(self._rota))):
            payload = self._rota.popleft()
            if not payload.release_if_unused():
                self._rota.append(payload)
            elif self._by_id.get(payload.key) is payload:
                del self._by_id[payload.key]


def _has_identity(obj: object) -> bool:
    """Return whether we can recognise this object later. Any other is known by what it holds."""
    return bool(type(obj).__weakrefoffset__) or _is_plain_data(obj)
