"""Run a detector: give it a `Monitor`, and turn what it tracks or scans into records.

- A tracked object gets its owner and creating line from the ownership rules. It is held weakly, so one that is
  collected has ended.
- A scanned resource belongs to whoever is in the foreground when its key first appears, and has no line.
- A built-in detector has the same `Monitor`. It may also turn the recorder's notes into records of its own class,
  and listen to test boundaries.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

from ..model import detector as public
from ..model.detector import Call, Detector, ErrorState, Resource, Rows
from ..model.findings import Note
from ..model.kinds import KINDS
from ..model.severity import Severity
from ..ownership.records import Creation, Description, Event, Record, State
from ..recorder.boundaries import Boundary
from ..recorder.failures.failure import Failure, is_error
from ..recorder.notes import StartNote
from ..recorder.observing import Observer, observed_caller
from ..recorder.owners import Lifetime, Owner
from ..runtime.identity import IdentityMap, WeakEntry
from ..runtime.patching import Patcher
from ..runtime.references import finalizers_of, freed_with, holds, variables_of
from .aftermath import Aftermath, notes_of
from .parts import Parts

D = TypeVar("D", bound="BuiltInDetector")
_STATES = {"running": State.RUNNING, "idle": State.WAITING, "closing": State.EXCUSED, "lost": State.STUCK}
_NOT_DESCRIBED = Resource(key=None, name="")


class DetectorMonitor:
    """The `Monitor` of one detector."""

    def __init__(self, detector: Detector, parts: Parts, observer: Observer) -> None:
        self._detector = detector
        self._ownership, self._queue, self._inventory, _, _ = parts
        self._observer = observer
        self._guard = parts.queue.guard(detector.kind)
        self._tracked: IdentityMap[_TrackedRecord] = IdentityMap(lambda _, record: record.forget())
        self._scanned: dict[Hashable, _ScannedRecord] = {}
        self._scanned_at_look = -1
        self._aftermath = Aftermath(detector.kind, parts.queue)
        self._test: object = None
        """The item of the test whose teardown ran last."""
        self.session = parts.ownership.creation_for(parts.ownership.session)

    def start(self) -> None:
        detector = self._detector
        monitors = _defines(detector, "start_monitoring")
        with self._guard:
            self._inventory.listen("release", detector.stop_monitoring, self._guard)
            if detector.tracks_handles or detector.ends_when_freed:
                self.observe("pytest:TestReport.from_item_and_call", self._spare_unfinished_test)
                self._inventory.listen("after_teardown", self._remember_test, self._guard)
                self._inventory.listen("before_judging", self._spare_fixture_values, self._guard)
            if monitors:
                detector.start_monitoring(self)
            if not monitors or _defines(detector, "scan"):
                self._inventory.listen("sweep", self._sweep, self._guard)
                self._inventory.listen("sweep_between_tests", self._sweep, self._guard)
                self._sweep(self._ownership.session)  # what is there already

    def when_imported(self, module: str, callback: Callable[[ModuleType], object]) -> None:
        self._observer.when_imported(module, callback)

    def observe(self, function: str, callback: Callable[..., object], *, aliases: Sequence[str] = ()) -> None:
        home, _, name = function.partition(":")

        def observe_with_aliases(module: ModuleType) -> None:
            real = getattr(module, name)
            self._observer.observe(function, callback)
            patcher = Patcher()
            self._inventory.listen("release", patcher.undo, self._guard)
            for other in map(sys.modules.get, aliases):
                if getattr(other, name, None) is real:
                    patcher.replace(other, name, getattr(module, name))

        with self._guard:
            if aliases:
                self.when_imported(home, observe_with_aliases)
            else:
                self._observer.observe(function, callback)

    def observe_lookup(self, method: str, callback: Callable[[Any], object]) -> None:
        with self._guard:
            self._observer.observe(method, callback, on_lookup=True)

    def follow(self, find_running: Callable[[], public.Creation | None], *, is_nested: bool = False) -> None:
        def source(ident: int) -> StartNote | None:
            with self._guard:
                if not self._guard.broken and (creation := find_running()) is not None:
                    note = _ours(creation).note
                    note.is_nested = is_nested
                    return note
            return None

        recorder = self._ownership.recorder
        recorder.sources.insert(recorder.sources.index(recorder.acting.get), source)

    def failed(
        self,
        creation: public.Creation | None,
        error: BaseException,
        *,
        noun: str,
        target: str,
        fix: str,
        state: Callable[[], ErrorState],
    ) -> None:
        with self._guard:
            if not is_error(error):
                return
            work = self._ownership.creation(observed_caller()) if creation is None else _ours(creation)
            failure = _PluginFailure(self._ownership.recorder, work.note, error)
            failure.name_after(noun, target)
            failure.fix, failure.state, failure.shown_at = fix, state, failure.errors[0].stack
            if creation is None:
                work.stack = [*failure.shown_at, *work.stack]
            self._ownership.recorder.failures.append(failure)

    def track(self, obj: object, *, stands_for: Callable[[], object] | None = None) -> Creation:
        with self._guard:
            record = self._tracked.get(obj)
            if record is None or record.creation.owner.lifetime.ended_at is not None:
                if earlier := self._tracked.pop(obj) or self._scanned.pop(id(obj), None):
                    earlier.forget()
                creation = self._ownership.creation(observed_caller(), stands_for() if stands_for else obj, held=True)
                record = (_HandleRecord if self._detector.tracks_handles else _TrackedRecord)(creation, self._detector)
                record.ref, record.stands_for = self._tracked.add(obj, record), stands_for
                self._inventory.add(record)
            return record.creation
        return self._ownership.creation_for(self._ownership.session)

    def calls(self, creation: public.Creation) -> list[Call]:
        return [Call(info.module, info.code, info.user) for info, _ in _ours(creation).stack if not info.is_ours]

    def is_collecting(self) -> bool:
        return self._ownership.collector.runs_in_this_thread()

    def running(self) -> Creation | None:
        return self._ownership.running()

    def report(self, creation: public.Creation, message: str, *, name: str, rows: Rows = dict) -> None:
        with self._guard:
            event = Event(self._detector.kind, str(name), _ours(creation))
            description = Description(message=str(message), fix=str(self._detector.fix))
            if not self._detector.reports_aftermath:
                self._queue.report(event, description._replace(notes=notes_of(rows)))
            elif self._aftermath.wants(event.creation):
                self._inventory.listen("flush", self._aftermath.flush, self._guard)
                self._aftermath.hold(event, description, rows, self._ownership.creation(observed_caller()))

    def _spare_unfinished_test(self, cls: type, /, item: object, call: Any) -> None:
        """A test that failed or skipped had no chance to close its own, and pytest keeps its variables alive."""
        if call.excinfo is not None and (test := self._ownership.test) is not None:
            for record in self._tracked.values():
                if record.creation.owner is test:
                    record.forget()

    def _remember_test(self) -> None:
        self._test = self._ownership.test and self._ownership.test.body

    def _spare_fixture_values(self, lifetime: Lifetime) -> None:
        """pytest lets go of a test's arguments only after we have judged it."""
        tracked = (each for each in lifetime.resources.copy() if isinstance(each, _TrackedRecord))
        records = [each for each in tracked if each.is_of(self._detector) and each.state() is not State.GONE]
        if records and (arguments := getattr(self._test, "funcargs", None)):
            freed = freed_with(arguments)
            for record in records:
                if not freed.isdisjoint(record.resource.ends_with or [id(record.subject())]):
                    record.forget()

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


def _ours(creation: public.Creation) -> Creation:
    if not isinstance(creation, Creation):
        raise TypeError(f"a creation is what track() or running() gave, not {type(creation).__name__}")
    return creation


def _checked(resource: object, method: str) -> Resource:
    if not isinstance(resource, Resource):
        raise TypeError(f"{method}() must give Resource objects, not {type(resource).__name__}")
    return resource


class _PluginFailure(Failure):
    can_be_read = True
    state: Callable[[], ErrorState]

    @property
    def ceiling(self) -> Severity:  # type: ignore[override]
        return Severity.WARN if self.state() == "in doubt" else Severity.ERROR

    def is_unread(self) -> bool:
        return self.state() != "read"


class _PluginRecord(Record):
    def __init__(self, creation: Creation, detector: Detector) -> None:
        super().__init__(creation)
        self.kind = detector.kind
        self._detector = detector
        self.resource = _NOT_DESCRIBED

    def is_of(self, detector: Detector) -> bool:
        return self._detector is detector

    def is_urgent(self) -> bool:
        return self.resource.is_urgent

    def _alive_as(self, resource: Resource) -> State:
        self.resource, self.name, self.target = resource, str(resource.name), str(resource.target)
        return _STATES[resource.state or ("running" if self._detector.ends_by_itself else "idle")]

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        if (key := self.resource.part_of) is None:
            return None
        others = (each for each in alive.values() if isinstance(each, _PluginRecord) and each is not self)
        return next((each for each in others if each.resource.key == key), None)

    def can_interfere(self) -> bool:
        return self.resource.state != "lost"

    def describe(self, parts: Sequence[Record]) -> Description:
        notes = [Note("state", tuple(self.resource.details))] if self.resource.details else []
        return Description(notes=notes, fix=str(self.resource.fix or self._detector.fix))


class _TrackedRecord(_PluginRecord):
    ref: WeakEntry["_TrackedRecord"]
    stands_for: Callable[[], object] | None

    @property
    def may_have_holder(self) -> bool:  # type: ignore[override]
        return self.kind in KINDS  # The advice speaks of a thread, a task or the like.

    def subject(self) -> object:
        return (self.stands_for or self.ref)()

    def state(self) -> State:
        obj = self.ref()
        resource = None if obj is None else self._detector.describe(obj)
        return State.GONE if resource is None else self._alive_as(_checked(resource, "describe"))


class _HandleRecord(_TrackedRecord):
    """Something that runs nothing, and must be closed."""

    may_have_holder = True

    def __init__(self, creation: Creation, detector: Detector) -> None:
        super().__init__(creation, detector)
        self._held_by: dict[int, bool] = {}

    def state(self) -> State:
        state = super().state()
        return State.GONE if state is State.GONE or self._is_left_to_a_finalizer() else state

    def _is_left_to_a_finalizer(self) -> bool:
        """Tell whether a library has let go of its inner object, which closes the handle when it is freed.

        urllib3 closes a session's connections so. Until the session is closed, it holds the pool, and this is a leak.
        """
        ids = {id(self.subject())}
        outer: list[object] = []  # One that has been freed is None.
        for call in reversed(self.starting_calls()):
            obj = call.receiver and call.receiver()
            if call.cls and not call.info.user:
                if holds(finalizers_of(obj), ids):
                    return bool(outer) and not holds(outer, ids)
                outer.append(obj)
        return False

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """Return what opened it, or holds it, and has leaked too."""
        if self.creation.parent in alive:
            return alive[self.creation.parent]
        others = (each for each in alive.values() if each.kind != self.kind)
        return next(filter(self._is_held_by, others), None) or super().part_of(alive)

    def _is_held_by(self, other: Record) -> bool:
        serial = other.creation.serial
        if serial not in self._held_by:
            handle, holder = self.subject(), other.subject()
            held = [holder, getattr(type(holder), "run", None), *variables_of(holder)]  # A subclass may close over it.
            self._held_by[serial] = handle is not None and holder is not None and holds(held, {id(handle)})
        return self._held_by[serial]

    def describe(self, parts: Sequence[Record]) -> Description:
        owner = self.creation.owner
        ending = "is still open at the end of" if owner.type == "session" else "was left open by"
        title = self.resource.title or f"'{self.name}'"
        return super().describe(parts)._replace(message=f"{self.kind}: {title} {ending} {owner}")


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

    def connect(self, parts: Parts, observer: Observer, started: Callable[[type[Any]], Any]) -> None:
        """This is called before `start_monitoring`."""
        self.ownership, self.queue, self.inventory, self.rater, self.stacks = parts
        self.recorder, self.observer = self.ownership.recorder, observer
        self.guard = self.queue.guard(self.kind)
        self._started = started

    def needs(self, other: type[D]) -> D:
        """Return the run's instance of another built-in, started if it was not."""
        detector: D = self._started(other)
        return detector

    def listen(self, event: Boundary, callback: Callable[..., object]) -> None:
        self.inventory.listen(event, callback, self.guard)
