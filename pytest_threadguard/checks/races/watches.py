"""The objects being watched, and what is reported about each."""

import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ...core.finding_queue import FindingQueue
from ...core.records import Creation, Description, Event
from ...model.findings import Note, Severity
from ...runtime import cpython_sync
from ...runtime.names import dotted_name, safe_repr
from ...runtime.real import uses_green_threads
from ...runtime.stacks import Role, Stacks
from .accesses import Access, Locations, Path, Race, Recorder, Whole
from .bound_methods import BoundMethods
from .objects import WatchedClass, stand_in_for, why_unwatchable
from .ordering import Ordering
from .recording import PLAIN, Recording
from .swapping import Attributes, recording_copy, restore_containers, watch_containers

_SKIPPED_SHOWN = 10
_OTHER_PAIRS_SHOWN = 3
_FIX = "hold one lock around both accesses, or hand the data over through a queue, an event or a join"


class Watch:
    def __init__(
        self,
        queue: FindingQueue,
        stacks: Stacks,
        recorder: Recorder,
        obj: object,
        creation: Creation,
        severity: Severity,
    ) -> None:
        self.creation = creation
        self.recorder = recorder
        self.subject: Callable[[], Any] = lambda: None
        self.cls: type | None = None
        """The patched class; None for a bare container."""
        modules = {type(obj).__module__, *(info.module for info, _ in creation.stack if info.user)}
        self.bound_methods = BoundMethods(obj, modules)
        self._queue = queue
        self._stacks = stacks
        self._severity = severity
        self._name, self._dotted = type(obj).__name__, dotted_name(type(obj))
        self._lock_names = {} if type(obj) in PLAIN else _names_of_locks(self._name, Attributes(obj))

    def report(self) -> None:
        races = self.recorder.races.copy()
        if self.cls is None and races:  # the keys of a bare container are data, not separate causes
            races = {None: {places: race for pairs in races.values() for places, race in pairs.copy().items()}}
        for attribute, pairs in sorted(races.items(), key=lambda item: str(item[0])):
            self._report(attribute, sorted(pairs.copy().values(), key=self._rank))
        skipped = [
            f"{self._label(path)} is not watched for races: {why}" for path, why in self.recorder.skipped.items()
        ]
        if len(skipped) > _SKIPPED_SHOWN:
            skipped[_SKIPPED_SHOWN:] = [
                f"{len(skipped) - _SKIPPED_SHOWN} more containers in {self._name} are not watched"
            ]
        for reason in skipped:
            self._queue.cannot_check(reason, self.creation.during)

    def _rank(self, race: Race) -> tuple[object, ...]:
        """The outermost location first, and otherwise an order that does not depend on timing."""
        return len(race.path), sorted((each[3][0][0].dotted, each[3][0][1]) for each in (race.earlier, race.later))

    def _report(self, attribute: Hashable, races: list[Race]) -> None:
        suffix = "" if attribute is None else f".{attribute}"
        first, label = races[0], self._label(races[0].path)
        notes = [self._note("access", first.earlier, label), self._note("other", first.later, label)]
        shown = self._summary(first)
        others = [line for line in dict.fromkeys(map(self._summary, races)) if line != shown]
        if others:
            notes.append(Note("likewise", tuple(others[:_OTHER_PAIRS_SHOWN])))
        whose = str(self.creation.owner)
        message = f"race on {label} in {whose}: nothing orders these two accesses"
        event = Event("race", self._name + suffix, self.creation, self._dotted + suffix, self._severity)
        self._queue.report(event, Description(message=message, notes=notes, fix=_FIX))

    def _label(self, path: Path) -> str:
        keys = [key for key in path if not isinstance(key, Whole)]
        start = self._name if self.cls is None else f"{self._name}.{keys.pop(0)}"
        return start + "".join(f"[{safe_repr(key)}]" for key in keys)

    def _note(self, heading: str, access: Access, label: str) -> Note:
        _, strand, verb, stack, held = access
        stacks = self._stacks
        locks = []
        for key, place in dict(reversed(held)).items():
            where = [f"taken at {each.file}:{each.line} ({each.source})" for each in stacks.resolve([place])]
            locks.append(" ".join([self._lock_names.get(key, "a lock"), *where]))
        end = next((index for index, (info, _) in enumerate(stack) if info.role is Role.RUNS_BODY), len(stack))
        line = f"{strand.name} {verb} {label}, holding {' and '.join(reversed(locks)) or 'no lock'}"
        return Note(heading, (line,), stacks.resolve(stack[: end or 1]))

    def _summary(self, race: Race) -> str:
        frames = (self._stacks.resolve(access[3])[:1] for access in (race.earlier, race.later))
        return " against ".join(sorted(f"{each.file}:{each.line} in {each.function}" for one in frames for each in one))


def _names_of_locks(owner: str, attributes: Attributes) -> Mapping[int, str]:
    found = ((name, attributes.get(name)) for name in attributes.names())
    return {
        id(value): f"{owner}.{name}" for name, value in found if type(value) in (cpython_sync.Lock, cpython_sync.RLock)
    }


class Watches:
    """Nothing is patched while there are none."""

    def __init__(self, queue: FindingQueue, stacks: Stacks) -> None:
        self._queue = queue
        self._stacks = stacks
        self._open: list[Watch] = []
        self._classes: dict[type, WatchedClass] = {}
        self._ordering: Ordering | None = None

    def __iter__(self) -> Iterator[Watch]:
        return iter(self._open.copy())

    def begin(self, obj: Any, creation: Creation, severity: Severity) -> tuple[Any, Watch | None]:
        """The object to use, and its watch if it has a new one."""
        if self._is_watched(obj):
            return obj, None
        used = stand_in_for(obj) if type(obj) is types.SimpleNamespace else obj
        reason = cpython_sync.why_untested() or ("" if type(obj) in PLAIN else why_unwatchable(used))
        if reason or uses_green_threads():
            reason = reason or "gevent or eventlet has replaced threads"
            self._queue.cannot_check(f"the {type(obj).__name__} is not watched for races: {reason}")
            return obj, None
        self._ordering = self._ordering or Ordering(self._stacks)
        recorder = Recorder(self._ordering, self._stacks)
        watch = Watch(self._queue, self._stacks, recorder, obj, creation, severity)
        self._open.append(watch)
        if type(obj) in PLAIN:
            return _watch_bare(recorder, obj), watch
        watch.cls = cls = type(used)
        if cls not in self._classes:
            self._classes[cls] = WatchedClass(cls)
        watch_containers(recorder, Attributes(obj))
        subject = self._classes[cls].add(used, Locations(recorder, ()))
        watch.subject = subject if used is obj else lambda: obj
        if isinstance(obj, dict | list | set):
            self._queue.cannot_check(f"only the attributes of {cls.__name__} are watched for races, not its items")
        return used, watch

    def _is_watched(self, obj: object) -> bool:
        if issubclass(type(obj), Recording):
            return True
        return type(obj) in self._classes and id(obj) in self._classes[type(obj)].instances

    def end(self, watch: Watch) -> None:
        if watch not in self._open:
            return
        self._open.remove(watch)
        watch.recorder.is_active = False
        try:
            watch.bound_methods.restore()
            if watch.cls is not None:
                self._release_class(watch.cls, watch.recorder)
            if (subject := watch.subject()) is not None:
                restore_containers(Attributes(subject))
            watch.report()
        finally:
            watch.subject = lambda: None
            if not self._open and self._ordering is not None:
                self._ordering.close()
                self._ordering = None

    def _release_class(self, cls: type, recorder: Recorder) -> None:
        instances = self._classes[cls].instances
        for key in [key for key, watched in instances.copy().items() if watched.recorder is recorder]:
            instances.pop(key, None)
        if not any(watch.cls is cls for watch in self._open):
            self._classes.pop(cls).close()


def _watch_bare(recorder: Recorder, container: Any) -> Any:
    """A recording copy, in which the containers that only the original held are copied too."""
    copy = recording_copy(recorder, container, ())
    watch_containers(recorder, copy, has_original=True)
    return copy
