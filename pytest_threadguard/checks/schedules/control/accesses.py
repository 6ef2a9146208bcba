"""List the expressions of each line that lead to data. touches.py follows them to the objects, as the line runs."""

import ast
import contextlib
import dis
import enum
import functools
import itertools
import linecache
from collections import defaultdict
from types import CodeType
from typing import NamedTuple

from ....introspection.source import parse

Position = tuple[int, int]
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_FILES_KEPT = 256
"""Only the lists are kept, and not the trees, so a whole library fits."""


class Path(NamedTuple):
    """A path is a variable followed by attributes and subscripts, as in `self.counts[page]`."""

    variable: str
    steps: "tuple[str | Key, ...]"


class Key(NamedTuple):
    value: object
    """This is a constant, a path, or Ellipsis where it is computed."""


class Mode(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    CALL = enum.auto()
    """The path ends in a method, or is a variable that is called. `argument` is the first one."""


class Access(NamedTuple):
    path: Path
    mode: Mode
    done_at: Position
    argument: Key = Key(...)


class _Lines(ast.NodeVisitor):
    def __init__(self) -> None:
        self.accesses: defaultdict[tuple[int, bool], list[Access]] = defaultdict(list)
        """The key is a line, and whether the expression is in a lambda there."""
        self.loops: set[int] = set()
        self._in_lambda = False
        self._assigned_at: Position | None = None

    def generic_visit(self, node: ast.AST) -> None:
        outer = self._in_lambda, self._assigned_at
        self._in_lambda |= isinstance(node, ast.Lambda)
        if isinstance(node, ast.stmt):
            line, column = _end(node)  # an assignment stores after its value's last call
            is_assignment = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
            self._assigned_at = (line, column + 1) if is_assignment else None
        if isinstance(node, ast.For | ast.AsyncFor):
            self.loops.add(node.iter.lineno)
        if isinstance(node, ast.AugAssign):
            self._note(node.target, Mode.READ, _end(node.target))
        super().generic_visit(node)
        self._in_lambda, self._assigned_at = outer

    def _note(self, node: ast.expr, mode: Mode, done_at: Position, argument: ast.expr | None = None) -> None:
        if (path := _path(node)) is not None:
            self.accesses[node.lineno, self._in_lambda].append(Access(path, mode, done_at, _key(argument)))

    def _visit_parts(self, node: ast.expr) -> None:
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Subscript):
                self.visit(node.slice)
            node = node.value
        if not isinstance(node, ast.Name):
            self.visit(node)

    def _visit_path(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        self._visit_parts(node)
        if isinstance(node.ctx, ast.Load):
            self._note(node, Mode.READ, _end(node))
        else:
            self._note(node, Mode.WRITE, self._assigned_at or _end(node))

    visit_Name = visit_Attribute = visit_Subscript = _visit_path

    def visit_comprehension(self, node: ast.comprehension) -> None:
        """Its variables are its own, though the function around it would take them for globals."""
        self.loops.add(node.iter.lineno)
        for part in (node.iter, *node.ifs):
            self.visit(part)

    def visit_Call(self, node: ast.Call) -> None:
        self._visit_parts(node.func)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        if isinstance(node.func, ast.Attribute | ast.Name):
            self._note(node.func, Mode.CALL, _end(node), node.args[0] if node.args else None)


def _end(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _path(node: ast.expr | None) -> Path | None:
    if isinstance(node, ast.Name):
        return Path(node.id, ())
    if not isinstance(node, ast.Attribute | ast.Subscript) or (start := _path(node.value)) is None:
        return None
    return Path(start.variable, (*start.steps, node.attr if isinstance(node, ast.Attribute) else _key(node.slice)))


def _key(node: ast.expr | None) -> Key:
    return Key(node.value if isinstance(node, ast.Constant) else _path(node) or ...)


@functools.lru_cache(_FILES_KEPT)
def _lines_of(file: str) -> _Lines:
    lines = _Lines()
    with contextlib.suppress(RecursionError):  # a chain of hundreds of operators
        lines.visit(parse("".join(linecache.getlines(file))) or ast.Pass())
    return lines


class CodeAccesses:
    """Divides the accesses of a function among its lines, and among the calls and awaits within each line."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._file = _lines_of(code.co_filename)
        self._private = set(code.co_varnames) - set(code.co_cellvars)
        self.after_calls: dict[int, list[Access]] = {}
        """CPython can switch threads as a call returns. These offsets follow one, and have data still to touch."""
        self.first_calls: dict[int, Position] = {}
        for line, calls in self._calls().items():
            accesses = [each for each in self.of_line(line) if not self._is_variable(each)]
            for (ended, offset), (following, _) in itertools.pairwise([*sorted(calls), ((1 << 30, 0), 0)]):
                if later := [each for each in accesses if ended < each.done_at <= following]:
                    self.after_calls[offset] = later
                    self.first_calls.setdefault(line, ended)

    def _calls(self) -> dict[int, list[tuple[Position, int]]]:
        calls = defaultdict(list)
        for this, following in itertools.pairwise(dis.get_instructions(self._code)):
            # Another branch may jump to the same place, without any call.
            is_call = this.opname in _CALLS and not following.is_jump_target
            if (is_call or this.opname == "SEND") and (place := this.positions) and place.lineno:
                ended = (place.end_lineno or 0, place.end_col_offset or 0)
                calls[place.lineno].append((ended, following.offset if is_call else this.argval))
        return calls

    def _is_variable(self, access: Access) -> bool:
        return not access.path.steps and (access.mode is Mode.CALL or access.path.variable in self._private)

    def _belongs(self, access: Access) -> bool:
        code = self._code
        if access.mode is Mode.WRITE:  # a comprehension only shares its line with the assignment
            return ".0" not in code.co_varnames and not self._is_variable(access)
        is_called_by_name = access.mode is Mode.CALL and not access.path.steps
        return not is_called_by_name or access.path.variable in (*code.co_varnames, *code.co_freevars)

    def of_line(self, line: int) -> list[Access]:
        accesses = self._file.accesses.get((line, "<lambda>" in self._code.co_qualname), ())
        return list(filter(self._belongs, accesses))

    def before_calls(self, line: int) -> list[Access]:
        first = self.first_calls.get(line)
        return [
            each for each in self.of_line(line) if first is None or each.done_at <= first or self._is_variable(each)
        ]

    def iterates(self, line: int) -> bool:
        return line in self._file.loops
