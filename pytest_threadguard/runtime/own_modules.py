"""Import our own modules, many of which load in the middle of a test.

- They pass pytest's assertion rewriter by. Ours have no assertions, and on a machine without pytest's own bytecode
  cache, such as a fresh CI container, rewriting them would add half a second to each run.
- Each runs once. `patch.dict(sys.modules)` and pyfakefs drop what was imported under them, and a second copy would have
  other classes and none of the run's state.
- They get the real file system modules, which pyfakefs replaces in `sys.modules`.
"""

import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REAL: dict[str, ModuleType] = {name: __import__(name) for name in ("os", "io", "pathlib")}
_BUILTINS = vars(builtins).copy()


class OwnModules:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("pytest_threadguard."):
            return None
        package, _, child = name.rpartition(".")
        dropped = vars(sys.modules[package]).get(child) if package in sys.modules else None
        if type(dropped) is ModuleType and name not in sys.modules:
            return ModuleSpec(name, _Again(dropped))  # type: ignore[arg-type]
        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None and not _REAL.items() <= sys.modules.items():
            spec.loader.create_module = _module_with_real_imports
        return spec  # type: ignore[no-any-return]


class _Again:
    """A loader that gives a module that has run already."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._spec = module, module.__spec__

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def _module_with_real_imports(spec: ModuleSpec) -> ModuleType:
    def real_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_real = level == 0 and name in _REAL
        return _REAL[name] if is_real else _BUILTINS["__import__"](name, globals, locals, fromlist, level)

    module = ModuleType(spec.name)
    vars(module)["__builtins__"] = {**_BUILTINS, "__import__": real_import}
    return module


@contextmanager
def plain_imports() -> Iterator[None]:
    """For start-up only: a thread that is importing while we leave sys.meta_path would skip a finder."""
    sys.meta_path.insert(0, OwnModules)
    try:
        yield
    finally:
        sys.meta_path.remove(OwnModules)
