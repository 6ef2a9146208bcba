"""Tell whether an object was there before a test, at no cost for each test.

Python does not know an object's age. So before the first test we list, weakly, the instances that modules lead to. The
list grows only when a test has imported a module, or a wider fixture may have set something up for the whole process.
An object that is not in it counts as new.
"""

from __future__ import annotations

import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, is_, not_
from types import CellType, FunctionType, MethodType
from typing import Any

from ..runtime.attributes import instance_dict
from ..runtime.cpython import CACHE_WRAPPER, IMMUTABLE_TYPE
from ..runtime.known_code import PYTESTS_LIBRARIES, TESTING_PACKAGES
from ..runtime.references import package_of

_NOT_SEARCHED = frozenset({*sys.stdlib_module_names, *TESTING_PACKAGES, *PYTESTS_LIBRARIES, "__main__"})
_NOT_FOLLOWED = frozenset({*TESTING_PACKAGES, "importlib", "_frozen_importlib", "_frozen_importlib_external", "typing"})
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SKIP, _CONTAINER, _FOLLOW, _INSTANCE, _CLASS, _CACHE = range(6)
_closure_of = attrgetter("__closure__")
_DEEPEST = 8
"""It counts references from a module's globals. What lies deeper counts as new, and so may be blamed on a test."""
_LARGEST_CONTAINER = 1000
"""A larger container is taken for data, and is not entered."""
_MOST_IN_A_LISTING = 200_000
"""This bounds what one listing costs a large project. What it does not reach counts as new."""
_MOST_BEFORE_FIXTURES_ARE_SKIPPED = 1_000_000


class ObjectAges:
    def __init__(self, next_serial: Callable[[], int]) -> None:
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        """The functools.cache functions that were seen."""
        self.module_count = 0
        """At the last listing."""
        self._next_serial = next_serial
        self._listed: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._modules: set[str] = set()
        self._visited = 0

    def list_new_modules(self) -> None:
        self.module_count = len(sys.modules)
        self._list(self._unlisted(), with_process_state=not self._modules, serial_of_globals=0)

    def list_again(self) -> None:
        if self.module_count and self._visited < _MOST_BEFORE_FIXTURES_ARE_SKIPPED:
            self._list(self.namespaces(), with_process_state=True, serial_of_globals=self._next_serial())

    def has(self, obj: object) -> bool:
        entry = self._listed.get(id(obj))
        return entry is not None and entry[0]() is obj

    def is_older(self, obj: object, serial: int) -> bool:
        """Than the creation with that serial. A global of a module that this test imported counts as older."""
        ref, listed_at = self._listed.get(id(obj), (None, serial))
        if ref is not None and ref() is obj:
            return listed_at < serial
        return bool(self._modules) and any(
            each is obj for namespace in self._unlisted() for each in list(namespace.values())
        )

    def namespaces(self) -> list[dict[str, Any]]:
        """Of the modules that may hold something."""
        return _namespaces(sys.modules.copy())

    def _unlisted(self) -> list[dict[str, Any]]:
        return _namespaces(sys.modules.keys() - self._modules)

    def _list(self, namespaces: list[dict[str, Any]], with_process_state: bool, serial_of_globals: int) -> None:
        self._modules.update(sys.modules)
        serial = self._next_serial()
        level = gc.get_referents(*namespaces)
        if with_process_state:
            level += [logging.root, logging.root.manager]
            if contextvars := sys.modules.get("contextvars"):  # Until it is imported, no variable has a value.
                level += contextvars.copy_context().values()
        seen, roles = {id(vars(sys.modules["builtins"]))}, dict[int, int]()
        for depth in range(_DEEPEST):
            # Most objects are functions or plain values, so those are dealt with in C.
            level = list(filter(gc.is_tracked, level))
            is_function = list(map(is_, map(type, level), repeat(FunctionType)))
            closures = filter(None, map(_closure_of, compress(level, is_function)))  # for decorators
            followed: list[Any] = [*chain.from_iterable(closures)]
            level = list(compress(level, map(not_, is_function)))
            kinds = list(map(id, map(type, level)))
            classes = dict(zip(kinds, map(type, level), strict=True))
            roles |= {key: _role_of(cls) for key, cls in classes.items() if key not in roles}
            for obj in compress(level, map(roles.__getitem__, kinds)):
                if (key := id(obj)) not in seen:
                    seen.add(key)
                    if self._note(obj, roles[id(type(obj))], serial if depth else serial_of_globals):
                        followed.append(obj)
            if not followed or len(seen) > _MOST_IN_A_LISTING:
                break
            level = gc.get_referents(*followed)
        self._visited += len(seen)

    def _note(self, obj: Any, role: int, serial: int) -> bool:
        """Whether to look inside it."""
        if role == _CONTAINER:
            return len(obj) <= _LARGEST_CONTAINER
        if role == _CLASS:
            return package_of(obj) not in _NOT_SEARCHED
        if role == _CACHE:
            self.caches.add(obj)
        elif role == _INSTANCE and not self.has(obj):
            self._listed[id(obj)] = (weakref.ref(obj), serial)
        return True


def _namespaces(modules: Iterable[str]) -> list[dict[str, Any]]:
    searched = sorted(name for name in map(str, modules) if name.partition(".")[0] not in _NOT_SEARCHED)
    return [instance_dict(sys.modules.get(name)) for name in searched]


def _role_of(cls: type) -> int:
    if any(cls is each for each in _CONTAINERS):
        return _CONTAINER
    if issubclass(cls, type):
        return _CLASS
    if cls is CACHE_WRAPPER:
        return _CACHE
    if cls.__flags__ & IMMUTABLE_TYPE:
        holds_state = cls is CellType or cls is MethodType or issubclass(cls, _CONTAINERS)
        return _FOLLOW if holds_state or cls.__name__ in ("SimpleNamespace", "deque", "partial", "_local") else _SKIP
    if package_of(cls) in _NOT_FOLLOWED or issubclass(cls, type(sys)):
        return _SKIP
    return _INSTANCE if cls.__weakrefoffset__ and package_of(cls) not in _NOT_SEARCHED else _FOLLOW
