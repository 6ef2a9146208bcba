"""Read from a frame's source what it is doing: the call that it is in, and the `with` blocks around it.

Names are looked up without running any of the user's code, so a property or a call's result is not followed.
"""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from ...introspection.source import line_at, nodes_around, paths_in, source_of
from ...introspection.tracebacks import LiveFrame
from ...runtime import cpython, cpython_sync
from ...runtime.attributes import instance_dict

_LOCK_NAME = re.compile(r"(?<![bc])lock|mutex|semaphore", re.IGNORECASE)


class MethodCall(NamedTuple):
    receiver: ast.expr
    method: str
    line: int


class _Position(NamedTuple):
    """This is what the source says of one instruction."""

    line: int
    call: ast.Call | None
    iterated: ast.expr | None
    entering: ast.With | ast.AsyncWith | None
    inside: list[ast.expr]


class FrameSource:
    def __init__(self) -> None:
        self._calls: dict[CodeType, list[MethodCall]] = {}
        self._positions: dict[tuple[CodeType, int], _Position] = {}

    def line(self, place: LiveFrame) -> int:
        return self._position(place).line

    def current_call(self, place: LiveFrame) -> ast.Call | None:
        return self._position(place).call

    def iterated(self, place: LiveFrame) -> object:
        """Return what the `for` statement at this place takes its next item from."""
        return value_of(self._position(place).iterated, place.frame)

    def entering(self, place: LiveFrame) -> object:
        """Return the context manager that a `with` statement at this place is entering."""
        statement = self._position(place).entering
        return None if statement is None else value_of(self._items(place, statement)[-1], place.frame)

    def entered(self, place: LiveFrame) -> Iterator[tuple[object, int]]:
        """Yield the context managers whose blocks this place is in, with their lines."""
        position = self._position(place)
        earlier = self._items(place, position.entering)[:-1] if position.entering else []
        return ((value_of(item, place.frame), item.lineno) for item in (*position.inside, *earlier))

    def method_calls(self, code: CodeType) -> list[MethodCall]:
        """Return the method calls that are written in this function, in their order."""
        if code not in self._calls:
            function = source_of(code).function_of(code)
            self._calls[code] = _method_calls([path[-1] for path in paths_in(function)] if function else [])
        return self._calls[code]

    def method_calls_near(self, place: LiveFrame) -> list[MethodCall]:
        """Return the calls in this frame's outermost class or function, and those of its file on a global."""
        code, line = place.frame.f_code, self.line(place)
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        return [
            call
            for top in source_of(code).tree.body
            for call in _method_calls(list(ast.walk(top)))
            if top.lineno <= line <= (top.end_lineno or 0)
            or own.isdisjoint(node.id for node in ast.walk(call.receiver) if isinstance(node, ast.Name))
        ]

    def _items(self, place: LiveFrame, statement: ast.With | ast.AsyncWith) -> list[ast.expr]:
        """Return the items of `with a, b:`, up to the one that is being entered."""
        items = [item.context_expr for item in statement.items]
        if len(items) == 1:
            return items
        header = range(statement.lineno, (items[-1].end_lineno or 0) + 1)
        return items[: sum(line in header for line in cpython_sync.open_with_statements(place.frame)) or 1]

    def _position(self, place: LiveFrame) -> _Position:
        key = place.frame.f_code, place.offset
        if key not in self._positions:
            self._positions[key] = _read_position(*key)
        return self._positions[key]


def _read_position(code: CodeType, offset: int) -> _Position:
    path = nodes_around(code, offset)
    iterated = entering = None
    inside: list[ast.expr] = []
    for node, inner in itertools.zip_longest(path, path[1:]):
        is_in_header = not isinstance(inner, ast.stmt)
        if isinstance(node, ast.For) and is_in_header:
            iterated = node.iter
        elif isinstance(node, ast.With | ast.AsyncWith) and is_in_header:
            entering = node
        elif isinstance(node, ast.With | ast.AsyncWith):
            inside += [item.context_expr for item in node.items]
    innermost = path[-1] if path else None
    called = innermost.value if isinstance(innermost, ast.Await) else innermost
    call = called if isinstance(called, ast.Call) else None
    return _Position(line_at(code, offset) or code.co_firstlineno, call, iterated, entering, inside)


def locks_named_at(code: CodeType, offset: int) -> list[ast.expr]:
    """Return the `with` items around a place whose frame is gone. Only their names can tell that they are locks."""
    return [item for item in _read_position(code, offset).inside if _LOCK_NAME.search(ast.unparse(item))]


def may_hold_a_lock(code: CodeType) -> bool:
    """This test spares us reading the source of most functions. A `with` block has an exception handler."""
    return bool(code.co_exceptiontable) or "acquire" in code.co_names


def value_of(node: ast.expr | None, frame: FrameType) -> Any:
    """Evaluate a name, an attribute, or an item of a plain container. Return None if that would run code."""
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
