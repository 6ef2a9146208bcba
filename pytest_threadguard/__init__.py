"""Find the test or fixture that left a thread, task, process or resource running.

PYTEST_DONT_REWRITE: `-p pytest_threadguard` may name this module after it was imported.
"""

from .core.unrewritten import plain_imports

with plain_imports():
    from . import plugin  # noqa: F401 - loaded here, so that everything it needs is too
    from .adapters.fixture import ThreadGuard
    from .core.detector import Detector, Resource
    from .core.findings import Finding, Severity
    from .core.snapshots import LeakError, Snapshot

__all__ = ["Detector", "Finding", "LeakError", "Resource", "Severity", "Snapshot", "ThreadGuard"]

pytest_plugins = ["pytest_threadguard.plugin"]
