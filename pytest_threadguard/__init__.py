"""Find the test or fixture that left a thread, task, process or resource running.

PYTEST_DONT_REWRITE: `-p pytest_threadguard` may name this module after it was imported.
"""

from .runtime.unrewritten import plain_imports

with plain_imports():
    from . import plugin  # noqa: F401 - loaded here, so that everything it needs is too
    from .core.snapshots import LeakError, Snapshot
    from .fixture import ThreadGuard
    from .model.detector import Creation, Detector, Monitor, Resource
    from .model.findings import Finding, Severity

__all__ = ["Creation", "Detector", "Finding", "LeakError", "Monitor", "Resource", "Severity", "Snapshot", "ThreadGuard"]

pytest_plugins = ["pytest_threadguard.plugin"]
