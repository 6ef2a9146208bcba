"""Record one object that must be stopped, and explain how its stop chain broke."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import CO_COROUTINE
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.findings import Note
from ...model.requirements import StopRequirement
from ...ownership.records import Creation, Description, Record, State
from ...runtime.attributes import find_attribute
from ...runtime.names import code_of, describe_error, dotted_name

_TREE_LINES_SHOWN = 20


class StoppableRecord(Record):
    kind = "resource"

    def __init__(self, detector: BuiltInDetector, creation: Creation, cls: type, asked: StopRequirement) -> None:
        super().__init__(creation)
        self.cls = cls
        self.name = cls.__name__
        self.target = dotted_name(cls)
        self.asked_severity = asked.severity
        self.stop_methods = asked.stop
        self.start_method = asked.start
        self.is_started = asked.start is None
        self.stopped_by: str | None = None
        self.is_stopped: Callable[[Any], object] | None = None
        """The user gives this predicate where calls cannot be seen."""
        self.ref: Callable[[], object] = lambda: None
        self._queue = detector.queue
        self._inventory = detector.inventory
        self._stacks = detector.stacks

    def subject(self) -> object:
        return self.ref()

    def called(self, names: Collection[str], returned: bool) -> None:
        """A stop counts even if it raises; a start only if it does not."""
        if stop := next((name for name in self.stop_methods if name in names), None):
            self.stopped_by = self.stopped_by or stop
        elif self.start_method in names and returned:
            self.is_started = True
        elif self.start_method in names and self.stopped_by:
            self.is_started, self.stopped_by = False, None

    def state(self) -> State:
        if self.stopped_by is None and self.is_stopped is not None and (obj := self.ref()) is not None:
            self._ask_predicate(self.is_stopped, obj)
        if not self.is_started or self.stopped_by is not None or self._was_a_librarys_own():
            return State.GONE
        return State.WAITING  # a thread that is winding down may yet stop it

    def _was_a_librarys_own(self) -> bool:
        """Return whether a library's constructor made it and dropped it, so that the user never had it to stop."""
        maker = self.creation.maker
        if not isinstance(maker, StoppableRecord) or self.ref() is not None:
            return False
        inside_library = itertools.takewhile(lambda raw: not raw[0].user, self.creation.stack)
        return any(info.dotted == f"{maker.target}.__init__" for info, _ in inside_library)

    def _ask_predicate(self, is_stopped: Callable[[Any], object], obj: object) -> None:
        try:
            if is_stopped(obj):
                self.stopped_by = self._stop_name
        except Exception as error:
            self.stopped_by = self._stop_name
            reason = f"the stopped= predicate of a {self.name} raised {describe_error(error)}"
            self._queue.cannot_check(reason, self.creation.owner.lifetime.test)

    def can_interfere(self) -> bool:
        return False  # what it runs is named in its own right

    @property
    def _stop_name(self) -> str:
        return self.stopped_by or next(iter(self.stop_methods), "stop")

    def describe(self, parts: Sequence[Record]) -> Description:
        whose = str(self.creation.owner)
        call = f"{self.name}.{self._stop_name}()"
        notes = [Note("chain", tuple(self._tree(parts)))] if parts else []
        secrets = [secret for part in parts for secret in self._inventory.describe(part).secrets]
        if self.stopped_by is None or not parts:
            if self.ref() is None:
                notes.append(Note("state", ("garbage-collected without being stopped",)))
            return Description(
                message=f"resource '{self.name}' was never stopped by {whose}",
                notes=notes,
                fix=f"{self._how_to_stop(call)}, in the test or in a fixture's teardown",
                secrets=secrets,
            )
        missed = next((part for part in parts if part.creation.maker is self), parts[0])
        if isinstance(missed, StoppableRecord):
            what = f"the {missed.name} that it made{self._place(missed)} was never stopped"
            fix = f"keep the {missed.name}, and call its {missed._stop_name}() from {call}"
        else:
            what = f"the {missed.kind} '{missed.name}' that it started{self._place(missed)} is still there"
            fix = f"keep that {missed.kind}, and have {call} end it and wait for it"
        code: Any = code_of(find_attribute(self.cls, self._stop_name))
        if code is not None:
            notes.append(Note("stop", frames=(self._stacks.frame_at(code, code.co_firstlineno),)))
        stacks = (self._inventory.describe(part).stack for part in parts)
        message = f"{call} ran, but {what} ({whose})"
        return Description(message=message, stack=next(filter(None, stacks), ()), notes=notes, fix=fix, secrets=secrets)

    def _how_to_stop(self, call: str) -> str:
        if not self.stop_methods:
            return "stop it"
        code: Any = code_of(find_attribute(self.cls, self._stop_name))
        return f"await {call}" if code is not None and code.co_flags & CO_COROUTINE else f"call {call}"

    def _place(self, record: Record) -> str:
        origin = self._stacks.origin(record.creation.stack)
        return f" at {origin.file}:{origin.line}" if origin else ""

    def _tree(self, parts: Sequence[Record]) -> list[str]:
        children: dict[Record, list[Record]] = {}
        for part in parts:
            maker = part.creation.maker
            children.setdefault(maker if maker is not None and maker in parts else self, []).append(part)

        def below(parent: Record, indent: str) -> Iterator[str]:
            for child in children.get(parent, ()):
                is_last = child is children[parent][-1]
                yield f"{indent}{'`- ' if is_last else '|- '}{self._label(child)}"
                yield from below(child, indent + ("   " if is_last else "|  "))

        lines = [self._label(self), *below(self, "")]
        hidden = len(lines) - _TREE_LINES_SHOWN
        return lines if hidden <= 0 else [*lines[:_TREE_LINES_SHOWN], f"and {hidden} more"]

    def _label(self, record: Record) -> str:
        if not isinstance(record, StoppableRecord):
            return f"{record.kind} '{record.name}', started{self._place(record)}: still there"
        state = f"{record.stopped_by}() ran" if record.stopped_by else "never stopped"
        return f"{record.name}, made{self._place(record)}: {state}"
