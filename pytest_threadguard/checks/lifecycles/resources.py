"""Track the objects that must be stopped: instances of must_stop classes, and registered ones."""

import gc
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.requirements import StopRequirement
from ...model.severity import Severity
from ...ownership.records import Record, State
from ...recorder.code_info import MAX_DEPTH
from ...recorder.owners import Lifetime
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from .class_watch import ClassWatch, Watched
from .record import StoppableRecord


class Resources(BuiltInDetector):
    kind = "resource"

    def __init__(self) -> None:
        self._classes = ClassWatch(self._made, self._not_made, self._called)
        self._weak: IdentityMap[StoppableRecord] = IdentityMap(self._collected)
        self._strong: dict[int, StoppableRecord] = {}
        """These objects take no weak reference, or a predicate must see them. We keep them until they are judged."""
        self._being_collected: dict[int, StoppableRecord] | None = None
        """This is a dict only during a collection.

        In a cycle, a __del__ that stops the object runs after its weak references are gone.
        """
        self._watching: dict[Lifetime, list[Watched]] = {}
        self._class_names: set[str] = set()
        self._covered: set[type] = set()

    def start_monitoring(self, monitor: Monitor) -> None:
        self.listen("begin", self._begin)
        self.listen("snapshot", self._snapshot)
        self.listen("flush", self._flush)
        self.listen("release", self._release)

    def _begin(self, lifetime: Lifetime) -> None:
        for requirement in lifetime.policy.must_stop:
            if (requirement.severity or lifetime.policy.severity(self.kind)) is not Severity.OFF:
                methods = ("__init__", *requirement.stop, *filter(None, [requirement.start]))
                self._watch(lifetime, (requirement.cls, methods))

    def register(
        self,
        obj: object,
        frame: FrameType,
        stop: tuple[str, ...],
        is_stopped: Callable[[Any], object] | None,
        severity: Severity,
    ) -> None:
        """Without `is_stopped`, the methods in `stop` must be ones that can be patched."""
        record = self._record_of(obj)
        if record is None or record.creation.owner.lifetime.ended_at is not None:
            asked = StopRequirement(type(obj), stop, None, severity)
            record = StoppableRecord(self, self.ownership.creation(frame), type(obj), asked)
        record.stop_methods, record.is_stopped, record.asked_severity = stop, is_stopped, severity
        record.is_started = True
        watched = [(type(obj), stop)] if is_stopped is None else []
        self._watch(record.creation.owner.lifetime, *watched)
        self._keep(obj, record, strongly=is_stopped is not None)

    def _snapshot(self, alive: dict[str, object]) -> None:
        records = (*self._weak.values(), *self._strong.copy().values())
        alive[self.kind] = tuple(
            obj for record in records if record.state() is not State.GONE and (obj := record.ref()) is not None
        )

    def _flush(self, last: bool) -> None:
        """Restore the classes of owners that have ended, unless a stop may still come within grace."""
        if not self._watching:
            return
        for lifetime in [each for each in self._watching if each.ended_at is not None]:
            records = [each for each in lifetime.resources.copy() if isinstance(each, StoppableRecord)]
            if lifetime.settled or not any(
                each.creation.rating is None and each.stopped_by is None for each in records
            ):
                self._let_go(lifetime)

    def _release(self) -> None:
        self._classes.release_all()
        self._strong.clear()
        self._ignore_collections()
        self._weak.stop_calling_back()

    def _watch(self, lifetime: Lifetime, *classes: Watched) -> None:
        self.ownership.recorder.find_maker = self._find_maker
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        watching = self._watching.setdefault(lifetime, [])
        for watched in classes:
            if watched not in watching:
                watching.append(watched)
                self._classes.acquire(watched)

    def _let_go(self, lifetime: Lifetime) -> None:
        for watched in self._watching.pop(lifetime):
            self._classes.release(watched)
        for key, record in self._strong.copy().items():
            if record.creation.owner.lifetime is lifetime:
                del self._strong[key]
                record.ref = lambda: None
        self._covered.clear()
        if not self._watching:
            self.ownership.recorder.find_maker = None
            self._class_names.clear()
            self._ignore_collections()

    def _on_collection(self, phase: str, info: object) -> None:
        # Afterwards the same id may be another object's.
        self._being_collected = {} if phase == "start" else None

    def _ignore_collections(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._being_collected = None

    def _record_of(self, obj: object) -> StoppableRecord | None:
        return self._weak.get(obj) or self._strong.get(id(obj))

    def _keep(self, obj: object, record: StoppableRecord, strongly: bool = False) -> None:
        self._weak.pop(obj)
        if strongly or not type(obj).__weakrefoffset__:
            self._strong[id(obj)] = record
            record.ref = lambda: obj
        else:
            record.ref = self._weak.add(obj, record)
        self._class_names.update(cls.__name__ for cls in type(obj).__mro__)
        self.inventory.add(record)

    def _collected(self, key: int, record: StoppableRecord) -> None:
        if record.state() is State.GONE:
            record.forget()
        elif (being_collected := self._being_collected) is not None:
            being_collected[key] = record

    def _made(self, obj: object, frame: FrameType) -> bool:
        with self.guard:
            if self._record_of(obj) is not None:
                return False  # a base class's __init__
            creation = self.ownership.creation(frame)
            lifetime, bases = creation.owner.lifetime, type(obj).__mro__
            fitting = [requirement for requirement in lifetime.policy.must_stop if requirement.cls in bases]
            if not fitting or lifetime.ended_at is not None or lifetime not in self._watching:
                return False
            if any(info.code.co_name == "run_in_executor" and not info.user for info, _ in creation.stack[:3]):
                return False  # a loop's default executor, which the loop shuts down
            nearest = min(fitting, key=lambda requirement: bases.index(requirement.cls))
            if (nearest.severity or lifetime.policy.severity(self.kind)) is Severity.OFF:
                return False
            if type(obj) not in self._covered:
                self._covered.add(type(obj))
                self._classes.cover(type(obj))  # a mixin may bring its own stop
            self._keep(obj, StoppableRecord(self, creation, type(obj), nearest))
            return True
        return False

    def _not_made(self, obj: object) -> None:
        """Its __init__ raised, so nobody has it to stop."""
        if (record := self._weak.pop(obj) or self._strong.pop(id(obj), None)) is not None:
            record.is_started = False
            record.ref = lambda: None
            record.forget()

    def _called(self, obj: object, names: Collection[str], returned: bool) -> None:
        record = self._record_of(obj) or (self._being_collected or {}).get(id(obj))
        if record is not None and record.cls in type(obj).__mro__:
            record.called(names, returned)
            if record.stopped_by and record.start_method is None and self._strong.pop(id(obj), None):
                record.ref = lambda: None

    def _find_maker(self, innermost: FrameType, subject: object) -> Record | None:
        """Return the tracked instance that is being started, or in whose method the call is made."""
        frame: FrameType | None = innermost
        maker = self._record_of(subject)
        for _ in range(MAX_DEPTH):
            if maker is not None or frame is None or (info := self.stacks.of(frame)).runs_body:
                break
            if info.class_name in self._class_names:
                maker = self._record_of(cpython.first_argument(frame))
            frame = frame.f_back
        return maker
