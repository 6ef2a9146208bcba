"""Read the arguments that the markers of several checks have in common."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import pytest

from ..model.parsing import BadValue, parse_duration
from ..settings import markers

Parsers = Mapping[str, Callable[[Any], Any]]


def given_to(item: pytest.Item, marker: str, parsers: Parsers) -> dict[str, Any] | None:
    """Return None without the marker. For each argument the nearest marker wins, and a bad one fails the test."""
    given: dict[str, Any] | None = None
    try:
        for node, mark in reversed(markers.markers_of(item)):
            if mark.name == marker:
                with markers.blaming(node, mark):
                    given = (given or {}) | markers.arguments(mark, parsers, positional=1)
    except markers.MarkerError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return given


def count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadValue(f"{value!r} is not a count. Allowed: a whole number, 1 or more.")
    return value


def time_limit(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise BadValue(f"{value!r} leaves no time. Allowed: seconds, more than zero, such as 0.1, 50ms or 2m.")
    return seconds


def packages(value: object, allows_patterns: bool = False) -> tuple[str, ...]:
    """Return their names, without a final `.*`, since a package includes its modules anyway."""
    given = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = [each.__name__ if isinstance(each, ModuleType) else each for each in given]
    for name in names:
        parts = name.removesuffix(".*").split(".") if isinstance(name, str) else [""]
        if not all((part.replace("*", "x") if allows_patterns else part).isidentifier() for part in parts):
            raise BadValue(f"{name!r} is not a package. Allowed: names as you import them, such as ['my_lib.cache'].")
    return tuple(str(name).removesuffix(".*") for name in names)
