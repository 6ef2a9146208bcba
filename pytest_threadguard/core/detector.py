"""What another plugin needs to add a kind of resource."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Resource:
    """Something that a detector sees alive."""

    key: Hashable
    """The same in every scan for as long as the resource lives."""
    name: str
    target: str = ""
    """Groups findings by cause and identifies them in the baseline, so keep it the same between runs."""


class Detector:
    """Knows one kind of resource. Return instances from `pytest_threadguard_detectors`."""

    kind: str = ""
    fix: str = ""
    """Advice for the report."""
    ends_by_itself: bool = True
    """Whether waiting could help. If not, a leak is reported without a grace period."""

    def scan(self) -> Iterable[Resource]:
        """What is alive now. Called around each test and wider fixture, and during grace."""
        raise NotImplementedError(f"{type(self).__name__} must define scan()")
