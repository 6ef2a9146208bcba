"""The plain records that ownership, grace and rating share.

An `Owner` is a test, a fixture or the session. Owners that are judged together share a `Lifetime`, which holds a
`Record` for each of their resources. A record's `Creation` says who made it and where. None of these keeps a frame or
an object of the user's alive.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..introspection.stacks import RawStack
from ..model.findings import Finding, HoldingObject, Note, OwnerName
from ..model.policy import Policy
from ..model.severity import Severity
from ..runtime.names import code_of
from ..runtime.real import Real
from .callers import Caller, RawCallers


class Lifetime:
    """What is judged together: a test with its function-scoped fixtures, a wider fixture, or the session."""

    __slots__ = ("ended_at", "findings", "node", "on_settled", "policy", "rating", "resources", "settled", "test")

    def __init__(self, policy: Policy, test: str | None = None, node: str = "") -> None:
        self.policy = policy
        self.test = test
        self.node = test or node
        """The id of the test, or of the class, module or package of a wider fixture."""
        self.resources: dict[Record, None] = {}
        self.findings: list[Finding] = []
        """Problems that were pushed to us, waiting for the end."""
        self.ended_at: float | None = None
        self.settled = False
        """True once everything that it left has gone or has a rating."""
        self.rating: Rating | None = None
        """The gravest on anything that it left."""
        self.on_settled: list[Callable[[], object]] = []

    def pass_rating_to(self, creation: "Creation") -> None:
        """A leak may start its successor between our last look and our rating. That is the same leak."""
        if creation.rating is None and creation.parent:
            creation.rating = self.rating


class Owner:
    """One run of a test, one instance of a fixture, or the session."""

    __slots__ = ("body", "finished", "lifetime", "name", "scope", "type")

    def __init__(
        self,
        type: Literal["test", "fixture", "session"],
        name: str,
        lifetime: Lifetime,
        body: object = None,
        scope: str | None = None,
    ) -> None:
        self.type = type
        self.name = name
        self.lifetime = lifetime
        self.body = body
        """The fixture's function, or the test's item, which has its own as `function`."""
        self.scope = scope
        self.finished = False
        """True after its own teardown, which for a function-scoped fixture is before the lifetime ends."""

    def __str__(self) -> str:
        if self.type == "fixture" and self.lifetime.test:
            return f"fixture {self.name!r} of {self.lifetime.test}"
        return str(OwnerName(self.type, self.name, self.scope))

    @property
    def code(self) -> Any:
        """Of the test's or fixture's function."""
        return code_of(getattr(self.body, "function", self.body))

    @property
    def is_wide_fixture(self) -> bool:
        return self.type == "fixture" and self.lifetime.test is None


class Rating(NamedTuple):
    severity: Severity
    baselined: bool = False
    severity_if_new: Severity | None = None


class Creation:
    """Who made something, where and when. What a thread, task or callback starts inherits from its creation."""

    # Defaults stand in the class, since a test may make very many.
    parent = 0
    """The serial of the background resource that started it."""
    maker: "Record | None" = None
    """The tracked instance in whose method it was started."""
    pool: "Record | None" = None
    """For a pool's own threads: the pool, which also takes in what they start."""
    stands_in = False
    """True for what runs other owners' code, such as a test runner's task. It is not background."""
    rating: Rating | None = None
    has_origin = False
    """Whether the user's code was on the stack."""
    callers: RawCallers | None = None
    """For what an older object may hold, which is never a job or task."""
    thread: "Creation | None" = None
    """Of the outermost background thread from which it descends."""
    test_stack: RawStack = ()
    """For what background work starts: where the user's code first began that work."""
    kept_by = ""
    """The older holder for whose sake it became the session's."""
    why_it_leaks = ""
    """Set at the end of the run, if what that holder kept was no singleton after all."""

    def __init__(self, owner: Owner, stack: RawStack, during: str | None, serial: int) -> None:
        self.owner = owner
        self.stack = stack
        self.during = during
        self.serial = serial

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
        return [Caller(*each) for each in self.creation.callers or ()]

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

    def is_harmless(self) -> bool:
        """True caps the finding at info."""
        return False

    def can_interfere(self) -> bool:
        """Whether, once leaked, it can still act during other tests."""
        return not self.is_harmless()

    def fired_at(self) -> float | None:
        """For a timer that has ended: the time on the monotonic clock at which it fired, unless it was cancelled."""
        return None

    def blocks_exit(self) -> bool:
        return False

    def before_deferring(self, others: Sequence["Record"]) -> None:
        """The next look will come after other tests have run."""

    def leaked(self, note: str) -> None:
        """Its owner has ended. `note` says so, for errors that it causes later."""

    def forget(self) -> None:
        if self.home is not None:
            self.home.pop(self, None)


class Event(NamedTuple):
    """A problem that happened, as opposed to a resource that is still there."""

    kind: str
    name: str
    creation: Creation
    target: str = ""
    asked_severity: Severity | None = None
