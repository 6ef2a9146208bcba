"""Timers that are left armed, and callbacks that are left queued on another thread's loop."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...introspection.stacks import Stacks
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.findings import Note
from ...model.severity import Severity
from ...ownership.records import Creation, Description, NotedRecord, Record, State
from ...recorder.aio.callbacks import CallbackNote, CallbackWatcher, TimerNote, callback_of
from ...recorder.aio.loops import LoopNote
from ...recorder.aio.tasks import TaskNote
from ...recorder.code_info import CodeInfo
from ...runtime import cpython
from ...runtime.names import dotted_name
from .loops import LoopRecord, Loops
from .task_record import TaskRecord, awaits_cleanup, can_be_stopped, in_leaked_thread, library_calls
from .tasks import Tasks


class HandedCallback(NotedRecord[CallbackNote]):
    def __init__(self, note: CallbackNote, creation: Creation, loop: LoopRecord) -> None:
        super().__init__(note, creation)
        self.target = dotted_name(callback_of(note.ref()))
        self.name = self.target.rpartition(".")[2]
        self._loop = loop

    def state(self) -> State:
        owner = self.creation.owner
        is_of_a_living_owner = owner.type != "session" and self.note.serial < owner.lifetime.ended_before
        is_queued = not self.note.is_over() and self._loop.state_of_pending() is State.RUNNING
        return State.RUNNING if is_of_a_living_owner and is_queued else State.GONE

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(problem="was left queued on a busy loop by", fix="wait until it has run")


class TimerRecord(NotedRecord[TimerNote]):
    may_have_holder = True

    def __init__(
        self, note: TimerNote, creation: Creation, loop: LoopRecord, parent: TaskRecord | None, stacks: Stacks
    ) -> None:
        super().__init__(note, creation)
        self.loop, self._parent = loop, parent
        self.name_after(callback_of(note.ref()), cpython.handle_arguments(note.ref()), stacks)
        self.name = self.target.rpartition(".")[2]

    def _is_a_librarys_on_a_closed_loop(self) -> bool:
        """It can never fire, and the user neither armed it nor gave it their callback."""
        starters = library_calls(self.note.stack)
        calls_library = any(self.target.startswith((f"{each.package}.", "asyncio.", "_asyncio.")) for each in starters)
        return self.loop.closed and calls_library

    def is_harmless(self) -> bool:
        return self._is_a_librarys_on_a_closed_loop() and not can_be_stopped(library_calls(self.note.stack))

    def ceiling(self) -> Severity:
        """It may show that one of the library's objects was not closed, or merely outlast a clean close."""
        return Severity.WARN if self._is_a_librarys_on_a_closed_loop() else Severity.ERROR

    def state(self) -> State:
        if self.note.is_over() or self._is_spent_deadline():
            return State.GONE
        state = self.loop.state_of_pending()
        is_between_runs = state is not State.RUNNING and self.loop.will_run_again
        return State.EXCUSED if is_between_runs and awaits_cleanup(self._parent, self.creation, self.loop) else state

    def fired_at(self) -> float | None:
        starter = next((info for info, _ in self.creation.stack if info.package != "asyncio"), None)
        return self.note.fired_at if starter is not None and starter.user else None  # A library's deadline is its own.

    def _is_spent_deadline(self) -> bool:
        """Tell whether it only guards a loop that has closed or a future that has finished, so firing does nothing."""
        if self.note.cancels is not None:
            future: Any = self.note.cancels()
            return future is None or future.done()
        return self.note.stops_loop and self.loop.closed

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

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops, self._watcher = self.needs(Loops), self.recorder.watcher(CallbackWatcher)
        self.needs(Tasks)
        self.inventory.reads(TimerNote, self._new_timer)
        self.inventory.reads(CallbackNote, self._new_callback)
        self.listen("loop_ending", self._before_end)

    def _new_timer(self, note: TimerNote, creation: Creation) -> TimerRecord:
        parent = self.inventory.record_of(note.parent) if isinstance(note.parent, TaskNote) else None
        return TimerRecord(note, creation, self._loops.record_of_note(note.loop), parent, self.stacks)

    def _new_callback(self, note: CallbackNote, creation: Creation) -> HandedCallback:
        return HandedCallback(note, creation, self._loops.record_of_note(note.loop))

    def _before_end(self, note: LoopNote, closer: CodeInfo | None) -> None:
        if closer is None:
            return  # The tasks that are being cancelled may yet cancel their timers.
        for timer in self._watcher.timers_on(note):
            record: TimerRecord = self.inventory.record_of(timer)
            is_excused = not closer.user and record.state() is State.EXCUSED
            if is_excused or not self._loops.ends_with(record.loop, record.creation.owner):
                timer.is_waiting = False
