"""Keep a test from being blamed for a worker that something older than the test started on first use.

A thread, process, pool or handle is the session's if, after teardown, one of these is true:
- The same call would not start another. A guard on its way, such as `if _client is None:`, is closed now, and it was
  this call that closed it. This also counts for a task, if its loop outlasts the test.
- A library ran a method of an older object, such as an engine, and that object still leads to the resource.
- It is kept on pytest's `Config` or in its stash.

The first two do not count if the user asked for the resource, by calling `start()` or the like. What a getter or a
`functools.cache` function keeps counts as older, whichever test made it.
"""

import ast
import contextvars
import enum
import functools
import gc
import sys
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from ..introspection.singletons import cache_on
from ..introspection.source import nodes_around, paths_in, source_of
from ..recorder.fixture_values import classes_of, package_name
from ..recorder.object_ages import ObjectAges
from ..runtime.attributes import instance_dict
from ..runtime.known_code import HOLDS_WORK_OF_OTHERS
from ..runtime.references import attribute_values, holds, package_of
from .callers import START_WORDS, Caller
from .guards import guards_of
from .records import Record
from .replay import (
    CONTAINERS,
    UNKNOWN,
    NewObject,
    Replay,
    Scope,
    SharedState,
    Slot,
    assigned_to,
    attributes_of,
    function_in,
    scope_of,
    truth_of,
)

_FILLING_METHODS = frozenset({"add", "append", "set", "setdefault", "update"})
_PLAIN_OBJECTS = (SimpleNamespace, threading.local)
"""They hold state for a module, though the list of older objects has none of them."""
_MOST_KEYS = 100
"""A getter may keep one object for each key. A larger dict is data, and too costly to read for each leak."""


class Holder(NamedTuple):
    name: str
    identity: int
    """Tells two holders of one name apart, such as two engines. All that one getter keeps has the getter's."""


def older_holder(record: Record, ages: ObjectAges, with_getters: bool, on_config: Sequence[object]) -> Holder | None:
    """Name the holder, if there is one. `with_getters` also reads every module's globals, for what getters keep."""
    callers = record.calls_of_first_use()
    if record.subject() is None and record.kind != "process":
        return None  # Only a child runs on when its object has been collected.
    search = _Search(record, callers, ages, with_getters)
    for position, caller in reversed(list(enumerate(callers))):
        if not caller.info.standard and (holder := search.holder_at(position)):
            return None if search.was_asked_for(position) else holder
    return Holder("pytest's Config", 0) if search.is_one_of(on_config) else None


class _Search:
    def __init__(self, record: Record, callers: Sequence[Caller], ages: ObjectAges, with_getters: bool) -> None:
        self._callers = callers
        self._ages = ages
        self._is_worker = record.kind in ("thread", "process")
        self._is_listed = functools.partial(ages.is_older, serial=record.creation.serial)
        self._is_task = record.kind == "task"
        test = record.creation.note.test
        self._test_name = getattr(test and test.code, "co_name", None)
        """The test's body is known by its name, since a decorator may have wrapped it."""
        self._with_getters = with_getters
        starters = [obj for caller in callers[:1] if caller.receiver for obj in caller.objects()[:1]]
        helpers = [each for each in (*starters, record.runs_method_of()) if not self._is_listed(each)]
        helpers = [each for each in helpers if package_of(type(each)) != "threading"]  # Many may wait on one Event.
        self._resource = [each for each in (record.subject(), *helpers) if each is not None]
        """With the new object that started it, and the one whose method it runs."""
        self._ids = set(map(id, self._resource))
        # It must not refer back to this search, or the cycle would keep the user's objects until a collection.
        self._replay = Replay(self._is_listed, functools.partial(holds, ids=self._ids))
        self._scopes: dict[int, Scope] = {}

    def is_one_of(self, values: Sequence[object]) -> bool:
        """Whether the resource, or an object through which it was started, is among these. A list of them is not."""
        receivers = (each.receiver() for each in self._callers if each.receiver and not each.info.standard)
        objects = [*self._resource, *(each for each in receivers if each is not None)]
        return any(value is each and holds(each, self._ids) for value in values for each in objects)

    def holder_at(self, position: int) -> Holder | None:
        caller = self._callers[position]
        objects = () if caller.info.user or self._is_task else caller.objects()
        is_runners_own = not all(map(self._may_keep, objects[:1]))  # The others are then its parts.
        for obj in () if is_runners_own else filter(self._may_keep, objects):
            if not issubclass(type(obj), type) and holds(obj, self._ids) and (keeper := self._keeper(obj)):
                return Holder(f"a {type(obj).__name__}", keeper)
        for guard in _guards_at(caller.info.code, caller.offset):
            for slots, is_closed in self._not_open(guard, True, self._scope(position)):
                for slot in slots:
                    if self._was_filled(slot, slots, is_closed, position):
                        return Holder(_name_of(slot, slots, caller), self._keeper(slot.base) or id(slot.base))
        # A descriptor, such as cached_property, stores the function's result under the function's name.
        receiver, name = caller.receiver and caller.receiver(), caller.info.code.co_name
        is_cached = receiver is not None and cache_on([(caller.info, caller.offset)]) is not None
        if (is_cached or holds(instance_dict(receiver).get(name), self._ids)) and (keeper := self._keeper(receiver)):
            return Holder(f"{type(receiver).__name__}.{name}", keeper)
        return None

    def _may_keep(self, obj: object) -> bool:
        """A reactor or a pool has workers of its own. All else that it holds is the work of others."""
        names = ((package_name(cls), cls.__name__) for cls in classes_of(obj))
        return self._is_worker or all(name not in HOLDS_WORK_OF_OTHERS.get(package, ()) for package, name in names)

    def was_asked_for(self, position: int) -> bool:
        """Whether the user entered the holder, which runs that call, through `start()` or the like."""
        holder, *outer = self._callers[position:]
        entry = holder
        while outer and (_is_private(entry) or _is_inside(outer[0], holder, outer[-1])):
            entry = outer.pop(0)
        if not (outer and outer[0].info.user and entry.cls is holder.cls and entry.is_start):
            return False
        if any(type(each) is NewObject for each in self._scope(position).variables.values()):
            return False  # The test started an object of its own, which needed something shared.
        if entry is holder:
            return True
        # A start_span() that happens to need the worker has no stop_span(), and a public getter is not part of it.
        name = entry.info.code.co_name
        others = attributes_of(sys.modules.get(entry.info.module) if entry.cls is None else entry.cls)
        has_counterpart = name in START_WORDS or name.replace("start", "stop") in others
        return has_counterpart and (holder.cls is not None or _is_private(holder))

    def _not_open(self, test: Any, wanted: bool, scope: Scope) -> list[tuple[list[Slot], bool]]:
        """Replay a guard. Return nothing if it is open, and otherwise what each part read that is closed or unknown."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self._not_open(test.operand, not wanted, scope)
        if isinstance(test, ast.Name) and (source := assigned_to(test, scope.code)):
            return self._not_open(source, wanted, scope)
        if isinstance(test, ast.BoolOp):
            parts = [self._not_open(each, wanted, scope) for each in test.values]
            one_is_enough = isinstance(test.op, ast.Or) == wanted
            return [] if one_is_enough and not all(parts) else [each for part in parts for each in part]
        value, slots = self._replay.read(test, scope)
        truth = truth_of(value)
        return [] if truth is wanted else [(slots, truth is not UNKNOWN)]

    def _was_filled(self, slot: Slot, others: list[Slot], is_closed: bool, position: int) -> bool:
        """Whether this very call put in the slot what is there now. An undone monkeypatch also closes a guard."""
        value = slot.value
        is_tested_itself = _is_last(slot, others)
        is_changed = any(
            (is_tested_itself and each.value is value)
            if is_mutation
            else (each.name == slot.name and each.value is value)
            for inner in range(position + 1)
            for each, is_mutation in self._changes_by(inner)
        )
        if id(value) in self._ids or (is_changed and (type(value) is bool or issubclass(type(value), enum.Enum))):
            return True
        if not is_closed:
            return is_changed and not issubclass(type(value), CONTAINERS) and holds(value, self._ids)
        if (is_changed or is_tested_itself) and holds(value, self._ids):
            return True
        if self._callers[position].info.code.co_name == self._test_name:
            return False  # A test that counts its own runs has made no singleton.
        # The slot may hold only a queue that the worker reads. But if it holds another such worker, ours was replaced.
        kinds = {id(cls) for cls in (*map(type, self._resource), *(each.cls for each in self._callers[:position]))}
        return is_changed and all(id(type(each)) not in kinds for each in (value, *attribute_values(value)))

    def _changes_by(self, position: int) -> Iterator[tuple[Slot, bool]]:
        """Yield the slots that this call's function assigns (False) or adds to (True)."""
        caller = self._callers[position]
        for target, is_mutation in () if caller.info.standard else _targets_in(caller.info.code):
            scope = self._scope(position)
            is_attribute = isinstance(target, ast.Attribute) and not is_mutation
            if is_attribute and type(self._replay.read(target.value, scope)[0]) is NewObject:
                continue  # It only hides the default of its class.
            value, slots = self._replay.read(target, scope)
            if slots and slots[-1].value is value:
                yield slots[-1], is_mutation
            elif slots and is_attribute:
                yield slots[-1], True  # The object keeps its attributes in a way of its own.

    def _scope(self, position: int) -> Scope:
        """Rebuild a call. Its frame has gone, but the line that made the call may say what its arguments were."""
        if position in self._scopes:
            return self._scopes[position]
        caller = self._callers[position]
        code = caller.info.code
        scope = Scope(code, instance_dict(sys.modules.get(caller.info.module)), {})
        for outer in self._callers[position + 1 : position + 2]:
            for node in () if outer.info.standard else _path_at(outer.info.code, outer.offset)[-1:]:
                call = node.value if isinstance(node, ast.Await) else node
                called = isinstance(call, ast.Call) and self._replay.callee(call, self._scope(position + 1))
                if called and called.code is code:
                    scope = Scope(code, called.namespace, called.variables)
        receiver = caller.receiver and caller.receiver()
        if receiver is not None and (issubclass(type(receiver), type) or self._keeper(receiver)):
            scope.variables[code.co_varnames[0]] = receiver
        elif caller.cls is not None and (
            caller.receiver or not issubclass(type(scope.variables.get(code.co_varnames[0])), caller.cls)
        ):
            shared = self._shared_state_of(caller.cls)
            scope.variables[code.co_varnames[0]] = shared or NewObject(caller.cls, attributes_of(receiver))
        return self._scopes.setdefault(position, scope)

    def _shared_state_of(self, cls: type) -> SharedState | None:
        """After `self.__dict__ = self._shared`, every instance has the state of the first."""
        for function in filter(None, map(function_in, map(attributes_of(cls).get, ("__new__", "__init__")))):
            for value in _given_as_dict(function.__code__):
                state, _ = self._replay.read(value, scope_of(function, [NewObject(cls, {})]))
                if type(state) is dict:
                    return SharedState(cls, state)
        return None

    def _keeper(self, obj: object) -> int | None:
        """Return the id of what makes an object older: itself, a cache, or a getter. Return None if it is new."""
        if self._is_listed(obj):
            return id(obj)
        if not self._with_getters or id(obj) in self._cached:
            return self._cached.get(id(obj))
        modules = self._ages.namespaces() if id(obj) in self._globals else []
        getters = (each for namespace in (attributes_of(type(obj)), *modules) for each in self._getters(obj, namespace))
        return next((id(each.code) for each in getters if self._fills(each, obj)), None)

    def _getters(self, obj: object, namespace: dict[str, Any]) -> Iterator[Scope]:
        """Yield the functions that may have put `obj` into a variable of this module or class."""
        variables = namespace.copy()
        stores = {name: each for name, each in variables.items() if id(obj) in map(id, self._with_contents([each]))}
        if not stores:
            return
        candidates = [(type(obj), each) for each in attributes_of(type(obj)).values()]
        candidates += [(UNKNOWN, each) for each in variables.values()]
        for receiver, candidate in candidates:
            if (function := function_in(candidate)) and not stores.keys().isdisjoint(function.__code__.co_names):
                yield scope_of(function, [receiver])
        for store in (each for each in stores.values() if each is not obj):
            methods = filter(None, map(function_in, attributes_of(type(store)).values()))
            yield from (scope_of(method, [store]) for method in methods)
        # A getter that a decorator made is in no namespace, but it may be on the way.
        for code in (each.info.code for each in self._callers if each.info.module == namespace.get("__name__")):
            if not stores.keys().isdisjoint(code.co_names):
                yield Scope(code, namespace, {})

    def _with_contents(self, values: list[Any]) -> list[Any]:
        """Add what the older objects among them hold, and then the values of all dicts."""
        objects = (each for each in values if self._ages.has(each) or issubclass(type(each), _PLAIN_OBJECTS))
        return _with_values([*values, *(held for each in objects for held in attributes_of(each).values())])

    def _fills(self, getter: Scope, obj: object) -> bool:
        """Whether this function assigns something only while the slot that now holds `obj` is empty."""
        # If it is on the way, its real arguments tell more than its defaults, as with `force=True`.
        getter = next((each for each in self._scopes.values() if each.code is getter.code), getter)
        paths = paths_in(source_of(getter.code).function_of(getter.code) or ast.Pass())
        guards = (guard for path in paths if isinstance(path[-1], ast.Assign) for guard in guards_of(path))
        replayed = (part for guard in guards for part in self._not_open(guard, True, getter))
        tested = [each.value for slots, is_closed in replayed if is_closed for each in slots if _is_last(each, slots)]
        return any(obj is each for each in _with_values(tested))

    @functools.cached_property
    def _globals(self) -> set[int]:
        return set(map(id, self._with_contents(gc.get_referents(*self._ages.namespaces()))))

    @functools.cached_property
    def _cached(self) -> dict[int, int]:
        return {id(each): id(cache) for cache in list(self._ages.caches) for each in attribute_values(cache)}


def _is_private(caller: Caller) -> bool:
    return caller.info.code.co_name.startswith("_")


def _is_inside(caller: Caller, holder: Caller, test: Caller) -> bool:
    """Whether it belongs to the holder's class, or for a plain function to its module, unless the test is there too."""
    if holder.cls is not None:
        return caller.cls is holder.cls
    return caller.info.module == holder.info.module != test.info.module


# One line often leaks in many tests, so what its source says is kept.
_path_at = functools.lru_cache(maxsize=256)(nodes_around)


@functools.lru_cache(maxsize=256)
def _guards_at(code: CodeType, offset: int) -> list[ast.expr]:
    path = _path_at(code, offset)
    return guards_of(path) if len(path) > 1 else []


@functools.lru_cache(maxsize=256)
def _targets_in(code: CodeType) -> list[tuple[Any, bool]]:
    """Return what a function assigns to (False), and what it adds to (True)."""
    targets: list[tuple[Any, bool]] = []
    for *_, node in paths_in(source_of(code).function_of(code) or ast.Pass()):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_stored and getattr(node, "id", "") not in (*code.co_varnames, *code.co_cellvars):
            targets.append((node, False))
        if isinstance(node, ast.Subscript) and is_stored:
            targets.append((node.value, True))
        if isinstance(node, ast.Attribute) and node.attr in _FILLING_METHODS:
            targets.append((node.value, True))
    return targets


def _given_as_dict(code: CodeType) -> list[ast.expr]:
    if "__dict__" not in code.co_names:
        return []
    nodes = (path[-1] for path in paths_in(source_of(code).function_of(code) or ast.Pass()))
    assignments = (each for each in nodes if isinstance(each, ast.Assign))
    return [each.value for each in assignments if getattr(each.targets[0], "attr", "") == "__dict__"]


def _is_last(slot: Slot, others: list[Slot]) -> bool:
    """In `CONFIG.debug`, `debug` is what is tested, and `CONFIG` is only the way there."""
    return all(each.base is not slot.value for each in others)


def _name_of(slot: Slot, others: list[Slot], caller: Caller) -> str:
    """An item is known by its container."""
    if issubclass(type(slot.base), (*CONTAINERS, contextvars.ContextVar)):
        slot = next((each for each in others if each.value is slot.base), slot)
    if type(slot.base) is SharedState:
        return f"{slot.base.cls.__name__}.{slot.name}"
    if slot.base is None or issubclass(type(slot.base), dict | list):
        return f"{caller.info.module}.{slot.name if type(slot.name) is str else caller.info.code.co_name}"
    base: Any = slot.base if issubclass(type(slot.base), type | ModuleType | FunctionType) else type(slot.base)
    return f"{base.__name__}.{slot.name}"


def _with_values(objects: list[Any]) -> list[Any]:
    return objects + gc.get_referents(*[each for each in objects if type(each) is dict and len(each) < _MOST_KEYS])
