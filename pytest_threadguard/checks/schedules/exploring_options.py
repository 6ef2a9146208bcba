"""The arguments of `@pytest.mark.explore_schedules` and of `--threadguard-explore`."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import pytest

from ...model.parsing import BadValue, not_one_of, parse_boolean, parse_duration, parse_severity, unquote
from ...settings import markers
from ...settings.settings import blaming
from .explorer import Options

_GRANULARITIES = ("line", "opcode")


def _seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise BadValue(f"{value!r} is not a seed. Allowed: a whole number.")
    return value


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadValue(f"{value!r} is not a count. Allowed: a whole number, 1 or more.")
    return value


def _packages(value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = []
    for each in given:
        name = each.__name__ if isinstance(each, ModuleType) else each
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.removesuffix(".*").split(".")):
            raise BadValue(f"{name!r} is not a package. Allowed: names as you import them, such as ['my_lib.cache'].")
        top = name.partition(".")[0]
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            raise BadValue(f"there is no package {top!r}. Give its name as you import it.")
        names.append(name.removesuffix(".*"))
    return tuple(names)


def _granularity(value: object) -> str:
    if value not in _GRANULARITIES:
        raise not_one_of("granularity", value, _GRANULARITIES)
    return str(value)


def _time_limit(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise BadValue(f"{value!r} leaves no time. Allowed: seconds, more than zero, such as 60 or 2m.")
    return seconds


_PARSERS: Mapping[str, Callable[[Any], Any]] = {
    "count": _count,
    "seed": _seed,
    "include": _packages,
    "reorder_tasks": parse_boolean,
    "granularity": _granularity,
    "time_limit": _time_limit,
    "severity": parse_severity,
}


def options_of(item: pytest.Item, default: Options) -> Options | None:
    """None without the marker. For each argument the nearest marker wins."""
    given: dict[str, Any] | None = None
    for node, mark in reversed(markers.markers_of(item)):
        if mark.name == "explore_schedules":
            with markers.blaming(node, mark):
                given = (given or {}) | markers.arguments(mark, _PARSERS, positional=1)
    return None if given is None else replace(default, **given)


def options_of_flag(config: pytest.Config) -> Options | None:
    """None without the flag."""
    given = config.getoption("threadguard_explore")
    if given is None or given is True:
        return given and Options()
    text = unquote(given)
    if text and not text.isdecimal() and (config.invocation_params.dir / given.partition("::")[0]).exists():
        # In `--threadguard-explore tests/`, the parser took the path for the count.
        others = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
        config.args = list(dict.fromkeys([given, *others]))
        return Options()
    with blaming("--threadguard-explore"):
        return Options(count=_count(int(text) if text.isdecimal() else given))
