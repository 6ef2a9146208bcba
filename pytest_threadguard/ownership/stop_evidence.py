"""Read from the source of a class whether one of its methods would end what it started. This decides only advice."""

import ast
import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from ..introspection.source import line_at, source_of
from ..runtime.attributes import instance_dict, own_attributes
from ..runtime.names import code_of

_WAKES = frozenset({"set", "put", "put_nowait"})
_ENDS = frozenset(
    {"stop", "shutdown", "close", "aclose", "dispose", "disconnect", "quit", "terminate", "kill", "cancel", "join"}
)
_SCHEDULES = ("call_later", "call_at", "add_timeout", "create_task")
"""What these are called on is a loop. Stopping or closing a loop cancels nothing."""


class Statement(NamedTuple):
    """A statement without those in its body."""

    node: ast.stmt
    parts: list[ast.AST]
    own: set[str]
    """The attributes of `self` that it names."""
    variables: set[str]

    def names(self, words: Collection[str]) -> bool:
        """Tell whether it names a method, of another object than `self`, that is or begins with one of the words."""
        methods = {each.attr for each in self.parts if isinstance(each, ast.Attribute)} - self.own
        return any(name in words or name.partition("_")[0] in words for name in methods)

    def constants(self) -> dict[str, object]:
        """Return the attributes of `self` that it sets to a constant."""
        if isinstance(self.node, ast.Assign) and isinstance(self.node.value, ast.Constant):
            return dict.fromkeys(self.assigned(), self.node.value.value)
        return {}

    def assigned(self) -> set[str]:
        return self.own & {
            each.attr for each in self.parts if isinstance(each, ast.Attribute) and type(each.ctx) is ast.Store
        }

    def can_end_a_loop(self) -> bool:
        leaves = isinstance(self.node, ast.If) and isinstance(self.node.body[-1], ast.Break | ast.Return)
        return leaves or isinstance(self.node, ast.While)


@functools.lru_cache(maxsize=256)  # One line often leaks in many tests.
def statements_of(code: CodeType) -> list[Statement]:
    """Return those of a function, and of the functions that it defines."""
    function = source_of(code).function_of(code)
    receivers = {"super()", *code.co_varnames[: min(code.co_argcount, 1)]}
    local_names = {*code.co_varnames, *code.co_cellvars} - receivers
    statements = []
    for node in ast.walk(function or ast.Pass()):
        if isinstance(node, ast.stmt) and node is not function:
            parts = list(_parts_of(node))
            attributes = (each for each in parts if isinstance(each, ast.Attribute))
            own = {each.attr for each in attributes if ast.unparse(each.value) in receivers}
            variables = {each.id for each in parts if isinstance(each, ast.Name)} & local_names
            statements.append(Statement(node, parts, own, variables))
    return statements


def _parts_of(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_loop = isinstance(child, ast.Attribute) and child.attr in _SCHEDULES
        if not isinstance(child, ast.stmt) and not is_loop:
            yield child
            yield from _parts_of(child)


def statements_around(code: CodeType, offset: int) -> list[Statement]:
    """Return the statement that makes this call, and those that share a variable with it."""
    statements, line = statements_of(code), line_at(code, offset)
    here = [each for each in statements if any(getattr(part, "lineno", 0) == line for part in each.parts)]
    return [other for each in here for other in _linked(each, statements)]


def _linked(statement: Statement, statements: Iterable[Statement]) -> list[Statement]:
    return [each for each in statements if each is statement or each.variables & statement.variables]


def _getter_of(member: object) -> object:
    """Return the function of a property, or of a library's own kind of one."""
    return member.fget if type(member) is property else instance_dict(member).get("fget")


class ClassSource:
    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._read: dict[str, list[list[Statement]]] = {}

    def _definitions(self, name: str) -> list[list[Statement]]:
        """Return the statements of a method or property, and of each inherited one that it calls."""
        if name not in self._read:
            self._read[name] = []
            for member in (vars(base)[name] for base in self._cls.__mro__ if name in vars(base)):
                code: Any = code_of(_getter_of(member) or member)
                self._read[name] += [statements_of(code)] if code else []
                if not code or name not in code.co_names:
                    break
        return self._read[name]

    def reached_from(self, names: Iterable[str]) -> set[str]:
        """Return these names, with every attribute of `self` that they use, however indirectly."""
        reached = list(names)
        for name in reached:
            reached += {used for body in self._definitions(name) for each in body for used in each.own} - set(reached)
        return set(reached)

    def _bodies(self, names: Iterable[str]) -> list[list[Statement]]:
        return [body for name in self.reached_from(names) for body in self._definitions(name)]

    def would_end(self, method: str, handles: set[str], starters: Iterable[str]) -> bool:
        """`handles` name the attributes that keep the resource, and the methods that it runs."""
        making = [(each, body) for body in self._bodies(["__init__", *starters]) for each in body]
        made_from = (_linked(each, body) for each, body in making if each.assigned() & handles)
        handles = handles | {name for linked in made_from for each in linked for name in each.own}
        enders = {name for name in self.reached_from([method]) if name.lstrip("_") in _ENDS}
        if any(each.assigned() & enders and each.own & handles for each, _ in making):
            return True  # It calls what was made to end this resource, as multiprocessing's managers and queues do.
        running = [each for body in self._bodies(handles) for each in body]
        flags = {name for each in running if each.can_end_a_loop() for name in self.reached_from(each.own)}
        awaited = handles | {name for each in running for name in each.own}
        for body in self._bodies([method]):
            for statement in body:
                acted_on = self._attributes_behind(_linked(statement, body))
                ends_it = statement.names(_ENDS | {"remove"}) and acted_on & handles
                wakes_it = statement.names(_WAKES) and acted_on & awaited
                if ends_it or wakes_it or flags & statement.constants().keys():
                    return True
        return False

    def _attributes_behind(self, statements: Iterable[Statement]) -> set[str]:
        names = {name for each in statements for name in each.own}
        members = ((name, vars(base).get(name)) for name in names for base in self._cls.__mro__)
        return names | self.reached_from(name for name, member in members if _getter_of(member))

    def has_left_its_mark(self, method: str, obj: object) -> bool | None:
        """Tell whether `obj` has the flags as the method sets them. Return None if it sets none."""
        values = dict(own_attributes(obj))
        marks = (pair for body in self._bodies([method]) for each in body for pair in each.constants().items())
        matches = [values[name] is value for name, value in marks if type(value) is bool and name in values]
        return all(matches) if matches else None
