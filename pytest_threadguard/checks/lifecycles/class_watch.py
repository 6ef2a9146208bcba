"""Patch classes in place to learn when their instances are made, started and stopped."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import FrameType, FunctionType
from typing import Any

from ...runtime import cpython
from ...runtime.attributes import find_attribute
from ...runtime.patching import Function, Patcher

Watched = tuple[type, tuple[str, ...]]
"""This is a class, and the methods to watch on it and its subclasses."""

_ORIGINAL = "_threadguard_original"


def can_be_patched(cls: type) -> bool:
    return not cls.__flags__ & cpython.IMMUTABLE_TYPE


def _is_ours(attribute: object) -> bool:
    # The mark alone is not enough: functools.wraps copies it to other people's wrappers.
    return type(attribute) is FunctionType and attribute.__globals__ is globals() and _ORIGINAL in vars(attribute)


def _unwrapped(attribute: Any) -> Any:
    return vars(attribute)[_ORIGINAL] if _is_ours(attribute) else attribute


class ClassWatch:
    def __init__(
        self,
        on_init: Callable[[object, FrameType], bool],
        on_init_failed: Callable[[object], None],
        on_call: Callable[[object, Collection[str], bool], None],
    ) -> None:
        """`on_init` says whether the instance is new to it.

        `on_call` gets the method's name and aliases, and whether it has returned: once before, and once after.
        """
        self._on_init = on_init
        self._on_init_failed = on_init_failed
        self._on_call = on_call
        self._wanted: Counter[Watched] = Counter()
        self._patchers: dict[type, Patcher] = {}
        self._dataclasses = Patcher()

    def acquire(self, watched: Watched) -> None:
        if not self._wanted:
            import dataclasses

            self._dataclasses.wrap(dataclasses, cpython.MAKE_DATACLASS, self._watch_dataclasses)
        self._wanted[watched] += 1
        if self._wanted[watched] == 1:
            for cls in _with_subclasses(watched[0]):
                self.cover(cls)
            if "__init__" in watched[1]:
                self._watch_subclassing(watched[0])

    def release(self, watched: Watched) -> None:
        self._wanted[watched] -= 1
        if not self._wanted[watched]:
            del self._wanted[watched]
            self._restore_unwanted()

    def release_all(self) -> None:
        self._wanted.clear()
        self._restore_unwanted()

    def _restore_unwanted(self) -> None:
        for cls in list(self._patchers):
            if not any(wanted in cls.__mro__ or cls in wanted.__mro__ for wanted, _ in self._wanted):
                self._patchers.pop(cls).undo()
        if not self._wanted:
            self._dataclasses.undo()

    def cover(self, cls: type, own_only: bool = False) -> None:
        """Wrap the watched methods of `cls`, and their aliases, unless it inherits our wrappers."""
        names = {name for wanted, methods in list(self._wanted) if wanted in cls.__mro__ for name in methods}
        if not names or not can_be_patched(cls):
            return
        definitions = [(name, _unwrapped(value)) for base in cls.__mro__ for name, value in list(vars(base).items())]
        watched = {id(value) for name, value in definitions if name in names and callable(value)}
        for name in {name for name, value in definitions if name in names or id(value) in watched}:
            attribute = find_attribute(cls, name)
            if _is_ours(attribute) or (own_only and name not in vars(cls)) or not hasattr(attribute, "__get__"):
                continue
            if not isinstance(attribute, staticmethod | classmethod | property):
                aliases = {alias for alias, value in definitions if value is attribute}
                self._patchers.setdefault(cls, Patcher()).replace(cls, name, self._wrapper(cls, name, aliases))

    def _wrapper(self, cls: Any, name: str, aliases: Collection[str]) -> Function:
        original, is_own = find_attribute(cls, name), name in vars(cls)

        def bound(instance: object) -> Any:
            # An inherited method is looked up anew, since a subclass may put a mixin in between.
            if is_own or cls not in type(instance).__mro__:
                return original.__get__(instance, type(instance))
            return getattr(super(cls, instance), name)

        def initialise(instance: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            is_new = self._on_init(instance, cpython.get_frame(1))
            method = bound(instance)
            if getattr(method, "__objclass__", None) is object and type(instance).__new__ is not object.__new__:
                return  # the arguments were for __new__, and object.__init__ now refuses them
            try:
                method(*args, **kwargs)
            except BaseException:
                if is_new:
                    self._on_init_failed(instance)
                raise

        def call(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._on_call(instance, aliases, False)
            result = bound(instance)(*args, **kwargs)
            self._on_call(instance, aliases, True)
            return result

        async def call_async(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._on_call(instance, aliases, False)
            result = await bound(instance)(*args, **kwargs)
            self._on_call(instance, aliases, True)
            return result

        chosen = initialise if name == "__init__" else call_async if inspect.iscoroutinefunction(original) else call
        wrapper = functools.wraps(original)(chosen)
        setattr(wrapper, _ORIGINAL, original)
        if original is object.__init__ and cls.__new__ is object.__new__:
            # Dependency injectors read this, and object's own says (*args, **kwargs).
            vars(wrapper)["__signature__"] = inspect.signature(lambda self, /: None)
        return wrapper

    def _watch_subclassing(self, base: Any) -> None:
        original = vars(base).get("__init_subclass__")
        if _is_ours(getattr(original, "__func__", None)):
            return

        def init_subclass(cls: Any, /, **kwargs: Any) -> None:
            __tracebackhide__ = True
            (original.__get__(None, cls) if original else super(base, cls).__init_subclass__)(**kwargs)
            # Only what it defines: @dataclass would not replace an __init__ of ours.
            self.cover(cls, own_only=True)

        setattr(init_subclass, _ORIGINAL, original)
        self._patchers.setdefault(base, Patcher()).replace(base, "__init_subclass__", classmethod(init_subclass))

    def _watch_dataclasses(self, original: Function) -> Function:
        def make_dataclass(*args: Any, **kwargs: Any) -> type:
            __tracebackhide__ = True
            cls: type = original(*args, **kwargs)
            self.cover(cls, own_only=True)
            return cls

        return make_dataclass


def _with_subclasses(cls: type) -> Iterator[type]:
    """Yield a class and all its subclasses. A base comes before its subclasses."""
    found = [cls]
    for each in found:
        subclasses: list[type] = type.__subclasses__(each)
        found += [subclass for subclass in subclasses if subclass not in found]
    yield from sorted(found, key=lambda each: len(each.__mro__))
