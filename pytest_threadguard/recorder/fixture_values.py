"""Keep the objects that wider fixtures have returned, and tell the recorder which frames may run their code."""

from __future__ import annotations

import functools
import gc
import logging
import weakref
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ..runtime.attributes import own_attributes
from ..runtime.known_code import RUNS_WORK_FOR_OTHERS, TESTING_PACKAGES
from ..runtime.names import code_of
from ..runtime.references import referents
from .owners import Owner

_PLAIN_DATA = frozenset({"NoneType", "str", "bytes", "int", "float", "bool"})
_MOST_ITEMS = 500
"""A larger container is data, and not a set of clients."""
_DEEPEST_PART = 6
"""This reaches `app.services.mail`, since an object's attributes may lie in a dict of their own."""


class Adopter:
    def __init__(self, owner: Owner, values: list[object], serial: int) -> None:
        self.owner, self.values, self.serial = owner, values, serial
        # A plain function that an object merely refers to may be called by anybody, unlike a closure or a partial.
        inside = (each for value in values for each in held_by(value))
        self.functions = [*filter(_is_function, values), *filter(_is_made_function, inside)]
        methods = (each for value in values for cls in classes_of(value) for each in list(vars(cls).values()))
        defined_outside = (each for each in methods if type(each) is FunctionType and "." not in each.__qualname__)
        self.code = {id(code_of(each)) for each in (*self.functions, *defined_outside)}
        self.parts = _parts_of(values)
        """By id, this has the objects that lay deeper inside the values when the fixture returned them."""


def _parts_of(values: list[object]) -> dict[int, weakref.ref[Any]]:
    parts: dict[int, weakref.ref[Any]] = {}
    level, seen = values, set(map(id, values))
    for _ in range(_DEEPEST_PART):
        inner = (each for obj in level for each in referents(obj)[: _MOST_ITEMS + 1])
        fresh = {id(each): each for each in inner if gc.is_tracked(each) and id(each) not in seen}
        if len(seen) + len(fresh) > _MOST_ITEMS:
            break
        seen.update(fresh)
        level = [each for each in fresh.values() if _is_part(each)]
        parts |= {id(each): weakref.ref(each) for each in level if type(each).__weakrefoffset__}
    return parts


def _is_part(obj: object) -> bool:
    return not issubclass(type(obj), type | logging.Logger) and may_adopt(obj)


class FixtureValues:
    def __init__(self) -> None:
        self.adopters: list[Adopter] = []
        """The list is replaced and never changed, so any thread may read it."""
        self.functions: set[int] = set()
        """These are the ids of code that cannot be recognised by its `self`."""
        self.packages: set[str] = set()

    def offer(self, owner: Owner, values: Iterable[object], serial: int) -> None:
        if adopting := [each for each in values if type(each).__name__ not in _PLAIN_DATA and may_adopt(each)]:
            self.adopters = [*self.adopters, Adopter(owner, adopting, serial)]
            self.functions |= self.adopters[-1].code
            self.packages |= {package_name(type(each)) for each in adopting}

    def has(self, owner: Owner) -> bool:
        return any(each.owner is owner for each in self.adopters)

    def withdraw(self, owner: Owner) -> None:
        self.adopters = [each for each in self.adopters if each.owner is not owner]
        if not self.adopters:
            self.functions, self.packages = set(), set()


def held_by(value: Any) -> list[object]:
    """Return what is directly inside it."""
    value = receiver_of(value)
    kind = type(value)
    if _is_function(value) or issubclass(kind, type):
        return []
    held = [each for _, each in own_attributes(value)]
    if issubclass(kind, dict) and dict.__len__(value) <= _MOST_ITEMS:
        held += list(dict.values(value))
    for container in (list, tuple):
        if issubclass(kind, container) and container.__len__(value) <= _MOST_ITEMS:
            held += container.__iter__(value)
    return held


def _is_function(value: Any) -> bool:
    return (kind := type(receiver_of(value))) is FunctionType or kind is functools.partial


def _is_made_function(value: Any) -> bool:
    """A decorator's wrapper has the name of the function that it wraps, and counts as that."""
    return _is_function(value) and (type(value) is not FunctionType or "<locals>" in value.__qualname__)


def receiver_of(value: Any) -> object:
    if type(value) is functools.partial and type(value.func) is MethodType:
        value = value.func
    return value.__self__ if type(value) is MethodType else value


def classes_of(value: object) -> tuple[type, ...]:
    return value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]


def package_name(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def may_adopt(value: object) -> bool:
    value = receiver_of(value)
    if issubclass(type(value), ModuleType):
        return False
    for cls in classes_of(value):
        package = package_name(cls)
        if package in TESTING_PACKAGES or cls.__name__ in RUNS_WORK_FOR_OTHERS.get(package, ()):
            return False
    return True
