"""Read from the source what had to be true for a line to run, such as `_client is None`. We call that a guard."""

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ..introspection.source import paths_in

MISSING: Any = object()
"""The result of a lookup that fails. It lets `except KeyError:` be written as a condition too."""
Path = Sequence[ast.AST]
"""The nodes from a function down to one inside it."""


def guards_of(path: Path) -> list[ast.expr]:
    """Return the conditions around the last node, and those that would have left the block before it."""
    guards = list(_conditions_along(path))
    node = path[-1]
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr != "start"):
        # A lookup that runs code may fill itself, as that of a defaultdict or a cached_property does.
        # That of `start` is only where we see one of Qt's threads or timers begin.
        guards.append(_is_missing(node))
    for way_out in paths_in(path[0]):
        if isinstance(way_out[-1], ast.Return | ast.Continue | ast.Break) and ends_before(way_out[-1], node):
            shared = sum(ours is theirs for ours, theirs in zip(path, way_out, strict=False))
            if conditions := list(_conditions_along(way_out[shared:])):
                guards.append(_negated(ast.BoolOp(ast.And(), conditions)))
    return guards


def ends_before(first: Any, second: Any) -> bool:
    return bool((first.end_lineno, first.end_col_offset) <= (second.lineno, second.col_offset))


def _conditions_along(path: Path) -> Iterator[ast.expr]:
    for parent, child in pairwise(path):
        match parent:
            case ast.If() | ast.While() | ast.IfExp() if child is not parent.test:
                is_in_body = child in parent.body if isinstance(parent.body, list) else child is parent.body
                yield parent.test if is_in_body else _negated(parent.test)
            case ast.BoolOp() if isinstance(child, ast.expr):
                earlier = parent.values[: parent.values.index(child)]
                yield from earlier if isinstance(parent.op, ast.And) else map(_negated, earlier)
            case ast.Match() if isinstance(child, ast.match_case):
                if isinstance(pattern := child.pattern, ast.MatchValue | ast.MatchSingleton):
                    value = pattern.value if isinstance(pattern, ast.MatchValue) else ast.Constant(pattern.value)
                    yield ast.Compare(parent.subject, [ast.Eq()], [value])
            case ast.Try() if child in parent.handlers:
                yield from map(_is_missing, _lookups_in(parent.body))
            case ast.Try() | ast.With() if isinstance(child, ast.Return):
                yield from (_negated(_is_missing(lookup)) for lookup in _lookups_in(parent.body))


def _lookups_in(block: list[ast.stmt]) -> list[ast.expr]:
    values = (getattr(statement, "value", None) for statement in block)
    return [each for each in values if isinstance(each, ast.Name | ast.Attribute | ast.Subscript | ast.Call)]


def _is_missing(lookup: ast.expr) -> ast.expr:
    return ast.Compare(lookup, [ast.Is()], [ast.Constant(MISSING)])


def _negated(condition: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), condition)
