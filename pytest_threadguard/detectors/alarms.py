"""An alarm or interval timer that is still armed goes off in a later test, or ends the process."""

from collections.abc import Sequence

from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..model.findings import Note
from ..ownership.records import Description, NotedRecord, Record, State
from ..recorder.alarms import AlarmNote
from ..runtime.real import Real

_TIMERS = ("ITIMER_REAL", "ITIMER_VIRTUAL", "ITIMER_PROF")


class AlarmRecord(NotedRecord[AlarmNote]):
    def state(self) -> State:
        """It gets no grace, since it would go off while we wait."""
        return State.GONE if self.note.is_over() else State.STUCK

    def describe(self, parts: Sequence[Record]) -> Description:
        seconds, interval = Real.getitimer(self.note.which)
        state = f"due in {seconds:.1f} s" + (f", and then every {interval:g} s" if interval else "")
        arguments = "0" if self.target == "signal.alarm" else f"signal.{_TIMERS[self.note.which]}, 0"
        return Description(
            notes=[Note("state", (state,))],
            problem="" if self.creation.owner.type == "session" else "was left armed by",
            fix=f"cancel it with {self.target}({arguments}), in a finally block or in a fixture's teardown",
        )


class Alarms(BuiltInDetector):
    kind = "loop-timer"

    def start_monitoring(self, monitor: Monitor) -> None:
        self.inventory.reads(AlarmNote, AlarmRecord)
