"""Read what must_stop and register are given, and say what to do when it cannot work."""

import sys
from collections.abc import Callable
from typing import Any

from ...model.parsing import BadValue
from ...model.policy import STOP_METHODS, StopRequirement
from ...model.severity import Severity
from ...runtime.names import describe_error, safe_repr
from .class_watch import can_be_patched, find_attribute
from .with_blocks import exits_that_stop

_USE_A_PREDICATE = "threadguard.register(obj, stopped=lambda obj: ...)"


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
    return (*names, *exits_that_stop(cls, names))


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
    """For register() without stopped=: the methods, and a predicate if calls to them cannot be seen."""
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
