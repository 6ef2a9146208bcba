"""What another plugin needs to add a kind of resource."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, kw_only=True)
class Resource:
    """Something that a detector sees alive."""

    key: Hashable
    """The same in every scan for as long as the resource lives. For a tracked object, its id()."""
    name: str
    target: str = ""
    """Groups findings by cause and identifies them in the baseline, so keep it the same between runs."""


class Creation(Protocol):
    """Stands for who made something, and where. It may outlive the object."""

    @property
    def seconds_since_owner_ended(self) -> float | None:
        """None while the owner lives, and for the session."""


class Monitor(Protocol):
    """What a detector may ask of the plugin. Safe from any thread."""

    def observe(self, function: str, callback: Callable[..., object]) -> None:
        """Call back before each call of "module:Class.method" or "module:function", with its arguments.

        A generator is resumed after the call with the result, or closed if the call raised.
        """

    def track(self, obj: object) -> Creation:
        """Judge `obj` when its owner ends. Call it from a callback or a library's listener. Holds `obj` weakly."""

    def running(self) -> Creation | None:
        """Of the background thread, task, job or callback that is running. None in the foreground."""

    def report(self, creation: Creation, message: str, *, name: str) -> None:
        """Record something that happened, as a finding of that creation's owner."""


class Detector:
    """Knows one kind of resource. Return instances from `pytest_threadguard_detectors`.

    Define `start_monitoring` and `describe`, or `scan`, or all three.
    """

    kind: str = ""
    fix: str = ""
    """Advice for the report."""
    ends_by_itself: bool = True
    """Whether waiting could help. If not, a leak is reported without a grace period."""

    def start_monitoring(self, monitor: Monitor) -> None:
        """Called once, when watching begins."""

    def describe(self, obj: Any) -> Resource | None:
        """A tracked object, when it is judged. None if it has ended."""
        return Resource(key=id(obj), name=type(obj).__name__, target=type(obj).__qualname__)

    def scan(self) -> Iterable[Resource]:
        """What is alive now. Called around each test and wider fixture, and during grace."""
        raise NotImplementedError(f"{type(self).__name__} must define scan() or start_monitoring()")
