"""Find in the source the call that made a coroutine, given where that was dropped.

Dropping a coroutine proves nothing, since it may be another test's. These do, in this order:
1. The statement that dropped it calls a function of its name, and does not await that.
2. That statement is a bare call, and it was the result of this call that was thrown away.
3. A function that has just returned has put such a call's result in a variable, and never awaits that.
"""

import ast
import dis
from collections.abc import Iterator
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from ...introspection.source import first_line, line_at, source_of
from ...introspection.stacks import Stacks
from ...recorder.code_info import CodeInfo, RawFrame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_PASSES_VALUE_UP = (ast.BoolOp, ast.IfExp, ast.List, ast.Tuple, ast.ListComp)
_ONLY_LOOKS = (ast.Expr, ast.Assert, ast.If, ast.While, ast.UnaryOp, ast.Compare, ast.FormattedValue)
_LOOKING_BUILT_INS = frozenset({"bool", "str", "print", "any", "all"})
_LOOKING_ASSERTIONS = frozenset({"assertTrue", "assertIsNotNone", "assertNotEqual"})
"""These assertions of unittest pass for any coroutine."""
_TAKES_FROM_A_STORE = frozenset({"pop", "popleft", "popitem", "heappop", "get", "get_nowait", "next", "getattr"})
"""What such a call returns was made earlier, perhaps by another test."""


class UnawaitedCall(NamedTuple):
    place: RawFrame
    is_handed_on: bool
    """Other code got the coroutine and should have awaited it, which a mock or a fake does not."""


def find_call(
    stacks: Stacks, name: str, made_by: CodeInfo, dropped_at: RawFrame, body: tuple[CodeType, str] | None
) -> UnawaitedCall | None:
    """`made_by` is the coroutine's function. `body` is the code and module of a test or task that may have ended."""
    dropper, offset = dropped_at
    operation = dis.opname[dropper.code.co_code[offset]]
    source = _Source(dropper.code)
    statement = None if dropper.hidden else source.statement_at(line_at(dropper.code, offset))
    called = [] if statement is None else list(_calls_in_head(statement))
    if own := [call for call in called if _name_of(call) == name and not source.is_awaited(call)]:
        return UnawaitedCall(dropped_at, not all(map(source.is_dropped, own)))
    if operation == "POP_TOP" and isinstance(statement, ast.Expr) and _makes_its_value(statement.value):
        return UnawaitedCall(dropped_at, False)

    suspects = []
    if body is not None:
        suspects.append((body[0], body[1], {body[0].co_name}))
    if operation.startswith(("STORE_FAST", "DELETE_FAST")):
        suspects.append((dropper.code, dropper.module, {dropper.code.co_name}))
    suspects += [(info.code, info.module, set(map(_name_of, called))) for info in (dropper, made_by) if info.user]
    for code, module, names in suspects:
        source = _Source(code)
        for function in source.functions(names, code):
            if (call := source.assigned_call(function, name)) is not None:
                place = _place(stacks, code.co_filename, module, function.name, call.lineno)
                return UnawaitedCall(place, not source.is_dropped(call))
    return None


class _Source:
    def __init__(self, code: CodeType) -> None:
        self._parents = source_of(code).parents

    def statement_at(self, line: int) -> ast.stmt | None:
        statements = (node for node in reversed(self._parents) if isinstance(node, ast.stmt))
        return next((each for each in statements if each.lineno <= line <= (each.end_lineno or 0)), None)

    def functions(self, names: set[str], known: CodeType) -> list[Any]:
        """Return those with these names. A name that several have counts only for the `known` one."""
        named = [node for node in self._parents if isinstance(node, _FUNCTIONS) and node.name in names]
        all_names = [each.name for each in named]
        return [each for each in named if all_names.count(each.name) == 1 or first_line(each) == known.co_firstlineno]

    def assigned_call(self, function: ast.AST, name: str) -> ast.Call | None:
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and _name_of(node) == name)
        return next((call for call in calls if _variable_set_by(self._user_of(call))), None)

    def is_awaited(self, value: ast.AST) -> bool:
        return isinstance(self._user_of(value), ast.Await)

    def is_dropped(self, value: ast.AST) -> bool:
        """Tell whether it is at most looked at, directly or through a local variable."""
        user = self._user_of(value)
        if not (variable := _variable_set_by(user)):
            return _only_looks(user)
        scope = user
        while scope in self._parents and not isinstance(scope, _FUNCTIONS):
            scope = self._parents[scope]
        nodes = list(ast.walk(scope))
        if any(isinstance(node, ast.Global | ast.Nonlocal) and variable in node.names for node in nodes):
            return False
        uses = (node for node in nodes if isinstance(node, ast.Name) and node.id == variable)
        return all(_only_looks(self._user_of(use)) for use in uses if isinstance(use.ctx, ast.Load))

    def _user_of(self, value: ast.AST) -> Any:
        user = self._parents[value]
        while isinstance(user, _PASSES_VALUE_UP):
            user = self._parents[user]
        return user


def _calls_in_head(node: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls of a statement, without those in the block under it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child
        if not isinstance(child, ast.stmt):
            yield from _calls_in_head(child)


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _only_looks(user: ast.AST) -> bool:
    if isinstance(user, ast.Call):
        return getattr(user.func, "id", "") in _LOOKING_BUILT_INS or _name_of(user) in _LOOKING_ASSERTIONS
    return isinstance(user, _ONLY_LOOKS)


def _makes_its_value(expression: ast.expr) -> bool:
    call = expression.value if isinstance(expression, ast.Await) else expression
    return isinstance(call, ast.Call) and _name_of(call) not in _TAKES_FROM_A_STORE


def _variable_set_by(node: ast.AST) -> str:
    targets: Any = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", ())
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else ""


def _place(stacks: Stacks, file: str, module: str, function: str, line: int) -> RawFrame:
    """Make a stack entry for a line of a function whose frame has gone."""
    code = (lambda: None).__code__.replace(
        co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line
    )
    frame: Any = SimpleNamespace(f_code=code, f_globals={"__name__": module})
    return stacks.learn(frame), 0
