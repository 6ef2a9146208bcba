"""Recognise functions behind functools.cache, whose C wrapper leaves no frame on the stack."""

import gc
import sys
from collections.abc import Container, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..recorder.code_info import RawStack
from ..runtime.attributes import instance_dict
from ..runtime.cpython import CACHE_WRAPPER
from ..runtime.references import of_type


def cache_on(stack: RawStack, but: Container[int] = ()) -> Any:
    """Return the outermost cache whose function is running on that stack, other than at the positions in `but`."""
    found = callee = None
    for position, (info, _) in enumerate(stack):
        if info.caches is None:
            namespace = {} if info.hidden else instance_dict(sys.modules.get(info.module))
            info.caches = (_cache_around(info.code, namespace), _cached_callees(info.code, namespace))
        own, of_callees = info.caches
        own = None if position in but else own
        found, callee = own or of_callees.get(callee) or found, id(info.code)
    return found


def _cache_around(code: CodeType, namespace: dict[str, Any]) -> Any:
    first, *rest = code.co_qualname.split(".")
    found: Any = namespace.get(first)
    for name in rest:
        if not issubclass(type(found), type):
            return None
        found = vars(found).get(name) or vars(found).get(f"_{found.__name__.lstrip('_')}{name}")  # __private
    return next((cache for cached, cache in _cached_code(found) if cached is code), None)


def _cached_callees(code: CodeType, namespace: dict[str, Any]) -> dict[int, Any]:
    """Return, by id, the caches of the code that `code` calls through an alias such as `get_client = cache(Client)`."""
    named = list(map(namespace.get, code.co_names))
    for module in of_type(ModuleType, named):
        named += map(vars(module).get, code.co_names)
    return {id(callee): cache for each in of_type(CACHE_WRAPPER, named) for callee, cache in _cached_code(each)}


def _cached_code(function: Any) -> Iterator[tuple[CodeType, Any]]:
    """Peel off decorators, and give the code of every layer below a cache, with that cache."""
    cache = None
    for _ in range(20):
        kind = type(function)
        if kind is staticmethod or kind is classmethod:
            function = function.__func__
        elif kind is property:
            function = function.fget
        elif kind is CACHE_WRAPPER or kind is FunctionType:
            if cache and kind is FunctionType:
                yield function.__code__, cache
            cache = function if kind is CACHE_WRAPPER else cache
            function = vars(function).get("__wrapped__") or _cache_in_closure(function)
        elif cache and issubclass(kind, type):
            function = function.__init__
        else:
            return


def _cache_in_closure(function: Any) -> object:
    """Return what a decorator without functools.wraps may have wrapped."""
    held = (value for cell in getattr(function, "__closure__", None) or () for value in gc.get_referents(cell))
    return next((value for value in held if type(value) is CACHE_WRAPPER), None)
