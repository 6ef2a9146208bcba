"""Follow the locks that each thread holds."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ...introspection.stacks import RawFrame, Stacks
from ...judging.finding_queue import CrashGuard
from ...runtime import cpython, cpython_sync
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher
from ..sync.callers import Use, real_caller, use_in
from ..sync.hooks import Hooks, Observer
from ..sync.primitives import Instrumentation
from . import graph
from .graph import Node, Order

_FRAMES_KEPT = 12
_INNERMOST_ORDERED = 8
"""Of a thread that holds hundreds of locks, the orders of all pairs would cost too much."""


class _Held(NamedTuple):
    node: Node
    taken_at: RawFrame | None
    """None for a semaphore, which can guard other locks but is in no cycle."""
    lock: weakref.ref[object]


class _Current(threading.local):
    def __init__(self) -> None:
        self.held: list[_Held] = []
        """It also stands for the thread, whose ident may be used again."""


class HeldLocks(Observer):
    def __init__(self, stacks: Stacks, guard: CrashGuard, on_cycle: Callable[[list[Order]], None]) -> None:
        self._stacks = stacks
        self._guard = guard
        self._on_cycle = on_cycle
        self._current = _Current()
        self._nodes: IdentityMap[Node] = IdentityMap()
        self._instrumentation = Instrumentation()
        self._patcher = Patcher()
        for name in ("acquire", "__enter__"):
            self._patcher.wrap(threading.Semaphore, name, self._watch_semaphore_acquire)
        for cls in (threading.Semaphore, threading.BoundedSemaphore):
            self._patcher.wrap(cls, "release", self._watch_semaphore_release)
        Hooks.add(self)

    def close(self) -> None:
        Hooks.remove(self)
        self._patcher.undo()
        self._instrumentation.close()

    def _node(self, lock: object) -> Node:
        return self._nodes.get(lock) or self._nodes.add(lock, Node()).value

    def acquired(self, lock: object, frame: FrameType, could_block: bool) -> None:
        try:
            caller, use = real_caller(frame)
            if use is not Use.EXCLUDES or (use_in(frame) is Use.SLEEPS and type(lock) is cpython_sync.Lock):
                return
            node, held = self._node(lock), self._current.held
            # A lock that serves as a signal is often never released, and those would pile up.
            for entry in [each for each in held if each.lock() is None]:
                with contextlib.suppress(ValueError):  # a finalizer that takes a lock may have come between
                    held.remove(entry)
            if held and could_block and node.holder is not held:
                self._note_orders(held, node, caller)
            node.holder = held
            held.append(_Held(node, (self._stacks.of(caller), caller.f_lasti), weakref.ref(lock)))
        except Exception as error:
            self._guard.caught(error)

    def _note_orders(self, held: list[_Held], second: Node, caller: FrameType) -> None:
        serials = frozenset(each.node.serial for each in held)
        for first, taken_at, _ in held[-_INNERMOST_ORDERED:]:
            if taken_at is not None and graph.is_news(first, second, held, serials):
                thread = cpython.running_threads().get(threading.get_ident())
                name = "an unnamed thread" if thread is None else cpython.thread_name(thread)
                order = Order(held, name, serials, taken_at, self._stacks.capture(caller, _FRAMES_KEPT))
                if cycle := graph.add(first, second, order):
                    self._on_cycle(cycle)

    def releasing(self, lock: object, frame: FrameType, fully: bool) -> None:
        if (node := self._nodes.get(lock)) is None or (held := node.holder) is None:
            return
        if held is not self._current.held:
            if type(lock) is not cpython_sync.Lock:
                return  # it is about to be refused
            node.is_signal = True
        if not _drop(held, node, fully):
            node.holder = None

    def _watch_semaphore_acquire(self, real: Function) -> Function:
        def acquire(semaphore: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if got := real(semaphore, *args, **kwargs):
                node, held = self._node(semaphore), self._current.held
                if not cpython_sync.has_room(semaphore) and all(each.node is not node for each in held):
                    held.append(_Held(node, None, weakref.ref(semaphore)))
            return got

        return acquire

    def _watch_semaphore_release(self, real: Function) -> Function:
        def release(semaphore: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            _drop(self._current.held, self._node(semaphore), fully=True)
            return real(semaphore, *args, **kwargs)

        return release


def _drop(held: Any, node: Node, fully: bool) -> bool:
    """Whether it is still held after that, as an RLock may be."""
    entries = [each for each in held if each.node is node]
    for entry in entries if fully else entries[-1:]:
        held.remove(entry)  # not by index: the holder and a thread that releases for it both remove entries
    return not fully and len(entries) > 1
