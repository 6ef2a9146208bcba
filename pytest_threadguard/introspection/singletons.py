"""Recognise functions behind functools.cache, whose C wrapper leaves no frame on the stack."""

import gc
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..runtime.cpython import CACHE_WRAPPER
from ..runtime.references import of_type


def is_decorated_with_cache(code: CodeType, namespace: dict[str, Any]) -> bool:
    first, *rest = code.co_qualname.split(".")
    found: Any = namespace.get(first)
    for name in rest:
        if not issubclass(type(found), type):
            return False
        found = vars(found).get(name) or vars(found).get(f"_{found.__name__.lstrip('_')}{name}")  # __private
    return any(cached is code for cached in _cached_code(found))


def cached_callees(code: CodeType, namespace: dict[str, Any]) -> frozenset[int]:
    """Ids of the code that `code` calls through an alias such as `get_client = cache(Client)`."""
    named = list(map(namespace.get, code.co_names))
    for module in of_type(ModuleType, named):
        named += map(vars(module).get, code.co_names)
    return frozenset(id(callee) for cache in of_type(CACHE_WRAPPER, named) for callee in _cached_code(cache))


def _cached_code(function: Any) -> Iterator[CodeType]:
    """Peel off decorators, and give the code of every layer below a cache."""
    below_cache = False
    for _ in range(20):
        kind = type(function)
        if kind is staticmethod or kind is classmethod:
            function = function.__func__
        elif kind is property:
            function = function.fget
        elif kind is CACHE_WRAPPER or kind is FunctionType:
            if below_cache and kind is FunctionType:
                yield function.__code__
            below_cache = below_cache or kind is CACHE_WRAPPER
            function = vars(function).get("__wrapped__") or _cache_in_closure(function)
        elif below_cache and issubclass(kind, type):
            function = function.__init__
        else:
            return


def _cache_in_closure(function: Any) -> object:
    """What a decorator without functools.wraps may have wrapped."""
    held = (value for cell in getattr(function, "__closure__", None) or () for value in gc.get_referents(cell))
    return next((value for value in held if type(value) is CACHE_WRAPPER), None)
