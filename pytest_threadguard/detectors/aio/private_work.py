"""Recognise a task or timer that a library keeps for itself, on which the user has no handle."""

import sys
from collections.abc import Iterable
from typing import Any

from ...recorder.code_info import CodeInfo, RawStack
from ...runtime.attributes import instance_dict

_WAYS_TO_STOP = ("close", "aclose", "stop", "shutdown", "disconnect", "dispose", "terminate")


def library_calls(stack: RawStack) -> list[CodeInfo]:
    """Return the calls of a library between the start and the user's code. There are none if the user started it."""
    calls = []
    for info, _ in stack:
        if info.user:
            break
        if not info.hidden and not info.standard:
            calls.append(info)
    return calls


def can_be_stopped(calls: Iterable[CodeInfo]) -> bool:
    """Tell whether one of these is a method of a class that the user could have stopped or closed."""
    for info in calls:
        cls: Any = instance_dict(sys.modules.get(info.module)).get(info.class_name)
        if issubclass(type(cls), type) and any(name in vars(base) for base in cls.__mro__ for name in _WAYS_TO_STOP):
            return True
    return False
