"""Set a value aside to be rendered later, without running the user's code now or keeping their objects alive.

Plain data is copied, and any other object is held weakly. An exception that has gone is rebuilt from its arguments
and attributes, without its traceback.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

WeakCopy = Callable[[], Any]
"""Calling it gives the value, or the closest thing that is left of it."""

_PLAIN = frozenset(map(id, (str, bytes, int, float, complex, bool, type(None))))
_COLLECTIONS = frozenset(map(id, (tuple, list, set, frozenset)))
"""Types go by id, since hashing one may run its metaclass."""
# A message seldom shows more than this, and the copy is made inside the user's call.
_DEEPEST = 5
_MOST_ITEMS = 30


class _Gone:
    """It is rendered in the place of an object that no longer exists."""

    def __init__(self, as_str: str, as_repr: str = "") -> None:
        self._as_str, self._as_repr = as_str, as_repr or as_str

    def __str__(self) -> str:
        return self._as_str

    def __repr__(self) -> str:
        return self._as_repr


def weak_copy(value: Any, depth: int = _DEEPEST) -> WeakCopy:
    kind = type(value)
    if id(kind) in _PLAIN:
        return lambda: value
    if depth and id(kind) in _COLLECTIONS and len(value) <= _MOST_ITEMS:
        items = [weak_copy(each, depth - 1) for each in tuple(value)]
        return lambda: kind(item() for item in items)
    if depth and kind is dict and len(value) <= _MOST_ITEMS:
        pairs = [(weak_copy(key, depth - 1), weak_copy(each, depth - 1)) for key, each in list(value.items())]
        return lambda: {key(): each() for key, each in pairs}
    substitute = _replica(value, depth) if depth and issubclass(kind, BaseException) else _placeholder(kind)
    if not kind.__weakrefoffset__:
        return substitute
    ref = weakref.ref(value)
    return lambda: substitute() if (alive := ref()) is None else alive


def _placeholder(kind: type) -> WeakCopy:
    gone = _Gone(f"<{kind.__name__}>")
    return lambda: gone


def _replica(error: BaseException, depth: int) -> WeakCopy:
    """Only built-in code makes the replica, so a constructor with effects does not run twice."""
    base: Any = next(cls for cls in type(error).__mro__ if _is_built_in_error(cls))
    _, given, *state = base.__reduce__(error)  # unlike `args`, this has an OSError's file names
    arguments, attributes = weak_copy(given, depth - 1), weak_copy(state[0] if state else None, depth - 1)
    class_ref = weakref.ref(type(error))  # one that a test defines may hold the test's variables
    summary = _Gone(given[0] if given and type(given[0]) is str else "")

    def rebuild() -> object:
        cls = class_ref()
        if cls is None or hasattr(cls, "__del__"):
            return summary
        try:
            replica = base.__new__(cls, *arguments())
            base.__init__(replica, *arguments())
            vars(replica).update(attributes() or {})
            return _Gone(str(replica), repr(replica))
        except Exception:  # it needs something that has gone
            return summary

    return rebuild


def _is_built_in_error(cls: type) -> bool:
    return cls.__module__ == "builtins" and issubclass(cls, BaseException)
