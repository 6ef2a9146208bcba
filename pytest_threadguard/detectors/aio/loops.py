"""Event loops, as the judge sees them: whose they are, and what becomes of the work that is pending on them."""

import sys
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...ownership.ownership import Ownership
from ...ownership.records import Creation, State
from ...recorder.aio.loops import LoopNote, LoopWatcher
from ...recorder.owners import Owner
from ...runtime import cpython
from ...runtime.real import current_ident


class LoopRecord:
    awaited = 0
    """This counts the checks on this very loop that are letting it run between looks."""

    def __init__(self, note: LoopNote, ownership: Ownership) -> None:
        self.note, self.ref, self.creation = note, note.ref, ownership.decide(note)
        self.is_managed = note.is_managed
        self._ownership = ownership

    @property
    def closed(self) -> bool:
        return self.note.closed

    @property
    def running_in(self) -> int | None:
        return self.note.running_in

    @property
    def will_run_again(self) -> bool:
        return self.note.will_run_again

    def running_thread(self) -> Creation | None:
        return self._ownership.running_thread(self.running_in or 0)

    def state_of_pending(self) -> State:
        """Return the state of a task or timer that is pending here."""
        if self.closed:
            return State.STUCK
        loop = self.ref()
        if self.awaited or (loop is not None and loop.is_running() and self.running_in != current_ident()):
            return State.RUNNING
        # A thread of the user's may be about to run it.
        return State.STUCK if self.is_managed else State.WAITING


class Loops(BuiltInDetector):
    kind = "task"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._watcher = self.recorder.watcher(LoopWatcher)

    def record_of_note(self, note: Any) -> LoopRecord:
        record: LoopRecord = note.record or vars(note).setdefault("record", LoopRecord(note, self.ownership))
        return record

    def records(self) -> list[LoopRecord]:
        notes = self._watcher.notes.by_id.copy().values()
        return [self.record_of_note(note) for note in notes if note.ref() is not None]

    def running_loop(self) -> LoopRecord | None:
        asyncio = sys.modules.get("asyncio")
        loop = asyncio and cpython.running_loop(asyncio)
        return None if loop is None else self.record_of_note(self._watcher.note_of(loop))

    def ends_with(self, loop: LoopRecord, owner: Owner) -> bool:
        """Return False if `owner` lives on while the loop ends, since nothing on the loop then outlives it."""
        if owner.type == "session":
            return False
        in_foreground = owner in self.ownership.foreground()
        return not owner.is_wide_fixture or owner.finished or in_foreground or owner is loop.creation.owner
