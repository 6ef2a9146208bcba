"""What another plugin needs to add a kind of resource."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple, Protocol

ResourceState = Literal["running", "idle", "closing", "lost"]
Rows = Callable[[], Mapping[str, Sequence[str]]]


@dataclass(frozen=True, kw_only=True)
class Resource:
    """Something that a detector sees alive."""

    key: Hashable
    """The same in every scan for as long as the resource lives. For a tracked object, its id()."""
    name: str
    target: str = ""
    """Groups findings by cause and identifies them in the baseline, so keep it the same between runs."""
    title: str = ""
    """For a handle: what the report calls it, such as "file 'export.csv'"."""
    fix: str = ""
    """Takes the place of the detector's."""
    details: Sequence[str] = ()
    """The lines of the report's `state` row."""
    state: ResourceState | None = None
    """Takes the place of the detector's `ends_by_itself`. docs/extending.md says what each means."""
    part_of: Hashable = None
    """The key of another tracked resource. If that has leaked too, its finding covers this one."""


class Call(NamedTuple):
    """One frame of a starting stack."""

    module: str
    code: CodeType
    is_users: bool


class Creation(Protocol):
    """Stands for who made something, and where. It may outlive the object."""

    @property
    def seconds_since_owner_ended(self) -> float | None:
        """None while the owner lives, and for the session."""


class Monitor(Protocol):
    """What a detector may ask of the plugin. Safe from any thread."""

    def when_imported(self, module: str, callback: Callable[[ModuleType], object]) -> None:
        """Call back with the module, now or once somebody imports it."""

    def observe(self, function: str, callback: Callable[..., object], *, aliases: Sequence[str] = ()) -> None:
        """Call back before each call of "module:Class.method" or "module:function", with its arguments.

        A generator is resumed after the call with the result, or closed if the call raised.
        `aliases` are other modules that have the same function under that name.
        """

    def track(self, obj: object, *, stands_for: Callable[[], object] | None = None) -> Creation:
        """Judge `obj` when its owner ends. Call it from a callback or a library's listener. Holds `obj` weakly.

        If `obj` is the detector's own record, `stands_for` returns the user's object while there is one.
        """

    def calls(self, creation: Creation) -> Sequence[Call]:
        """Return the stack that made it, innermost first."""

    def is_collecting(self) -> bool:
        """Tell whether this thread is inside a garbage collection."""

    def running(self) -> Creation | None:
        """Of the background thread, task, job or callback that is running. None in the foreground."""

    def report(self, creation: Creation, message: str, *, name: str, rows: Rows = dict) -> None:
        """Record something that happened, as a finding of that creation's owner.

        `rows` returns more of the report, by label.
        """


class Detector:
    """Knows one kind of resource. Return instances from `pytest_threadguard_detectors`.

    Define `start_monitoring` and `describe`, or `scan`, or all three.
    """

    kind: str = ""
    fix: str = ""
    """Advice for the report."""
    ends_by_itself: bool = True
    """Whether waiting could help. If not, a leak is reported without a grace period."""
    tracks_handles: bool = False
    """Whether its objects run nothing and must only be closed. They are then judged as docs/unclosed.md says."""
    reports_aftermath: bool = False
    """Whether it reports what a leak does once its owner has ended. Such a report is never graver than the leak."""

    def start_monitoring(self, monitor: Monitor) -> None:
        """Called once, when watching begins."""

    def stop_monitoring(self) -> None:
        """Called once, when watching ends, to undo what did not go through the monitor."""

    def describe(self, obj: Any) -> Resource | None:
        """A tracked object, when it is judged. None if it has ended."""
        return Resource(key=id(obj), name=type(obj).__name__, target=type(obj).__qualname__)

    def scan(self) -> Iterable[Resource]:
        """What is alive now. Called around each test and wider fixture, and during grace."""
        raise NotImplementedError(f"{type(self).__name__} must define scan() or start_monitoring()")
