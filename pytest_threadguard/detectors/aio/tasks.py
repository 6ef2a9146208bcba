"""Examine the tasks of a loop before it ends, since its runner then cancels them."""

from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Creation
from ...recorder.aio.loops import LoopNote
from ...recorder.aio.tasks import TaskNote, TaskWatcher
from ...recorder.code_info import CodeInfo
from ...recorder.owners import Lifetime
from ...runtime.real import Real, pause
from .late_cancel import LateCancel
from .loops import LoopRecord, Loops
from .task_record import TaskRecord


class Tasks(BuiltInDetector):
    kind = "task"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops, self._watcher = self.needs(Loops), self.recorder.watcher(TaskWatcher)
        self._late_cancel = LateCancel(self.recorder)
        self._watcher.after_runner_cancelled = self._late_cancel.start
        self.inventory.reads(TaskNote, self._new_record)
        self.listen("snapshot", self._snapshot)
        self.listen("loop_ending", self._before_end)
        self.listen("before_teardown", self._late_cancel.start)
        self.listen("after_teardown", self._late_cancel.stop)
        self.listen("before_judging", self._before_judging)
        self.listen("release", self._late_cancel.stop)

    def _new_record(self, note: TaskNote, creation: Creation) -> TaskRecord:
        is_of_a_task = isinstance(note.parent, TaskNote) and bool(creation.parent)
        parent = self.inventory.record_of(note.parent) if is_of_a_task else None
        return TaskRecord(note, creation, self._loops.record_of_note(note.loop), parent, self.stacks)

    def _snapshot(self, alive: dict[str, object]) -> None:
        loops = filter(None, (record.ref() for record in self._loops.records() if not record.closed))
        alive[self.kind] = tuple(task for loop in loops for task in self._watcher.all_tasks(loop))

    def _before_judging(self, lifetime: Lifetime) -> None:
        if lifetime.policy.loop_grace:
            records = [each for each in lifetime.resources.copy() if isinstance(each, TaskRecord)]
            for loop in {record.loop: None for record in records if record.loop.creation.owner.is_wide_fixture}:
                self._run_for(loop, [record for record in records if record.loop is loop])

    def _before_end(self, note: LoopNote, closer: CodeInfo | None) -> None:
        """Without a `closer`, the loop's runner is about to cancel its tasks."""
        loop, by_user = self._loops.record_of_note(note), closer is not None and closer.user
        fate = "pending until the runner cancelled it" if closer is None else "pending when its loop was closed"
        leaked = self._leaked_on(loop, by_user)
        for record in leaked:
            if (task := record.pending_task()) is not None:
                its_fate = f"cancelled, but still {fate}" if task.cancelling() else fate
                record.note.freeze(task, its_fate, self.recorder.code, self.recorder.next_serial())
        if not by_user:
            self._late_cancel.watch(leaked)
        if closer is not None:
            self._late_cancel.start()

    def _leaked_on(self, loop: LoopRecord, by_user: bool) -> list[TaskRecord]:
        records = self._pending_on(loop)
        if not by_user and loop.is_managed and self._run_for(loop, records):
            records = self._pending_on(loop)
        leaked = []
        for record in records:
            is_fine = record.note.is_runners_own or not self._loops.ends_with(loop, record.creation.owner)
            if not is_fine and not by_user:
                # A runner's task is pending here only if the test was interrupted.
                is_fine = record.is_winding_down() or _serves_a_runner(record)
            if is_fine:
                record.note.spared = True
            else:
                leaked.append(record)
        return leaked

    def _pending_on(self, loop: LoopRecord) -> list[TaskRecord]:
        event_loop = loop.ref()
        tasks = () if event_loop is None else self._watcher.all_tasks(event_loop)
        notes = [self._watcher.notes.get(task) or self._note_unseen(task, loop) for task in tasks]
        notes.sort(key=lambda note: note.serial)
        records: list[TaskRecord] = [self.inventory.record_of(note) for note in notes if not (note.fate or note.spared)]
        return [record for record in records if not record.creation.rating]

    def _note_unseen(self, task: Any, loop: LoopRecord) -> TaskNote:
        owner, test = loop.creation.owner, self.recorder.test
        if owner.lifetime.ended_at is not None:
            owner = self.recorder.session
        elif test is not None and owner.lifetime is test.lifetime:
            owner = test
        note = self.recorder.fill_unseen(self._watcher.new_note(loop.ref(), task.get_coro()), owner)
        self._watcher.keep(task, note)
        return note

    def _run_for(self, loop: LoopRecord, records: list[TaskRecord]) -> bool:
        """With loop_grace, step a stopped loop until these end. Its own clock may be frozen."""
        event_loop = loop.ref()
        graces = {record: record.creation.owner.lifetime.policy.loop_grace for record in records}
        if not any(graces.values()) or event_loop is None or event_loop.is_running() or event_loop.is_closed():
            return False
        if self._loops.running_loop() is not None:
            return False
        of_the_user = (each for each in records if not each.note.is_runners_own)
        awaited = [each for each in of_the_user if self.rater.rate(each).severity > Severity.OFF]
        deadline = Real.monotonic() + max(graces.values())
        while any(record.pending_task() for record in awaited) and Real.monotonic() < deadline:
            event_loop.call_soon(event_loop.stop)
            event_loop.run_forever()
            self.inventory.grace_pauses += 1
            pause(0.001)
        return True


def _serves_a_runner(record: TaskRecord) -> bool:
    starter = record.starter
    if starter is None or starter.pending_task() is None:
        return False
    return starter.note.is_runners_own or _serves_a_runner(starter)
