"""Keep a test from being blamed for a worker that something older than the test started on first use.

A thread, process, pool or handle (never a job or task) is the session's when all three are true:
1. A holder was on the starting stack. That is an older object whose method a library ran, or that the library's handle
   directly holds. Or it is what a global, or an attribute of a class or of an older object, contains, if that was
   tested on the way, as in `if _client is None:`.
2. Nobody asked for it: the user's code did not reach the holder by calling something like `start()`.
3. After teardown the holder still leads to the resource, to the new object that started it, or to the one whose method
   it runs. A flag or state that was tested and then set on the way counts too, since it will not start another.

What a getter or a `functools.cache` function keeps counts as older, whichever test made it.
"""

import enum
import functools
import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..introspection import lazy_slots
from ..recorder.object_ages import ObjectAges
from ..runtime.attributes import instance_dict, own_attributes
from ..runtime.names import code_of
from ..runtime.references import attribute_values, holds
from .callers import Caller
from .records import Record

_MOST_KEYS = 100
_MISSING: Any = object()


def older_holder(record: Record, ages: ObjectAges, with_getters: bool) -> str | None:
    """Names the holder, if there is one. `with_getters` also reads every module's globals, for what getters keep."""
    callers, subject = record.starting_calls(), record.subject()
    if not callers or subject is None:
        return None
    serial = record.creation.serial
    search = _Search(ages, serial, with_getters)
    starter = next((caller.objects()[:1] for caller in callers[:1] if caller.receiver), [])
    new = [each for each in (*starter, record.runs_method_of()) if each is not None and not ages.is_older(each, serial)]
    ids = {id(each) for each in (subject, *new)}
    for position, caller in reversed(list(enumerate(callers))):
        for name, holder in search.holders_in(caller):
            if _is_set_on_the_way(name, holder, callers) or holds(holder, ids):
                called_by_user = any(outer.info.user for outer in callers[position + 1 : position + 2])
                return None if caller.is_start and called_by_user else name
    return None


class _Search:
    def __init__(self, ages: ObjectAges, serial: int, with_getters: bool) -> None:
        self._ages = ages
        self._serial = serial
        self._with_getters = with_getters

    def holders_in(self, caller: Caller) -> Iterator[tuple[str, object]]:
        info = caller.info
        if info.standard:
            return
        if not info.user:
            for obj in caller.objects():
                if not issubclass(type(obj), type) and self.is_older(obj):
                    yield f"a {type(obj).__name__}", obj
        receiver: Any = caller.receiver and caller.receiver()
        root: Any
        for slot in lazy_slots.tested_before(info.code, caller.offset):
            if slot.is_global:
                root, shown = sys.modules.get(info.module), info.module
            elif issubclass(type(receiver), type):
                root, shown = receiver, receiver.__name__
            elif receiver is not None and self.is_older(receiver):
                root, shown = receiver, type(receiver).__name__
            else:
                root, shown = caller.cls, caller.info.class_name  # a new object may still test its class's attribute
            for name, content in _contents(root, slot.names):
                yield f"{shown}.{name}", content

    def is_older(self, obj: object) -> bool:
        return self._ages.is_older(obj, self._serial) or (self._with_getters and self._is_kept_by_a_getter(obj))

    def _is_kept_by_a_getter(self, obj: object) -> bool:
        if id(obj) in self._cached:
            return True
        modules = self._ages.namespaces() if id(obj) in self._globals else []
        for namespace in (*map(vars, type(obj).__mro__), *modules):
            values = list(namespace.items())
            for name in (name for name, value in values if any(each is obj for each in _with_values([value]))):
                if any(lazy_slots.fills_on_first_use(code, name) for _, each in values if (code := _code_in(each))):
                    return True
        return False

    @functools.cached_property
    def _globals(self) -> set[int]:
        return set(map(id, _with_values(gc.get_referents(*self._ages.namespaces()))))

    @functools.cached_property
    def _cached(self) -> set[int]:
        return {id(each) for cache in list(self._ages.caches) for each in attribute_values(cache)}


def _is_set_on_the_way(slot: str, content: object, callers: Sequence[Caller]) -> bool:
    is_state = content is True or issubclass(type(content), enum.Enum)
    name = slot.rpartition(".")[2]
    names = (name, name.lstrip("_"))  # it may be set through a property
    return is_state and any(lazy_slots.assigns(each.info.code, name) for each in callers for name in names)


def _with_values(objects: list[Any]) -> list[Any]:
    """A getter may keep one object for each key."""
    return objects + gc.get_referents(*[each for each in objects if type(each) is dict and len(each) < _MOST_KEYS])


def _contents(root: Any, names: tuple[str, ...]) -> list[tuple[str, object]]:
    """What a chain of attributes ends at. For a method or property, that is the attributes that it reads."""
    holder, holder_name = root, ""
    for name in names if root is not None else ():
        value = _attribute(holder, name)
        is_namespace = issubclass(type(holder), type | ModuleType)
        if code := _code_in(value):
            read = [] if issubclass(type(holder), ModuleType) else code.co_names
            return [(each, found) for each in read if (found := _attribute(holder, each)) is not _MISSING]
        if value is _MISSING or inspect.ismethoddescriptor(value):
            # A key or a method of a container, which is then the holder.
            return [] if is_namespace or holder is root else [(holder_name, holder)]
        holder, holder_name = value, name
    return [(holder_name, holder)] if holder_name else []


def _attribute(obj: Any, name: str) -> Any:
    if issubclass(type(obj), type):
        namespaces = [vars(cls) for cls in (*obj.__mro__, *type(obj).__mro__)]
    else:
        own = instance_dict(obj) if issubclass(type(obj), ModuleType) else dict(own_attributes(obj))
        namespaces = [own, *map(vars, type(obj).__mro__)]
    return next((namespace[name] for namespace in namespaces if name in namespace), _MISSING)


def _code_in(value: Any) -> CodeType | None:
    kind = type(value)
    function = value.fget if kind is property else value.__func__ if kind in (classmethod, staticmethod) else value
    code: Any = code_of(function) if type(function) is FunctionType else None
    return code  # type: ignore[no-any-return]
