"""Evaluate an expression of the user's on the objects as they are now, without running any of the user's code.

Only what outlasts a test has a value here: globals, classes, older objects, and what these lead to. Everything else is
UNKNOWN. Each variable, attribute or item that is read on the way is noted as a `Slot`.
"""

import ast
import builtins
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import queue
import threading
from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..introspection.source import paths_in, source_of
from ..runtime import cpython
from ..runtime.attributes import instance_dict, own_attributes
from ..runtime.real import Real
from ..runtime.references import attribute_values, of_type
from .guards import MISSING, ends_before

UNKNOWN: Any = object()
CONTAINERS = (dict, set, frozenset, list, tuple, deque)
_PLAIN = frozenset(map(id, (type(None), bool, int, float, str, bytes)))
"""By id, since comparing classes would run a metaclass's `__eq__`."""
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_MOST_STEPS = 200
"""For one expression, with the functions that it calls. A guard takes a few dozen, and a recursion must end."""
_NEWEST_ENTRIES = 20
"""Of a dict whose key is unknown. What a test has just added is among the last."""


class _Matches(deque[object]):
    """Stands for the result of a comprehension, of which only one item is known."""


class Slot(NamedTuple):
    base: object
    name: object
    value: object


@dataclasses.dataclass
class NewObject:
    """Stands for a `self` that the test has made. Of its attributes, only its class's and older objects are known."""

    cls: type
    attributes: dict[str, object]


class SharedState(NewObject):
    """Stands for a `self` whose `__dict__` outlasts it, so that all its attributes are known."""


@dataclasses.dataclass
class Scope:
    """One call of a function."""

    code: CodeType
    namespace: dict[str, Any]
    variables: dict[str, Any]
    """Its arguments and its closure, as far as they are known."""


class Replay:
    def __init__(self, is_older: Callable[[object], bool], leads_to_resource: Callable[[object], bool]) -> None:
        self._is_older = is_older
        self._leads_to_resource = leads_to_resource
        self._slots: list[Slot] = []
        self._steps = 0

    def read(self, node: ast.AST, scope: Scope) -> tuple[Any, list[Slot]]:
        """Return the value of an expression, and the slots that it read."""
        self._slots, self._steps = [], 0
        return self._value(node, scope), self._slots

    def callee(self, call: ast.Call, scope: Scope) -> Scope | None:
        """Return the scope of the function that this calls, if that is known."""
        self._slots, self._steps = [], 0
        receiver = self._value(getattr(call.func, "value", None), scope)
        return self._enter(call, receiver, [self._value(each, scope) for each in call.args], scope)

    def _value(self, node: ast.AST | None, scope: Scope) -> Any:
        self._steps += 1
        if node is None or self._steps > _MOST_STEPS:
            return UNKNOWN
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._variable(node, scope)
            case ast.NamedExpr() | ast.Await():
                return self._value(node.value, scope)
            case ast.Attribute():
                return self._attribute(self._value(node.value, scope), _mangled(node.attr, scope.code))
            case ast.Subscript():
                return self._item(self._value(node.value, scope), self._value(node.slice, scope))
            case ast.Compare(ops=[comparison], comparators=[right]):
                return self._comparison(self._value(node.left, scope), comparison, self._value(right, scope))
            case ast.Call():
                return self._call(node, scope)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return self._matches(self._value(node.generators[0].iter, scope))
        values = [self._value(each, scope) for each in ast.iter_child_nodes(node)]
        return tuple(values[: len(node.elts)]) if isinstance(node, ast.Tuple | ast.List | ast.Set) else UNKNOWN

    def _enter(self, call: ast.Call, receiver: object, arguments: list[Any], scope: Scope) -> Scope | None:
        if isinstance(call.func, ast.Attribute):
            found = self._attribute(receiver, _mangled(call.func.attr, scope.code))
            is_namespace = issubclass(type(receiver), type | ModuleType)
            if type(found) is classmethod or (type(found) is FunctionType and not is_namespace):
                arguments = [receiver, *arguments]
        else:
            found = self._value(call.func, scope)
        if (function := function_in(found)) is None:
            return None
        inner = scope_of(function, arguments)
        inner.variables.update((each.arg, self._value(each.value, scope)) for each in call.keywords if each.arg)
        return inner

    def _comparison(self, left: Any, comparison: ast.cmpop, right: Any) -> Any:
        if isinstance(comparison, ast.In | ast.NotIn) and issubclass(type(right), dict) and _is_plain(left):
            return (self._item(right, left) is MISSING) == isinstance(comparison, ast.NotIn)
        return _compare(left, comparison, right)

    def _variable(self, node: ast.Name, scope: Scope) -> Any:
        code, name = scope.code, node.id
        if name in code.co_freevars:
            return self._note(None, name, scope.variables.get(name, UNKNOWN))
        if name in code.co_varnames or name in code.co_cellvars:
            if source := assigned_to(node, code):
                return self._value(source, scope)
            argument = scope.variables.get(name, UNKNOWN)
            return (
                self._note(None, name, argument) if issubclass(type(argument), CONTAINERS) else argument
            )  # `cache={}`
        return self._note(scope.namespace, name, scope.namespace.get(name, vars(builtins).get(name, MISSING)))

    def _attribute(self, obj: Any, name: str) -> Any:
        if obj is UNKNOWN or obj is MISSING:
            return UNKNOWN
        is_new = type(obj) is NewObject
        cls, own = (obj.cls, obj.attributes) if issubclass(type(obj), NewObject) else (type(obj), attributes_of(obj))
        if name in ("__class__", "__dict__"):
            return cls if name == "__class__" else UNKNOWN if is_new else own
        if is_new and name in own:
            return own[name] if self._is_older(own[name]) else UNKNOWN
        found = next((each[name] for each in (own, *map(vars, cls.__mro__)) if name in each), MISSING)
        if type(found) is property and (getter := function_in(found)):
            found = self._result(scope_of(getter, [obj]))
            return found if is_new else self._note(obj, name, found)
        if found is MISSING:
            is_computed = is_new or any("__getattr__" in vars(each) for each in cls.__mro__)
        else:
            is_computed = function_in(found) is None and "__get__" in vars(type(found))
        return UNKNOWN if is_computed else self._note(cls if is_new else obj, name, found)

    def _item(self, container: Any, key: object) -> Any:
        if type(container) is list and type(key) is int and -len(container) <= key < len(container):
            return self._note(container, key, container[key])
        if not issubclass(type(container), dict):
            return UNKNOWN
        if type(key) is NewObject:
            return MISSING  # The next test has another.
        if _is_plain(key):
            return self._note(container, key, dict.get(container, key, MISSING))
        # The key has gone with the frame. If it was this resource's, the entry leads to the resource.
        newest = itertools.islice(reversed(list(dict.values(container))), _NEWEST_ENTRIES)
        return self._note(container, UNKNOWN, next(filter(self._leads_to_resource, newest), UNKNOWN))

    def _idle_item(self, pool: Any) -> Any:
        """Return what would be taken from a list or queue, if this resource was put back there."""
        stored = cpython.queue_storage(pool) if issubclass(type(pool), queue.Queue) else pool
        return UNKNOWN if (found := self._matches(stored)) is UNKNOWN else found[0]

    def _matches(self, searched: object) -> Any:
        """We cannot tell what a comprehension picks. If it goes over this resource, we take it to find that."""
        items = gc.get_referents(searched) if issubclass(type(searched), CONTAINERS) else []
        found = next(filter(self._leads_to_resource, items[:_NEWEST_ENTRIES] + items[-_NEWEST_ENTRIES:]), UNKNOWN)
        return UNKNOWN if found is UNKNOWN else _Matches([self._note(searched, UNKNOWN, found)])

    def _call(self, call: ast.Call, scope: Scope) -> Any:
        arguments = [self._value(each, scope) for each in call.args]
        receiver = self._value(getattr(call.func, "value", None), scope)
        match getattr(call.func, "id", None) or f".{getattr(call.func, 'attr', '')}", arguments:
            case ".get", [key, *default] if issubclass(type(receiver), dict):
                return _or_default(self._item(receiver, key), [*default, None])
            case ".get", _ if type(receiver) is contextvars.ContextVar:
                return self._note(receiver, UNKNOWN, receiver.get(UNKNOWN))
            case ".is_set", [] if type(receiver) is threading.Event:
                return receiver.is_set()
            case ".getpid", []:
                return Real.getpid()
            case "hasattr", [obj, name] if type(name) is str:
                return _compare(self._attribute(obj, name), ast.IsNot(), MISSING)
            case "getattr", [obj, name, *default] if type(name) is str:
                return _or_default(self._attribute(obj, name), default)
            case "len", [obj]:
                return _length(obj)
            case "type", [obj]:
                return self._attribute(obj, "__class__")
            case "id", [obj] if type(obj) is NewObject:
                return obj
            case ".pop" | ".popleft" | ".get_nowait", []:
                return self._idle_item(receiver)
            case "globals", []:
                return scope.namespace
            case "any", [matches] if type(matches) is _Matches:
                return True
            case "next", [matches, *_] if type(matches) is _Matches:
                return matches[0]
            case ".values", [] if issubclass(type(receiver), dict):
                return list(dict.values(receiver))
            case ".enumerate", [] if receiver is threading:
                return list(cpython.running_threads().values())
            case ".getLogger", [] if receiver is logging:
                return logging.root
            case ".getLogger", [name] if receiver is logging and type(name) is str:
                return logging.root.manager.loggerDict.get(name, UNKNOWN)
        if type(function := self._value(call.func, scope)) is cpython.CACHE_WRAPPER:
            # Its results come last among what it refers to.
            return next(filter(self._leads_to_resource, reversed(attribute_values(function))), UNKNOWN)
        inner = self._enter(call, receiver, arguments, scope)
        return self._result(inner) if inner else UNKNOWN

    def _result(self, scope: Scope) -> Any:
        """A function with one `return` is followed. Of any other we only note what it may return."""
        function: Any = source_of(scope.code).function_of(scope.code)
        returns = [path[-1] for path in paths_in(function) if isinstance(path[-1], ast.Return)] if function else []
        values = [self._value(getattr(each, "value", None), scope) for each in returns]
        return values[0] if len(returns) == 1 and returns[0] is function.body[-1] else UNKNOWN

    def _note(self, base: object, name: object, value: object) -> Any:
        if value is not UNKNOWN and not issubclass(type(value), type | ModuleType | FunctionType):
            self._slots.append(Slot(base, name, value))
        return value


def scope_of(function: FunctionType, arguments: list[Any]) -> Scope:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    variables = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    variables.update(zip(names, arguments, strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        variables[name] = next(iter(attribute_values(cell)), MISSING)
    return Scope(code, function.__globals__, variables)


def function_in(value: Any) -> FunctionType | None:
    kind = type(value)
    if kind is property or kind is classmethod or kind is staticmethod:
        value = value.fget if kind is property else value.__func__
    return value if type(value) is FunctionType else None


def attributes_of(obj: Any) -> dict[str, Any]:
    if issubclass(type(obj), type):
        return {name: value for base in reversed(obj.__mro__) for name, value in list(vars(base).items())}
    if issubclass(type(obj), threading.local):  # Asking for its __dict__ would run a subclass's __init__.
        return {name: value for each in of_type(dict, attribute_values(obj)) for name, value in list(each.items())}
    return instance_dict(obj) if issubclass(type(obj), ModuleType) else dict(own_attributes(obj))


def assigned_to(name: ast.Name, code: CodeType) -> ast.AST | None:
    """Return what a local variable was last given before this use. A constant is a fallback, and is passed over."""
    given = [value for target, value in _assignments(code) if target.id == name.id and ends_before(value, name)]
    return max(given, key=lambda value: (value.lineno, value.col_offset), default=None)


@functools.lru_cache(maxsize=256)
def _assignments(code: CodeType) -> list[tuple[ast.Name, ast.expr]]:
    function = source_of(code).function_of(code)
    return [
        (target, value)
        for *_, statement, target in (path for path in paths_in(function or ast.Pass()) if len(path) > 1)
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
        if (value := statement.value) and not isinstance(value, ast.Constant)
    ]


def truth_of(value: Any) -> Any:
    """Return True, False or UNKNOWN."""
    if _is_plain(value):
        return bool(value)
    if (length := _length(value)) is not UNKNOWN:
        return length > 0
    decides_itself = any("__bool__" in vars(cls) or "__len__" in vars(cls) for cls in type(value).__mro__)
    return UNKNOWN if value is UNKNOWN or value is MISSING or decides_itself else True


def _is_plain(value: object) -> bool:
    return id(type(value)) in _PLAIN


def _length(obj: Any) -> Any:
    base: Any = next((each for each in CONTAINERS if issubclass(type(obj), each)), None)
    return base.__len__(obj) if base else UNKNOWN


def _compare(left: Any, comparison: ast.cmpop, right: Any) -> Any:
    if isinstance(comparison, ast.In | ast.NotIn):
        result = _contains(right, left)
    elif left is UNKNOWN or right is UNKNOWN or (left is MISSING and right is not MISSING):
        return UNKNOWN
    elif order := _ORDERS.get(type(comparison)):
        return order(left, right) if type(left) is int and type(right) is int else UNKNOWN
    elif isinstance(comparison, ast.Is | ast.IsNot) or right is None:
        result = left is right
    elif _is_plain(left) and _is_plain(right):
        result = left == right
    else:
        result = left is right if type(left) is type(right) and issubclass(type(left), enum.Enum) else UNKNOWN
    is_negated = isinstance(comparison, ast.NotIn | ast.IsNot | ast.NotEq)
    return result if result is UNKNOWN else result != is_negated


def _contains(container: Any, key: object) -> Any:
    if type(key) is NewObject:
        return False  # The next test has another.
    if issubclass(type(container), list | tuple):
        results = [_compare(key, ast.Eq(), each) for each in gc.get_referents(container)]
        return True if True in results else UNKNOWN if UNKNOWN in results else False
    if _is_plain(key) and issubclass(type(container), set):
        return set.__contains__(container, key)
    # We take an unknown key to be there now. That counts only if this call has also put something in.
    return UNKNOWN if container is UNKNOWN or container is MISSING else _length(container) != 0


def _or_default(found: object, default: list[Any]) -> Any:
    return default[0] if default and found is MISSING else found


def _mangled(name: str, code: CodeType) -> str:
    if name.startswith("__") and not name.endswith("__") and "." in code.co_qualname:
        return f"_{code.co_qualname.split('.')[-2].lstrip('_')}{name}"
    return name
