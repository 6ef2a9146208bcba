"""Import our own modules past pytest's assertion rewriter.

pytest rewrites every module of an installed plugin. Ours have no assertions, and on a machine without
pytest's own bytecode cache, such as a fresh CI container, rewriting them would add half a second to each run.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder


class OwnModules:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_threadguard.") else None


@contextmanager
def plain_imports() -> Iterator[None]:
    """For start-up only: a thread that is importing while we leave sys.meta_path would skip a finder."""
    sys.meta_path.insert(0, OwnModules)
    try:
        yield
    finally:
        sys.meta_path.remove(OwnModules)
