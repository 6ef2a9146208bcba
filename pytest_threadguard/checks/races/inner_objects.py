"""Which of the objects inside a watched one are watched with it."""

import abc
import collections
import enum
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...introspection.stacks import Stacks
from .objects import why_unwatchable
from .swapping import Attributes

_MOST_LOOKED_AT = 20_000
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, collections.deque)


class InnerObjects:
    """Instances of the user's classes and of the watched object's own package. Others keep their own rules."""

    def __init__(self, root: object, stacks: Stacks) -> None:
        self._stacks = stacks
        self._module = vars(root).get("__name__") if issubclass(type(root), ModuleType) else None
        cls: Any = root if issubclass(type(root), type) else type(root)
        self._package = str(self._module or cls.__module__).partition(".")[0]
        self._is_followed: dict[type, bool] = {}

    def includes(self, value: object) -> bool:
        cls = type(value)
        if issubclass(cls, type):
            return self._is_class_with_data(value)
        if (known := self._is_followed.get(cls)) is None:
            is_plain = not issubclass(cls, (enum.Enum, BaseException, ModuleType, dict, *_SEQUENCES))
            known = self._is_followed[cls] = is_plain and self._is_own(cls) and not why_unwatchable(value)
        return known

    def _is_own(self, cls: type) -> bool:
        name = str(cls.__module__)
        if (package := name.partition(".")[0]) in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(name), "__file__", None)
        return package == self._package or (type(file) is str and self._stacks.is_users(file))

    def _is_class_with_data(self, cls: Any) -> bool:
        """A watched module's own classes, where one has something other than methods."""
        if type(cls) not in (type, abc.ABCMeta) or cls.__module__ != self._module:
            return False
        attributes = Attributes(cls)
        return any(not hasattr(type(attributes.get(name)), "__get__") for name in attributes.names())

    def held_by(self, holder: object) -> Iterator[object]:
        """In its attributes, and in the containers there at any depth."""
        is_container = issubclass(type(holder), (dict, *_SEQUENCES))
        attributes = Attributes(holder)
        values = [holder] if is_container else list(map(attributes.get, attributes.names()))
        seen: set[int] = set()
        while values and len(seen) < _MOST_LOOKED_AT:
            value: Any = values.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), dict):
                values += list(dict.values(value))
            elif kind := next((each for each in _SEQUENCES if issubclass(type(value), each)), None):
                values += list(kind.__iter__(value))
            elif self.includes(value):
                yield value
