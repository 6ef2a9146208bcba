"""What we know about one open socket, event loop, sqlite3 connection, pipe or file."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ...model.detector import Creation, Resource, ResourceState
from ...runtime import cpython, twisted_private
from ...runtime.real import Real

_fstat = os.fstat


class HandleType(NamedTuple):
    noun: str
    target: str
    is_open: Callable[[Any], bool]
    fix: str = ""


def identity_of(descriptor: int) -> tuple[int, int] | None:
    """None if it is closed. The number alone says nothing, since it is reused at once."""
    try:
        status = _fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Handle:
    """The monitor tracks this in the place of the user's object, which may be a bare number, or be collected open."""

    creation: Creation
    is_reactors = False
    """It is the socket of one of Twisted's ports or connections."""
    ref: Callable[[], Any]
    """Returns the user's object, while it exists."""

    def __init__(self, handle_type: HandleType, name: str = "", descriptor: int | None = None) -> None:
        self.type, self.name, self.descriptor = handle_type, name, descriptor
        self.thread = Real.get_ident()
        self.loop: Callable[[], Any] = lambda: None
        """Returns the one that was running when it was opened."""
        self.is_given_up = self.was_collected_open = False
        self._identity = None if descriptor is None else identity_of(descriptor)

    def seems_open(self) -> bool:
        """Unlike its type's `is_open`, this can be asked while the object is being freed."""
        if self.is_given_up or self.descriptor is None:
            return not self.is_given_up
        return self._identity is not None and identity_of(self.descriptor) == self._identity

    def describe(self, main_thread: int, loop: "Handle | None") -> Resource | None:
        obj, noun = self.ref(), self.type.noun
        if self.was_collected_open:
            details = ["never closed: the garbage collector had to"]
        elif self.is_given_up or obj is None or not self.type.is_open(obj):
            return None
        else:
            details = _addresses(obj)
        return Resource(
            key=id(self),
            name=self.name or noun,
            target=self.type.target,
            title=f"{noun} '{self.name}'" if self.name else noun,
            fix=self.type.fix,
            details=details,
            state=self._state(main_thread),
            part_of=loop and id(loop),
        )

    def _state(self, main_thread: int) -> ResourceState:
        if self.was_collected_open:
            return "lost"
        loop = self.loop()
        if loop is not None and not loop.is_closed() and cpython.transport_is_closing(loop, self.descriptor):
            return "running" if loop.is_running() and self.thread != Real.get_ident() else "closing"
        if self.is_reactors and not twisted_private.is_serving(self.descriptor):
            return "closing"
        # A server's thread closes its end a moment after the test has closed its own.
        return "idle" if self.thread == main_thread else "running"


def _addresses(handle: Any) -> list[str]:
    words = []
    for word, method in ("bound to", "getsockname"), ("connected to", "getpeername"):
        try:
            address = getattr(handle, method)()
        except (AttributeError, OSError):
            continue
        if address and (type(address) is not tuple or address[1]):
            words.append(f"{word} {':'.join(map(str, address[:2])) if type(address) is tuple else address}")
    return [", ".join(words)] if words else []
