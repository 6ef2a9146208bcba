"""Turn synchronisation into happens-before edges."""

import linecache
import queue as queues
import threading
from collections import deque
from types import CodeType, FrameType, ModuleType
from typing import Any

from ...introspection.stacks import Stacks
from ...introspection.tracebacks import outwards_from
from ...runtime import cpython, cpython_sync
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher
from ...runtime.raw_locks import Mutex
from .. import spelling
from ..sync.callers import Use, real_caller, use_in
from ..sync.held_locks import HeldLocks
from ..sync.hooks import Hooks, SyncListener
from ..sync.primitives import Instrumentation
from .clocks import Clock, Slots, Strand, merge
from .hand_overs import HandOvers

Block = tuple[CodeType, int]
"""A block is the code and line of a `with` statement."""


class Channel:
    """A channel is what we know about one lock or queue."""

    __slots__ = ("clock", "items", "protects")

    def __init__(self) -> None:
        self.clock: Clock = {}
        self.protects = False
        """This is true once a watched object was touched under the lock."""
        self.items: dict[int, deque[tuple[Strand, Clock]]] = {}
        """For the id of each queued item, this says who put it, and when. It changes only under the mutex."""


class _CurrentStrand(threading.local):
    strand: Strand | None = None


class Ordering(SyncListener):
    """Follows every thread from when it is made until `close`."""

    def __init__(self, stacks: Stacks) -> None:
        self.current = _CurrentStrand()
        self.slots = Slots()
        self._stacks = stacks
        self._channels: IdentityMap[Channel] = IdentityMap()
        self._threads: IdentityMap[Strand] = IdentityMap()
        self._locks: HeldLocks[Strand] = HeldLocks()
        self._mutex = Mutex()
        self._instrumentation = Instrumentation()
        self._patcher = Patcher()
        self._patch()
        self._open_blocks = _open_lock_blocks()
        self._unseen_holders: dict[Strand, Block] = {}
        self._unseen_releases: Clock = {}
        Hooks.add(self)
        self.strand()

    def close(self) -> None:
        Hooks.remove(self)
        self._patcher.undo()
        self._instrumentation.close()

    def strand(self) -> Strand:
        return self.current.strand or self._meet_thread()

    def _meet_thread(self) -> Strand:
        # It may have been inside a wait since before the patches, and so have been woken by any release.
        thread = cpython.running_threads().get(threading.get_ident())
        name = "a thread started outside threading" if thread is None else cpython.thread_name(thread)
        strand = self.current.strand = Strand(self.slots.published.copy(), name)
        strand.bind(thread)
        if thread is not None:
            self._threads.add(thread, strand)
        if (block := self._open_blocks.pop(threading.get_ident(), None)) is not None:
            for holder in self._unseen_holders.copy():  # it may have been waiting to enter
                merge(strand.clock, holder.clock)
            self._unseen_holders[strand] = block
        return strand

    def _channel(self, subject: object) -> Channel:
        channel = self._channels.get(subject)
        if channel is None:
            with self._mutex:
                channel = self._channels.get(subject) or self._channels.add(subject, Channel()).value
        return channel

    def clock_of(self, lock: object) -> Clock:
        """Return what its next holder will come after."""
        channel = self._channels.get(lock)
        return {} if channel is None else channel.clock.copy()

    def _use(self, frame: FrameType) -> tuple[FrameType, Use]:
        caller, use = real_caller(frame)
        if use is Use.QUEUES:  # each item carries its own edge, if the call came through our wrapper
            is_wrapped = caller.f_back is not None and caller.f_back.f_globals is globals()
            use = Use.PUBLISHES if is_wrapped else Use.EXCLUDES
        elif use is Use.AWAITS_BARRIER:  # by the time that it has the mutex again, others may be a round ahead
            use = Use.EXCLUDES if use_in(frame) is Use.SLEEPS else Use.PUBLISHES
        return caller, use

    def acquired(self, lock: object, frame: FrameType, could_block: bool) -> None:
        caller, use = self._use(frame)
        if use is Use.BOOKKEEPING:
            return
        strand, channel = self.strand(), self._channel(lock)
        is_signal = use_in(frame) is Use.SLEEPS and type(lock) is cpython_sync.Lock
        if use is Use.EXCLUDES or use is Use.LEARNS or channel.protects:
            merge(strand.clock, channel.clock)
            strand.waited = True
        if use is Use.EXCLUDES and (self._unseen_holders or self._unseen_releases):
            self._follow_unseen_holders(strand, caller)
        if not is_signal:
            if use is not Use.EXCLUDES and not channel.protects:
                strand.unsure.append(channel)
            self._locks.take(strand, lock, (self._stacks.of(caller), caller.f_lasti))

    def _follow_unseen_holders(self, strand: Strand, caller: FrameType) -> None:
        """Any lock may be the one that they held, until they come round to the same block again."""
        if self._unseen_holders.get(strand) == (caller.f_code, caller.f_lineno):
            self.slots.publish(strand, self._unseen_releases)
            del self._unseen_holders[strand]
        for holder in self._unseen_holders.copy():
            merge(strand.clock, holder.clock)
        merge(strand.clock, self._unseen_releases)

    def trust_held_locks(self, strand: Strand) -> None:
        while strand.unsure:
            channel = strand.unsure.pop()
            channel.protects = True
            merge(strand.clock, channel.clock)

    def releasing(self, lock: object, frame: FrameType, fully: bool) -> None:
        _, use = self._use(frame)
        strand, channel = self.strand(), self._channel(lock)
        if channel.protects or (use is not Use.LEARNS and use is not Use.INCIDENTAL):
            self.slots.publish(strand, channel.clock)
        if (holder := self._locks.release(lock, fully)) is not None and channel in holder.unsure:
            holder.unsure = [each for each in holder.unsure if each is not channel]

    def publish(self, clock: Clock) -> Clock:
        return self.slots.publish(self.strand(), clock)

    def learn(self, clock: Clock) -> None:
        strand = self.strand()
        strand.waited = True
        merge(strand.clock, clock)

    def putting(self, queue: object, item: object, frame: FrameType) -> None:
        if not _is_executor(frame):
            self._send(queue, item)

    def got(self, queue: object, item: object, frame: FrameType) -> None:
        if not _is_executor(frame):
            self._receive(queue, item, queue)

    def _send(self, queue: object, item: object) -> tuple[Strand, Clock]:
        channel, sent = self._channel(queue), (self.strand(), self.publish({}))
        with self._mutex:
            merge(channel.clock, sent[1])
            channel.items.setdefault(id(item), deque()).append(sent)
        return sent

    def _receive(self, queue: object, item: object, fallback: object) -> None:
        items = self._channel(queue).items
        with self._mutex:
            pending = items.get(id(item))
            is_fifo = type(queue) is queues.Queue or type(queue) is cpython_sync.SimpleQueue
            if pending and (len(pending) == 1 or (is_fifo and pending[0][0] is pending[1][0] is pending[-1][0])):
                clock = pending.popleft()[1]
                if not pending:
                    del items[id(item)]
            else:  # we cannot tell which put this was
                clock = self._channel(fallback).clock
        self.learn(clock)

    def starting(self, thread: Any) -> None:
        self._threads.add(thread, Strand(self.publish({}), ""))

    def began(self, thread: Any) -> None:
        strand = self._threads.get(thread) or self._threads.add(thread, Strand(self.slots.published.copy(), "")).value
        strand.name = cpython.thread_name(thread)
        strand.bind(thread)
        self.current.strand = strand

    def saw_end(self, thread: object) -> None:
        ended = self._threads.get(thread)
        if ended is not None and ended.ident:
            self.learn(ended.clock)
            self.learn(ended.jobs)

    def _patch(self) -> None:
        self._patcher.wrap(threading.Event, "set", self._watch_set)
        self._patcher.wrap(threading.Event, "is_set", self._watch_is_set)
        self._patcher.wrap(queues.Queue, "put", self._watch_put)
        self._patcher.wrap(queues.Queue, "get", self._watch_get)
        self._patcher.wrap(cpython_sync.BuiltinMethods(cpython_sync.Lock), "locked", self._watch_locked)
        self._patcher.when_imported("_thread", self._patch_raw_threads)
        HandOvers(self, self._patcher).patch()

    def _watch_set(self, real: Function) -> Function:
        def set_event(event: object, /) -> Any:
            # Early, because is_set() sees the flag before the lock is released.
            if (lock := cpython_sync.lock_of_event(event)) is not None:
                self.publish(self._channel(lock).clock)
            return real(event)

        return set_event

    def _watch_is_set(self, real: Function) -> Function:
        def is_set(event: object, /) -> Any:
            result = real(event)
            if result and (lock := cpython_sync.lock_of_event(event)) is not None:
                self.learn(self._channel(lock).clock)
            return result

        return is_set

    def _watch_locked(self, real: Function) -> Function:
        def locked(lock: object, /) -> Any:
            result = real(lock)
            if not result and use_in(cpython.get_frame(1)) is Use.EXCLUDES:
                self.learn(self._channel(lock).clock)
            return result

        return locked

    def _watch_put(self, real: Function) -> Function:
        def put(queue: Any, /, item: object, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            sent = self._send(queue, item)
            try:
                result = real(queue, item, *args, **kwargs)
            except BaseException:
                with self._mutex:
                    items = self._channel(queue).items
                    items[id(item)] = deque(each for each in items.get(id(item), ()) if each is not sent)
                raise
            if queue.maxsize > 0:  # a get may have made the room
                self.learn(self._channel(queue.mutex).clock)
            return result

        return put

    def _watch_get(self, real: Function) -> Function:
        def get(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                item = real(queue, *args, **kwargs)
            except Exception:  # that it is empty or shut down is news from other threads too
                self.learn(self._channel(queue.mutex).clock)
                raise
            self._receive(queue, item, queue.mutex)
            return item

        return get

    def _patch_raw_threads(self, module: ModuleType) -> None:
        def watch_start(real: Function) -> Function:
            def start_new_thread(*args: Any) -> Any:
                self.publish({})  # the new thread will learn of it when we first meet it
                return real(*args)

            return start_new_thread

        self._patcher.wrap(module, "start_new_thread", watch_start)


def _is_executor(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "concurrent.futures.thread"


def _open_lock_blocks() -> dict[int, Block]:
    """Find the threads that are inside `with lock:` as the patches come. We will not see that block's release.

    The result has each thread's outermost such block, by ident.
    """
    blocks = {}
    for ident, innermost in cpython.current_frames().items():
        for frame in outwards_from(innermost):
            if use_in(frame) is Use.EXCLUDES and frame.f_globals.get("__name__") not in ("threading", "queue"):
                for line in cpython_sync.open_with_statements(frame):
                    if spelling.may_enter_a_lock(linecache.getline(frame.f_code.co_filename, line)):
                        blocks[ident] = (frame.f_code, line)
    return blocks
