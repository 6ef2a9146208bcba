"""What we know about one open socket, event loop, sqlite3 connection, pipe or file."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...model.findings import Note
from ...ownership.records import Creation, Description, Record, State
from ...runtime import cpython
from ...runtime.references import holds
from ..aio.loops import LoopRecord

_fstat = os.fstat


class HandleType(NamedTuple):
    noun: str
    target: str
    is_open: Callable[[Any], bool]
    fix: str = "use it in a with block, or close it in a fixture's teardown"


def identity_of(descriptor: int) -> tuple[int, int] | None:
    """None if it is closed. The number alone says nothing, since it is reused at once."""
    try:
        status = _fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class HandleRecord(Record):
    kind = "unclosed"
    may_have_holder = True

    def __init__(self, creation: Creation, handle_type: HandleType, name: str, ref: Callable[[], Any]) -> None:
        super().__init__(creation)
        self.type, self.target, self.name = handle_type, handle_type.target, name or handle_type.noun
        self.ref = ref
        self.descriptor: int | None = None
        self.loop: LoopRecord | None = None
        """The one that was running when it was opened."""
        self.is_from_thread = False
        self.is_still_open: Callable[[], bool] = bool
        """Can be asked while the object is being freed."""
        self.was_collected_open = False
        self._held_by: dict[int, bool] = {}

    def subject(self) -> object:
        return self.ref()

    def is_open(self) -> bool:
        handle = self.ref()
        return handle is not None and self.type.is_open(handle)

    def state(self) -> State:
        if self.was_collected_open:
            return State.STUCK
        if not self.is_open():
            return State.GONE
        loop = self.loop
        if loop is not None and loop.will_run_again and cpython.transport_is_closing(loop.ref(), self.descriptor):
            return State.RUNNING if loop.state_of_pending() is State.RUNNING else State.EXCUSED
        # A server's thread closes its end a moment after the test has closed its own.
        return State.RUNNING if self.is_from_thread else State.WAITING

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """What opened it, or holds it, and has leaked too."""
        if self.creation.parent in alive:
            return alive[self.creation.parent]
        loop = None if self.loop is None else alive.get(self.loop.creation.serial)
        others = (each for each in alive.values() if each.kind != self.kind)
        return next((each for each in others if self._is_held_by(each)), loop)

    def _is_held_by(self, other: Record) -> bool:
        serial = other.creation.serial
        if serial not in self._held_by:
            handle, holder = self.ref(), other.subject()
            held = [holder, getattr(type(holder), "run", None), *_variables_of(holder)]  # a subclass may close over it
            self._held_by[serial] = handle is not None and holder is not None and holds(held, {id(handle)})
        return self._held_by[serial]

    def can_interfere(self) -> bool:
        return not self.was_collected_open

    def describe(self, parts: Sequence[Record]) -> Description:
        lines = ["never closed: the garbage collector had to"] if self.was_collected_open else []
        lines += [detail] if (detail := _addresses(self.ref())) else []
        noun = self.type.noun
        what = noun if self.name == noun else f"{noun} '{self.name}'"
        ending = "is still open at the end of" if self.creation.owner.type == "session" else "was left open by"
        return Description(
            message=f"unclosed: {what} {ending} {self.creation.owner}",
            notes=[Note("state", tuple(lines))] if lines else [],
            fix=self.type.fix,
        )


def _variables_of(task: Any) -> list[object]:
    """Of the coroutines of a task. Anything else has none."""
    found: list[object] = []
    coroutine = task.get_coro() if hasattr(type(task), "get_coro") else None
    while coroutine is not None:
        found += gc.get_referents(coroutine)
        coroutine = getattr(coroutine, "cr_await", None)
    return found


def _addresses(handle: Any) -> str:
    words = []
    for word, method in ("bound to", "getsockname"), ("connected to", "getpeername"):
        try:
            address = getattr(handle, method)()
        except (AttributeError, OSError):
            continue
        if address and (type(address) is not tuple or address[1]):
            words.append(f"{word} {':'.join(map(str, address[:2])) if type(address) is tuple else address}")
    return ", ".join(words)
