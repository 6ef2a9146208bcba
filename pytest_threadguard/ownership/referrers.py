"""Say why a leaked object is still alive, by a chain of references that ends at it. The first that exists is taken:

1. From a module of the user's, through no library's globals.
2. From an object of one of the user's classes, though only running code may refer to that in turn.
3. From a library's module. The table in which `threading` has every running thread does not count.

Our own references never count. The search is slow, so it runs once a cause and has a time budget.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from ..model.findings import Finding, Link
from ..runtime import cpython
from ..runtime.attributes import instance_dict
from ..runtime.names import dotted_name
from ..runtime.real import Real
from .records import Record

_SECONDS_A_CAUSE = 2.0
_SECONDS_IN_ALL = 20.0
"""Each search scans the heap, so a cause and the run both have a budget. A finding says when it ran out."""
_LONGEST_CHAIN = 20
_LONGEST_CHAIN_FROM_OBJECT = 5
_OUR_PACKAGE = "pytest_threadguard"
_Goal = Callable[[Any], bool]
_PLAIN_KEYS = (str, int, float, bool, bytes, type(None))


class _OutOfTime(Exception):
    pass


class Referrers:
    def __init__(self, is_users_file: Callable[[str], bool]) -> None:
        self._is_users_file = is_users_file
        self._seconds_left = _SECONDS_IN_ALL
        self._searched: dict[object, tuple[tuple[Link, ...], str]] = {}

    def __call__(self, finding: Finding, record: Record) -> tuple[tuple[Link, ...], str]:
        """The chain, or else why there is none."""
        if finding.cause not in self._searched:
            began = Real.monotonic()
            self._searched[finding.cause] = self._search(record, began, min(_SECONDS_A_CAUSE, self._seconds_left))
            self._seconds_left -= Real.monotonic() - began
        return self._searched[finding.cause]

    def _is_users(self, module: object) -> bool:
        file = instance_dict(module).get("__file__")
        return type(file) is str and self._is_users_file(file)

    def _search(self, record: Record, began: float, seconds: float) -> tuple[tuple[Link, ...], str]:
        import objgraph

        subject = record.subject()
        if subject is None:
            return (), "nothing: it was collected, or is no Python object"
        modules = {name: each for name, each in sys.modules.copy().items() if issubclass(type(each), ModuleType)}
        users = {name: module for name, module in modules.items() if self._is_users(module)}
        libraries = [module for name, module in modules.items() if name not in users]
        ignored = [id(cpython.running_threads()), *map(id, (modules, libraries, sys.modules))]

        def from_users_module(timed: Callable[[_Goal], _Goal]) -> list[Any]:
            barred = [*ignored, *map(id, libraries), *(id(instance_dict(module)) for module in libraries)]
            chain = objgraph.find_ref_chain(users, timed(lambda obj: obj is subject), _LONGEST_CHAIN, barred)
            return list(chain[1:])

        def from_users_object(timed: Callable[[_Goal], _Goal]) -> list[Any]:
            goal = timed(lambda obj: obj is not subject and _module_of(type(obj)) in users)
            return list(objgraph.find_backref_chain(subject, goal, _LONGEST_CHAIN_FROM_OBJECT, ignored))

        def from_any_module(timed: Callable[[_Goal], _Goal]) -> list[Any]:
            goal = timed(lambda obj: objgraph.is_proper_module(obj) and not obj.__name__.startswith(_OUR_PACKAGE))
            return list(objgraph.find_backref_chain(subject, goal, _LONGEST_CHAIN, ignored))

        ignored += _our_references()
        why_not = "no module refers to it, nor any object of yours: keep a reference to stop it by"
        for share, search in ((0.5, from_users_module), (0.75, from_users_object), (1, from_any_module)):
            try:
                if len(chain := search(functools.partial(_until, began + seconds * share))) > 1:
                    return tuple(_links(chain)), ""
                del chain
            except _OutOfTime:
                why_not = "the search ran out of time"
        return (), why_not


def _until(deadline: float, is_goal: _Goal) -> _Goal:
    def timed(obj: Any) -> bool:
        if Real.monotonic() > deadline:
            raise _OutOfTime
        return is_goal(obj)

    return timed


def _module_of(definition: Any) -> str:
    module = definition.__module__ if type(definition) is FunctionType else vars(definition).get("__module__")
    return module if type(module) is str else ""


def _our_references() -> Iterator[int]:
    """Our records and snapshots, and the functions through which a record or the search holds its object."""
    for obj in gc.get_objects():
        if _module_of(obj if type(obj) is FunctionType else type(obj)).startswith(f"{_OUR_PACKAGE}."):
            yield id(obj)
            yield from map(id, obj.__closure__ or ()) if type(obj) is FunctionType else ()


def _links(chain: Sequence[Any]) -> Iterator[Link]:
    is_module = issubclass(type(chain[0]), ModuleType)
    yield Link(chain[0].__name__, "module") if is_module else Link(f"<{dotted_name(type(chain[0]))}>", "object")
    inside: object = None
    for holder, held in pairwise(chain):
        if held is not chain[-1] and _is_namespace(held, holder):
            inside = holder
            continue
        step = _step(holder, held, is_namespace=inside is not None)
        inside = None
        is_named = type(held) is FunctionType or issubclass(type(held), type)
        yield Link(step, f"{type(held).__name__} {held.__qualname__}" if is_named else type(held).__name__)


def _is_namespace(held: object, holder: object) -> bool:
    if type(held) is not dict:
        return False
    if issubclass(type(holder), type):
        return "__module__" in held
    return instance_dict(holder) is held


def _step(holder: Any, held: object, is_namespace: bool) -> str:
    """How `holder` reaches `held`, written as Python."""
    kind = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if value is held:
                return f".{key}" if is_namespace else f"[{key!r:.60}]" if type(key) in _PLAIN_KEYS else "[...]"
    if issubclass(kind, list | tuple):
        items = list.__iter__(holder) if issubclass(kind, list) else tuple.__iter__(holder)
        return next((f"[{index}]" for index, item in enumerate(items) if item is held), "[...]")
    return next((f".{name}" for name, value in _attributes(holder) if value is held), " -> (member)")


def _attributes(holder: Any) -> Iterator[tuple[str, object]]:
    kind = type(holder)
    known = {
        MethodType: ("__self__", "__func__"),
        FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__globals__"),
        CellType: ("cell_contents",),
    }
    # Unlike slots_of, this takes in the members of C types, such as a partial's func.
    slots = [name for cls in kind.__mro__ for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType]
    for name in (*known.get(kind, ()), *slots):
        with contextlib.suppress(AttributeError, ValueError):
            yield name, object.__getattribute__(holder, name)
    yield from list(dict.items(instance_dict(holder)))
