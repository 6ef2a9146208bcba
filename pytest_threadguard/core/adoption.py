"""A wider fixture owns what is started through the function or object that it returned."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from . import cpython
from .names import code_of
from .owners import Owner
from .stacks import Role, Site

# These run or take work for others, so what passes through them is not theirs.
_NEVER_ADOPT = frozenset(
    {
        "AbstractEventLoop",
        "AbstractEventLoopPolicy",
        "_AbstractEventLoopPolicy",
        "Runner",
        "TestRunner",
        "IOLoop",
        "Executor",
        "Pool",
    }
)
_RUNNING_PACKAGES = frozenset({"asyncio", "backports", "anyio", "tornado", "concurrent", "multiprocessing"})
_TESTING_PACKAGES = frozenset({"_pytest", "pluggy", "pytest_threadguard"})
_WIDEST_FIRST = {"session": 0, "package": 1, "module": 2, "class": 3}
_MAX_HELD = 500
_MAX_STRANGERS = 5000


class Adoption:
    def __init__(self) -> None:
        self.adopters: list[tuple[Owner, list[object]]] = []
        self.strangers: dict[int, object] = {}
        """By id: plain code, and classes, that no adopter has. Kept for one test, since adopters gain attributes."""
        self.held_code: set[str | int] | None = None
        """Names of the classes, and ids of the functions' code, that adopters have. Kept for one birth."""
        self._familiar: set[Site] = set()

    def offer(self, owner: Owner, values: Iterable[object]) -> None:
        adopting = [value for value in values if value is not None and _may_adopt(value)]
        if adopting:
            adopters = [*self.adopters, (owner, adopting)]
            self.adopters = sorted(adopters, key=lambda adopter: _WIDEST_FIRST.get(adopter[0].scope or "", 4))
            self.strangers.clear()

    def withdraw(self, owner: Owner) -> None:
        self.adopters = [adopter for adopter in self.adopters if adopter[0] is not owner]
        self._familiar.clear()

    def holder_of(self, obj: object) -> Owner | None:
        """The fixture that returned `obj`, or an object that holds it."""
        kind = type(obj)
        if id(kind) in self.strangers:
            return None
        alike = [(owner, held) for owner, held in self._everything_held() if type(held) is kind]
        if not alike:
            self.strangers[id(kind)] = kind
        return next((owner for owner, held in alike if held is obj), None)

    def claim(self, frame: FrameType, site: Site) -> Owner | None:
        """The fixture whose function or method runs in `frame`."""
        if site not in self._familiar:
            if site.hidden or not self._may_run(site):
                if site.role is Role.PLAIN and len(self.strangers) < _MAX_STRANGERS:
                    self.strangers[id(site.code)] = site
                return None
            self._familiar.add(site)
        receiver = cpython.first_argument(frame) if site.class_name else None
        for owner, held in self._everything_held():
            if held is receiver and receiver is not None and _may_adopt(held):
                return owner
            if not site.class_name and code_of(held) is site.code and _shares_closure(held, frame):
                return owner
        return None

    def _may_run(self, site: Site) -> bool:
        held_code = self.held_code
        if held_code is None:
            held = [each for _, each in self._everything_held()]
            kinds = {id(each) if issubclass(type(each), type) else id(type(each)): each for each in held}
            names = {cls.__name__ for each in kinds.values() for cls in _classes(each)}
            held_code = self.held_code = {*names, *(id(code_of(each)) for each in held if type(each) is FunctionType)}
        return (site.class_name or id(site.code)) in held_code

    def _everything_held(self) -> Iterator[tuple[Owner, object]]:
        # A fixture that returned the object comes before one that merely holds it.
        for owner, values in self.adopters:
            for value in values:
                yield owner, _receiver(value)
        for owner, values in self.adopters:
            for value in values:
                for held in _held_by(_receiver(value)):
                    yield owner, _receiver(held)


def _receiver(value: Any) -> object:
    if issubclass(type(value), functools.partial):
        value = value.func
    return value.__self__ if type(value) is MethodType else value


def _classes(value: object) -> tuple[type, ...]:
    return value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]


def _may_adopt(value: object) -> bool:
    value = _receiver(value)
    if issubclass(type(value), ModuleType):
        return False
    for cls in _classes(value):
        package = str(cls.__module__).partition(".")[0]
        if package in _TESTING_PACKAGES or (cls.__name__ in _NEVER_ADOPT and package in _RUNNING_PACKAGES):
            return False
    return True


def _held_by(value: Any) -> list[object]:
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type):
        return []
    held: list[object] = []
    if issubclass(kind, dict) and dict.__len__(value) <= _MAX_HELD:
        held += list(dict.values(value))
    for container in (list, tuple):
        if issubclass(kind, container) and container.__len__(value) <= _MAX_HELD:
            held += container.__iter__(value)
    with contextlib.suppress(AttributeError, TypeError):
        held += list(object.__getattribute__(value, "__dict__").values())
    for cls in kind.__mro__:
        if "__slots__" in vars(cls):
            held += _slot_values(cls, value)
    return held


def _slot_values(cls: type, value: object) -> Iterator[object]:
    for slot in list(vars(cls).values()):
        if type(slot) is MemberDescriptorType:
            try:
                yield slot.__get__(value)
            except AttributeError:
                continue


def _shares_closure(function: Any, frame: FrameType) -> bool:
    """Tell apart closures that one helper made for different fixtures."""
    if type(function) is not FunctionType or function.__code__ is not frame.f_code or not function.__closure__:
        return True
    values = cpython.frame_values(frame, frame.f_code.co_freevars)
    try:
        return all(cell.cell_contents is value for cell, value in zip(function.__closure__, values, strict=True))
    except ValueError:  # a variable that is not assigned yet
        return True
