"""Remember through which objects a thread, process, pool or handle was started.

The frames are gone by the time it leaks. So each keeps its code, its offset and a weak reference to its `self`, and all
searching waits until then.
"""

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from ..runtime import cpython
from ..runtime.known_code import STARTS_FOR_OTHERS
from ..runtime.references import attribute_values, package_of
from ..runtime.stacks import MAX_DEPTH, CodeInfo, Role, Stacks

_HANDLES_READ = 2


class Caller(NamedTuple):
    info: CodeInfo
    offset: int
    cls: type | None = None
    """Of the `self` of a method."""
    receiver: "weakref.ref[Any] | None" = None
    held: Sequence["weakref.ref[Any]"] = ()
    """For a library's handle, such as a connection: what it holds of its own package, such as the engine."""

    def objects(self) -> list[Any]:
        """Those that still exist, its `self` first."""
        return [obj for ref in (self.receiver, *self.held) if ref is not None and (obj := ref()) is not None]

    @property
    def is_start(self) -> bool:
        return not {"start", "astart", "restart", "startup"}.isdisjoint(self.info.code.co_name.split("_"))


def callers_of(innermost: FrameType, stacks: Stacks) -> list[Caller]:
    """Innermost first."""
    callers = []
    handles: list[tuple[int, object]] = []
    frame: FrameType | None = innermost
    for _ in range(MAX_DEPTH):
        if frame is None or (info := stacks.of(frame)).role is Role.RUNS_BODY:
            break
        if not info.hidden and not (info.standard and info.module.startswith(STARTS_FOR_OTHERS)):
            receiver = cpython.first_argument(frame) if info.class_name else None
            if receiver is None:
                callers.append(Caller(info, frame.f_lasti))
            else:
                if not info.user and not info.standard:
                    handles.append((len(callers), receiver))
                callers.append(Caller(info, frame.f_lasti, type(receiver), _weak(receiver)))
        frame = frame.f_back
    for position, handle in handles[-_HANDLES_READ:]:
        package = package_of(type(handle))
        held = [each for each in attribute_values(handle) if type(each).__weakrefoffset__]
        refs = [weakref.ref(each) for each in held if package_of(type(each)) == package]
        callers[position] = callers[position]._replace(held=refs)
    return callers


def _weak(obj: object) -> "weakref.ref[Any] | None":
    return weakref.ref(obj) if type(obj).__weakrefoffset__ else None
