"""Keep a test from being blamed for what a wider fixture's object starts on first use.

A wider fixture owns what is started in a method of the object that it returned, of an object inside that, or
in the function that it returned. So the worker of a module's `client` is the fixture's, although a test's
`client.send()` started it. The same goes for what a factory has made and kept.
Loops and pools only run the work of others, and adopt nothing.
"""

import contextlib
import dis
import functools
import gc
from collections import deque
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from ..recorder.code_info import CodeInfo
from ..recorder.fixture_values import Adopter, classes_of, held_by, may_adopt, package_name, receiver_of
from ..recorder.notes import Receiver, StartNote
from ..recorder.owners import Owner
from ..runtime import cpython
from ..runtime.attributes import own_attributes
from ..runtime.names import code_of
from .callers import callers_of

_WIDEST_FIRST = {"session": 0, "package": 1, "module": 2, "class": 3}
_STORES = frozenset(map(id, (list, tuple, set, dict, deque)))
"""They go by id, since hashing a class may run its metaclass."""
_DEEPEST_STORE = 2
"""This reaches the items of a list of pairs."""
_MOST_PRODUCTS = 5000
"""A session's factory may make one for each test. A larger container is data."""


class FixtureObjects:
    """This answers, for one note, which fixture's object started it."""

    def __init__(self, adopters: Sequence[Adopter], note: StartNote) -> None:
        earlier = (each for each in adopters if each.serial < note.serial)
        self._adopters = sorted(earlier, key=lambda each: _WIDEST_FIRST.get(each.owner.scope or "", 4))
        self._note = note

    def owner(self) -> Owner | None:
        """The innermost frame decides. Failing that, the fixture may hold the resource itself."""
        note = self._note
        for position, (info, _) in enumerate(note.stack):
            if not info.hidden and position not in note.passed_through and (owner := self._claim(position, info)):
                return owner
        subject = note.ref() if note.may_be_held else None
        if subject is not None and id(subject) in self._objects:
            return self._objects[id(subject)][0]
        return self._owner_of_part()

    def _owner_of_part(self) -> Owner | None:
        """A part that lies deeper may be shared with others, so what a test starts there by name stays the test's."""
        calls = callers_of(self._note)
        for call in calls:
            obj = call.receiver and call.receiver()
            if obj is None or call.info.standard or any(each.is_start for each in calls if each.cls is call.cls):
                continue
            for adopter in self._adopters:
                if (part := adopter.parts.get(id(obj))) is not None and part() is obj:
                    return adopter.owner
        return None

    @functools.cached_property
    def _objects(self) -> dict[int, tuple[Owner, object]]:
        """A fixture that returned an object comes before one that merely holds it."""
        returned = [(each.owner, value) for each in self._adopters for value in each.values]
        inside = [(owner, held) for owner, value in returned for held in held_by(value)]
        products = [(owner, each) for owner, value in returned for each in _products_of(value, owner)]
        objects = ((owner, receiver_of(value)) for owner, value in reversed([*returned, *inside, *products]))
        return {id(obj): (owner, obj) for owner, obj in objects}

    def _claim(self, position: int, info: CodeInfo) -> Owner | None:
        if (variables := self._note.variables.get(position)) is not None:
            for adopter in self._adopters:
                if any(_is_this_function(function, info.code, variables) for function in adopter.functions):
                    return adopter.owner
        if (receiver := self._note.receivers.get(position)) is not None:
            return self._owner_of_receiver(receiver, info)
        if info.class_name and not cpython.can_read_locals(info.code):
            # It may be that very object, and a doubt must not blame the test.
            for owner, obj in self._objects.values():
                if info.class_name in (cls.__name__ for cls in classes_of(obj)) and may_adopt(obj):
                    return owner
        return None

    def _owner_of_receiver(self, receiver: Receiver, info: CodeInfo) -> Owner | None:
        cls, key, reference, held = receiver
        owner, obj = self._objects.get(key, (None, None))
        is_method = bool(info.class_name) or any(info.code is code_of(each) for each in _attributes_of(cls))
        if type(obj) is cls and (reference is None or reference() is obj) and is_method and may_adopt(obj):
            return owner
        owner, obj = self._objects.get(id(cls), (None, None))
        if owner is not None and info.code.co_name == "__init__" and _is_defined_by(owner, cls):
            return owner
        # A library's handle on the fixture's object, such as a connection of its engine, acts for that object.
        if held and not info.user and package_name(cls) == info.package:
            inside = {id(each()) for each in held}
            for adopter in self._adopters:
                if any(id(each) in inside and package_name(type(each)) == info.package for each in adopter.values):
                    return adopter.owner
        return None


def _products_of(value: Any, fixture: Owner) -> list[object]:
    """Return what a factory or an exit stack has collected by now, so that its fixture can clean that up."""
    kind = type(value)
    is_helper = kind.__module__ == getattr(fixture.body, "__module__", None)
    if kind is FunctionType:
        stores = gc.get_referents(*value.__closure__ or ())
    elif is_helper or issubclass(kind, contextlib.ExitStack | contextlib.AsyncExitStack):
        stores = [each for _, each in own_attributes(value)]
    else:
        return []
    products: list[object] = []
    for _ in range(_DEEPEST_STORE):
        small = [each for each in stores if id(type(each)) in _STORES and len(each) <= _MOST_PRODUCTS]
        stores = gc.get_referents(*small)
        products += stores
    return products


def _attributes_of(cls: type) -> list[object]:
    return [each for base in cls.__mro__ for each in list(vars(base).values())]


def _is_defined_by(fixture: Owner, cls: type) -> bool:
    """A class that a fixture defines is its factory. One that it merely returns, as a parameter, is not."""
    body: Any = code_of(fixture.body)
    return body is not None and cls.__qualname__.startswith(f"{body.co_qualname}.<locals>.")


def _is_this_function(function: Any, code: CodeType, variables: Mapping[str, int]) -> bool:
    """Tell apart the partials and closures that share one code object. `variables` has the ids of the frame's."""
    if code_of(function) is not code:
        return False
    bound: dict[str, object] = {}
    if type(function) is functools.partial:
        bound = dict(zip(code.co_varnames[: code.co_argcount], function.args, strict=False)) | function.keywords
    elif type(function) is FunctionType and function.__code__ is code:
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                bound[name] = cell.cell_contents
        # A closure that starts something on first use sets one of its variables meanwhile.
        assigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
        bound = {name: value for name, value in bound.items() if name not in assigned}
    return all(variables[name] == id(value) for name, value in bound.items() if name in variables)
