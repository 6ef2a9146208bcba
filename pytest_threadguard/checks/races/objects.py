"""Record the attribute accesses of chosen instances, by patching their class."""

import abc
import collections
import enum
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, cast

from ...introspection.stacks import Stacks
from ...runtime import cpython_sync
from ...runtime.attributes import slots_of
from ...runtime.cpython import IMMUTABLE_TYPE
from ...runtime.patching import Patcher
from .accesses import READ, WRITE, Locations, is_flag
from .recording import PLAIN
from .swapping import Attributes, adopt

_MOST_LOOKED_AT = 20_000
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, collections.deque)


def why_unwatchable(obj: object) -> str:
    cls = type(obj)
    if issubclass(cls, threading.local):
        return "each thread has its own attributes on a threading.local"
    if issubclass(cls, types.ModuleType):
        return ""
    if issubclass(cls, type):
        cls = cast(type, obj)
    if cls.__flags__ & IMMUTABLE_TYPE:
        return f"{cls.__name__} is a built-in type"
    return ""


@functools.cache
def _subclass_of(cls: Any) -> Any:
    return type(cls)(cls.__name__, (cls,), {"__slots__": (), "__module__": cls.__module__})


def make_patchable(obj: Any) -> Callable[[], object]:
    """Give a class or a module a type of its own, since its type is built in or shared. Return what undoes that."""
    cls: Any = type(obj)
    subclass = _subclass_of(cls) if issubclass(type(obj), type | types.ModuleType) else None
    if subclass is None:
        return tuple
    if issubclass(cls, type):
        cpython_sync.set_metaclass(obj, subclass)
        return lambda: cpython_sync.set_metaclass(obj, cls)
    object.__setattr__(obj, "__class__", subclass)
    return lambda: object.__setattr__(obj, "__class__", cls)


class _IsData(dict[str, bool]):
    """Says whether a name is stored in the instance. A property is not: what it does inside is recorded instead."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __missing__(self, name: str) -> bool:
        found = type(next((vars(cls)[name] for cls in self._cls.__mro__ if name in vars(cls)), None))
        is_computed = hasattr(found, "__set__") and found is not types.MemberDescriptorType
        self[name] = is_data = not (is_computed or found is types.FunctionType or name.startswith("__"))
        return is_data


class WatchedClass:
    """Swapping an instance's class would break `type(a) is type(b)`, and with it the equality of dataclasses."""

    def __init__(self, cls: Any) -> None:
        self.instances: dict[int, Locations] = {}
        self._patcher = Patcher()
        instances, is_data, slots = self.instances, _IsData(cls), slots_of(cls)
        real_get, real_set, real_delete = cls.__getattribute__, cls.__setattr__, cls.__delattr__

        def __getattribute__(obj: object, name: str) -> Any:
            __tracebackhide__ = True
            watched = instances.get(id(obj))
            if watched is None or not is_data[name]:
                return real_get(obj, name)
            watched.record(name, READ, "reads")
            value = real_get(obj, name)
            if type(value) not in PLAIN:
                if value is None or value is False or watched.hand_overs:
                    watched.has_read(name, value)
                return value
            attributes = Attributes(obj, slots)
            watched.has_read(name, value)
            if attributes.get(name) is not value:
                if vars(cls).get(name) is value:
                    watched.log.skipped[(name,)] = "it belongs to the class"
                return value
            del value
            adopt(watched, attributes, name)
            return attributes.get(name)

        def __setattr__(obj: object, name: str, value: object) -> None:
            __tracebackhide__ = True
            if (watched := instances.get(id(obj))) is not None and is_data[name]:
                old = Attributes(obj, slots).get(name) if is_flag(value) else None
                watched.log.follow(value)
                watched.record_write(name, old, value)
            real_set(obj, name, value)

        def __delattr__(obj: object, name: str) -> None:
            __tracebackhide__ = True
            if (watched := instances.get(id(obj))) is not None and is_data[name]:
                watched.record(name, WRITE, "deletes")
            real_delete(obj, name)

        for method in (__getattribute__, __setattr__, __delattr__):
            self._patcher.replace(cls, method.__name__, method)

    def add(self, obj: object, watched: Locations) -> Callable[[], object]:
        """Watch `obj`. Return a weak reference to it, or a strong one if it allows no other."""
        key = id(obj)
        self.instances[key] = watched
        try:
            return weakref.ref(obj, lambda _: self.instances.pop(key, None))
        except TypeError:
            return lambda: obj

    def close(self) -> None:
        self._patcher.undo()


def stand_in_for(namespace: types.SimpleNamespace) -> Any:
    """SimpleNamespace cannot be patched, so this instance of a subclass forwards to it."""
    methods: dict[str, Any] = {
        "__getattribute__": lambda _, name: getattr(namespace, name),
        "__setattr__": lambda _, name, value: setattr(namespace, name, value),
        "__delattr__": lambda _, name: delattr(namespace, name),
        "__eq__": lambda _, other: other == namespace,
        "__ne__": lambda _, other: other != namespace,
        "__repr__": lambda _: repr(namespace),
    }
    return type("SimpleNamespace", (types.SimpleNamespace,), methods)()


class InnerObjects:
    """Chooses the inner objects to watch: those of the user's classes and of the watched object's package."""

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
        """Return whether this class belongs to the watched module, and has something other than methods."""
        if type(cls) not in (type, abc.ABCMeta) or cls.__module__ != self._module:
            return False
        attributes = Attributes(cls)
        return any(not hasattr(type(attributes.get(name)), "__get__") for name in attributes.names())

    def held_by(self, holder: object) -> Iterator[object]:
        """Yield the objects to watch in its attributes, and in the containers there at any depth."""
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
