"""Keep a test from being blamed for what a wider fixture's object starts on first use.

A wider fixture owns what is started in a method of the object that it returned, of an object directly inside that, or
in the function that it returned. So the worker of a module's `client` is the fixture's, although a test's
`client.send()` started it. Loops and pools only run the work of others, and adopt nothing.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from ..introspection.stacks import CodeInfo
from ..runtime import cpython
from ..runtime.attributes import instance_dict, own_attributes
from ..runtime.known_code import RUNS_WORK_FOR_OTHERS, TESTING_PACKAGES
from ..runtime.names import code_of
from .records import Owner

_WIDEST_FIRST = {"session": 0, "package": 1, "module": 2, "class": 3}
_PLAIN_DATA = frozenset({"NoneType", "str", "bytes", "int", "float", "bool"})
_MAX_HELD = 500
_MOST_OF_A_CLASS = 20
_MOST_UNRELATED = 5000


class FixtureObjects:
    def __init__(self) -> None:
        self.adopters: list[tuple[Owner, list[object]]] = []
        self.unrelated_code: dict[int, Any] = {}
        """By id: the CodeInfo of code, and classes, that no adopter has."""
        self.on_new_code: Callable[[], object] = lambda: None
        """Called when `unrelated_code` has to be learnt anew."""
        self._held_code: set[str | int] = set()
        """The class names, packages and ids of code that adopters have."""
        self._containers: list[object] = []
        self._contents: list[type] | None = None
        """The types of what the adopters held when we last looked, which is cheap to compare."""
        self._telling_names: dict[int, tuple[int, list[str]]] = {}
        """By id of an object with very many attributes: their number, and those that are worth reading."""
        self._familiar: set[CodeInfo] = set()
        self._methods: dict[int, tuple[type, set[str | int]]] = {}
        """By id of a class: the names and code that mark a frame as one of its methods."""

    def offer(self, owner: Owner, values: Iterable[object]) -> None:
        adopting = [value for value in values if type(value).__name__ not in _PLAIN_DATA and _may_adopt(value)]
        if adopting:
            adopters = [*self.adopters, (owner, adopting)]
            self.adopters = sorted(adopters, key=lambda adopter: _WIDEST_FIRST.get(adopter[0].scope or "", 4))
            self.begin_test()

    def begin_test(self) -> None:
        self._contents = None

    def refresh(self) -> None:
        """Before a search, since adopters gain attributes."""
        contents = list(map(type, gc.get_referents(*self._containers)))
        if contents == self._contents:
            return
        values = [value for _, values in self.adopters for value in values]
        held_code: set[str | int] = {f"{_package(type(value))}." for value in values}
        alike = {}
        for _, held in self._everything_held():
            if type(held) is FunctionType or type(held) is functools.partial:
                held_code.add(id(code_of(held)))
            else:
                alike[id(_classes(held)[0])] = held
        held_code.update(*map(self._marks_of_methods, alike.values()))
        if held_code != self._held_code or len(self.unrelated_code) >= _MOST_UNRELATED:
            self._held_code = held_code
            self.unrelated_code.clear()
            self.on_new_code()
        holders = [each for value in map(_receiver, values) for each in (value, instance_dict(value))]
        self._containers = [each for each in holders if not _is_large(each)]
        self._contents = list(map(type, gc.get_referents(*self._containers)))

    def withdraw(self, owner: Owner) -> None:
        self.adopters = [adopter for adopter in self.adopters if adopter[0] is not owner]
        self._containers, self._contents = [], None
        self._familiar.clear()
        self._telling_names.clear()
        self._methods.clear()

    def holder_of(self, obj: object) -> Owner | None:
        """The fixture that returned `obj`, or an object that holds it."""
        kind = type(obj)
        if id(kind) in self.unrelated_code:
            return None
        alike = [(owner, held) for owner, held in self._everything_held() if type(held) is kind]
        if not alike:
            self.unrelated_code[id(kind)] = kind
        return next((owner for owner, held in alike if held is obj), None)

    def claim(self, frame: FrameType, info: CodeInfo) -> Owner | None:
        """The fixture whose function or method runs in `frame`."""
        if info not in self._familiar:
            if info.hidden or not self._may_run(info):
                if len(self.unrelated_code) < _MOST_UNRELATED:
                    self.unrelated_code[id(info.code)] = info
                return None
            self._familiar.add(info)
        receiver = cpython.first_argument(frame)
        is_unreadable = not cpython.can_read_locals(info.code)
        for owner, held in self._everything_held():
            if is_unreadable and info.class_name in self._marks_of_methods(held) and _may_adopt(held):
                return owner  # it may be that very object, and a doubt must not blame the test
            if held is receiver and receiver is not None and self._is_method(info, held) and _may_adopt(held):
                return owner
            if code_of(held) is info.code and _is_this_function(held, frame):
                return owner
            if held is type(receiver) and info.code.co_name == "__init__" and _is_defined_by(owner, type(receiver)):
                return owner
        return self._source_of(receiver, info) if info.class_name and not info.user else None

    def _source_of(self, handle: object, info: CodeInfo) -> Owner | None:
        """A library's handle on the fixture's object, such as a connection of its engine, acts for that object."""
        held = self._held_by(handle) if _package(type(handle)) == info.module.partition(".")[0] else ()
        for owner, values in self.adopters:
            for value in values:
                if _package(type(value)) == _package(type(handle)) and any(each is value for each in held):
                    return owner
        return None

    def _may_run(self, info: CodeInfo) -> bool:
        held_code = self._held_code
        package = info.module.partition(".")[0]
        may_be_handle = info.class_name and not info.user and package not in sys.stdlib_module_names
        return (
            info.class_name in held_code
            or id(info.code) in held_code
            or bool(may_be_handle and f"{package}." in held_code)
        )

    def _is_method(self, info: CodeInfo, held: object) -> bool:
        return bool(info.class_name) or id(info.code) in self._marks_of_methods(held)

    def _marks_of_methods(self, held: object) -> set[str | int]:
        """Names find a method under any decorator; code finds one that was defined outside its class."""
        classes = _classes(held)
        if id(classes[0]) not in self._methods:
            functions = [each for cls in classes for each in list(vars(cls).values()) if type(each) is FunctionType]
            marks: set[str | int] = {cls.__name__ for cls in classes}
            marks |= {id(function.__code__) for function in functions}
            self._methods[id(classes[0])] = classes[0], marks
        return self._methods[id(classes[0])][1]

    def _everything_held(self) -> Iterator[tuple[Owner, object]]:
        # A fixture that returned the object comes before one that merely holds it.
        for owner, values in self.adopters:
            for value in values:
                yield owner, _receiver(value)
        for owner, values in self.adopters:
            for value in values:
                for held in self._held_by(_receiver(value)):
                    yield owner, _receiver(held)

    def _held_by(self, value: Any) -> list[object]:
        kind = type(value)
        if kind is FunctionType or kind is functools.partial or issubclass(kind, type):
            return []
        held: list[object] = []
        if issubclass(kind, dict) and dict.__len__(value) <= _MAX_HELD:
            held += list(dict.values(value))
        for container in (list, tuple):
            if issubclass(kind, container) and container.__len__(value) <= _MAX_HELD:
                held += container.__iter__(value)
        attributes = instance_dict(value)
        if len(attributes) <= _MAX_HELD:
            return held + [each for _, each in own_attributes(value)]
        if self._telling_names.get(id(value), (0,))[0] != len(attributes):
            self._telling_names[id(value)] = len(attributes), _telling_names(attributes.copy())
        return held + [attributes.get(name) for name in self._telling_names[id(value)][1]]


def _is_large(value: Any) -> bool:
    return any(issubclass(type(value), kind) and kind.__len__(value) > _MAX_HELD for kind in (dict, list, tuple, set))


def _telling_names(attributes: dict[str, Any]) -> list[str]:
    """A few of each class. Those that are None count as one, since they may be set on first use."""
    by_class: dict[int, list[str]] = {}
    for name, value in attributes.items():
        by_class.setdefault(id(type(value)), []).append(name)
    return [name for names in by_class.values() for name in names[:_MOST_OF_A_CLASS]][:_MAX_HELD]


def _is_defined_by(fixture: Owner, cls: type) -> bool:
    """A class that a fixture defines is its factory. One that it merely returns, as a parameter, is not."""
    body: Any = code_of(fixture.body)
    return body is not None and cls.__qualname__.startswith(f"{body.co_qualname}.<locals>.")


def _receiver(value: Any) -> object:
    if type(value) is functools.partial and type(value.func) is MethodType:
        value = value.func
    return value.__self__ if type(value) is MethodType else value


def _classes(value: object) -> tuple[type, ...]:
    return value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _may_adopt(value: object) -> bool:
    value = _receiver(value)
    if issubclass(type(value), ModuleType):
        return False
    for cls in _classes(value):
        package = _package(cls)
        if package in TESTING_PACKAGES or cls.__name__ in RUNS_WORK_FOR_OTHERS.get(package, ()):
            return False
    return True


def _is_this_function(function: Any, frame: FrameType) -> bool:
    """Tell apart the partials and closures that share one code object."""
    if type(function) is functools.partial:
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        bound = {**dict(zip(names[: code.co_argcount], function.args, strict=False)), **function.keywords}
        given = dict(zip(names, cpython.frame_values(frame, names), strict=True))
        return all(given[name] is value for name, value in bound.items() if name in given)
    if type(function) is not FunctionType or function.__code__ is not frame.f_code or not function.__closure__:
        return True
    values = cpython.frame_values(frame, frame.f_code.co_freevars)
    try:
        return all(cell.cell_contents is value for cell, value in zip(function.__closure__, values, strict=True))
    except ValueError:  # a variable that is not assigned yet
        return True
