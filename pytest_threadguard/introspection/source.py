"""Read the syntax tree of a file, and find in it the function and the expression that an instruction belongs to."""

import ast
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType

from ..runtime.references import collection_paused

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_FILES_KEPT = 8
"""One search reads a few files, and the next is likely to read the same. A large tree takes megabytes."""


def parse(text: str) -> ast.Module | None:
    """Return None if this is not Python, as when the file was edited after its import."""
    # A finalizer that logs a traceback parses too, and CPython 3.11 and 3.12 fail a parse that another interrupts.
    # The user has had its warnings once, and may make them errors.
    try:
        with collection_paused(), warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


class SourceFile:
    """The tree of a file that cannot be read is empty."""

    def __init__(self, text: str) -> None:
        self.tree = parse(text) or ast.Module([], [])

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Every node's parent. Outer nodes come before inner ones."""
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def function_of(self, code: CodeType) -> ast.AST | None:
        """Return the def, lambda, class or module that was compiled to `code`."""
        if code.co_name == "<module>":
            return self.tree
        line = code.co_firstlineno
        nodes: list[ast.AST] = [self.tree]
        for node in nodes:
            is_named_so = isinstance(node, SCOPES) and getattr(node, "name", "<lambda>") == code.co_name
            if is_named_so and first_line(node) == line:
                return node
            children = ast.iter_child_nodes(node)
            nodes += (each for each in children if first_line(each) <= line <= getattr(each, "end_lineno", line))
        return None


_parsed = functools.lru_cache(maxsize=_FILES_KEPT)(SourceFile)


def source_of(code: CodeType) -> SourceFile:
    return _parsed("".join(linecache.getlines(code.co_filename)))


def first_line(node: ast.AST) -> int:
    """A definition begins at its first decorator. A node without a position gives 0."""
    return getattr([*getattr(node, "decorator_list", ()), node][0], "lineno", 0)


def line_at(code: CodeType, offset: int) -> int:
    return _position(code, offset)[0] or 0


def paths_in(function: ast.AST) -> Iterator[list[ast.AST]]:
    """Yield, for each node of a function, the nodes from the function down to it. Inner functions are not entered."""
    paths = [[function]]
    for path in paths:
        yield path
        if len(path) == 1 or not isinstance(path[-1], SCOPES):
            paths += ([*path, child] for child in ast.iter_child_nodes(path[-1]))


def nodes_around(code: CodeType, offset: int) -> list[ast.AST]:
    """Return the nodes from the function down to the one that this instruction runs, or none without source."""
    function = source_of(code).function_of(code)
    line, end_line, column, end_column = _position(code, offset)
    if function is None or line is None or end_line is None:
        return []

    def is_around(node: ast.AST) -> bool:
        if not isinstance(node, ast.stmt | ast.expr):
            return False
        if column is None or end_column is None:  # Python was told to keep no columns.
            return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        end = (node.end_lineno or 0, node.end_col_offset or 0)
        return (node.lineno, node.col_offset) <= (line, column) and (end_line, end_column) <= end

    return max((path for path in paths_in(function) if is_around(path[-1])), key=len, default=[function])


def _position(code: CodeType, offset: int) -> tuple[int | None, int | None, int | None, int | None]:
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
