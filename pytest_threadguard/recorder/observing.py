"""Let a detector see calls as they happen, without any way to disturb them.

- A callback cannot change the arguments, the result or the exception of the call that it observes.
- One frame of ours stands between the caller and the real function, and the callback's is never under it.
- A callback that crashes is reported, and misses only that call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from types import BuiltinMethodType, FrameType, GeneratorType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from ..runtime import cpython
from ..runtime.patching import Function, Patcher
from .guard import CrashGuard

_FRAMES_IN_A_CALLBACK = 20
_Rest = Generator[Any, Any, Any]
"""The part of a callback that runs after the call."""


class Observer:
    """The patches of one detector."""

    def __init__(self, patcher: Patcher, guard: CrashGuard) -> None:
        self._patcher = patcher
        self._guard = guard

    def when_imported(self, module_name: str, patch: Callable[[ModuleType], object]) -> None:
        def guarded(module: ModuleType) -> None:
            with self._guard:
                patch(module)

        self._patcher.when_imported(module_name, guarded)

    def observe(self, function: str, callback: Callable[..., object], on_lookup: bool = False) -> None:
        module_name, _, path = function.partition(":")
        if not module_name or not path:
            raise ValueError(f"cannot observe {function!r}: write it as 'module:Class.method' or 'module:function'")

        def patch(module: ModuleType) -> None:
            *outer, name = path.split(".")
            holder: object = module
            for part in outer:
                holder = getattr(holder, part)
            if on_lookup and isinstance(holder, type):
                self._observe_lookup(holder, name, callback)
            else:
                self.observe_attribute(holder, name, callback)

        self.when_imported(module_name, patch)

    def _observe_lookup(self, cls: type, name: str, callback: Callable[..., object]) -> None:
        """A call through the class, as in `Base.start(self)`, shows its instance only when it is made."""
        unbound = self._wrapper(getattr(cls, name), lambda *args, **kwargs: callback(args[0]) if args else None)
        self._patcher.on_lookup(cls, name, lambda instance: self._before(callback, (instance,), {}), unbound)

    def observe_attribute(self, holder: object, name: str, callback: Callable[..., object]) -> None:
        found = inspect.getattr_static(holder, name)
        if _is_a_bindings(holder, name):
            self._patcher.replace(holder, name, _BoundAnew(found, callback, self._wrapper))
        elif isinstance(found, staticmethod | classmethod):
            self._patcher.wrap_descriptor(holder, name, found, lambda real: self._wrapper(real, callback))
        elif callable(found) and not isinstance(found, type):
            self._patcher.wrap(holder, name, lambda real: self._wrapper(real, callback))
        else:
            raise TypeError(f"cannot observe {name!r}: it is a {type(found).__name__}, not a function or method")

    def _wrapper(self, real: Function, callback: Callable[..., object]) -> Function:
        def observed(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            rest = self._before(callback, args, kwargs)
            try:
                result = real(*args, **kwargs)
            except BaseException:
                if rest is not None:
                    self._after(rest, None, raised=True)
                del args, kwargs  # the traceback reaches this frame, and would close a cycle
                raise
            if rest is not None:
                self._after(rest, result)
            return result

        async def observed_async(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            rest = self._before(callback, args, kwargs)
            try:
                result = await real(*args, **kwargs)
            except BaseException:
                if rest is not None:
                    self._after(rest, None, raised=True)
                del args, kwargs
                raise
            if rest is not None:
                self._after(rest, result)
            return result

        return observed_async if inspect.iscoroutinefunction(real) else observed

    def _before(self, callback: Callable[..., object], args: Any, kwargs: Any) -> _Rest | None:
        if self._guard.broken or not self._patcher.is_active:  # someone patched over us, so we could not be undone
            return None
        try:
            rest = callback(*args, **kwargs)
            if type(rest) is GeneratorType and next(rest, rest) is not rest:
                return rest
        except Exception as error:
            self._guard.caught(error)
        return None

    def _after(self, rest: _Rest, result: object, raised: bool = False) -> None:
        try:
            if not raised:
                rest.send(result)
            rest.close()
        except StopIteration:
            pass
        except Exception as error:
            self._guard.caught(error)


def _is_a_bindings(holder: object, name: str) -> bool:
    has_own_metaclass = isinstance(holder, type) and type(holder) is not type
    return has_own_metaclass and type(getattr(holder, name)) in (BuiltinMethodType, MethodDescriptorType)


class _BoundAnew:
    """This stands for a method of a binding such as Qt's, whose descriptor alone knows whether it is static.

    It copies no docstring: to read one while PySide is being imported breaks its signatures, and may abort the process.
    """

    def __init__(self, found: Any, callback: Function, wrap: Callable[[Function, Function], Function]) -> None:
        self._found, self._callback, self._wrap = found, callback, wrap

    def __get__(self, instance: object, cls: type | None = None) -> Function:
        callback = self._callback if instance is None else MethodType(self._callback, instance)
        return self._wrap(self._found.__get__(instance, cls), callback)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """A mock with `autospec` reads the class's dict, and can be called only if what it finds there can."""
        return self._found(*args, **kwargs)


def observed_caller() -> FrameType:
    """The frame that made the call being observed or, from a library's own listener, that called the listener."""
    listener = cpython.get_frame(2)
    frame: Any = cpython.get_frame(1)
    for _ in range(_FRAMES_IN_A_CALLBACK):
        if frame.f_code is _BEFORE or frame.f_code is _AFTER:
            wrapper: FrameType = frame.f_back
            return wrapper.f_back or wrapper
        if (frame := frame.f_back) is None:
            break
    return listener.f_back or listener


_BEFORE, _AFTER = Observer._before.__code__, Observer._after.__code__
