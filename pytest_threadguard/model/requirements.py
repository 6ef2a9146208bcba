"""What `must_stop` asks for. It is apart from policy.py, since most runs have none."""

from typing import NamedTuple

from .severity import Severity

STOP_METHODS = ("stop", "close", "shutdown", "aclose")


class StopRequirement(NamedTuple):
    """Instances of `cls` must be stopped."""

    cls: type
    stop: tuple[str, ...]
    start: str | None = None
    severity: Severity | None = None
    """None leaves it to the run's settings."""
