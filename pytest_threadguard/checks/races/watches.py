"""Begin and end watches, and report what each has found."""

import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ...introspection.stacks import Stacks
from ...judging.finding_queue import FindingQueue
from ...model.findings import Note
from ...model.severity import Severity
from ...ownership.records import Creation, Description, Event
from ...runtime import cpython_sync
from ...runtime.names import dotted_name, safe_repr
from ...runtime.raw_locks import Mutex
from ...runtime.real import uses_green_threads
from .accesses import Access, AccessLog, Locations, Path, Race, Whole
from .module_globals import ModuleGlobals
from .objects import InnerObjects, WatchedClass, make_patchable, stand_in_for, why_unwatchable
from .ordering import Ordering
from .recording import PLAIN, Recording
from .swapping import Attributes, BoundMethods, recording_copy, restore_containers, watch_containers

_SKIPPED_SHOWN = 10
_OTHER_PAIRS_SHOWN = 3
_MOST_INNER_OBJECTS = 1000
"""Each one is searched for containers as the watch begins and ends. The rest are reported as unchecked."""
_FIX = "hold one lock around both accesses, or hand the data over through a queue, an event or a join"


class Part:
    """A part reports on one class: the watched object's, or that of some objects inside it."""

    def __init__(self, watch: "Watch", obj: Any, log: AccessLog) -> None:
        self.log = log
        self.subjects: list[Callable[[], Any]] = []
        self.cls: type | None = None
        """This is the patched class, or None for a bare container."""
        self._creation, self._severity = watch.creation, watch.severity
        self._stacks = log.stacks
        named = obj if issubclass(type(obj), type | types.ModuleType) else type(obj)
        self._name = named.__name__
        self._dotted = self._name if issubclass(type(obj), types.ModuleType) else dotted_name(named)
        self._lock_names = {} if type(obj) in PLAIN else _names_of_locks(self._name, Attributes(obj))

    def report(self, queue: FindingQueue) -> None:
        races = self.log.races_by_attribute()
        if self.cls is None and races:  # the keys of a bare container are data, not separate causes
            races = {None: [race for pairs in races.values() for race in pairs]}
        for attribute, pairs in sorted(races.items(), key=lambda item: str(item[0])):
            queue.report(*self._describe(attribute, sorted(pairs, key=self._rank)))
        skipped = [f"{self._label(path)} is not watched for races: {why}" for path, why in self.log.skipped.items()]
        if len(skipped) > _SKIPPED_SHOWN:
            skipped[_SKIPPED_SHOWN:] = [
                f"{len(skipped) - _SKIPPED_SHOWN} more containers in {self._name} are not watched"
            ]
        for reason in skipped:
            queue.cannot_check(reason, self._creation.during)

    def _rank(self, race: Race) -> tuple[object, ...]:
        """Sort the outermost location first, and the rest in an order that does not depend on timing."""
        return len(race.path), sorted((each[3][0][0].dotted, each[3][0][1]) for each in (race.earlier, race.later))

    def _describe(self, attribute: Hashable, races: list[Race]) -> tuple[Event, Description]:
        suffix = "" if attribute is None else f".{attribute}"
        first, label = races[0], self._label(races[0].path)
        notes = [self._note("access", first.earlier, label), self._note("other", first.later, label)]
        shown = self._summary(first)
        others = [line for line in dict.fromkeys(map(self._summary, races)) if line != shown]
        if others:
            notes.append(Note("likewise", tuple(others[:_OTHER_PAIRS_SHOWN])))
        whose = str(self._creation.owner)
        message = f"race on {label} in {whose}: nothing orders these two accesses"
        event = Event("race", self._name + suffix, self._creation, self._dotted + suffix, self._severity)
        return event, Description(message=message, notes=notes, fix=_FIX)

    def _label(self, path: Path) -> str:
        keys = [key for key in path if not isinstance(key, Whole)]
        start = self._name if self.cls is None else f"{self._name}.{keys.pop(0)}"
        return start + "".join(f"[{safe_repr(key)}]" for key in keys)

    def _note(self, heading: str, access: Access, label: str) -> Note:
        _, strand, verb, stack, held = access
        stacks = self._stacks
        locks = []
        for key, place in {each.key: each.taken_at for each in reversed(held)}.items():
            where = [f"taken at {each.file}:{each.line} ({each.source})" for each in stacks.resolve([place])]
            locks.append(" ".join([self._lock_names.get(key, "a lock"), *where]))
        end = next((index for index, (info, _) in enumerate(stack) if info.runs_body), len(stack))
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


class Watch:
    def __init__(self, obj: object, creation: Creation, severity: Severity, stacks: Stacks) -> None:
        self.creation = creation
        self.severity = severity
        self.inner_objects = InnerObjects(obj, stacks)
        self.parts: dict[int, Part] = {}
        """The key is the id of the class or module whose name the part's findings bear."""
        self.size = 0
        modules = {type(obj).__module__, *(info.module for info, _ in creation.stack if info.user)}
        self.undo: list[Callable[[], object]] = [BoundMethods(obj, modules).restore]


class Watches:
    """Nothing is patched while there are none."""

    def __init__(self, queue: FindingQueue, stacks: Stacks) -> None:
        self._queue = queue
        self._stacks = stacks
        self._open: list[Watch] = []
        self._classes: dict[type, WatchedClass] = {}
        self._ordering: Ordering | None = None
        self._globals: ModuleGlobals | None = None
        self._mutex = Mutex()

    def __iter__(self) -> Iterator[Watch]:
        return iter(self._open.copy())

    def begin(self, obj: Any, creation: Creation, severity: Severity) -> tuple[Any, Watch | None]:
        """Return the object to use, and its watch if it has a new one."""
        if self._is_watched(obj):
            return obj, None
        used = stand_in_for(obj) if type(obj) is types.SimpleNamespace else obj
        reason = cpython_sync.why_untested() or ("" if type(obj) in PLAIN else why_unwatchable(used))
        if reason or uses_green_threads():
            reason = reason or "gevent or eventlet has replaced threads"
            self._queue.cannot_check(f"the {type(obj).__name__} is not watched for races: {reason}")
            return obj, None
        self._ordering = self._ordering or Ordering(self._stacks)
        watch = Watch(obj, creation, severity, self._stacks)
        self._open.append(watch)
        if type(obj) in PLAIN:
            used = _watch_bare(self._part(watch, obj).log, obj)
        else:
            self._add(watch, obj, used)
            if isinstance(obj, dict | list | set):
                self._queue.cannot_check(
                    f"only the attributes of {type(obj).__name__} are watched for races, not its items"
                )
        self._follow_all(watch, list(watch.inner_objects.held_by(obj)))
        return used, watch

    def _part(self, watch: Watch, obj: object) -> Part:
        assert self._ordering is not None
        key = id(obj if issubclass(type(obj), type | types.ModuleType) else type(obj))
        key = -key if issubclass(type(obj), type) else key  # apart from its instances
        if key not in watch.parts:
            watch.parts[key] = Part(watch, obj, AccessLog(self._ordering, self._stacks))
            watch.parts[key].log.follow = functools.partial(self._follow, watch)
        return watch.parts[key]

    def _add(self, watch: Watch, obj: Any, used: Any) -> None:
        part = self._part(watch, obj)
        watch.size += 1
        watch.undo.append(make_patchable(obj))
        part.cls = cls = type(used)
        if cls not in self._classes:
            self._classes[cls] = WatchedClass(cls)
        watch_containers(part.log, Attributes(obj))
        subject = self._classes[cls].add(used, watched := Locations(part.log, ()))
        part.subjects.append(subject if used is obj else lambda: obj)
        if issubclass(cls, types.ModuleType):
            self._globals = self._globals or ModuleGlobals()
            self._globals.add(obj, watched)

    def _follow(self, watch: Watch, value: object) -> None:
        if watch.inner_objects.includes(value):
            with self._queue.guard("the race check"):
                self._follow_all(watch, [value])

    def _follow_all(self, watch: Watch, objects: list[object]) -> None:
        with self._mutex:
            while objects and watch in self._open and watch.size <= _MOST_INNER_OBJECTS:
                if not self._is_watched(inner := objects.pop(0)):
                    self._add(watch, inner, inner)
                    objects += watch.inner_objects.held_by(inner)

    def _is_watched(self, obj: object) -> bool:
        if issubclass(type(obj), Recording):
            return True
        return type(obj) in self._classes and id(obj) in self._classes[type(obj)].instances

    def end(self, watch: Watch) -> None:
        if watch not in self._open:
            return
        with self._mutex:
            self._open.remove(watch)
        parts = list(watch.parts.values())
        for part in parts:
            part.log.is_active = False
        try:
            for part in parts:
                self._release_class(part)
            while watch.undo:
                watch.undo.pop()()
            subjects = [subject for part in parts for get in part.subjects if (subject := get()) is not None]
            restore_containers([Attributes(subject) for subject in subjects])
            for part in parts:
                part.report(self._queue)
            if watch.size > _MOST_INNER_OBJECTS:
                reason = f"only the first {_MOST_INNER_OBJECTS} objects inside the watched one are watched for races"
                self._queue.cannot_check(reason, watch.creation.during)
        finally:
            watch.parts.clear()
            for part in parts:
                part.subjects.clear()
            self._close_what_is_unused()

    def _close_what_is_unused(self) -> None:
        if self._globals is not None and not any(each.log.is_active for _, each in self._globals.modules.values()):
            self._globals.close()
            self._globals = None
        if not self._open and self._ordering is not None:
            self._ordering.close()
            self._ordering = None

    def _release_class(self, part: Part) -> None:
        if part.cls is None or part.cls not in self._classes:
            return
        instances = self._classes[part.cls].instances
        for key in [key for key, watched in instances.copy().items() if watched.log is part.log]:
            instances.pop(key, None)
        if not any(other.cls is part.cls for watch in self._open for other in watch.parts.values()):
            self._classes.pop(part.cls).close()


def _watch_bare(log: AccessLog, container: Any) -> Any:
    """Return a recording copy, in which the containers that only the original held are copied too."""
    copy = recording_copy(log, container, ())
    watch_containers(log, copy, has_original=True)
    return copy
