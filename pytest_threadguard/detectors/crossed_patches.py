"""A mock that stays for good, because two threads or tasks undid their patches out of order."""

import sys
from collections.abc import Sequence
from types import ModuleType

from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..ownership.records import Creation, Description, NotedRecord, Record, State
from ..recorder.patches import CrossedPatchNote
from ..runtime.attributes import instance_dict
from ..runtime.names import dotted_name
from ..runtime.real import Real


class CrossedPatchRecord(NotedRecord[CrossedPatchNote]):
    def __init__(self, note: CrossedPatchNote, creation: Creation) -> None:
        super().__init__(note, creation)
        self._holder = _lasting_name(note.ref())
        self.name = "patch"
        self.target = f"{self._holder}[{note.key}]" if note.is_entry else f"{self._holder}.{note.key}"

    def state(self) -> State:
        return State.STUCK if self._holder and not self.note.is_over() else State.GONE

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(
            message=f"interference: {self.target} stays mocked after {self.creation.owner}, "
            "since two threads or tasks undid their patches of it out of order",
            fix="patch it once, in the test, around all the threads or tasks",
        )


class CrossedPatches(BuiltInDetector):
    kind = "interference"

    def start_monitoring(self, monitor: Monitor) -> None:
        self.inventory.reads(CrossedPatchNote, CrossedPatchRecord)


def _lasting_name(target: object) -> str:
    """Return how later tests can reach it, or nothing if it may be the test's own object."""
    if target is Real.environ:
        return "os.environ"
    if issubclass(type(target), ModuleType):
        name = instance_dict(target).get("__name__", "")
        return name if sys.modules.get(name) is target else ""
    if issubclass(type(target), type) and "<locals>" not in (name := dotted_name(target)):
        return name
    for module_name, module in sys.modules.copy().items():
        for name, value in instance_dict(module).copy().items():
            if value is target is not None:
                return f"{module_name}.{name}"
    return ""
