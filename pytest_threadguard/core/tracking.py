"""The contract between the engine and the detectors that watch births as they happen."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .detector import Detector, Resource
from .findings import Note, Severity
from .owners import Birth, Lifetime
from .stacks import RawStack

if TYPE_CHECKING:
    from .engine import Engine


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


class Tracked:
    """Our record of one resource. It never keeps the resource alive."""

    __slots__ = ("birth", "home")
    kind = ""
    name = ""
    target = ""
    asked_severity: Severity | None = None
    """Set when the test asked for this very check."""

    def __init__(self, birth: Birth) -> None:
        self.birth = birth
        self.home: dict[Tracked, None] | None = None

    def state(self) -> State:
        raise NotImplementedError

    def describe(self, parts: Sequence["Tracked"]) -> Description:
        """`parts` are the live resources that were folded into this one."""
        raise NotImplementedError

    def subject(self) -> object:
        """The user's object, while it exists."""
        return None

    def part_of(self, alive: Mapping[int, "Tracked"]) -> "Tracked | None":
        """The resource, among these by serial, whose finding also covers this one."""
        return None

    def admit(self, member: "Tracked") -> None:
        """For a pool: take in one of its own threads or processes."""
        raise NotImplementedError

    def born_after(self, serial: int) -> bool:
        return self.birth.serial > serial

    def is_harmless(self) -> bool:
        """True caps the finding at info."""
        return False

    def can_interfere(self) -> bool:
        """Whether, once leaked, it can still act during other tests."""
        return not self.is_harmless()

    def blocks_exit(self) -> bool:
        return False

    def before_deferring(self, others: Sequence["Tracked"]) -> None:
        """The next look will come after other tests have run."""

    def leaked(self, note: str) -> None:
        """Its owner has ended. `note` says so, for errors that it causes later."""

    def forget(self) -> None:
        if self.home is not None:
            self.home.pop(self, None)


EVENTS = (
    "sweep",
    "sweep_between_tests",
    "begin",
    "before_teardown",
    "after_teardown",
    "before_judging",
    "flush",
    "release",
)


class Tracker(Detector):
    """A detector that patches what starts its resources. It never waits, chooses a severity or prints."""

    engine: "Engine"
    wakes_itself = False
    """True if it calls `engine.wake` once it has work, so that runs without any do not pay for its events."""

    def install(self) -> None:
        """Patch, through `engine.patcher`."""

    def sweep(self) -> None:
        """Catch up on births that no patch saw; they go to the owner in the foreground."""

    def sweep_between_tests(self) -> None:
        """The same before a test, when they go to the session."""

    def alive(self) -> Sequence[object]:
        """For a snapshot."""
        return ()

    def begin(self, lifetime: Lifetime) -> None:
        """An owner with `must_stop` requirements begins."""

    def before_teardown(self) -> None:
        """A test's fixtures are about to be torn down."""

    def after_teardown(self) -> None:
        """They have been."""

    def before_judging(self, lifetime: Lifetime) -> None:
        """An owner that has resources has ended."""

    def flush(self, last: bool) -> None:
        """Report the events since the last test boundary."""

    def release(self) -> None:
        """Undo whatever `engine.patcher` does not."""


class Scanner(Tracker):
    """Runs another plugin's detector by comparing its scans."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.kind = detector.kind
        self._records: dict[Hashable, _Scanned] = {}
        self._scanned_at_look = -1

    def sweep(self) -> None:
        for resource in self._rescan():
            birth = self.engine.ownership.birth_for(self.engine.ownership.foreground[-1])
            record = self._records[resource.key] = _Scanned(birth, self, resource)
            self.engine.track(record)

    sweep_between_tests = sweep

    def still_sees(self, record: "_Scanned") -> bool:
        if self._scanned_at_look != self.engine.looks:
            self._rescan()
        return self._records.get(record.key) is record

    def _rescan(self) -> list[Resource]:
        """Drop what has gone, and return what is new."""
        self._scanned_at_look = self.engine.looks
        alive = {}
        for resource in self.detector.scan():
            if not isinstance(resource, Resource):
                raise TypeError(f"scan() must give Resource objects, not {type(resource).__name__}")
            alive[resource.key] = resource
        for key in self._records.keys() - alive.keys():
            self._records.pop(key).forget()
        return [resource for key, resource in alive.items() if key not in self._records]


class _Scanned(Tracked):
    def __init__(self, birth: Birth, scanner: Scanner, resource: Resource) -> None:
        super().__init__(birth)
        self.kind, self.key = scanner.kind, resource.key
        self.name, self.target = str(resource.name), str(resource.target)
        self._scanner = scanner

    def state(self) -> State:
        if not self._scanner.still_sees(self):
            return State.GONE
        return State.RUNNING if self._scanner.detector.ends_by_itself else State.WAITING

    def describe(self, parts: Sequence[Tracked]) -> Description:
        return Description(fix=str(self._scanner.detector.fix))
