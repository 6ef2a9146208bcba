"""Follow the references between objects without running any of their code."""

import gc
import logging
from collections.abc import Container
from itertools import compress, repeat
from operator import is_
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from .known_code import TESTING_PACKAGES

_LEAD_EVERYWHERE = (type, ModuleType, CodeType, FrameType, GeneratorType, CoroutineType, AsyncGeneratorType)
_DEEPEST = 16
_MOST_OBJECTS = 20_000


def package_of(cls: type) -> str:
    module = vars(cls).get("__module__", "builtins")
    return module.partition(".")[0] if type(module) is str else ""


def of_type(cls: type, objects: list[Any]) -> list[Any]:
    """Those of exactly that type, without a step in Python for each."""
    return list(compress(objects, map(is_, map(type, objects), repeat(cls))))


def attribute_values(obj: object) -> list[Any]:
    """Cheaper than reading its `__dict__` and slots. The values of a dict among them are included."""
    found = gc.get_referents(obj)
    return found + gc.get_referents(*[each for each in of_type(dict, found) if len(each) < 100])


def referents(obj: Any) -> list[Any]:
    """What `obj` holds as its own: not what its class, its module or a running frame does."""
    kind = type(obj)
    if kind is FunctionType:
        return [obj.__closure__, obj.__defaults__]
    if issubclass(kind, _LEAD_EVERYWHERE) or package_of(kind) in TESTING_PACKAGES:
        return []
    return gc.get_referents(obj)


def holds(holder: object, ids: Container[int]) -> bool:
    """Whether `holder` is one of these objects, or leads to one."""
    level, seen = [holder], {id(holder)}
    for _ in range(_DEEPEST):
        if any(id(each) in ids for each in level):
            return True
        # A logger leads to every handler in the process.
        inner = (each for obj in level if not issubclass(type(obj), logging.Logger) for each in referents(obj))
        fresh = {id(each): each for each in inner if gc.is_tracked(each) and id(each) not in seen}
        seen.update(fresh)
        level = list(fresh.values())
        if not level or len(seen) > _MOST_OBJECTS:
            break
    return any(id(each) in ids for each in level)
