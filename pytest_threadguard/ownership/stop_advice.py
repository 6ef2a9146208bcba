"""Name the object through which a leak can be stopped, the line that made it, and its stop method.

- The object is the outermost one on the starting stack that the user has a handle on, and that holds or made the leak.
- A library's method is named only if its source would end the resource (stop_evidence.py), and it was not called.
- A method of the user's own can be changed, so the advice says what it must do.
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ..introspection.source import nodes_around
from ..introspection.stacks import Stacks
from ..model.findings import Frame, HoldingObject
from ..recorder.code_info import RawStack
from ..runtime.attributes import instance_dict, own_attributes
from ..runtime.known_code import STARTS_FOR_OTHERS, TESTING_PACKAGES
from ..runtime.names import code_of, dotted_name
from ..runtime.references import holds, package_of
from .callers import Caller
from .records import Record
from .stop_evidence import ClassSource, Statement, statements_around, statements_of

_ENDS_WHAT_WAS_STARTED = ("stop", "shutdown", "close", "aclose", "terminate", "cancel")
_ENDS_AN_OBJECT = ("close", "aclose", "shutdown", "stop", "dispose", "disconnect", "terminate", "quit")
_WHERE = "in the test or in a fixture's teardown"


class Advice(NamedTuple):
    object: HoldingObject | None
    fix: str


class _Candidate(NamedTuple):
    cls: type
    obj: object
    """None if it has been collected, or was not recorded."""
    position: int
    """Of its outermost call in the starting stack."""


def advice_for(record: Record, stacks: Stacks, fixtures: Sequence[object]) -> Advice | None:
    """`fixtures` are the functions of the owner's fixtures, which may have made the object, or stopped it."""
    callers = record.starting_calls()
    if not any(each.info.user for each in callers):  # The stack goes on to where the user began the work that did it.
        callers = _callers_by_name(record.creation.stack)
    bodies: list[Any] = [*map(code_of, fixtures), record.creation.owner.code]
    for candidate in _candidates(record, callers):
        cls, outer = candidate.cls, callers[candidate.position :]
        codes = [*(each.info.code for each in outer if each.cls is not cls), *filter(None, bodies)]
        users_code = [code for code in dict.fromkeys(codes) if stacks.is_users(code.co_filename)]
        if fix := _fix_through(candidate, record, callers, users_code, stacks):
            return Advice(HoldingObject(dotted_name(cls), _made_at(cls, outer, users_code, stacks)), fix)
    if record.kind == "thread" and (library := _library_that_started(record, callers)):
        return Advice(None, f"{library} started it, so end it through what {library} gave you, {_WHERE}")
    return None


def _callers_by_name(stack: RawStack) -> list[Caller]:
    """Tasks, timers and jobs are too many to keep their callers' objects, but their code names its class."""
    callers = []
    for info, offset in stack:
        if not info.hidden and not info.standard:
            cls = instance_dict(sys.modules.get(info.module)).get(info.class_name)
            callers.append(Caller(info, offset, cls if issubclass(type(cls), type) else None))
    return callers


def _library_that_started(record: Record, callers: Sequence[Caller]) -> str:
    """Return the package that the user called, unless they called the resource's own method and so have it in hand."""
    inner = callers[: _first_of_users(callers)]
    cls = type(record.subject())
    is_loops_executor = hasattr(cls, "submit") and record.runs_method_of() is not None
    if not inner or inner[-1].cls is cls or is_loops_executor:
        return ""
    return inner[-1].info.module.partition(".")[0]


def _first_of_users(callers: Sequence[Caller]) -> int:
    return next((position for position, each in enumerate(callers) if each.info.user), 0)


def _candidates(record: Record, callers: Sequence[Caller]) -> Iterator[_Candidate]:
    """Yield the best first."""
    subject, runner = record.subject(), record.runs_method_of()
    starters = [obj for caller in callers[:1] for obj in caller.objects()[:1]]
    ids = {id(each) for each in (subject, runner, *starters) if each is not None}
    innermost = next((position for position, each in enumerate(callers) if each.cls), 0)
    for position, caller in reversed(list(enumerate(callers))):
        if not caller.info.user and position >= _first_of_users(callers):
            continue  # This library only called the user back.
        cls, obj = caller.cls, caller.receiver and caller.receiver()
        has_made_it = position == innermost or caller.is_start or caller.info.code.co_name == "__init__"
        is_related = not caller.info.user or (has_made_it if obj is None else holds(obj, ids))
        if cls and is_related:
            yield _Candidate(cls, obj, position)
        held = (each for each in caller.objects() if each is not obj and holds(each, ids))
        yield from (_Candidate(type(each), each, position) for each in held)
        if not caller.info.user and not _passes_out_what_it_calls(caller):
            break
    if record.kind == "thread" and not _library_that_started(record, callers):
        yield from (_Candidate(type(each), each, 0) for each in (subject, runner) if each is not None)


def _passes_out_what_it_calls(caller: Caller) -> bool:
    """Tell a factory from a library's function or object whose inner objects the user never sees."""
    if caller.cls and any(_is_method(caller.cls, name) for name in _ENDS_AN_OBJECT):
        return False
    return any(isinstance(each.node, ast.Return) for each in statements_around(caller.info.code, caller.offset))


def _is_method(cls: type, name: str) -> bool:
    """Those of a plain Thread, Popen or loop do not count."""
    base = next((base for base in cls.__mro__ if name in vars(base)), None)
    if base is None or str(base.__module__).startswith(STARTS_FOR_OTHERS) or package_of(base) in TESTING_PACKAGES:
        return False
    return code_of(vars(base)[name]) is not None


def _fix_through(
    candidate: _Candidate, record: Record, callers: Sequence[Caller], users_code: Sequence[CodeType], stacks: Stacks
) -> str:
    cls, obj, position = candidate
    if cls is type(record.subject()) and package_of(cls) in sys.stdlib_module_names:
        return ""  # Its record knows best how to end it.
    source, calls = ClassSource(cls), [each for each in callers if each.cls is cls]
    methods = _stop_methods(candidate, calls)
    handles = _handles(candidate, record, calls)
    ran, skipped = _statements_by_fate(users_code, record)
    named = source.reached_from(_names_used(cls, callers[position:], ran) & {*methods, "__exit__", "__aexit__"})
    marks = {name: source.has_left_its_mark(name, obj) for name in methods}
    uncalled = [name for name in methods if not (name in named if marks[name] is None else marks[name])]
    starters = [each.info.code.co_name for each in calls]
    proven = [name for name in uncalled if source.would_end(name, handles, starters)]
    own = [name for name, code in methods.items() if code and stacks.is_users(code.co_filename)]
    if not (name := next(iter(proven + own), "")):
        return ""
    code, method = methods[name], f"{cls.__name__}.{name}()"
    is_handle = record.kind == "unclosed"
    duty = "close it" if is_handle else f"end this {record.kind} and wait for it"
    if name not in uncalled:
        return f"change {method}: it must {duty}"
    verb = "await" if code and code.co_flags & inspect.CO_COROUTINE else "call"
    if name in _attributes_in(skipped):
        return f"{verb} {method} in a finally block or a fixture's teardown: an exception skipped the call"
    return f"{verb} {method}, {_WHERE}" + (f"; it must {duty}" if name in own else "")


def _statements_by_fate(users_code: Sequence[CodeType], record: Record) -> tuple[list[Statement], list[Statement]]:
    """Return those that may have run, and those that the test's failure or skip kept from running."""
    test = record.creation.note.test
    ran: list[Statement] = []
    skipped: list[Statement] = []
    for code in users_code:
        statements, last_line = statements_of(code), test and test.lifetime.cut_short_at.get(code)
        tries = (each.node for each in statements if isinstance(each.node, ast.Try | ast.TryStar))
        cleanups = (part for each in tries if each.lineno < (last_line or 0) for part in each.handlers + each.finalbody)
        runs_anyway = {node for part in cleanups for node in ast.walk(part)}
        for each in statements:
            is_skipped = last_line and each.node.lineno > last_line and each.node not in runs_anyway
            (skipped if is_skipped else ran).append(each)
    return ran, skipped


def _attributes_in(statements: Sequence[Statement]) -> set[str]:
    return {part.attr for each in statements for part in each.parts if isinstance(part, ast.Attribute)}


def _stop_methods(candidate: _Candidate, calls: Sequence[Caller]) -> dict[str, Any]:
    """Return each with its code, or with None if the instance has it. `stop_channels` leads for `start_channels`."""
    cls = candidate.cls
    start = next((each.info.code.co_name for each in reversed(calls) if each.is_start), "")
    start = start[start.find("start") :] if start.startswith("_") else start  # The public name is the one to call.
    names = [*(start.replace("start", verb) for verb in _ENDS_WHAT_WAS_STARTED if start), *_ENDS_AN_OBJECT]
    attributes = instance_dict(candidate.obj)
    found = (name for name in names if _is_method(cls, name) or callable(attributes.get(name)))
    return {name: code_of(inspect.getattr_static(cls, name, None)) for name in found}


def _handles(candidate: _Candidate, record: Record, calls: Sequence[Caller]) -> set[str]:
    """Return the names of the attributes through which it started or keeps the resource, and of what that runs."""
    obj, subject = candidate.obj, record.subject()
    starting = (each for call in calls for each in statements_around(call.info.code, call.offset))
    names = {name for each in starting for name in each.own} - {each.info.code.co_name for each in calls}
    if obj is None or subject is None:
        return names
    if obj is subject or obj is record.runs_method_of():
        return names | {"run" if obj is subject else record.target.rpartition(".")[2]}
    if record.kind in ("task", "loop-timer"):
        return names  # Whatever leads to the loop leads to these.
    return names | {name for name, value in own_attributes(obj) if holds(value, {id(subject)}, avoiding=obj)}


def _names_used(cls: type, outer: Sequence[Caller], statements: Sequence[Statement]) -> set[str]:
    """Return the attributes that the user's code names, on any object, and the exits if a `with` is about this one."""
    caller = next((each for each in outer if each.info.user and each.cls is not cls), None)
    near = statements_around(caller.info.code, caller.offset) if caller else []
    makers = [each for each in statements if _calls_of(cls, each.parts)]
    is_entered = any(isinstance(each.node, ast.With | ast.AsyncWith) for each in near + makers)
    return _attributes_in(statements) | ({"__exit__", "__aexit__"} if is_entered else set())


def _calls_of(cls: type, nodes: Sequence[ast.AST]) -> list[ast.Call]:
    calls = (each for each in nodes if isinstance(each, ast.Call))
    return [each for each in calls if ast.unparse(each.func).rpartition(".")[2] == cls.__name__]


def _made_at(cls: type, outer: Sequence[Caller], users_code: Sequence[CodeType], stacks: Stacks) -> Frame | None:
    """Return the line that made the object, where the evidence points at one."""
    users = [each for each in outer if each.info.user and each.cls is not cls]
    if users and outer[0].cls is cls and outer[0].info.code.co_name in ("__init__", "__await__", "__aenter__"):
        return stacks.origin([(users[0].info, users[0].offset)])
    statements = ((code, each) for code in users_code for each in statements_of(code))
    lines = {(code, call.lineno) for code, each in statements for call in _calls_of(cls, each.parts)}
    if len(lines) != 1 and len(outer) > 1 and outer[0].cls is cls and outer[1].info.user:
        lines = _assignment_of_receiver(outer[1])
    return stacks.frame_at(*lines.pop()) if len(lines) == 1 else None


def _assignment_of_receiver(caller: Caller) -> set[tuple[CodeType, int]]:
    """For `client.send()`, find the last `client = ...` before it."""
    around = nodes_around(caller.info.code, caller.offset)
    call = next((each for node in around[-1:] for each in ast.walk(node) if isinstance(each, ast.Call)), None)
    if call is None or not isinstance(call.func, ast.Attribute):
        return set()
    receiver = ast.unparse(call.func.value)
    stores = (each for each in ast.walk(around[0]) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store)
    lines = [each.lineno for each in stores if each.id == receiver and each.lineno <= call.lineno]
    return {(caller.info.code, max(lines))} if lines else set()
