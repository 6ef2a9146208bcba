"""Shared memory stays in the system until its creator unlinks it. `close()` and the garbage collector do not."""

import os
from collections.abc import Generator
from typing import Any

from ...model.detector import Detector, Monitor, Resource
from ...runtime import cpython
from ...runtime.real import Real
from .detector import is_the_users
from .handles import identity_of

_CLASS = "multiprocessing.shared_memory:SharedMemory"


class _Block:
    def __init__(self, memory: object) -> None:
        self.name, self.size = cpython.name_and_size_of_shared_memory(memory)
        self._identity = self._look()

    def exists(self) -> bool:
        """Another process may have unlinked it, so we ask the system."""
        return self._identity is not None and self._look() == self._identity

    def _look(self) -> tuple[int, int] | None:
        try:
            descriptor = cpython.open_shared_memory(self.name, Real.read_only)
        except OSError:
            return None
        try:
            return identity_of(descriptor)
        finally:
            Real.close(descriptor)


class SharedMemory(Detector):
    kind = "unclosed"
    fix = "call unlink() as well as close(), in a finally block or in a fixture's teardown"
    tracks_handles = True

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._blocks: dict[str, _Block] = {}
        if os.name != "nt":  # Windows frees a block with its last handle.
            monitor.observe(f"{_CLASS}.__init__", self._on_open)
            monitor.observe(f"{_CLASS}.unlink", self._on_unlink)

    def describe(self, obj: _Block) -> Resource | None:
        if not obj.exists():
            return None
        return Resource(
            key=id(obj),
            name="shared memory",  # Its own name is mostly random.
            target=_CLASS.replace(":", "."),
            title="shared memory",
            details=[f"{obj.name.lstrip('/')}, {obj.size} bytes, never unlinked"],
            state="lost",
        )

    def _on_open(
        self, memory: object, /, name: object = None, create: object = False, *args: object, **kwargs: object
    ) -> Generator[None, Any]:
        yield
        if create:
            block = _Block(memory)
            # It does not stand for the user's object: freeing that, as with a fixture's value, closes nothing.
            if is_the_users(self._monitor.calls(self._monitor.track(block))):
                self._blocks[block.name] = block

    def _on_unlink(self, memory: object, /) -> Generator[None, Any]:
        yield
        self._blocks.pop(cpython.name_and_size_of_shared_memory(memory)[0], None)
