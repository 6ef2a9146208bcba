"""Undo what the normal run set up on first use, so that a schedule can race to set it up again."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ....runtime.attributes import instance_dict

_MISSING = object()
_MOST_ITEMS = 1000
_DEPTH = 3
"""We go through a module, a class in it, an object that the class holds, and that object's containers."""


class _Change(NamedTuple):
    holder: Any
    """This is a class, a dict, a list or a set. The last two change as a whole, and have no key."""
    key: object
    before: Any
    after: Any

    def put(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if type(holder) in (list, set):
            holder.clear()
            (holder.extend if type(holder) is list else holder.update)(value)
        elif not issubclass(type(holder), type):
            holder.pop(key, None) if value is _MISSING else holder.update({key: value})
        elif value is not _MISSING:
            type.__setattr__(holder, str(key), value)
        elif key in vars(holder):
            type.__delattr__(holder, str(key))


class FirstUse:
    """We make this when the test first runs two things at once, since what is set up by then cannot be raced for."""

    def __init__(self, is_explored: Callable[[str, ModuleType], bool]) -> None:
        modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if type(module) is ModuleType and is_explored(name, module)
        }
        self.changes: list[_Change] = []
        self._modules = set(modules)
        self._before: dict[int, tuple[Any, Any]] = {}
        holders: list[Any] = [vars(module) for module in modules.values()]
        for _ in range(_DEPTH + 1):
            holders = [inner for holder in holders for inner in self._remember(holder)]

    def _remember(self, holder: Any) -> Iterator[Any]:
        if id(holder) in self._before or len(contents := _contents(holder)) > _MOST_ITEMS:
            return
        self._before[id(holder)] = (holder, contents)
        for key, value in contents.items() if type(contents) is dict else ():
            cls = type(value)
            if _is_special(key):
                continue
            if cls in (dict, list, set):
                yield value
            elif issubclass(cls, type):
                if self._is_own(value):
                    yield value
            elif self._is_own(cls):
                yield instance_dict(value)

    def _is_own(self, cls: type) -> bool:
        return type(module := vars(cls).get("__module__")) is str and module in self._modules

    def compare(self) -> None:
        """Find what the normal run has set up. A counter goes back too, since it may count what is set up."""
        changes = [change for holder, before in self._before.values() for change in _differences(holder, before)]
        self._before.clear()
        if set_up := [change for change in changes if _was_unset(change)]:
            self.changes = set_up + [each for each in changes if type(each.before) is type(each.after) is int]

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        for change in self.changes:
            change.put(change.before)
        try:
            yield
        finally:
            for change in self.changes:
                change.put(change.after)


def _contents(holder: Any) -> Any:
    return (vars(holder) if issubclass(type(holder), type) else holder).copy()


def _is_special(key: object) -> bool:
    return type(key) is str and key.startswith("__")


def _differences(holder: Any, before: Any) -> Iterator[_Change]:
    after = _contents(holder)
    if type(before) is not dict:
        if len(after) > len(before) and (type(before) is set or not before):  # a list that only grew is a log
            yield _Change(holder, None, before, after)
        return
    for key, value in after.items():
        # An import puts a submodule in its package, and would not do so again.
        if before.get(key, _MISSING) is not value and not _is_special(key) and type(value) is not ModuleType:
            yield _Change(holder, key, before.get(key, _MISSING), value)


def _was_unset(change: _Change) -> bool:
    before = change.before
    is_empty = type(before) in (dict, list, set, tuple, str, bool) and not before
    return before is None or type(before) is object or is_empty or type(change.holder) in (list, set)
