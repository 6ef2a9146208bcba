"""Plain records of problems."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .severity import Severity


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    user: bool = True
    """False for the standard library and site-packages."""


class Note(NamedTuple):
    """One labelled row of a finding: lines of text, then frames."""

    label: str
    lines: tuple[str, ...] = ()
    frames: tuple[Frame, ...] = ()


class Link(NamedTuple):
    """One step of a chain of references, such as `.cache` or `[0]`, and the type that it leads to."""

    step: str
    type: str


class HoldingObject(NamedTuple):
    """The object through which a resource can be stopped, and the line that made it, if that was seen."""

    type: str
    origin: Frame | None = None


class OwnerName(NamedTuple):
    type: Literal["test", "fixture", "session"]
    name: str
    scope: str | None = None
    defined_in: str | None = None
    """The file or module of a fixture, which tells apart fixtures of one name."""
    defined_as: str | None = None
    """The qualified name of a fixture's function, such as `TestOrders.db`, which tells apart those of one file."""

    def __str__(self) -> str:
        if self.type == "fixture":
            return f"{self.scope}-scoped fixture {self.name!r}"
        return self.name if self.type == "test" else "the session"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem. The fields are those of the JSON report."""

    kind: str
    severity: Severity
    name: str
    owner: OwnerName
    message: str
    baselined: bool = False
    test: str | None = None
    during: str | None = None
    target: str = ""
    origin: Frame | None = None
    created: tuple[Frame, ...] = ()
    stack: tuple[Frame, ...] = ()
    notes: tuple[Note, ...] = ()
    held_by: tuple[Link, ...] = ()
    fix: str = ""
    allow: str = ""
    object: HoldingObject | None = None
    severity_if_new: Severity | None = None
    """For a baselined finding: its level without the baseline."""

    @property
    def cause(self) -> tuple[Any, ...]:
        """This is equal for findings that one edit would fix."""
        if self.origin is not None:
            return self.kind, self.target, self.origin.file, self.origin.line
        return self.kind, self.target or self.name, self.created[:1]


class SharedFindings:
    """Every worker or shard has its own session and its own instance of a wide fixture. Count them as one run would."""

    def __init__(self) -> None:
        self._by_source: Counter[tuple[Any, ...]] = Counter()
        self._counted: Counter[tuple[Any, ...]] = Counter()

    def is_repeat(self, source: str, finding: Finding) -> bool:
        if finding.test is not None:
            return False
        key = (finding.owner, finding.severity, finding.cause)
        self._by_source[source, key] += 1
        if self._by_source[source, key] <= self._counted[key]:
            return True
        self._counted[key] += 1
        return False


class Unchecked(NamedTuple):
    """Something that we could not check, so its silence means nothing."""

    test: str | None
    reason: str
    crash: bool = False
    """True when the cause is a fault in a detector or hook."""
