"""Name the object through which a leak can be stopped, the line that made it, and its stop method.

The user often cannot reach the thread itself. So the object is the outermost one on the starting stack that has a stop
method, and that still leads to the resource or, if it has been collected, was constructed or started by that call.
"""

import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..introspection.lazy_slots import line_of, locals_in, steps_of
from ..introspection.stacks import RawStack, Stacks
from ..model.findings import Frame, HoldingObject
from ..runtime.attributes import instance_dict
from ..runtime.known_code import STARTS_FOR_OTHERS, TESTING_PACKAGES
from ..runtime.names import code_of, dotted_name
from ..runtime.references import holds, package_of
from .callers import Caller
from .records import Record

_ENDS_WHAT_WAS_STARTED = ("stop", "shutdown", "close", "aclose", "terminate", "cancel")
_ENDS_AN_OBJECT = ("close", "aclose", "shutdown", "stop", "dispose", "disconnect", "terminate", "quit")


class Advice(NamedTuple):
    object: HoldingObject
    fix: str


def advice_for(record: Record, stacks: Stacks, fixtures: Sequence[object]) -> Advice | None:
    """`fixtures` are the functions of the owner's fixtures, which may have made the object."""
    callers = record.starting_calls() or _callers_by_name(record.creation.stack)
    for position, cls in _candidates(record, callers):
        started_by = [each.info.code.co_name for each in reversed(callers) if each.cls is cls and each.is_start]
        if method := _stop_method(cls, next(iter(started_by), "")):
            code: Any = code_of(inspect.getattr_static(cls, method))
            verb = "await" if code.co_flags & inspect.CO_COROUTINE else "call"
            fix = f"{verb} {cls.__name__}.{method}(), in the test or in a fixture's teardown"
            if stacks.is_users(code.co_filename):
                fix += f"; it must end this {record.kind} and wait for it"
            made = _made_at(
                cls, callers[position:], stacks, (*fixtures, getattr(record.creation.owner.body, "function", None))
            )
            return Advice(HoldingObject(dotted_name(cls), made), fix)
    return None


def _callers_by_name(stack: RawStack) -> list[Caller]:
    """Tasks, timers and jobs are too many to keep their callers' objects, but their code names its class."""
    callers = []
    for info, offset in stack:
        if not info.hidden and not info.standard:
            cls = instance_dict(sys.modules.get(info.module)).get(info.class_name)
            callers.append(Caller(info, offset, cls if issubclass(type(cls), type) else None))
    return callers


def _candidates(record: Record, callers: Sequence[Caller]) -> Iterator[tuple[int, type]]:
    """The best first, each with the position of its outermost call."""
    subject, runner = record.subject(), record.runs_method_of()
    starters = [obj for caller in callers[:1] for obj in caller.objects()[:1]]
    ids = {id(each) for each in (subject, runner, *starters) if each is not None}
    # Beyond a plain function of the user's, a library's object only called back.
    direct = next((number for number, each in enumerate(callers) if each.info.user and not each.cls), len(callers))
    innermost = next((number for number, each in enumerate(callers) if each.cls), 0)
    for position, caller in reversed(list(enumerate(callers))):
        yield from ((position, type(obj)) for obj in caller.objects() if holds(obj, ids))
        is_gone = caller.receiver is None or caller.receiver() is None
        has_made_it = position == innermost or caller.is_start or caller.info.code.co_name == "__init__"
        if caller.cls is not None and is_gone and has_made_it and (caller.info.user or position < direct):
            yield position, caller.cls
    yield from ((0, type(each)) for each in (subject, runner) if each is not None and record.kind == "thread")


def _stop_method(cls: type, start: str) -> str | None:
    """For `start_channels`, `stop_channels` comes first. The methods of a plain Thread, Popen or loop do not count."""
    start = start[start.find("start") :] if start.startswith("_") else start  # the public name is the one to call
    names = [start.replace("start", verb) for verb in _ENDS_WHAT_WAS_STARTED if start]
    for name in (*names, *_ENDS_AN_OBJECT):
        for base in cls.__mro__:
            is_generic = str(base.__module__).startswith(STARTS_FOR_OTHERS) or package_of(base) in TESTING_PACKAGES
            if type(vars(base).get(name)) is FunctionType and not is_generic:
                return name if code_of(inspect.getattr_static(cls, name)) else None
    return None


def _made_at(cls: type, callers: Sequence[Caller], stacks: Stacks, fixtures: Sequence[object]) -> Frame | None:
    """Only where the evidence points at one line."""
    users = [each for each in callers if each.info.user and each.cls is not cls]
    if users and callers[0].cls is cls and callers[0].info.code.co_name in ("__init__", "__await__", "__aenter__"):
        return stacks.origin([(users[0].info, users[0].offset)])
    codes: list[Any] = [*(each.info.code for each in users), *filter(None, map(code_of, fixtures))]
    own = [code for code in codes if stacks.is_users(code.co_filename)]
    lines = {(code, line) for code in own for line in _lines_naming(code, cls.__name__)}
    lines = {each for each in lines if f"{cls.__name__}(" in stacks.frame_at(*each).source}
    if len(lines) != 1 and len(callers) > 1 and callers[0].cls is cls and callers[1].info.user:
        lines = set(_assignment_of_receiver(callers[1], callers[0].info.code.co_name))
    return stacks.frame_at(*lines.pop()) if len(lines) == 1 else None


def _lines_naming(code: CodeType, name: str) -> Iterator[int]:
    """Also in the functions that it defines, as a factory fixture does."""
    yield from (line_of(step) for step in steps_of(code) if step.opname.startswith("LOAD_") and step.argval == name)
    for inner in code.co_consts:
        yield from _lines_naming(inner, name) if type(inner) is CodeType else ()


def _assignment_of_receiver(caller: Caller, method: str) -> list[tuple[CodeType, int]]:
    """For `client.send()`, the last `client = ...` before it."""
    steps = [step for step in steps_of(caller.info.code) if step.offset <= caller.offset]
    on_line = [step for step in steps if line_of(step) == line_of(steps[-1])]
    pairs = itertools.pairwise(on_line)
    names = {name for load, step in pairs if step.argval == method for name in locals_in(load, "LOAD")[-1:]}
    stores = [step for step in steps if len(names) == 1 and names.intersection(locals_in(step, "STORE"))]
    return [(caller.info.code, line_of(step)) for step in stores[-1:]]
