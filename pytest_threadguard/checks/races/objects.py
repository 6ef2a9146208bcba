"""Record the attribute accesses of chosen instances, by patching their class."""

import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from ...runtime import cpython_sync
from ...runtime.attributes import slots_of
from ...runtime.cpython import IMMUTABLE_TYPE
from ...runtime.patching import Patcher
from .accesses import READ, WRITE, Locations, is_flag
from .recording import PLAIN
from .swapping import Attributes, adopt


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
    """A class or a module has a type that is built in, or shared with many. Returns what undoes the change."""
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
    """Whether a name is stored in the instance. A property is not: what it does inside is recorded instead."""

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
                    watched.recorder.skipped[(name,)] = "it belongs to the class"
                return value
            del value
            adopt(watched, attributes, name)
            return attributes.get(name)

        def __setattr__(obj: object, name: str, value: object) -> None:
            __tracebackhide__ = True
            if (watched := instances.get(id(obj))) is not None and is_data[name]:
                old = Attributes(obj, slots).get(name) if is_flag(value) else None
                watched.recorder.follow(value)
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
        """Returns a weak reference to `obj`, or a strong one if it allows no other."""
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
