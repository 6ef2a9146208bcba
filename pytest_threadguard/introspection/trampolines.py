"""Find the callable that a thread, job or timer is really for, behind those of a library that only pass the call on.

This runs in the judge, for survivors, and runs none of the user's code.
"""

import ast
import dis
import functools
import gc
import weakref
from collections.abc import Iterable
from types import CodeType, CoroutineType, FunctionType, MethodType
from typing import Any

from ..recorder.code_info import CodeInfo, RawStack
from ..runtime.attributes import find_attribute, own_attributes
from ..runtime.names import is_cython_function
from .source import paths_in, source_of
from .stacks import Stacks

_MOST_LAYERS = 6
"""tornado's periodic callback takes three. The limit also ends a cycle."""
_CALLBACK_ATTRIBUTES = ("callback", "function", "func", "fn", "target")
"""A library's callable under any other name is taken for a tool of the method, such as its clock."""
_LOOPS = (ast.While, ast.For, ast.AsyncFor)


def behind_trampolines(function: Any, arguments: Iterable[object], stacks: Stacks, layers: int = _MOST_LAYERS) -> Any:
    """Return what to give to `dotted_name`: `function` itself, unless it hands on to exactly one other.

    `arguments` are the values that it is called with, those of keywords included.
    """
    if issubclass(type(function), functools.partial):
        given = (*function.args, *arguments, *function.keywords.values())
        return behind_trampolines(function.func, given, stacks, layers)
    if not layers or _is_users(function, stacks):
        return function
    code, arguments = _code_run_by(function), list(arguments)
    receiver = function.__self__ if type(function) is MethodType else function
    attributes = {name: value for name, value in own_attributes(receiver) if code and name in code.co_names}
    given_callables = _callables([*arguments, *_closure_of(function)])
    ends = {}
    for each in given_callables + _callables(attributes.values()):
        others = [argument for argument in arguments if argument is not each]
        ends[id(each)] = behind_trampolines(each, others, stacks, layers - 1)
    found = [end for end in ends.values() if _is_users(end, stacks)]
    if not found and not _has_loop(code):  # With a loop it is a worker in its own right.
        callbacks = given_callables + _callables(map(attributes.get, _CALLBACK_ATTRIBUTES))
        found = [ends[id(each)] for each in callbacks]
    return found[0] if len(set(map(id, found))) == 1 else function


def awaited_behind_trampolines(stack: RawStack) -> CodeInfo | None:
    """Return the user's coroutine in a task's await stack, if the private ones around it do no more than pass it on."""
    around: list[CodeType] = []
    for info, _ in reversed(stack):
        if info.user:
            return None if any(map(_has_loop, around)) else info  # That may parse a large file, so it comes last.
        if not info.code.co_name.startswith("_"):
            break
        around.append(info.code)
    return None


def _callables(values: Iterable[object]) -> list[object]:
    runnable = (each for each in values if callable(each) or type(each) is CoroutineType)
    return [each for each in runnable if not issubclass(type(each), type | weakref.ref)]


def _code_run_by(function: Any) -> CodeType | None:
    if type(function) is CoroutineType:
        return function.cr_code
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        function = find_attribute(type(function), "__call__")
    return function.__code__ if type(function) is FunctionType else None


def _is_users(function: object, stacks: Stacks) -> bool:
    code = _code_run_by(function)
    return code is not None and stacks.is_users(code.co_filename)


def _closure_of(function: Any) -> list[object]:
    if type(function) is MethodType:
        function = function.__func__
    if is_cython_function(function):  # Its variables are in one object, which only the collector can look into.
        return gc.get_referents(*[each for each in gc.get_referents(function) if "_scope_" in type(each).__name__])
    return gc.get_referents(*function.__closure__ or ()) if type(function) is FunctionType else []


def _has_loop(code: CodeType | None) -> bool:
    """A jump back is only a hint: Python 3.12 also makes one for a comprehension, and to leave an exception handler."""
    jumps = (step.opname for step in dis.get_instructions(code)) if code else ()
    if code is None or not any("JUMP_BACKWARD" in name and not name.endswith("NO_INTERRUPT") for name in jumps):
        return False
    function = source_of(code).function_of(code)
    return function is None or any(isinstance(path[-1], _LOOPS) for path in paths_in(function))
