"""Ignore rules: `field=pattern` pairs that must all match."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .parsing import BadValue, not_one_of, parse_kind, unquote
from .test_ids import without_parameters

FIELDS = ("kind", "name", "target", "started_by", "test", "fixture")
_PAIR = r"""\s*(?P<field>[\w-]+)\s*=(?P<gap>\s*)(?P<pattern>"[^"]*"|'[^']*'|\S*)(?:\s+|$)"""

Facts = Mapping[str, Sequence[str]]
"""For each field, the spellings that a pattern may match."""


class Rule(NamedTuple):
    pairs: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], kinds: Collection[str]) -> "Rule":
        return cls(tuple(_tidy_pair(field, pattern, kinds) for field, pattern in pairs))

    @classmethod
    def parse(cls, line: str, kinds: Collection[str]) -> "Rule":
        line = line.strip()
        if "=" not in line:
            return cls.of([("name", unquote(line))], kinds)
        words = [word.partition("=") for word in line.split()]
        if all(field in FIELDS and pattern for field, _, pattern in words) and not set(line) & set("'\","):
            return cls.of([(field, pattern) for field, _, pattern in words], kinds)  # tidy, as the built-in ones are
        if unquote(line) != line and line.count(line[0]) == 2:
            line = unquote(line)
        pairs, position = [], 0
        while position < len(line):
            match = re.compile(_PAIR).match(line, position)
            if match is None:
                raise BadValue(
                    f"cannot read {line[position:]!r}. Write field=pattern pairs, "
                    'and quote a pattern that has spaces: name="my worker".'
                )
            position = match.end()
            pairs.append((match["field"], _pattern_of(match, is_last=position == len(line))))
        return cls.of(pairs, kinds)

    def matches(self, facts: Facts) -> bool:
        return all(any(map(_matcher(pattern), facts[field])) for field, pattern in self.pairs)

    def covers_kind(self, kind: str) -> bool:
        return all(_matcher(pattern)(kind) for field, pattern in self.pairs if field == "kind")

    def names(self, field: str) -> bool:
        return any(field == named for named, _ in self.pairs)

    def __str__(self) -> str:
        return " ".join(f"{field}={_quoted(pattern)}" for field, pattern in self.pairs)


class Allowance(NamedTuple):
    """A rule from an `allow_leak` marker, and the node that carries the marker."""

    rule: Rule
    node: str


def spellings_of_test(nodeid: str | None) -> list[str]:
    """A test answers to its id and to its own name, each with or without parameters."""
    if nodeid is None:
        return []
    plain = without_parameters(nodeid)
    name = plain.rpartition("::")[2]
    return [nodeid, plain, name, name + nodeid[len(plain) :]]


def _pattern_of(match: re.Match[str], is_last: bool) -> str:
    pattern = match["pattern"]
    if unquote(pattern) != pattern:
        return pattern[1:-1]
    if pattern[:1] in ("'", '"'):
        raise BadValue(f"the quote in {pattern} is not closed.")
    if match["gap"] and pattern.partition("=")[0].lower() in FIELDS and "=" in pattern:
        raise BadValue(f"{match['field']} has no pattern.")
    if pattern.endswith(",") and not is_last:
        raise BadValue(f"separate pairs with spaces, not commas, after {pattern!r}.")
    return pattern


def _tidy_pair(given_field: str, pattern: str, kinds: Collection[str]) -> tuple[str, str]:
    field = given_field.lower().replace("-", "_")
    if field not in FIELDS:
        raise not_one_of("field", given_field, FIELDS)
    if not pattern:
        raise BadValue(f"{field} has no pattern.")
    if field == "kind":
        is_wildcard = "*" in pattern and any(map(_matcher(pattern.lower()), kinds))
        return field, pattern.lower() if is_wildcard else parse_kind(pattern, kinds)
    if field in ("started_by", "test"):
        path, separator, rest = pattern.partition("::")
        path, bracket, parameters = path.partition("[")
        path = path[0].upper() + path[1:] if path[1:3] in (":/", ":\\") else path  # a drive letter has no case
        return field, path.replace("\\", "/").removeprefix("./") + bracket + parameters + separator + rest
    return field, pattern


@functools.cache
def _matcher(pattern: str) -> Callable[[str], object]:
    if "*" not in pattern:
        return pattern.__eq__
    # Only * is special, so that test_x[1] means itself.
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]").replace("?", "[?]"))).match


def _quoted(pattern: str) -> str:
    if not re.search(r"""\s|^['"#;]|,$""", pattern):
        return pattern
    return f"'{pattern}'" if '"' in pattern and "'" not in pattern else '"' + pattern.replace('"', "*") + '"'
