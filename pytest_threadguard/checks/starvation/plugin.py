"""Run `no_starvation`, which finds queue items that re-queued items keep overtaking, or that wait too long."""

import gc
import queue
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import pytest

from ...model.findings import Note
from ...model.parsing import parse_severity
from ...model.severity import Severity
from ...ownership.records import Description, Event
from ...recorder.code_info import RawStack
from ...recorder.owners import Owner
from ...run import RUN, Run
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher
from ...runtime.real import Real
from ...settings import markers
from .. import marker_arguments
from ..around_tests import AroundTests
from .queue_history import QueuedItem, QueueHistory, size_of
from .queue_makers import CHECK_NAME, QueueMakers

_SHOWN = 3
_STACK_DEPTH = 12
_QUEUE_MODULES = ("queue", "asyncio.queues")
_OLDEST_GENERATION = 2
_HOOKS = (cpython.QUEUE_PUT, cpython.QUEUE_GET)
_Problem = tuple[QueuedItem, RawStack, Description]


@dataclass(frozen=True, kw_only=True)
class StarvationLimits:
    overtakes: int = 20
    max_wait: float | None = None
    include: Sequence[str] = ()
    severity: Severity = Severity.ERROR


_PARSERS: marker_arguments.Parsers = {
    "overtakes": marker_arguments.count,
    "max_wait": markers.optional(marker_arguments.time_limit),
    "include": lambda value: marker_arguments.packages(value, allows_patterns=True),
    "severity": parse_severity,
}


def pytest_configure(config: pytest.Config) -> None:
    run = config.stash[RUN]
    makers = QueueMakers(run.queue, run.stacks)
    config.add_cleanup(makers.close)

    def make(test: Owner, given: dict[str, Any]) -> StarvationCheck:
        return StarvationCheck(run, test, StarvationLimits(**given), makers)

    config.pluginmanager.register(AroundTests(config, "no_starvation", _PARSERS, make), "threadguard-starvation-hooks")


class StarvationCheck:
    """Watches the queues during one run of one test."""

    def __init__(self, run: Run, test: Owner, limits: StarvationLimits, makers: QueueMakers) -> None:
        self._ownership = run.ownership
        self._findings = run.queue
        self._stacks = run.stacks
        self._test = test
        self._limits = limits
        self._makers = makers
        self._guard = self._findings.guard(CHECK_NAME)
        self._patcher = Patcher()
        self._active = False
        self._classes: set[type] = set()
        self._wrapped: set[tuple[type, str]] = set()
        self._outermost: dict[tuple[type, str], Function] = {}
        """This has each class's original _put and _get.

        Calls that they pass on to a base class are not counted again.
        """
        self._histories: IdentityMap[QueueHistory] = IdentityMap(self._queue_freed)
        self._of_freed_queues: list[QueueHistory] = []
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
            self._findings.cannot_check(f"no_starvation cannot see the queues of {queue.PriorityQueue.__module__}")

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
            history = None
            with self._guard:
                history = self._history_for(instance, cpython.QUEUE_PUT, original) if args else None
            result = original(instance, *args, **kwargs)
            with self._guard:
                if history is not None and history.size_changed_by(instance, 1):
                    self._record_put(history, args[0], cpython.get_frame(1))
            return result

        return put

    def _watch_get(self, original: Function) -> Function:
        def get(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            history = None
            with self._guard:
                history = self._history_for(instance, cpython.QUEUE_GET, original)
            item = original(instance, *args, **kwargs)
            with self._guard:
                if history is not None:
                    history.size_changed_by(instance, -1)
                    history.got(item)
            return item

        return get

    def _history_for(self, instance: object, hook: str, original: Function) -> QueueHistory | None:
        if not self._active or self._guard.broken or self._outermost.get((type(instance), hook)) is not original:
            return None
        history = self._histories.get(instance)
        if history is None:
            if not self._makers.is_checked(instance, cpython.get_frame(2), self._limits.include):
                return None
            history = QueueHistory(instance, self._limits.overtakes, self._limits.max_wait)
            self._histories.add(instance, history)
        history.before_call(instance)
        return history

    def _record_put(self, history: QueueHistory, item: object, frame: FrameType) -> None:
        captured = self._stacks.capture(frame, _STACK_DEPTH)
        stack = [raw for raw in captured if raw[0].module not in _QUEUE_MODULES]
        actor = self._ownership.running()
        # What an earlier test left running is not this test's doing.
        is_ours = actor is None or actor.owner.lifetime.ended_at is None
        history.put(item, stack, is_ours)

    def _queue_freed(self, key: int, history: QueueHistory) -> None:
        history.queue_freed()
        if history.overtakers or history.lost_track or self._limits.max_wait is not None:
            self._of_freed_queues.append(history)

    def _before_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == _OLDEST_GENERATION:
            with self._guard:
                for history in (*self._histories.values(), *self._of_freed_queues):
                    history.payloads.release_unused()

    def report(self) -> None:
        for entry in self._histories.entries.copy().values():
            if (instance := entry()) is not None:
                history = self._histories.pop(instance)
                if history is not None:
                    history.recount(instance)
                    self._judge(history, is_certain=size_of(instance) is not None or not history.lost_track)
        for history in self._of_freed_queues:
            self._judge(history, is_certain=not history.is_in_doubt)
        self._of_freed_queues.clear()

    def _judge(self, history: QueueHistory, is_certain: bool) -> None:
        waiting = history.waiting()
        problem = self._overtaken(history, waiting) or self._overdue(history, waiting)
        is_opaque = history.lost_track and history.queue_class.rpartition(".")[0] not in _QUEUE_MODULES
        if problem is not None and is_certain:
            self._emit(history, *problem)
        elif problem is not None or is_opaque:
            reason = f"no_starvation lost track of the items of a {history.queue_class}, which were changed or replaced"
            self._findings.cannot_check(reason)

    def _overtaken(self, history: QueueHistory, waiting: list[QueuedItem]) -> _Problem | None:
        limit = self._limits.overtakes
        served = sorted(history.overtakers.copy(), key=lambda queued: queued.number)
        if len(served) < limit:
            return None
        starved = [queued for queued in waiting if queued.number < served[-limit].number]
        if not starved:
            return None
        victim = next((queued for queued in starved if queued.stack), starved[0])
        ahead = [queued for queued in served if queued.number > victim.number]
        times = f"{'at least ' if len(ahead) == history.overtakers.maxlen else ''}{_times(len(ahead))}"
        notes = [
            Note("passed by", tuple(_overtaker_lines(ahead))),
            Note("put back", frames=self._stacks.resolve(ahead[-1].stack)),
            *_others([queued.text for queued in starved if queued is not victim], len(starved) - 1),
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

    def _overdue(self, history: QueueHistory, waiting: list[QueuedItem]) -> _Problem | None:
        limit = self._limits.max_wait
        if limit is None:
            return None
        # A slow teardown does not make the leftovers of an idle queue late.
        end = max(history.last_used, min(self._body_ended_at or 0.0, history.freed_at or Real.monotonic()))
        unserved = [queued for queued in waiting if queued.is_ours and end - queued.put_at > limit]
        if unserved:
            waited, victim, fate = end - unserved[0].put_at, unserved[0], "and was never served"
        elif history.slowest is not None:
            (waited, victim), fate = history.slowest, "before it was served"
        else:
            return None
        description = Description(
            message=f"queue item {victim.text} waited {waited:.3f} s {fate} in {self._test.name} "
            f"(max_wait is {limit:g} s)",
            notes=_others([queued.text for queued in unserved[1:]], len(unserved) + history.served_late - 1),
            fix="serve the queue sooner or with more workers, or raise max_wait",
        )
        return victim, victim.stack, description

    def _emit(self, history: QueueHistory, victim: QueuedItem, stack: RawStack, description: Description) -> None:
        cause = (history.queue_class, self._stacks.origin(stack), description.fix)
        if cause not in self._reported:
            self._reported.add(cause)
            creation = self._ownership.creation_for(self._test)
            creation.stack = stack
            event = Event("starvation", victim.text, creation, history.queue_class, self._limits.severity)
            self._findings.report(event, description)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _overtaker_lines(ahead: Sequence[QueuedItem]) -> Iterator[str]:
    counts = Counter(queued.returning for queued in ahead)
    latest = {queued.returning: queued.text for queued in ahead}
    for payload, count in counts.most_common(_SHOWN):
        yield f"{latest[payload]}, {_times(count)}"
    if len(counts) > _SHOWN:
        yield f"and {len(counts) - _SHOWN} more"


def _others(texts: Sequence[str], count: int) -> list[Note]:
    return [Note("likewise", (f"{count} more in this queue", *texts[:_SHOWN]))] if count else []
