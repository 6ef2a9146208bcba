"""Read what must_stop and register are given, and say what to do when it cannot work."""

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ...model.parsing import BadValue
from ...model.requirements import STOP_METHODS, StopRequirement
from ...model.severity import Severity
from ...runtime.attributes import find_attribute
from ...runtime.names import code_of, describe_error, safe_repr
from .class_watch import can_be_patched

_USE_A_PREDICATE = "threadguard.register(obj, stopped=lambda obj: ...)"
_EXITS = ("__exit__", "__aexit__")
_READS = ("LOAD_ATTR", "LOAD_METHOD")


def classes(value: object) -> list[type]:
    if isinstance(value, list | tuple | set | frozenset):
        if not value:
            raise BadValue("the list is empty. Name the classes: must_stop([Tracker]).")
        return [_class(each) for each in value]
    shown = value.__name__ if isinstance(value, type) else safe_repr(value)
    raise BadValue(f"give a list, even for one class: @pytest.mark.must_stop([{shown}])")


def method_names(value: object) -> tuple[str, ...]:
    names: Any = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise BadValue(f"{safe_repr(value)} is not the name of a method. Give a string such as 'close'.")
    return tuple(names)


def requirement(
    cls: type, stop: tuple[str, ...] | None, start: str | None, severity: Severity | None
) -> StopRequirement:
    if not can_be_patched(cls):
        raise BadValue(f"{cls.__name__} is a C type, which cannot be patched. Track each one with {_USE_A_PREDICATE}.")
    if start is not None:
        _check_method(cls, start, "start")
    return StopRequirement(cls, stop_methods(cls, stop), start, severity)


def requirement_from_line(line: str) -> StopRequirement:
    name, _, method = (part.strip() for part in line.partition(":"))
    return requirement(_class(name), (method,) if method else None, None, None)


def stop_methods(cls: type, given: tuple[str, ...] | None) -> tuple[str, ...]:
    names = given or tuple(name for name in STOP_METHODS if find_attribute(cls, name) is not None)
    if not names:
        raise BadValue(
            f"{cls.__name__} has no {', '.join(STOP_METHODS[:-1])} or {STOP_METHODS[-1]} method. "
            f"Name the one that stops it: stop='name', or {cls.__name__}:name in the ini file."
        )
    for name in names:
        _check_method(cls, name, "stop")
    return (*names, *_exits_that_stop(cls, names))


def _check_method(cls: type, name: str, role: str) -> None:
    method = find_attribute(cls, name)
    if method is None:
        public = [each for each in dir(cls) if not each.startswith("_") and callable(find_attribute(cls, each))]
        raise BadValue(
            f"{cls.__name__} has no method {name!r}. For {role}=, choose from: {', '.join(public) or 'none'}."
        )
    if isinstance(method, staticmethod | classmethod | property) or not hasattr(method, "__get__"):
        raise BadValue(
            f"{cls.__name__}.{name} is not an instance method. Name one with {role}=, or use {_USE_A_PREDICATE}."
        )


def _class(value: object) -> type:
    found = value
    if isinstance(value, str):
        import pkgutil

        try:
            found = pkgutil.resolve_name(value)
        except Exception as error:
            raise BadValue(
                f"cannot import {value!r} ({describe_error(error)}). Write it as package.module.Class."
            ) from None
    if not isinstance(found, type):
        raise BadValue(f"{safe_repr(value)} is not a class. For a single object, use threadguard.register(obj).")
    return found


def how_to_see_stop(
    obj: object, stop: tuple[str, ...] | None
) -> tuple[tuple[str, ...], Callable[[Any], object] | None]:
    """Return the stop methods for register(), and a predicate if calls to them cannot be seen."""
    cls = type(obj)
    if can_be_patched(cls):
        return stop_methods(cls, stop), None
    sqlite3 = sys.modules.get("sqlite3")
    if stop in (None, ("close",)):
        if sqlite3 is not None and cls is sqlite3.Connection:
            return ("close",), _is_closed_database
        if find_attribute(cls, "closed") is not None:
            return ("close",), lambda obj: obj.closed
    raise BadValue(f"{cls.__name__} is a C type, so calls to it cannot be seen. Use {_USE_A_PREDICATE}.")


def _is_closed_database(connection: Any) -> bool:
    try:
        connection.in_transaction  # noqa: B018 - it raises once closed, and works from any thread
    except sys.modules["sqlite3"].ProgrammingError:
        return True
    return False


class _Work(NamedTuple):
    """This is what a method does to `self`, also through the object's other methods."""

    methods: set[str]
    assigned: set[str]
    used: set[str]
    """An entry looks like `_thread.join`. All ways to stop a part are spelt `_part.stop`."""


def _exits_that_stop(cls: type, stop_methods: Sequence[str]) -> list[str]:
    exits = {name: _work_of(cls, name, until=stop_methods) for name in _EXITS if any(_definitions(cls, name))}
    # Where it can reach a stop method, we see whether it really does.
    return [
        name
        for name, work in exits.items()
        if work.methods.isdisjoint(stop_methods) and any(_covers(work, _work_of(cls, stop)) for stop in stop_methods)
    ]


def _covers(work: _Work, stop: _Work) -> bool:
    return stop.assigned <= work.assigned if stop.assigned else bool(stop.used) and stop.used <= work.used


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """Yield the method's code, and that of its bases, which super() may reach."""
    for base in cls.__mro__:
        if isinstance(code := code_of(vars(base).get(name)), CodeType) and code.co_argcount:
            yield code


def _work_of(cls: type, method: str, until: Sequence[str] = ()) -> _Work:
    work = _Work({method}, set(), set())
    unread = list(_definitions(cls, method))
    while unread and work.methods.isdisjoint(until):
        for step, following in _accesses_to_self(unread.pop()):
            name = step.argval
            if step.opname not in _READS:
                work.assigned.add(name)
            elif not any(_definitions(cls, name)):
                called = following.argval if following.opname in _READS else ""
                work.used.add(f"{name}.{'stop' if called in (*_EXITS, *STOP_METHODS) else called}")
            elif name not in work.methods:
                work.methods.add(name)
                unread += _definitions(cls, name)
    return work


def _accesses_to_self(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Yield each instruction that reads or sets an attribute of `self`, with the instruction after it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for load, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname in (*_READS, "STORE_ATTR") and ("LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF"):
            # From 3.13 one instruction may name two locals.
            variable = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
            if variable == code.co_varnames[0]:
                yield step, following
