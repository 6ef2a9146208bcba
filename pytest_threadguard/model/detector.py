"""What another plugin needs to add a kind of resource."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple, Protocol

ResourceState = Literal["running", "idle", "closing", "lost"]
ErrorState = Literal["unread", "in doubt", "read"]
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
    ends_with: Sequence[int] = ()
    """The ids of objects that end it when they are freed, for a detector with `ends_when_freed`."""
    is_urgent: bool = False
    """It may crash the process in a later test, so it is judged and printed before the next one begins."""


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

    @property
    def session(self) -> Creation:
        """Stands for work that is nobody's in particular."""

    def when_imported(self, module: str, callback: Callable[[ModuleType], object]) -> None:
        """Call back with the module, now or once somebody imports it."""

    def observe(self, function: str, callback: Callable[..., object], *, aliases: Sequence[str] = ()) -> None:
        """Call back before each call of "module:Class.method" or "module:function", with its arguments.

        A generator is resumed after the call with the result, or closed if the call raised.
        `aliases` are other modules that have the same function under that name.
        """

    def observe_lookup(self, method: str, callback: Callable[[Any], object]) -> None:
        """Call back with the instance when "module:Class.method" is looked up. The caller gets the real method."""

    def follow(self, find_running: Callable[[], Creation | None], *, is_nested: bool = False) -> None:
        """`find_running` says which resource this thread is running. What that starts has the same owner.

        `is_nested` means that they run inside the call of whichever test lets them.
        """

    def failed(
        self,
        creation: Creation | None,
        error: BaseException,
        *,
        noun: str,
        target: str,
        fix: str,
        state: Callable[[], ErrorState],
    ) -> None:
        """Record an error of background work, which is a `lost-error` unless `state` is "read" when its owner ends.

        Without a `creation`, the error is that of whoever is running, and its origin is the line that raised it.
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
        """Return the creation of the background thread, task, job or callback that runs, or None in the foreground."""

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
    ends_when_freed: bool = False
    """Whether its resources have `ends_with`. What only a fixture's value or a failure keeps alive is then spared."""
    reports_aftermath: bool = False
    """Whether it reports what a leak does once its owner has ended. Such a report is never graver than the leak."""

    def start_monitoring(self, monitor: Monitor) -> None:
        """Called once, when watching begins."""

    def stop_monitoring(self) -> None:
        """Called once, when watching ends, to undo what did not go through the monitor."""

    def describe(self, obj: Any) -> Resource | None:
        """Describe a tracked object when it is judged. Return None if it has ended."""
        return Resource(key=id(obj), name=type(obj).__name__, target=type(obj).__qualname__)

    def scan(self) -> Iterable[Resource]:
        """Return what is alive now. This is called around each test and wider fixture, and during grace."""
        raise NotImplementedError(f"{type(self).__name__} must define scan() or start_monitoring()")
