"""call_later and call_at handles that are left armed."""

import weakref
from collections.abc import Mapping, Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.findings import Note
from ...ownership.records import Creation, Description, Record, State
from ...runtime.identity import Entry, IdentityMap
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from .callbacks import Callbacks
from .loops import LoopRecord, Loops
from .task_record import TaskRecord, awaits_cleanup, in_leaked_thread
from .tasks import Tasks


class TimerRecord(Record):
    __slots__ = ("_cancels", "_stops_loop", "is_armed", "loop", "parent", "ref", "target")
    kind = "loop-timer"
    may_have_holder = True
    ref: Entry["TimerRecord"]

    def __init__(self, creation: Creation, callback: object, loop: LoopRecord) -> None:
        super().__init__(creation)
        self.target = dotted_name(callback)
        self.loop = loop
        self.is_armed = True
        self.parent: Entry[TaskRecord] | None = None
        receiver = callback.__self__ if isinstance(callback, MethodType | BuiltinMethodType) else None
        self._stops_loop = self.name == "stop" and receiver is loop.ref()
        is_future = self.name == "cancel" and hasattr(type(receiver), "add_done_callback")
        self._cancels = weakref.ref(receiver) if is_future else None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.target.rpartition(".")[2]

    def subject(self) -> object:
        return self.ref()

    def state(self) -> State:
        if not self.is_armed or self._is_spent_deadline():
            return State.GONE
        state = self.loop.state_of_pending()
        if (
            state is not State.RUNNING
            and self.loop.will_run_again
            and awaits_cleanup(self.parent, self.creation, self.loop)
        ):
            return State.EXCUSED
        return state

    def _is_spent_deadline(self) -> bool:
        """A safety net for a loop that has closed or a future that has finished: firing would do nothing."""
        if self._cancels is not None:
            future: Any = self._cancels()
            return future is None or future.done()
        return self._stops_loop and self.loop.closed

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """A library's timeout ends with the task that waits on it, and a timer that re-arms is one leak."""
        if thread := in_leaked_thread(self.creation, self.loop, alive):
            return thread
        parent = alive.get(self.creation.parent)
        if parent is None or parent.kind == self.kind:
            return parent
        caller = next((info for info, _ in self.creation.stack if not info.module.startswith("asyncio.")), None)
        return parent if parent.kind == "task" and not (caller and caller.user) else None

    def can_interfere(self) -> bool:
        return not self.loop.closed

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(
            notes=[Note("calls", (self.target,))],
            problem="was left armed by",
            fix="keep the handle and cancel it, in the test or in a fixture's teardown",
        )


class LoopTimers(BuiltInDetector):
    kind = "loop-timer"

    def __init__(self) -> None:
        # A handle that is collected while armed went with its loop, so its record stays.
        self._records: IdentityMap[TimerRecord] = IdentityMap()

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops, callbacks, self._tasks = self.needs(Loops), self.needs(Callbacks), self.needs(Tasks)
        callbacks.on_timer = self._armed
        callbacks.on_timer_fired = self._disarmed
        self._callbacks = callbacks
        self._loops.on_close.append(self._before_close)
        self.observer.when_imported("asyncio", self._patch_asyncio)

    def _patch_asyncio(self, asyncio: ModuleType) -> None:
        self.patcher.wrap(asyncio.TimerHandle, "cancel", self._watch_cancel)

    def _watch_cancel(self, original: Function) -> Function:
        def cancel(timer: object, /) -> Any:
            self._disarmed(timer)
            self._callbacks.creations.pop(id(timer), None)
            return original(timer)

        return cancel

    def _armed(self, timer: object, callback: object, loop: LoopRecord, creation: Creation) -> None:
        record = TimerRecord(creation, callback, loop)
        if (task := self._tasks.running()) is not None:
            record.parent = task.ref
        record.ref = self._records.add(timer, record)
        self.inventory.add(record)

    def _disarmed(self, timer: object) -> None:
        if (record := self._records.pop(timer)) is not None:
            record.is_armed = False
            record.forget()

    def _before_close(self, loop: LoopRecord, by_user: bool) -> None:
        for record in self._records.values():
            if record.loop is not loop:
                continue
            is_excused = not by_user and record.state() is State.EXCUSED
            if is_excused or not self._loops.ends_with(loop, record.creation.owner):
                self._disarmed(record.ref())
