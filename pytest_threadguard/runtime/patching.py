"""All patching and undoing."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, Self

from . import finders

Function = Callable[..., Any]
_INHERITED = object()


class Patcher:
    """A set of patches that are undone together."""

    def __init__(self) -> None:
        self.is_active = True
        """False once undone. A wrapper that someone patched over is still called then, and should do nothing."""
        self._patches: list[tuple[Any, str, object, object]] = []
        self._imports: _ImportWatcher | None = None

    def replace(self, holder: object, name: str, value: object) -> None:
        previous = vars(holder).get(name, _INHERITED)
        (type.__setattr__ if _has_own_setter(holder) else setattr)(holder, name, value)
        self._patches.append((holder, name, previous, value))

    def wrap(self, holder: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Put `make_wrapper(original)` in place of a function or method, if there is one."""
        original = getattr(holder, name, None)
        if isinstance(original, BuiltinFunctionType) and isinstance(holder, ModuleType):
            self.replace(holder, name, StandIn.of(holder, name, make_wrapper(original)))
        elif original is not None:
            self.replace(holder, name, functools.wraps(original)(make_wrapper(original)))

    def on_lookup(self, cls: type, name: str, callback: Callable[[Any], object], unbound: object = None) -> None:
        """Call back when an instance's method is looked up. No frame of ours is then under the method.

        `unbound` takes the method's place for a lookup on the class.
        """
        self.replace(cls, name, _Lookup(vars(cls)[name], callback, unbound))

    def removed(self) -> list[str]:
        """The patches that someone took off, by putting back what was there before them."""
        now = (
            (holder, name, vars(holder).get(name, _INHERITED), previous) for holder, name, previous, _ in self._patches
        )
        return sorted(
            {f"{holder.__name__}.{name}" for holder, name, value, previous in now if _is_within(value, previous)}
        )

    def wrap_descriptor(self, cls: object, name: str, found: Any, make_wrapper: Callable[[Function], Function]) -> None:
        """The same for a staticmethod or classmethod."""
        self.replace(cls, name, type(found)(functools.wraps(found.__func__)(make_wrapper(found.__func__))))

    def when_imported(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        """Call `patch` for each module of that name, now or once the user imports it.

        Importing it ourselves would cost every run, and gevent must be able to patch first.
        """
        if self._imports is None:
            self._imports = _ImportWatcher()
            finders.add(self._imports)
        self._imports.callbacks.setdefault(name, []).append(patch)
        if (module := sys.modules.get(name)) is not None:
            patch(module)

    def undo(self) -> None:
        self.is_active = False
        if self._imports is not None:
            self._imports.callbacks.clear()
            if self._imports in sys.meta_path:
                sys.meta_path.remove(self._imports)
            self._imports = None
        while self._patches:
            holder, name, previous, value = self._patches.pop()
            if vars(holder).get(name) is not value:
                continue  # Someone patched over us; restoring would remove their patch.
            is_bypassed = _has_own_setter(holder)
            if previous is _INHERITED:
                (type.__delattr__ if is_bypassed else delattr)(holder, name)
            else:
                (type.__setattr__ if is_bypassed else setattr)(holder, name, previous)


def _has_own_setter(holder: object) -> bool:
    """We bypass a metaclass's `__setattr__`, which may refuse or record the change. PySide's in C forbids that."""
    return isinstance(holder, type) and type(type(holder).__setattr__) is not WrapperDescriptorType


def _is_within(value: object, previous: Any) -> bool:
    while value is not previous and type(previous) is FunctionType and "__wrapped__" in vars(previous):
        previous = vars(previous)["__wrapped__"]
    return value is previous


class _Lookup:
    def __init__(self, method: Any, callback: Callable[[Any], object], unbound: object) -> None:
        self._unbound = unbound
        self._method = method
        self._callback = callback

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        __tracebackhide__ = True
        if instance is not None:
            self._callback(instance)
        elif self._unbound is not None:
            return self._unbound
        return self._method.__get__(instance, cls)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """A mock with `autospec` reads the class's dict, and can be called only if what it finds there can."""
        return self._method(*args, **kwargs)


class _ImportWatcher:
    """A meta path finder that learns when a module has run."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            usable = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in usable)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, callbacks: list[Callable[[ModuleType], object]]) -> None:
        self._loader = loader
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in list(self._callbacks):  # one may add another, which has then seen the module
            callback(module)


class StandIn(functools.partial[Any]):
    """Takes the place of a built-in function. Like that, it can be pickled and never binds as a method."""

    __wrapped__: Function

    @classmethod
    def of(cls, module: ModuleType, name: str, replacement: Function | None = None) -> Self:
        real = getattr(module, name)
        stand_in = cls(replacement or real)
        functools.update_wrapper(stand_in, real, updated=())
        vars(stand_in)["_address"] = f"{module.__name__}:{name}"
        return stand_in

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """pyfakefs replaces only what `inspect` takes for a function, and a test would then write to the real disk."""
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: object = None) -> Self:
        return self

    def __reduce__(self) -> Any:
        return importlib.import_module("pkgutil").resolve_name, (self._address,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
