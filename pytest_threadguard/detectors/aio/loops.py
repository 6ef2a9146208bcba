"""Event loops: whose they are, and when they run and close.

A loop is no finding itself. The task, timer, thread and pool detectors build on this.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ...introspection.stacks import CodeInfo
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...ownership.records import Creation, Owner, State
from ...recorder.observing import observed_caller
from ...runtime import cpython
from ...runtime.identity import Entry, IdentityMap
from ...runtime.known_code import LOOP_CLASSES
from ...runtime.patching import Function
from ...runtime.real import Real, current_ident

_LOOP_PACKAGES = {dotted.partition(":")[0] for dotted in LOOP_CLASSES}


class LoopRecord:
    ref: Entry["LoopRecord"]

    def __init__(self, creation: Creation, shows_timers: bool) -> None:
        self.creation = creation
        self.shows_timers = shows_timers
        self.is_managed = not any(info.user for info, _ in creation.stack)
        """Made by a test runner or another plugin, which will also close it."""
        self.closed = False
        self.runs = 0
        self.seconds_run = 0.0
        self.running_in: int | None = None
        self.generators_closing: list[Callable[[], Any]] = []
        """Weak references to the tasks that close abandoned async generators."""
        self.awaited = 0
        """How many checks on this very loop are letting it run between looks."""

    def state_of_pending(self) -> State:
        """The state of a task or timer that is pending here."""
        if self.closed:
            return State.STUCK
        loop = self.ref()
        if self.awaited or (loop is not None and loop.is_running() and self.running_in != current_ident()):
            return State.RUNNING
        # A thread of the user's may be about to run it.
        return State.STUCK if self.is_managed else State.WAITING

    @property
    def will_run_again(self) -> bool:
        return not self.closed and (self.is_managed or self.creation.owner.lifetime.ended_at is None)


def message_of(context: object) -> str:
    """Return the message of what is given to a loop's exception handler. Anybody may call that, with anything."""
    message = context.get("message") if type(context) is dict else None
    return message if type(message) is str else ""


def _is_asyncios_getter(info: CodeInfo) -> bool:
    return info.code.co_name == "get_event_loop" and info.module.partition(".")[0] in _LOOP_PACKAGES


class Loops(BuiltInDetector):
    kind = "task"

    def __init__(self) -> None:
        self.handing_off: dict[int, LoopRecord] = {}
        """By thread ident: the loop whose run_in_executor may be making its default executor."""
        self.on_default_executor: Callable[[object, LoopRecord], None] = lambda pool, loop: None
        self.on_close: list[Callable[[LoopRecord, bool], None]] = []
        """Called before a loop closes, with whether the user's own code closes it."""
        self._records: IdentityMap[LoopRecord] = IdentityMap()

    def start_monitoring(self, monitor: Monitor) -> None:
        self.for_each_loop_class(self._patch_loop)

    def for_each_loop_class(self, patch: Callable[[type], None]) -> None:
        def patch_class(name: str, module: ModuleType) -> None:
            cls = getattr(module, name, None)
            if isinstance(cls, type) and hasattr(cls, "run_in_executor"):  # a suite may have stubbed the module
                patch(cls)

        for dotted in LOOP_CLASSES:
            module, _, name = dotted.partition(":")
            self.observer.when_imported(module, functools.partial(patch_class, name))

    def record_of(self, loop: object, made_in: FrameType | None = None) -> LoopRecord:
        record = self._records.get(loop)
        if record is None:
            ownership = self.ownership
            actor = ownership.running()
            is_held = actor is None or actor.callers is None  # one that a thread makes goes with that thread
            creation = (
                ownership.creation(made_in, held=is_held) if made_in else ownership.creation_for(ownership.session)
            )
            if any(_is_asyncios_getter(info) for info, _ in creation.stack[:6]):
                creation.owner = ownership.session  # the thread's implicit loop is a singleton
            record = LoopRecord(creation, cpython.lists_its_timers(type(loop)))
            record.ref = self._records.add(loop, record)
        return record

    def records(self) -> list[LoopRecord]:
        return self._records.values()

    def running_loop(self) -> LoopRecord | None:
        asyncio = sys.modules.get("asyncio")
        loop = asyncio and cpython.running_loop(asyncio)
        return None if loop is None else self.record_of(loop)

    def owner_of(self, loop: LoopRecord) -> Owner:
        """Who answers for the loop's helpers: the session, if the loop outlived its maker."""
        owner = loop.creation.owner
        return owner if owner.lifetime.ended_at is None else self.ownership.session

    def owner_of_running_loop(self) -> Owner | None:
        loop = self.running_loop()
        return None if loop is None else self.owner_of(loop)

    def ends_with(self, loop: LoopRecord, owner: Owner) -> bool:
        """False if `owner` lives on while the loop ends, so that nothing on the loop outlives it."""
        if owner.type == "session":
            return False
        in_foreground = owner in self.ownership.foreground()
        return not owner.is_wide_fixture or owner.finished or in_foreground or owner is loop.creation.owner

    def _patch_loop(self, cls: type) -> None:
        wrap = self.patcher.wrap
        self.observer.observe_attribute(cls, "__init__", self._on_init)
        wrap(cls, "run_forever", self._watch_run)
        self.observer.observe_attribute(cls, "close", self._on_close)
        wrap(cls, "run_in_executor", self._watch_hand_off)
        wrap(cls, "set_default_executor", self._watch_default_executor)

    def _on_init(self, loop: object, /, *args: object, **kwargs: object) -> None:
        self.record_of(loop, observed_caller())

    def _watch_run(self, original: Function) -> Function:
        ownership = self.ownership

        def run_loop(loop: Any, /) -> Any:
            __tracebackhide__ = True
            record = None
            with self.guard:
                record = self.record_of(loop)
            if record is None or record.running_in is not None:
                return original(loop)
            # A callback that we did not see registered must not count against whichever test is running.
            is_shared = record.creation.owner.lifetime.test is None
            previous = ownership.act_as(record.creation) if is_shared else None
            record.running_in, began = current_ident(), Real.monotonic()
            try:
                return original(loop)
            finally:
                record.running_in = None
                record.runs += 1
                record.seconds_run += Real.monotonic() - began
                if is_shared:
                    ownership.act_as(previous)

        return run_loop

    def _on_close(self, loop: Any, /) -> None:
        record = self._records.get(loop)
        if record is not None and not record.closed and not loop.is_running():
            closer = observed_caller()
            while closer.f_back and self._is_loop_code(closer):
                closer = closer.f_back
            for listener in self.on_close:
                listener(record, self.stacks.of(closer).user)
            record.closed = True

    def _is_loop_code(self, frame: FrameType) -> bool:
        info = self.stacks.of(frame)
        is_loop_module = info.module.startswith("asyncio.") and info.module.endswith("_events")
        return is_loop_module or info.module == "contextlib" or info.is_ours

    def _watch_hand_off(self, original: Function) -> Function:
        def run_in_executor(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = current_ident()
            with self.guard:
                self.handing_off[ident] = self.record_of(loop)
            try:
                return original(loop, *args, **kwargs)
            finally:
                self.handing_off.pop(ident, None)

        return run_in_executor

    def _watch_default_executor(self, original: Function) -> Function:
        def set_default_executor(loop: object, /, executor: object) -> None:
            __tracebackhide__ = True
            original(loop, executor)
            with self.guard:
                if executor is not None:
                    self.on_default_executor(executor, self.record_of(loop))

        return set_default_executor
