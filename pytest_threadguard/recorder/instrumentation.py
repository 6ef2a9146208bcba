"""Tell a function that wraps Thread.start, submit or Popen for every caller from the code that calls it."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Sequence
from types import FrameType, FunctionType
from typing import Any

from ..runtime.known_code import TESTING_PACKAGES
from ..runtime.names import dotted_name
from ..runtime.references import referents
from .code_info import CodeInfo, CodeTable, RawStack

_LAYERS = 8
_MOST_OBJECTS = 500


def hide_wrappers(code: CodeTable, innermost: FrameType, *installed: object) -> None:
    """Hide the frames, from `innermost` outwards, of whatever is `installed` in the place of the real functions."""
    if all(map(_is_plain, installed)):
        return
    wrappers = _code_behind(installed)
    frame: FrameType | None = innermost
    while frame is not None:
        info = code.of(frame)
        if not (info.hidden or info.standard):
            if id(info.code) not in wrappers:
                return
            code.hide_as_wrapper(info)
        frame = frame.f_back


def _is_plain(function: Any) -> bool:
    while type(function) is FunctionType:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package not in TESTING_PACKAGES:
            return package in sys.stdlib_module_names and "__wrapped__" not in vars(function)
        function = vars(function).get("__wrapped__")
    return function is None or type(function) is type


def _code_behind(installed: Sequence[object]) -> set[int]:
    """Ids of the code that a call may pass through: functions, their closures, and what a proxy object holds."""
    found: set[int] = set()
    level: list[Any] = list(installed)
    for _ in range(_LAYERS):
        functions = [each for each in level if type(each) is FunctionType]
        found.update(id(each.__code__) for each in functions)
        inner = [vars(each).get("__wrapped__") for each in functions]
        inner += [vars(base).get("__call__") for each in level if callable(each) for base in type(each).__mro__]
        inner += [held for each in level for held in referents(each)]
        level = list({id(each): each for each in inner if gc.is_tracked(each)}.values())[:_MOST_OBJECTS]
    return found


def unwrapped(function: Any, stack: RawStack) -> Any:
    """The function that the caller passed in, if a wrapper on `stack` has put one of its own around it."""
    wrappers = [info for info, _ in stack if info.is_wrapper]
    libraries = tuple(f"{info.module.partition('.')[0]}." for info in wrappers if not info.in_project)
    for _ in wrappers:
        is_partial = type(function) is functools.partial
        if _is_made_by(function.func if is_partial else function, wrappers):
            parts = function.args if is_partial else gc.get_referents(*function.__closure__ or ())
            callables = sorted(filter(callable, parts), key=lambda each: dotted_name(each).startswith(libraries))
            function = next(iter(callables), function)
    return function


def _is_made_by(function: Any, wrappers: Sequence[CodeInfo]) -> bool:
    if type(function) is not FunctionType:
        return False
    name = function.__code__.co_qualname
    same_module = [each for each in wrappers if each.module == function.__globals__.get("__name__")]
    # A module of the user's may hold the work as well as the wrapper.
    return any(not each.in_project or name.startswith(f"{each.code.co_qualname}.") for each in same_module)
