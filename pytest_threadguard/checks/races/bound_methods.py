"""A method such as `self.acquire = lock.acquire`, bound before the patches came, would go round them."""

import sys
from collections.abc import Iterable
from types import BuiltinMethodType, ModuleType

from ...runtime import cpython_sync
from .swapping import Attributes

_INSTRUMENTED = (cpython_sync.Lock, cpython_sync.RLock, cpython_sync.SimpleQueue)


class BoundMethods:
    """Binds them afresh, for the time of a watch, in `obj`, in some modules, and in the objects that those hold."""

    def __init__(self, obj: object, module_names: Iterable[str]) -> None:
        self._swapped: list[tuple[Attributes, str, object, object]] = []
        modules = [module for name in module_names if (module := sys.modules.get(name)) is not None]
        for holder in map(Attributes, (obj, *modules)):
            self._rebind(holder)
            for value in map(holder.get, holder.names()):
                if not issubclass(type(value), ModuleType | type):
                    self._rebind(Attributes(value))

    def _rebind(self, holder: Attributes) -> None:
        for name in holder.names():
            method = holder.get(name)
            if type(method) is BuiltinMethodType and type(method.__self__) in _INSTRUMENTED:
                holder.set(name, fresh := getattr(method.__self__, method.__name__))
                self._swapped.append((holder, name, method, fresh))

    def restore(self) -> None:
        while self._swapped:
            holder, name, method, fresh = self._swapped.pop()
            if holder.get(name) is fresh:
                holder.set(name, method)
