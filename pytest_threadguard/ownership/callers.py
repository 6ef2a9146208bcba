"""Remember through which objects a thread, process, pool or handle was started.

The frames are gone by the time it leaks. So each keeps its code, its offset and a weak reference to its `self`, and all
searching waits until then.
"""

import weakref
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

from ..introspection.stacks import MAX_DEPTH, CodeInfo, Role, Stacks
from ..runtime import cpython
from ..runtime.known_code import STARTS_FOR_OTHERS
from ..runtime.references import attribute_values, package_of

_HANDLES_READ = 2
_RUNS_BODY = Role.RUNS_BODY
_has_weak_references = attrgetter("__weakrefoffset__")
RawCallers = Sequence[Sequence[Any]]
"""The fields of each Caller, which is made only for a leak."""


class Caller(NamedTuple):
    info: CodeInfo
    offset: int
    cls: type | None = None
    """Of the `self` of a method."""
    receiver: "weakref.ref[Any] | None" = None
    held: Sequence["weakref.ref[Any]"] = ()
    """For a library's handle, such as a connection: what it holds, such as the engine."""

    def objects(self) -> list[Any]:
        """Those that still exist: its `self`, then what that holds of its own package."""
        receiver = self.receiver and self.receiver()
        held = [
            obj
            for ref in self.held
            if (obj := ref()) is not None and package_of(type(obj)) == package_of(self.cls or object)
        ]
        return held if receiver is None else [receiver, *held]

    @property
    def is_start(self) -> bool:
        return not {"start", "astart", "restart", "startup"}.isdisjoint(self.info.code.co_name.split("_"))


def callers_of(frame: Any, stacks: Stacks) -> RawCallers:
    """Innermost first."""
    calls: list[Any] = []
    handles: list[tuple[int, object]] = []
    known = stacks.known.get
    while frame is not None and len(calls) < MAX_DEPTH:
        info = known(id(frame.f_code)) or stacks.learn(frame)
        if info.role is _RUNS_BODY:
            break
        if not info.hidden and not (info.standard and info.module.startswith(STARTS_FOR_OTHERS)):
            if info.receiver_name and (receiver := cpython.local_of(frame, info.receiver_name)) is not None:
                if not info.user and not info.standard:
                    handles.append((len(calls), receiver))
                cls = type(receiver)
                calls.append([info, frame.f_lasti, cls, weakref.ref(receiver) if cls.__weakrefoffset__ else None])
            else:
                calls.append((info, frame.f_lasti))
        frame = frame.f_back
    for position, handle in handles[-_HANDLES_READ:]:
        held = attribute_values(handle)
        calls[position].append(list(map(weakref.ref, compress(held, map(_has_weak_references, map(type, held))))))
    return calls
