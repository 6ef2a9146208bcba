"""Run a detector: give it a `Monitor`, and turn what it tracks or scans into records.

- A tracked object gets its owner and creating line from the ownership rules. It is held weakly, so one that is
  collected has ended.
- A scanned resource belongs to whoever is in the foreground when its key first appears, and has no line.
- A built-in detector has the same `Monitor`. It may also keep records of its own class, listen to test boundaries,
  and wrap a call directly where `observe` costs too much or arguments must be replaced.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ..introspection.stacks import Stacks
from ..model import detector as public
from ..model.detector import Detector, Resource
from ..ownership.ownership import Ownership
from ..ownership.records import Creation, Description, Event, Owner, Record, State
from ..recorder.observing import Observer, observed_caller
from ..runtime.identity import Entry, IdentityMap
from ..runtime.patching import Patcher
from .finding_queue import FindingQueue
from .inventory import Boundary, Inventory
from .rating import Rater

D = TypeVar("D", bound="BuiltInDetector")


class DetectorMonitor:
    """The `Monitor` of one detector."""

    def __init__(
        self, detector: Detector, ownership: Ownership, queue: FindingQueue, inventory: Inventory, observer: Observer
    ) -> None:
        self._detector = detector
        self._ownership = ownership
        self._queue = queue
        self._inventory = inventory
        self._observer = observer
        self._guard = queue.guard(detector.kind)
        self._tracked: IdentityMap[_TrackedRecord] = IdentityMap(lambda _, record: record.forget())
        self._scanned: dict[Hashable, _ScannedRecord] = {}
        self._scanned_at_look = -1

    def start(self) -> None:
        detector = self._detector
        monitors = _defines(detector, "start_monitoring")
        with self._guard:
            if monitors:
                detector.start_monitoring(self)
            if not monitors or _defines(detector, "scan"):
                self._inventory.listen("sweep", self._sweep, self._guard)
                self._inventory.listen("sweep_between_tests", self._sweep, self._guard)
                self._sweep(self._ownership.session)  # what is there already

    def observe(self, function: str, callback: Callable[..., object]) -> None:
        with self._guard:
            self._observer.observe(function, callback)

    def track(self, obj: object) -> Creation:
        with self._guard:
            record = self._tracked.get(obj)
            if record is None or record.creation.owner.lifetime.ended_at is not None:
                if earlier := self._tracked.pop(obj) or self._scanned.pop(id(obj), None):
                    earlier.forget()
                record = _TrackedRecord(self._ownership.creation(observed_caller(), obj, held=True), self._detector)
                record.ref = self._tracked.add(obj, record)
                self._inventory.add(record)
            return record.creation
        return self._ownership.creation_for(self._ownership.session)

    def running(self) -> Creation | None:
        return self._ownership.running()

    def report(self, creation: public.Creation, message: str, *, name: str) -> None:
        with self._guard:
            if not isinstance(creation, Creation):
                raise TypeError(f"report() takes what track() or running() gave, not {type(creation).__name__}")
            description = Description(message=str(message), fix=str(self._detector.fix))
            self._queue.report(Event(self._detector.kind, str(name), creation), description)

    def _sweep(self, owner: Owner | None = None) -> None:
        for resource in self._rescan():
            creation = self._ownership.creation_for(owner or self._ownership.current)
            record = self._scanned[resource.key] = _ScannedRecord(creation, self._detector, resource, self._still_sees)
            self._inventory.add(record)

    def _still_sees(self, record: "_ScannedRecord") -> bool:
        if self._scanned_at_look != self._inventory.look:
            self._rescan()
        return self._scanned.get(record.key) is record

    def _rescan(self) -> list[Resource]:
        """Drop what has gone, and return what is new."""
        self._scanned_at_look = self._inventory.look
        alive = {resource.key: resource for resource in (_checked(each, "scan") for each in self._detector.scan())}
        for key in self._scanned.keys() - alive.keys():
            self._scanned.pop(key).forget()
        return [each for key, each in alive.items() if key not in self._scanned and key not in self._tracked.entries]


def _defines(detector: Detector, method: str) -> bool:
    return getattr(getattr(detector, method), "__func__", None) is not getattr(Detector, method)


def _checked(resource: object, method: str) -> Resource:
    if not isinstance(resource, Resource):
        raise TypeError(f"{method}() must give Resource objects, not {type(resource).__name__}")
    return resource


class _PluginRecord(Record):
    def __init__(self, creation: Creation, detector: Detector) -> None:
        super().__init__(creation)
        self.kind = detector.kind
        self._detector = detector

    def _alive_as(self, resource: Resource) -> State:
        self.name, self.target = str(resource.name), str(resource.target)
        return State.RUNNING if self._detector.ends_by_itself else State.WAITING

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(fix=str(self._detector.fix))


class _TrackedRecord(_PluginRecord):
    ref: Entry["_TrackedRecord"]

    def subject(self) -> object:
        return self.ref()

    def state(self) -> State:
        obj = self.ref()
        resource = None if obj is None else self._detector.describe(obj)
        return State.GONE if resource is None else self._alive_as(_checked(resource, "describe"))


class _ScannedRecord(_PluginRecord):
    def __init__(self, creation: Creation, detector: Detector, resource: Resource, is_seen: Callable[[Any], bool]):
        super().__init__(creation, detector)
        self.key = resource.key
        self._alive = self._alive_as(resource)
        self._is_seen = is_seen

    def state(self) -> State:
        return self._alive if self._is_seen(self) else State.GONE


class BuiltInDetector(Detector):
    """It never waits, chooses a severity or prints."""

    def connect(
        self,
        ownership: Ownership,
        queue: FindingQueue,
        inventory: Inventory,
        rater: Rater,
        stacks: Stacks,
        patcher: Patcher,
        observer: Observer,
        started: Callable[[type[Any]], Any],
    ) -> None:
        """Called before `start_monitoring`."""
        self.ownership = ownership
        self.queue = queue
        self.inventory = inventory
        self.rater = rater
        self.stacks = stacks
        self.patcher = patcher
        self.observer = observer
        self.guard = queue.guard(self.kind)
        self._started = started

    def needs(self, other: type[D]) -> D:
        """The run's instance of another built-in, started if it was not."""
        detector: D = self._started(other)
        return detector

    def listen(self, event: Boundary, callback: Callable[..., object]) -> None:
        self.inventory.listen(event, callback, self.guard)
