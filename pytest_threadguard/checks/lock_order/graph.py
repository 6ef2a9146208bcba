"""Record which lock was taken while which other was held, and find the cycles that can deadlock."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ...introspection.stacks import Stacks
from ...recorder.code_info import RawFrame, RawStack
from ...recorder.guard import CrashGuard
from ...runtime import cpython, cpython_sync
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher
from ..sync.callers import Use, real_caller, use_in
from ..sync.held_locks import HeldLocks, Holding
from ..sync.hooks import Hooks, SyncListener
from ..sync.primitives import Instrumentation
from .levels import Levels, Ranked

_LONGEST_CYCLE = 4
"""The search runs inside the user's acquire(), and grows exponentially with this."""
_THREADS_KEPT, _GUARDS_KEPT = 4, 8
_MOST_STEPS = 2000
_serials = itertools.count()
_FRAMES_KEPT = 12
_INNERMOST_ORDERED = 8
"""Of a thread that holds hundreds of locks, the orders of all pairs would cost too much."""


class Order(NamedTuple):
    """One thread waited for a lock while it held another."""

    thread: object
    thread_name: str
    held: frozenset[int]
    """These are the serials of all that it held. Two orders that share one cannot happen at once."""
    first_at: RawFrame
    second_at: RawStack
    regains: bool
    """It took the first lock under the second, let the second go, and now takes that again."""


class Node(Ranked):
    """A node stands for a lock. It dies with the lock, and takes its orders along."""

    __slots__ = ("before", "is_signal", "reported", "serial", "taken_under")

    def __init__(self) -> None:
        super().__init__()
        self.serial = next(_serials)
        self.taken_under: tuple[RawFrame | None, frozenset[int]] = (None, frozenset())
        """This is its latest acquisition under other locks, and the serials of those."""
        self.before: weakref.WeakKeyDictionary[Node, dict[frozenset[int], list[Order]]] | None = None
        """For each lock that was taken under this one, the orders are grouped by what was held."""
        self.is_signal = False
        """One thread has released it for another, so its holder is not whom a waiter waits for."""
        self.reported: frozenset[frozenset[int]] = frozenset()


def _is_news(first: Node, second: Node, thread: object, held: frozenset[int]) -> bool:
    known = (first.before and first.before.get(second)) or {}
    if (orders := known.get(held)) is None:
        return len(known) < _GUARDS_KEPT
    return len(orders) < _THREADS_KEPT and all(order.thread is not thread for order in orders)


def _add(first: Node, second: Node, order: Order, levels: Levels) -> list[Order]:
    """Add an order. Return the cycle that it completes, unless a cycle of the same locks was returned before."""
    if first.before is None:
        first.before = weakref.WeakKeyDictionary()
    first.before.setdefault(second, {}).setdefault(order.held, []).append(order)
    if not levels.add(first, second):
        return []
    for nodes, orders in itertools.islice(_paths([first, second], [order]), _MOST_STEPS):
        if nodes[-1] is not first or any(node.is_signal for node in nodes) or _is_held_for_a_group(orders):
            continue
        locks = frozenset(node.serial for node in nodes)
        if locks not in first.reported:
            for node in nodes:
                node.reported |= {locks}
            return orders
    return []


def _is_held_for_a_group(cycle: list[Order]) -> bool:
    """The first reader takes a lock under the one that guards their count, and the last releases it under that.

    The count keeps a second reader from waiting for it, so those two orders cannot meet.
    """
    return any(
        order.regains and any(info.code is order.first_at[0].code for info, _ in waiter.second_at[:1])
        for waiter, order in zip([cycle[-1], *cycle], cycle, strict=False)
    )


def _paths(nodes: list[Node], orders: list[Order]) -> Iterator[tuple[list[Node], list[Order]]]:
    """Yield each way to go on with another thread that holds none of the same locks."""
    if (before := nodes[-1].before) is None or len(orders) == _LONGEST_CYCLE:
        return
    for node in [nodes[0], *(reference() for reference in before.keyrefs())]:
        if node is None or node in nodes[1:]:
            continue
        for order in itertools.chain(*before.get(node, {}).copy().values()):
            if all(order.thread is not each.thread and order.held.isdisjoint(each.held) for each in orders):
                yield [*nodes, node], [*orders, order]
                if node is not nodes[0]:
                    yield from _paths([*nodes, node], [*orders, order])


class _Thread:
    """Stands for a thread, whose ident may be used again."""

    def __init__(self) -> None:
        self.held: list[Holding[_Thread]] = []
        self.semaphores: weakref.WeakSet[Node] = weakref.WeakSet()
        """A semaphore that it has used up can guard other locks, but is in no cycle."""


class _CurrentThread(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


class OrderWatch(SyncListener):
    def __init__(self, stacks: Stacks, guard: CrashGuard, on_cycle: Callable[[list[Order]], None]) -> None:
        self._stacks = stacks
        self._guard = guard
        self._on_cycle = on_cycle
        self._current = _CurrentThread()
        self._locks: HeldLocks[_Thread] = HeldLocks()
        self._nodes: IdentityMap[Node] = IdentityMap()
        self._levels = Levels()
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
            thread, taken_at = self._current.thread, (self._stacks.of(caller), caller.f_lasti)
            if thread.held and could_block and self._locks.holder_of(lock) is not thread:
                node = self._node(lock)
                node.taken_under = (taken_at, self._note_orders(thread, node, caller, use_in(frame) is Use.SLEEPS))
            self._locks.take(thread, lock, taken_at)
        except Exception as error:
            self._guard.caught(error)

    def _note_orders(self, thread: _Thread, second: Node, caller: FrameType, ends_a_wait: bool) -> frozenset[int]:
        """Return the serials of what the thread holds."""
        held = [(self._node(lock), each.taken_at) for each in thread.held.copy() if (lock := each.lock()) is not None]
        serials = frozenset(node.serial for node in (*thread.semaphores, *(node for node, _ in held)))
        for first, taken_at in held[-_INNERMOST_ORDERED:]:
            if _is_news(first, second, thread, serials):
                running = cpython.running_threads().get(threading.get_ident())
                name = "an unnamed thread" if running is None else cpython.thread_name(running)
                regains = not ends_a_wait and first.taken_under[0] is taken_at and second.serial in first.taken_under[1]
                order = Order(thread, name, serials, taken_at, self._stacks.capture(caller, _FRAMES_KEPT), regains)
                if cycle := _add(first, second, order, self._levels):
                    self._on_cycle(cycle)
        return serials

    def releasing(self, lock: object, frame: FrameType, fully: bool) -> None:
        if self._locks.holder_of(lock) not in (None, self._current.thread):
            if type(lock) is not cpython_sync.Lock:
                return  # it is about to be refused
            self._node(lock).is_signal = True
        self._locks.release(lock, fully)

    def _watch_semaphore_acquire(self, real: Function) -> Function:
        def acquire(semaphore: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            got = real(semaphore, *args, **kwargs)
            if got and not cpython_sync.has_room(semaphore):
                self._current.thread.semaphores.add(self._node(semaphore))
            return got

        return acquire

    def _watch_semaphore_release(self, real: Function) -> Function:
        def release(semaphore: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._current.thread.semaphores.discard(self._node(semaphore))
            return real(semaphore, *args, **kwargs)

        return release
