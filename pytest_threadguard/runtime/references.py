"""Follow the references between objects without running any of their code."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
import weakref
from collections.abc import Container, Iterator
from itertools import compress, repeat
from operator import is_
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from .known_code import TESTING_PACKAGES
from .names import code_of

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


def variables_of(task: Any) -> list[object]:
    """Return those of the coroutines of a task. Anything else has none."""
    found: list[object] = []
    coroutine = task.get_coro() if hasattr(type(task), "get_coro") else None
    while coroutine is not None:
        found += gc.get_referents(coroutine)
        coroutine = getattr(coroutine, "cr_await", None)
    return found


def finalizers_of(obj: object) -> list[object]:
    """Return the function and arguments of each `weakref.finalize` of `obj`, except for one that would complain."""
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(obj) if type(ref) is weakref.ref)
    pending = filter(None, (each.peek() for each in callbacks if type(each) is weakref.finalize))
    return [call[1:] for call in pending if "ResourceWarning" not in getattr(code_of(call[1]), "co_names", ())]


def holds(holder: object, ids: Container[int], avoiding: object = None) -> bool:
    """Tell whether `holder` is one of these objects, or leads to one other than through `avoiding`."""
    level, seen = [holder], {id(holder), id(avoiding)}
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


def freed_with(container: object) -> set[int]:
    """Return the ids of what reference counting would free with `container`. That leaves out what is in a cycle."""
    objects: dict[int, object] = {0: object()}
    own_references = sys.getrefcount(objects[0])
    references: dict[int, int] = {}
    freed = [id(container)]
    objects[freed[0]] = container
    for key in freed:
        inner = _note_referents(objects, key)
        for each in inner:
            references[each] = references.get(each, 0) + 1
        freed += [each for each in set(inner) if sys.getrefcount(objects[each]) - own_references == references[each]]
        if len(freed) > _MOST_OBJECTS:
            break
    return set(freed)


def _note_referents(objects: dict[int, object], key: int) -> list[int]:
    """This is a function of its own so that no variable is left holding one."""
    referents = gc.get_referents(objects[key])
    objects.update(zip(map(id, referents), referents, strict=True))
    return list(map(id, referents))


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
