"""Record what waits in one queue and what was served ahead of it. A put or a get takes constant time."""

import dis
import functools
import weakref
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from ...recorder.code_info import CodeInfo, RawStack
from ...runtime import cpython
from ...runtime.names import dotted_name
from ...runtime.real import Real
from .. import spelling
from .payloads import Payload, Payloads, fields_of, sketch

_OVERTAKES_KEPT = 10_000
"""This bounds the memory of a busy queue. A finding then says "at least" of its count."""
_FREE_RECOUNT = 64
"""A queue of up to this many items is recounted at once."""


@dataclass(slots=True, eq=False)
class QueuedItem:
    """This is one stay of an item in the queue. It does not refer to the item."""

    number: int
    text: str
    stack: RawStack
    put_at: float
    payloads: list[Payload]
    returning: Payload | None
    is_ours: bool
    """This is false if the item was put before the test, or by what an earlier test left running."""


def storage_of(queue: object) -> Collection[object] | None:
    storage = cpython.queue_storage(queue)
    return cast(Collection[object], storage) if type(storage) in (list, deque, set) else None


def size_of(queue: object) -> int | None:
    storage = storage_of(queue)
    return None if storage is None else len(storage)


def _is_literal(payload: object, stack: RawStack) -> bool:
    """A constant such as (1, "tick") is one object however often it is written, which is not putting it back."""
    if type(payload) is not tuple:
        return False
    for depth, (info, offset) in enumerate(raw for raw in stack if raw[0].user):
        if any(payload is constant for constant in info.code.co_consts):
            never_gets = depth == 0 and not spelling.may_get_from_a_queue(info.code)
            if never_gets or any(payload is constant for constant in _constants_of_call(info, offset)):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _constants_of_call(info: CodeInfo, offset: int) -> list[object]:
    """Return the constants that are written on the lines of the call at `offset`."""
    placed = [(each, each.positions) for each in dis.get_instructions(info.code) if each.positions]
    call = next(position for each, position in reversed(placed) if each.offset <= offset)
    lines = range(call.lineno or 0, (call.end_lineno or 0) + 1)
    return [each.argval for each, position in placed if each.opcode in dis.hasconst and position.lineno in lines]


class QueueHistory:
    """Any thread that uses the queue changes its history. The queue's own lock, or its event loop, keeps them apart."""

    def __init__(self, queue: object, overtakes: int, max_wait: float | None) -> None:
        self.queue_class = dotted_name(type(queue))
        self.payloads = Payloads()
        self.overtakers: deque[QueuedItem] = deque(maxlen=max(_OVERTAKES_KEPT, overtakes))
        """These are the latest re-queued items that were served."""
        self.slowest: tuple[float, QueuedItem] | None = None
        self.served_late = 0
        self.last_used = Real.monotonic()
        self.freed_at: float | None = None
        self.is_in_doubt = False
        """Items came or went behind our back, and we have not recounted yet."""
        self.lost_track = False
        """A get gave an object that we never saw put."""
        self._max_wait = max_wait
        self._waiting: dict[int, deque[QueuedItem] | QueuedItem] = {}
        """The key is the id of the item, which may be in the queue several times."""
        self._numbers = 0
        self._size: int | None = 0
        self._calls_since_recount = 0
        for item in list(storage_of(queue) or ()):
            self.put(item, (), is_ours=False)
        self._size = size_of(queue)
        storage = storage_of(queue)
        self._last_contents = weakref.ref(storage) if type(storage) is deque else lambda: None

    def queue_freed(self) -> None:
        self.freed_at = Real.monotonic()
        self.payloads.release_unused()
        # Its deque outlasts it by a moment, and shows whether it was cleared since the last call.
        contents = self._last_contents()
        if contents is not None and len(contents) != self._size:
            self._keep_only(list(contents))

    def before_call(self, queue: object) -> None:
        size = size_of(queue)
        self.is_in_doubt = self.is_in_doubt or size != self._size
        self._size = size
        self._calls_since_recount += 1
        # A recount reads the whole queue, so a long queue pays for one with as many calls.
        if self.is_in_doubt and (size or 0) <= self._calls_since_recount + _FREE_RECOUNT:
            self.recount(queue)

    def size_changed_by(self, queue: object, expected: int) -> bool:
        """A subclass may drop duplicates or cancelled items as it goes."""
        before, self._size = self._size, size_of(queue)
        if before is None or self._size is None:
            return True
        self.is_in_doubt = self.is_in_doubt or self._size - before not in (0, expected)
        return self._size != before

    def put(self, item: object, stack: RawStack, is_ours: bool) -> None:
        self._numbers += 1
        self.last_used = Real.monotonic()
        payloads, returning = self.payloads.arrive(item)
        if returning is not None and (not is_ours or _is_literal(returning.get(), stack)):
            returning = None
        queued = QueuedItem(self._numbers, sketch(item), stack, self.last_used, payloads, returning, is_ours)
        earlier = self._waiting.setdefault(id(item), queued)
        if isinstance(earlier, deque):
            earlier.append(queued)
        elif earlier is not queued:
            self._waiting[id(item)] = deque([earlier, queued])

    def got(self, item: object) -> None:
        self.last_used = Real.monotonic()
        queued = self._take(id(item))
        if queued is None:
            self.lost_track = self.is_in_doubt = True
            return
        for payload in queued.payloads:
            payload.served = True
        if queued.returning is not None:
            self.overtakers.append(queued)
        waited = self.last_used - queued.put_at
        if self._max_wait is not None and waited > self._max_wait and queued.is_ours and not self.is_in_doubt:
            self.served_late += 1
            if self.slowest is None or waited > self.slowest[0]:
                self.slowest = waited, queued

    def recount(self, queue: object) -> None:
        """Forget the items that have left the queue behind our back."""
        storage = storage_of(queue)
        if storage is not None:
            self._keep_only(list(storage))

    def _keep_only(self, items: list[object]) -> None:
        present = Counter(map(id, items))
        # A subclass may wrap what it is given.
        wrappers = [item for item in items if id(item) not in self._waiting]
        present.update(id(part) for wrapper in wrappers for _, part in fields_of(wrapper))
        for key, queued_items in self._waiting.copy().items():
            for _ in range((len(queued_items) if isinstance(queued_items, deque) else 1) - present[key]):
                self._take(key)
        self.is_in_doubt = False
        self._calls_since_recount = 0

    def waiting(self) -> list[QueuedItem]:
        """Return the items that still wait, the oldest first."""
        found: list[QueuedItem] = []
        for queued_items in self._waiting.copy().values():
            found += queued_items.copy() if isinstance(queued_items, deque) else [queued_items]
        return sorted(found, key=lambda queued: queued.number)

    def _take(self, key: int) -> QueuedItem | None:
        """Of several stays of one object the oldest ends first, which never overstates a wait."""
        queued_items = self._waiting.get(key)
        if queued_items is None:
            return None
        queued = queued_items.popleft() if isinstance(queued_items, deque) else queued_items
        if queued is queued_items or not queued_items:
            self._waiting.pop(key, None)
        for payload in queued.payloads:
            payload.waiting -= 1
        return queued
