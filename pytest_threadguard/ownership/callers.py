"""Say through which objects a thread, process, pool or handle was started, from what its note has of the stack."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..recorder.code_info import CodeInfo
from ..recorder.notes import StartNote
from ..runtime.attributes import instance_dict
from ..runtime.known_code import STARTS_FOR_OTHERS
from ..runtime.references import package_of

START_WORDS = frozenset({"start", "astart", "restart", "startup"})
"""Only its name tells a call that asks for a worker from one that happens to need it."""


class Caller(NamedTuple):
    info: CodeInfo
    offset: int
    cls: type | None = None
    """Of the `self` of a method."""
    receiver: Callable[[], Any] | None = None
    held: Sequence[Callable[[], Any]] = ()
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
        return not START_WORDS.isdisjoint(self.info.code.co_name.split("_"))


def callers_of(note: StartNote, of_any_work: bool = False) -> list[Caller]:
    """Return them innermost first. A job or task has none, unless `of_any_work` is set."""
    callers = []
    for position, (info, offset) in enumerate(note.stack if note.may_be_held or of_any_work else ()):
        if info.hidden or (info.standard and info.module.startswith(STARTS_FOR_OTHERS)):
            continue
        if info.class_name and position in note.receivers:
            cls, _, receiver, held = note.receivers[position]
            callers.append(Caller(info, offset, cls, receiver, () if info.user else held))
        else:
            callers.append(Caller(info, offset, None if note.may_be_held else _defining_class(info)))
    return callers


def _defining_class(info: CodeInfo) -> type | None:
    """A task's note has no `self`, since tasks are too many to read their frames' variables."""
    found = instance_dict(sys.modules.get(info.module)).get(info.class_name)
    return found if issubclass(type(found), type) else None
