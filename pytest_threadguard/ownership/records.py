"""The plain records that ownership, grace and rating share.

A lifetime holds a `Record` for each resource that has survived a boundary. A record's `Creation` says whose it is and
where it was made. Neither keeps a frame or an object of the user's alive.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

from ..introspection.stacks import Stacks
from ..introspection.trampolines import behind_trampolines
from ..model.findings import HoldingObject, Note
from ..model.severity import Severity
from ..recorder.code_info import RawStack
from ..recorder.notes import N, StartNote
from ..recorder.owners import Owner
from ..runtime.names import dotted_name
from ..runtime.real import Real
from .callers import Caller, callers_of


class Rating(NamedTuple):
    severity: Severity
    baselined: bool = False
    severity_if_new: Severity | None = None


class Creation:
    """Who made something, where and when. What a thread, task or callback starts inherits from its creation."""

    parent = 0
    """The serial of the background resource that started it."""
    maker: "Record | None" = None
    """The tracked instance in whose method it was started."""
    stands_in = False
    """True for what runs other owners' code, such as a test runner's task. It is not background."""
    rating: Rating | None = None
    has_origin = False
    """Whether the user's code was on the stack."""
    thread: "Creation | None" = None
    """Of the outermost background thread from which it descends."""
    test_stack: RawStack = ()
    """For what background work starts: where the user's code first began that work."""
    kept_by = ""
    """The older holder for whose sake it became the session's."""
    why_it_leaks = ""
    """Set at the end of the run, if what that holder kept was no singleton after all."""

    def __init__(self, note: StartNote, owner: Owner, stack: RawStack) -> None:
        self.note, self.owner, self.stack = note, owner, stack
        self.serial, self.during = note.serial, note.test.name if note.test else None

    def copy_for(self, owner: Owner, stack: RawStack) -> "Creation":
        copy = Creation(self.note, owner, stack)
        if owner is self.owner:
            copy.test_stack = self.test_stack
        return copy

    def starters(self) -> list["Creation"]:
        """Return the creations of the background work from which it descends."""
        found, note = [self.thread], self.note.parent
        while note is not None:
            found.append(note.creation)
            note = note.parent
        return [each for each in found if each is not None]

    def take_owners_rating(self) -> None:
        """A leak may start its successor between our last look and our rating. That is the same leak."""
        if self.rating is None and self.parent:
            self.rating = self.owner.lifetime.rating

    @property
    def seconds_since_owner_ended(self) -> float | None:
        ended_at = self.owner.lifetime.ended_at
        return None if ended_at is None or self.owner.type == "session" else Real.monotonic() - ended_at


class State(enum.Enum):
    GONE = enum.auto()
    RUNNING = enum.auto()
    """May end by itself, so it gets grace."""
    WAITING = enum.auto()
    """Will not end by itself, but something that is running may end it."""
    STUCK = enum.auto()
    """Judged as it stands."""
    EXCUSED = enum.auto()
    """On its way out, but cannot finish until its loop runs again."""


class Description(NamedTuple):
    stack: RawStack = ()
    """Where it is now."""
    notes: Sequence[Note] = ()
    fix: str = ""
    problem: str = ""
    """Completes "<kind> '<name>' ..." when "outlived <owner>" does not say it."""
    message: str = ""
    """Replaces that whole sentence."""
    secrets: Sequence[str] = ()
    """Text to mask wherever it shows in a source line."""
    object: HoldingObject | None = None


class Record:
    """Our record of one resource. It never keeps the resource alive."""

    __slots__ = ("creation", "home")
    kind = ""
    name = ""
    target = ""
    asked_severity: Severity | None = None
    """Set when the test asked for this very check."""
    may_have_holder = False
    """True if the stop method of an object on its starting stack is better advice than its own."""

    def __init__(self, creation: Creation) -> None:
        self.creation = creation
        self.home: dict[Record, None] | None = None

    def state(self) -> State:
        raise NotImplementedError

    def describe(self, parts: Sequence["Record"]) -> Description:
        """`parts` are the live resources that were folded into this one."""
        raise NotImplementedError

    def other_names(self) -> Sequence[str]:
        """What a rule's `name` may match beside the name that is shown."""
        return ()

    def subject(self) -> object:
        """The user's object, while it exists."""
        return None

    def starting_calls(self) -> Sequence[Caller]:
        return callers_of(self.creation.note)

    def calls_of_first_use(self) -> Sequence[Caller]:
        """Return the calls that started it, if it could serve the whole run."""
        return self.starting_calls()

    def runs_method_of(self) -> Any:
        """The object that it works for, such as the server of a thread in `serve_forever`."""
        return None

    def part_of(self, alive: Mapping[int, "Record"]) -> "Record | None":
        """The resource, among these by serial, whose finding also covers this one."""
        return None

    def admit(self, member: "Record") -> None:
        """For a pool: take in one of its own threads or processes."""
        raise NotImplementedError

    def created_after(self, serial: int) -> bool:
        return self.creation.serial > serial

    def is_over(self) -> bool:
        """Tell whether it has gone for good, so that the record can be dropped."""
        return False

    def ceiling(self) -> Severity:
        """Return the highest level that it can have, which is below error where the evidence is split."""
        return Severity.ERROR

    def is_harmless(self) -> bool:
        """True caps the finding at info."""
        return False

    def can_interfere(self) -> bool:
        """Whether, once leaked, it can still act during other tests."""
        return not self.is_harmless()

    def fired_at(self) -> float | None:
        """For a timer that has ended: the time on the monotonic clock at which it fired, unless it was cancelled."""
        return None

    def is_urgent(self) -> bool:
        """Tell whether it may crash the process in a later test, before any summary is written."""
        return False

    def blocks_exit(self) -> bool:
        return False

    def before_deferring(self, others: Sequence["Record"]) -> None:
        """The next look will come after other tests have run."""

    def leaked(self, note: str) -> None:
        """Its owner has ended. `note` says so, for errors that it causes later."""

    def forget(self) -> None:
        if self.home is not None:
            self.home.pop(self, None)


class NotedRecord(Record, Generic[N]):
    """The record of a resource that the recorder has taken a note of."""

    def __init__(self, note: N, creation: Creation) -> None:
        super().__init__(creation)
        self.note, self.kind, self.name, self.target = note, note.kind, note.name, note.target

    def name_after(self, function: object, arguments: Iterable[object], stacks: Stacks) -> None:
        """Take as its target what a library's trampoline hands on to, if `function` is one."""
        if callable(function) and (behind := behind_trampolines(function, arguments, stacks)) is not function:
            self.target = dotted_name(behind)

    def state(self) -> State:
        return State.GONE if self.note.is_over() else State.RUNNING

    def is_over(self) -> bool:
        return self.note.is_over()

    def subject(self) -> object:
        return self.note.ref()


class Event(NamedTuple):
    """A problem that happened, as opposed to a resource that is still there."""

    kind: str
    name: str
    creation: Creation
    target: str = ""
    asked_severity: Severity | None = None
