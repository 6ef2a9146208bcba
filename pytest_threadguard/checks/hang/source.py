"""Read from a frame's source what it is doing: the call that it is in, and the `with` blocks around it.

Names are looked up without running any of the user's code, so a property or a call's result is not followed.
"""

import ast
import inspect
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from ...runtime import cpython, cpython_sync
from ...runtime.attributes import instance_dict

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Place(NamedTuple):
    """A frame, and the instruction at which it was when we looked."""

    frame: FrameType
    offset: int


class MethodCall(NamedTuple):
    receiver: ast.expr
    method: str
    line: int


class _Position(NamedTuple):
    """What the source says of one instruction."""

    line: int
    call: ast.Call | None
    iterated: ast.expr | None
    entering: ast.With | ast.AsyncWith | None
    inside: list[ast.expr]


class Source:
    def __init__(self) -> None:
        self._scopes: dict[str, dict[int, list[ast.AST]]] = {}
        self._nodes: dict[CodeType, list[ast.AST]] = {}
        self._calls: dict[CodeType, list[MethodCall]] = {}
        self._positions: dict[tuple[CodeType, int], _Position] = {}

    def line(self, place: Place) -> int:
        return self._position(place).line

    def current_call(self, place: Place) -> ast.Call | None:
        return self._position(place).call

    def iterated(self, place: Place) -> object:
        """What the `for` statement at this place takes its next item from."""
        return value_of(self._position(place).iterated, place.frame)

    def entering(self, place: Place) -> object:
        """The context manager that a `with` statement at this place is entering."""
        statement = self._position(place).entering
        return None if statement is None else value_of(self._items(place, statement)[-1], place.frame)

    def entered(self, place: Place) -> Iterator[tuple[object, int]]:
        """The context managers whose blocks this place is in, with their lines."""
        position = self._position(place)
        earlier = self._items(place, position.entering)[:-1] if position.entering else []
        return ((value_of(item, place.frame), item.lineno) for item in (*position.inside, *earlier))

    def method_calls(self, code: CodeType) -> list[MethodCall]:
        """Those that are written in this function, in their order."""
        if code not in self._calls:
            self._calls[code] = _method_calls(self._nodes_of(code))
        return self._calls[code]

    def method_calls_near(self, place: Place) -> list[MethodCall]:
        """Those of its file that use its names: in its outermost class or function, or on a global."""
        code, line = place.frame.f_code, self.line(place)
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        module: Any = self._scopes_of(code.co_filename)[0][0]
        return [
            call
            for top in module.body
            for call in _method_calls(list(ast.walk(top)))
            if top.lineno <= line <= top.end_lineno
            or own.isdisjoint(node.id for node in ast.walk(call.receiver) if isinstance(node, ast.Name))
        ]

    def _items(self, place: Place, statement: ast.With | ast.AsyncWith) -> list[ast.expr]:
        """Of `with a, b:`, those up to the one that is being entered."""
        items = [item.context_expr for item in statement.items]
        if len(items) == 1:
            return items
        header = range(statement.lineno, (items[-1].end_lineno or 0) + 1)
        return items[: sum(line in header for line in cpython_sync.open_with_statements(place.frame)) or 1]

    def _position(self, place: Place) -> _Position:
        key = code, offset = place.frame.f_code, place.offset
        if key not in self._positions:
            line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
            start, end = (line or code.co_firstlineno, column or 0), (end_line, end_column)
            call = iterated = entering = None
            inside: list[ast.expr] = []
            for node in self._nodes_of(code):
                if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
                    call = node
                elif isinstance(node, ast.With | ast.AsyncWith | ast.For) and _start(node) <= start <= _end(node):
                    is_in_header = start < _start(node.body[0])
                    if isinstance(node, ast.For):
                        iterated = node.iter if is_in_header else iterated
                    elif is_in_header:
                        entering = node
                    else:
                        inside += [item.context_expr for item in node.items]
            self._positions[key] = _Position(start[0], call, iterated, entering, inside)
        return self._positions[key]

    def _nodes_of(self, code: CodeType) -> list[ast.AST]:
        """Without those of the functions and classes that it defines."""
        if code not in self._nodes:
            scopes = self._scopes_of(code.co_filename).get(0 if code.co_name == "<module>" else code.co_firstlineno, [])
            if code.co_name == "<lambda>":
                everything = ast.walk(self._scopes_of(code.co_filename)[0][0])
                scopes = [n for n in everything if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
            nodes = [child for scope in scopes for child in ast.iter_child_nodes(scope)]
            for node in nodes:
                nodes += () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
            self._nodes[code] = nodes
        return self._nodes[code]

    def _scopes_of(self, file: str) -> dict[int, list[ast.AST]]:
        """By their first line, which is a decorator's if they have one. The module is at 0."""
        if file not in self._scopes:
            try:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.parse("".join(linecache.getlines(file)))
            except (SyntaxError, ValueError):  # edited since it was imported, or no Python file
                module = ast.parse("")
            scopes = self._scopes[file] = {0: [module]}
            nodes: list[ast.AST] = [module]
            for node in nodes:
                nodes += (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))
                if isinstance(node, _SCOPES):
                    first = [*getattr(node, "decorator_list", ()), node][0]
                    scopes.setdefault(first.lineno, []).append(node)
        return self._scopes[file]


def may_hold_a_lock(code: CodeType) -> bool:
    """Spares us reading the source of most functions. A `with` block has an exception handler."""
    return bool(code.co_exceptiontable) or "acquire" in code.co_names


def value_of(node: ast.expr | None, frame: FrameType) -> Any:
    """Of a name, an attribute, or an item of a plain container. None if that would take running code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        code = frame.f_code
        is_local = node.id in code.co_varnames or node.id in code.co_cellvars or node.id in code.co_freevars
        return cpython.frame_values(frame, (node.id,))[0] if is_local else frame.f_globals.get(node.id)
    if isinstance(node, ast.Attribute) and (holder := value_of(node.value, frame)) is not None:
        name = node.attr
        if name.startswith("__") and not name.endswith("__") and "." in frame.f_code.co_qualname:
            name = f"_{frame.f_code.co_qualname.split('.')[-2].lstrip('_')}{name}"
        if not issubclass(type(holder), type) and (found := instance_dict(holder).get(name)) is not None:
            return found
        found = inspect.getattr_static(holder, name, None)
        if type(found) is not MemberDescriptorType or issubclass(type(holder), type):
            return found
        try:
            return found.__get__(holder)
        except AttributeError:  # a slot that is not assigned yet
            return None
    if isinstance(node, ast.Subscript) and type(key := value_of(node.slice, frame)) in (int, str):
        container = value_of(node.value, frame)
        if issubclass(type(container), dict):
            return dict.get(container, key)
        if type(container) in (list, tuple) and type(key) is int and -len(container) <= key < len(container):
            return container[key]
    return None


def _method_calls(nodes: list[ast.AST]) -> list[MethodCall]:
    functions = (node.func for node in nodes if isinstance(node, ast.Call))
    calls = [MethodCall(each.value, each.attr, each.lineno) for each in functions if isinstance(each, ast.Attribute)]
    return sorted(calls, key=lambda call: call.line)


def _start(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
