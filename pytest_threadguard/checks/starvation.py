"""`no_starvation`: queue items that re-queued items keep overtaking, or that wait too long."""

import gc
import queue
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from ..core import cpython
from ..core.assessor import Event
from ..core.engine import Engine
from ..core.findings import Note, Severity
from ..core.identity import IdentityMap
from ..core.owners import Owner
from ..core.patching import Function, Patcher
from ..core.real import Real
from ..core.stacks import RawStack
from ..core.tracking import Description
from .ledger import Ledger, Ticket, size_of
from .queue_makers import SHIELD, QueueMakers

_SHOWN = 3
_STACK_DEPTH = 12
_QUEUE_MODULES = ("queue", "asyncio.queues")
_OLDEST_GENERATION = 2
_HOOKS = (cpython.QUEUE_PUT, cpython.QUEUE_GET)
_Problem = tuple[Ticket, RawStack, Description]


@dataclass(frozen=True, kw_only=True)
class StarvationLimits:
    overtakes: int = 20
    max_wait: float | None = None
    include: Sequence[str] = ()
    severity: Severity = Severity.ERROR


class StarvationCheck:
    """For one run of one test."""

    def __init__(self, engine: Engine, test: Owner, limits: StarvationLimits, makers: QueueMakers) -> None:
        self._engine = engine
        self._test = test
        self._limits = limits
        self._makers = makers
        self._shield = engine.shield(SHIELD)
        self._patcher = Patcher()
        self._active = False
        self._classes: set[type] = set()
        self._wrapped: set[tuple[type, str]] = set()
        self._outermost: dict[tuple[type, str], Function] = {}
        """What each class's _put and _get were. Calls that these pass on to a base class are not counted again."""
        self._ledgers: IdentityMap[Ledger] = IdentityMap(self._queue_freed)
        self._of_freed_queues: list[Ledger] = []
        self._body_ended_at: float | None = None
        self._reported: set[object] = set()

    def start(self) -> None:
        self._active = True
        self._makers.on_class = self._watch_class
        classes = list(self._makers.bases)
        for cls in classes:
            classes += type.__subclasses__(cls)
            self._watch_class(cls)
        gc.callbacks.append(self._before_collection)
        if queue.PriorityQueue.__module__ != "queue":
            self._engine.cannot_check(f"no_starvation cannot see the queues of {queue.PriorityQueue.__module__}")

    def body_ended(self) -> None:
        self._body_ended_at = Real.monotonic()

    def stop(self) -> None:
        self._active = False
        self._makers.on_class = None
        self._patcher.undo()
        if self._before_collection in gc.callbacks:
            gc.callbacks.remove(self._before_collection)

    def _watch_class(self, cls: type) -> None:
        if cls in self._classes or not self._active:
            return
        self._classes.add(cls)
        holders = [next(each for each in cls.__mro__ if name in vars(each)) for name in _HOOKS]
        if self._limits.max_wait is None and all(holder in self._makers.bases for holder in holders):
            return  # first in, first out: nothing overtakes
        for name, holder, watch in zip(_HOOKS, holders, (self._watch_put, self._watch_get), strict=True):
            if type(vars(holder)[name]) is not FunctionType:
                continue
            if (holder, name) not in self._wrapped:
                self._wrapped.add((holder, name))
                self._patcher.wrap(holder, name, watch)
            self._outermost[cls, name] = vars(holder)[name].__wrapped__

    def _watch_put(self, original: Function) -> Function:
        def put(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ledger = None
            with self._shield:
                ledger = self._ledger_for(instance, cpython.QUEUE_PUT, original) if args else None
            result = original(instance, *args, **kwargs)
            with self._shield:
                if ledger is not None and ledger.size_changed_by(instance, 1):
                    self._record_put(ledger, args[0], cpython.get_frame(1))
            return result

        return put

    def _watch_get(self, original: Function) -> Function:
        def get(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ledger = None
            with self._shield:
                ledger = self._ledger_for(instance, cpython.QUEUE_GET, original)
            item = original(instance, *args, **kwargs)
            with self._shield:
                if ledger is not None:
                    ledger.size_changed_by(instance, -1)
                    ledger.got(item)
            return item

        return get

    def _ledger_for(self, instance: object, hook: str, original: Function) -> Ledger | None:
        if not self._active or self._shield.broken or self._outermost.get((type(instance), hook)) is not original:
            return None
        ledger = self._ledgers.get(instance)
        if ledger is None:
            if not self._makers.is_checked(instance, cpython.get_frame(2), self._limits.include):
                return None
            ledger = Ledger(instance, self._limits.overtakes, self._limits.max_wait)
            self._ledgers.add(instance, ledger)
        ledger.before_call(instance)
        return ledger

    def _record_put(self, ledger: Ledger, item: object, frame: FrameType) -> None:
        captured = self._engine.sites.capture(frame, _STACK_DEPTH)
        stack = [raw for raw in captured if raw[0].module not in _QUEUE_MODULES]
        actor = self._engine.ownership.actor()
        # What an earlier test left running is not this test's doing.
        is_ours = actor is None or actor.owner.lifetime.ended_at is None
        ledger.put(item, stack, is_ours)

    def _queue_freed(self, key: int, ledger: Ledger) -> None:
        ledger.queue_freed()
        if ledger.overtakers or ledger.lost_track or self._limits.max_wait is not None:
            self._of_freed_queues.append(ledger)

    def _before_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == _OLDEST_GENERATION:
            with self._shield:
                for ledger in (*self._ledgers.values(), *self._of_freed_queues):
                    ledger.payloads.release_unused()

    def report(self) -> None:
        for entry in self._ledgers.entries.copy().values():
            if (instance := entry()) is not None:
                ledger = self._ledgers.pop(instance)
                if ledger is not None:
                    ledger.recount(instance)
                    self._judge(ledger, is_certain=size_of(instance) is not None or not ledger.lost_track)
        for ledger in self._of_freed_queues:
            self._judge(ledger, is_certain=not ledger.is_in_doubt)
        self._of_freed_queues.clear()

    def _judge(self, ledger: Ledger, is_certain: bool) -> None:
        waiting = ledger.waiting()
        problem = self._overtaken(ledger, waiting) or self._overdue(ledger, waiting)
        is_opaque = ledger.lost_track and ledger.queue_class.rpartition(".")[0] not in _QUEUE_MODULES
        if problem is not None and is_certain:
            self._emit(ledger, *problem)
        elif problem is not None or is_opaque:
            reason = f"no_starvation lost track of the items of a {ledger.queue_class}, which were changed or replaced"
            self._engine.cannot_check(reason)

    def _overtaken(self, ledger: Ledger, waiting: list[Ticket]) -> _Problem | None:
        limit = self._limits.overtakes
        served = sorted(ledger.overtakers.copy(), key=lambda ticket: ticket.number)
        if len(served) < limit:
            return None
        starved = [ticket for ticket in waiting if ticket.number < served[-limit].number]
        if not starved:
            return None
        victim = next((ticket for ticket in starved if ticket.stack), starved[0])
        ahead = [ticket for ticket in served if ticket.number > victim.number]
        times = f"{'at least ' if len(ahead) == ledger.overtakers.maxlen else ''}{_times(len(ahead))}"
        notes = [
            Note("passed by", tuple(_overtaker_lines(ahead))),
            Note("put back", frames=self._engine.sites.resolve(ahead[-1].stack)),
            *_others([ticket.text for ticket in starved if ticket is not victim], len(starved) - 1),
        ]
        if not victim.stack:
            notes.append(Note("note", ("it was put before the check began; the first row is an overtaker's put",)))
        description = Description(
            message=f"queue item {victim.text} was never served in {self._test.name}: "
            f"re-queued items overtook it {times}",
            notes=notes,
            fix="rank an item lower at each retry, raise the rank of items as they wait, or limit the retries",
        )
        return victim, victim.stack or ahead[-1].stack, description

    def _overdue(self, ledger: Ledger, waiting: list[Ticket]) -> _Problem | None:
        limit = self._limits.max_wait
        if limit is None:
            return None
        # A slow teardown does not make the leftovers of an idle queue late.
        end = max(ledger.last_used, min(self._body_ended_at or 0.0, ledger.freed_at or Real.monotonic()))
        unserved = [ticket for ticket in waiting if ticket.is_ours and end - ticket.put_at > limit]
        if unserved:
            waited, victim, fate = end - unserved[0].put_at, unserved[0], "and was never served"
        elif ledger.slowest is not None:
            (waited, victim), fate = ledger.slowest, "before it was served"
        else:
            return None
        description = Description(
            message=f"queue item {victim.text} waited {waited:.3f} s {fate} in {self._test.name} "
            f"(max_wait is {limit:g} s)",
            notes=_others([ticket.text for ticket in unserved[1:]], len(unserved) + ledger.served_late - 1),
            fix="serve the queue sooner or with more workers, or raise max_wait",
        )
        return victim, victim.stack, description

    def _emit(self, ledger: Ledger, victim: Ticket, stack: RawStack, description: Description) -> None:
        cause = (ledger.queue_class, self._engine.sites.origin(stack), description.fix)
        if cause not in self._reported:
            self._reported.add(cause)
            birth = self._engine.ownership.birth_for(self._test)
            birth.stack = stack
            event = Event("starvation", victim.text, birth, ledger.queue_class, self._limits.severity)
            self._engine.report(event, description)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _overtaker_lines(ahead: Sequence[Ticket]) -> Iterator[str]:
    counts = Counter(ticket.returning for ticket in ahead)
    latest = {ticket.returning: ticket.text for ticket in ahead}
    for payload, count in counts.most_common(_SHOWN):
        yield f"{latest[payload]}, {_times(count)}"
    if len(counts) > _SHOWN:
        yield f"and {len(counts) - _SHOWN} more"


def _others(texts: Sequence[str], count: int) -> list[Note]:
    return [Note("likewise", (f"{count} more in this queue", *texts[:_SHOWN]))] if count else []
