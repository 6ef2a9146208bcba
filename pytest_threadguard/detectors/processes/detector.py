"""Turn the notes of child processes into records."""

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...ownership.records import Creation
from ...recorder.processes import Launch, ProcessNote, ProcessWatcher
from ...runtime.real import Real
from .family import Family
from .record import ProcessRecord


class Processes(BuiltInDetector):
    kind = "process"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._family = Family(self.recorder.watcher(ProcessWatcher), self.inventory, self.queue.cannot_check)
        self.inventory.reads(ProcessNote, self._new_record)
        self.listen("snapshot", self._snapshot)

    def _new_record(self, note: ProcessNote, creation: Creation) -> ProcessRecord:
        if isinstance(note.tag, Launch):
            note.tag.is_wide = creation.owner.lifetime.test is None
            self._family.follow(note.tag)
        return ProcessRecord(note, creation, self._family)

    def _snapshot(self, alive: dict[str, object]) -> None:
        descendants = self._family.descendants(Real.getpid())
        alive[self.kind] = tuple(pid for pid in descendants if not self._family.is_support(pid))
