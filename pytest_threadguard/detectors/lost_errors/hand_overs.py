"""Find in the source whether work gave its error to other code before it raised it again."""

import ast
from collections.abc import Iterator

from ...introspection.source import line_at, source_of
from ...recorder.code_info import RawStack

_ONLY_TELLS = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log", "print", "add_note"})
_GETS_THE_ERROR = frozenset({"exc_info", "format_exc", "exception"})


def is_handed_over(stack: RawStack, is_output_read: bool) -> bool:
    """`stack` is where the error was raised. To log or print it counts only if the test reads that output."""
    for info, offset in stack:
        if info.standard:
            continue
        for handler in _handlers_around(source_of(info.code).parents, line_at(info.code, offset), info.code.co_name):
            raises = any(isinstance(node, ast.Raise) for node in ast.walk(handler))
            if raises and any(_uses_error(each, handler.name, is_output_read) for each in handler.body):
                return True
    return False


def _handlers_around(parents: dict[ast.AST, ast.AST], line: int, function: str) -> Iterator[ast.ExceptHandler]:
    for node in parents:
        if isinstance(node, ast.Try | ast.TryStar) and node.lineno <= line <= (node.end_lineno or 0):
            scope: ast.AST = node
            while scope in parents and not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
                scope = parents[scope]
            if getattr(scope, "name", "") == function:
                yield from node.handlers


def _uses_error(node: ast.AST, variable: str | None, is_output_read: bool) -> bool:
    if isinstance(node, ast.Raise):
        return False
    if isinstance(node, ast.Expr) and _called(node.value) in _ONLY_TELLS:
        return is_output_read
    if _called(node) in _GETS_THE_ERROR or (isinstance(node, ast.Name) and node.id == variable):
        return True
    return any(_uses_error(child, variable, is_output_read) for child in ast.iter_child_nodes(node))


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))
