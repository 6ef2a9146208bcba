"""Note who unsets the current event loop, and who binds a lock or queue to a loop. Either can break a later test."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.patching import Function
from ..notes import NotesByObject, StartNote
from ..recorder import Watcher
from .loops import LoopWatcher

_FRAMES_TO_THE_WAITER = 6
"""A condition or barrier waits through a few of asyncio's own frames."""


class LoopChangeWatcher(Watcher):
    kind = "task"

    def start(self) -> None:
        self.current_loop: Callable[[], Any] = lambda: None
        """This and the next two are about pytest's own thread."""
        self.unset_by: StartNote | None = None
        """This call took away the loop that other tests had."""
        self.last_unset_by: StartNote | None = None
        self.bindings: NotesByObject[StartNote] = NotesByObject()
        self._loops = self.recorder.watcher(LoopWatcher)
        self._has_loop = self._had_loop = sys.version_info < (3, 14)  # Until then, asyncio makes the first by itself.
        self._setter: object = None
        """This lifetime set the loop last. `_had_loop` tells whether there was one before it."""
        self.observer.when_imported("asyncio", self._patch)

    def _patch(self, asyncio: ModuleType) -> None:
        self.patcher.wrap(cpython.default_loop_policy(asyncio), "set_event_loop", self._watch_set)
        self.patcher.replace(cpython.loop_bound_class(asyncio), cpython.BOUND_LOOP, _Unbound(self._on_unbound))

    def _watch_set(self, original: Function) -> Function:
        def set_event_loop(policy: object, /, loop: object) -> None:
            __tracebackhide__ = True
            original(policy, loop)
            try:
                if self.recorder.is_main_thread():
                    self._on_set(loop)
            except Exception as error:
                self.guard.caught(error)

        return set_event_loop

    def _on_set(self, loop: object) -> None:
        lifetime = self.recorder.foreground[-1].lifetime
        if lifetime is not self._setter:
            self._setter, self._had_loop = lifetime, self._has_loop
        if loop is None and self._has_loop:
            self.last_unset_by = self.recorder.trace(cpython.get_frame(2))
            if self._had_loop:
                self.unset_by = self.last_unset_by
        self._has_loop = loop is not None
        self.current_loop = self._loops.note_of(loop).ref if type(loop).__weakrefoffset__ else lambda: None

    def _on_unbound(self, primitive: object, reader: FrameType) -> None:
        try:
            if reader.f_code.co_name == cpython.BIND_TO_LOOP and self.bindings.get(primitive) is None:
                note = self.recorder.trace(reader, _FRAMES_TO_THE_WAITER)
                note.ref = weakref.ref(primitive)  # type: ignore[method-assign]
                self.bindings.add(primitive, note)
        except Exception as error:
            self.guard.caught(error)


class _Unbound:
    """This stands for the class's `None`. Once a lock or queue has a loop of its own, it is no longer asked."""

    def __init__(self, callback: Callable[[object, FrameType], None]) -> None:
        self._callback = callback

    def __get__(self, instance: object, cls: type | None = None) -> None:
        if instance is not None:
            self._callback(instance, cpython.get_frame(1))
