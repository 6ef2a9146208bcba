"""Read the arguments of `@pytest.mark.explore_schedules` and of `--threadguard-explore`."""

import ast
import importlib.util
import sys
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ...model.parsing import BadValue, not_one_of, parse_boolean, parse_severity, unquote
from ...model.severity import Severity
from ...settings.settings import Source, blaming
from .. import marker_arguments
from ..repeating import recover_path

_GRANULARITIES = ("line", "opcode")


@dataclass(frozen=True, kw_only=True)
class Options:
    count: int = 100
    seed: int = 0
    include: tuple[str, ...] = ()
    reorder_tasks: bool = False
    granularity: str = "line"
    time_limit: float = 20.0
    severity: Severity = Severity.ERROR


def _seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise BadValue(f"{value!r} is not a seed. Allowed: a whole number.")
    return value


def _installed_packages(value: object) -> tuple[str, ...]:
    names = marker_arguments.packages(value)
    for top in (name.partition(".")[0] for name in names):
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            raise BadValue(f"there is no package {top!r}. Give its name as you import it.")
    return names


def _granularity(value: object) -> str:
    if value not in _GRANULARITIES:
        raise not_one_of("granularity", value, _GRANULARITIES)
    return str(value)


_PARSERS: marker_arguments.Parsers = {
    "count": marker_arguments.count,
    "seed": _seed,
    "include": _installed_packages,
    "reorder_tasks": parse_boolean,
    "granularity": _granularity,
    "time_limit": marker_arguments.time_limit,
    "severity": parse_severity,
}


def options_of(item: pytest.Item, default: Options) -> Options | None:
    """Return None without the marker."""
    given = marker_arguments.given_to(item, "explore_schedules", _PARSERS)
    return None if given is None else replace(default, **given)


def defaults_of(config: pytest.Config) -> Options:
    """Read `threadguard_explore_defaults`, which holds for the flag and the marker alike."""
    return replace(Options(), **dict(Source(config).lines("threadguard_explore_defaults", _argument)))


def _argument(line: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in unquote(line).partition("="))
    if not equals:
        raise BadValue("write one name=value a line, such as include=my_lib or time_limit=60.")
    if name not in _PARSERS:
        raise not_one_of("argument", name, list(_PARSERS))
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = text.replace(",", " ").split() if name == "include" else text
    return name, _PARSERS[name](value)


def options_of_flag(config: pytest.Config, defaults: Options) -> Options | None:
    """Return None without the flag."""
    given = config.getoption("threadguard_explore")
    if given is None or given is True:
        return given and defaults
    text = unquote(given)
    if not text.isdecimal() and recover_path(config, given):
        return defaults
    with blaming("--threadguard-explore"):
        return replace(defaults, count=marker_arguments.count(int(text) if text.isdecimal() else given))
