"""Say why a leaked object is still alive: the shortest chain of references from a module to it.

Our own references never count. Each step scans the heap, so the search runs once a cause and has a time budget.
"""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from ..model.findings import Finding, Link
from ..runtime import cpython
from ..runtime.attributes import instance_dict
from ..runtime.real import Real
from .records import Record

_SECONDS_A_CAUSE = 2.0
_SECONDS_IN_ALL = 20.0
_LONGEST_CHAIN = 20
_PLAIN_KEYS = (str, int, float, bool, bytes, type(None))


class _OutOfTime(Exception):
    pass


class Referrers:
    def __init__(self) -> None:
        self._seconds_left = _SECONDS_IN_ALL
        self._searched: dict[object, tuple[tuple[Link, ...], str]] = {}

    def __call__(self, finding: Finding, record: Record) -> tuple[tuple[Link, ...], str]:
        """The chain, or else why there is none."""
        if finding.cause not in self._searched:
            began = Real.monotonic()
            self._searched[finding.cause] = _search(record, began + min(_SECONDS_A_CAUSE, self._seconds_left))
            self._seconds_left -= Real.monotonic() - began
        return self._searched[finding.cause]


def _search(record: Record, deadline: float) -> tuple[tuple[Link, ...], str]:
    import objgraph

    def is_goal(obj: Any) -> bool:
        if Real.monotonic() > deadline:
            raise _OutOfTime
        return objgraph.is_proper_module(obj) and not obj.__name__.startswith("pytest_threadguard")

    subject = record.subject()
    if subject is None:
        return (), "nothing: it was collected, or is no Python object"
    try:
        is_goal(None)
        ours = list(_our_references())
        # threading's own table holds every running thread, which tells nothing while there is another holder.
        for ignored in ([*ours, id(cpython.running_threads())], ours):
            chain = objgraph.find_backref_chain(subject, is_goal, max_depth=_LONGEST_CHAIN, extra_ignore=ignored)
            if len(chain) > 1:
                return tuple(_links(chain)), ""
            del chain
    except _OutOfTime:
        return (), "the search ran out of time"
    return (), "no module refers to it: only running code or a reference cycle does"


def _our_references() -> Iterator[int]:
    """Our records and snapshots, and the functions through which a record holds its object."""
    for obj in gc.get_objects():
        module = obj.__module__ if type(obj) is FunctionType else vars(type(obj)).get("__module__")
        if type(module) is str and module.startswith("pytest_threadguard."):
            yield id(obj)


def _links(chain: Sequence[Any]) -> Iterator[Link]:
    yield Link(chain[0].__name__, "module")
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
