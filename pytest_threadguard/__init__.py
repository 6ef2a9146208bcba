"""Find the test or fixture that left a thread, task, process or resource running.

PYTEST_DONT_REWRITE: `-p pytest_threadguard` may name this module after it was imported.
"""

from typing import TYPE_CHECKING

from .runtime import own_modules

own_modules.load(f"{__name__}.plugin")  # Otherwise pytest would import it, through the project's import hooks.

if TYPE_CHECKING:
    from .fixture import ThreadGuard
    from .judging.snapshots import LeakError, Snapshot
    from .model.detector import Creation, Detector, Monitor, Resource
    from .model.findings import Finding
    from .model.severity import Severity

__all__ = ["Creation", "Detector", "Finding", "LeakError", "Monitor", "Resource", "Severity", "Snapshot", "ThreadGuard"]

pytest_plugins = ["pytest_threadguard.plugin"]

_HOMES = ("model.severity", "model.detector", "model.findings", "judging.snapshots", "fixture")


def __getattr__(name: str) -> object:
    """The public names are imported on first use, since most runs use none."""
    for home in _HOMES if name in __all__ else ():
        module = own_modules.load(f"{__name__}.{home}")
        if name in vars(module):
            return globals().setdefault(name, vars(module)[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
