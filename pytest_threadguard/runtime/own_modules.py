"""Import our own modules, many of which load in the middle of a test, out of reach of the project's import hooks.

- No finder sees them, so neither pytest nor a type checker such as beartype rewrites them.
- Each runs once. `patch.dict(sys.modules)` and pyfakefs drop what was imported under them, and a second copy would have
  other classes and none of the run's state.
- They get the real file system modules, which pyfakefs replaces in `sys.modules`.

Each module has an `__import__` of ours among its builtins, so a plain `import` statement in it does all that.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from threading import RLock
from types import ModuleType
from typing import Any

PACKAGE = __name__.partition(".")[0]
_FOLDER = os.path.dirname(os.path.dirname(__file__))
_EXTENSION_FOLDERS = [each for each in sys.path if each.endswith(("lib-dynload", "DLLs"))]

_unmocked = {name: __import__(name) for name in ("os", "io", "pathlib")}
_loaded = {name: sys.modules[name] for name in (PACKAGE, __name__.rpartition(".")[0], __name__)}
_locks: dict[str, Any] = {}


class _Real:
    """pyfakefs rewrites module globals, but leaves class attributes alone."""

    import_, access, new_lock, separator = builtins.__import__, os.access, RLock, os.sep


def load(name: str) -> ModuleType:
    """Return one of our modules by its full name."""
    if name not in _loaded:
        parent, _, child = name.rpartition(".")
        package = load(parent)
        with _locks.setdefault(name, _Real.new_lock()):
            if name not in _loaded:
                # Our own tests import some in the usual way.
                _loaded[name] = vars(package)[child] = sys.modules.get(name) or _run(name)
    sys.modules.setdefault(name, _loaded[name])
    return _loaded[name]


def _file_of(name: str) -> str | None:
    stem = _Real.separator.join([_FOLDER, *name.split(".")[1:]])
    return next((file for file in (f"{stem}.py", f"{stem}{_Real.separator}__init__.py") if _Real.access(file, 0)), None)


def _run(name: str) -> ModuleType:
    if (file := _file_of(name)) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    # `module_from_spec` would cost as much as running most of our modules does.
    is_package, loader = file.endswith("__init__.py"), SourceFileLoader(name, file)
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = spec = ModuleSpec(name, loader, origin=file)
    if is_package:
        module.__path__ = spec.submodule_search_locations = [file.rpartition(_Real.separator)[0]]
    vars(module).update(__file__=file, __loader__=loader, __package__=spec.parent, __builtins__=_BUILTINS)
    try:
        loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def private_copy(name: str) -> ModuleType:
    """Return a C module of the standard library, and leave its name free for a module of the project's."""
    spec: Any = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, _EXTENSION_FOLDERS)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
) -> Any:
    if not level:
        return _unmocked.get(name) or _Real.import_(name, globals, locals, fromlist)
    package = globals["__package__"].rsplit(".", level - 1)[0]
    module = load(f"{package}.{name}" if name else package)
    if "__path__" in vars(module):
        for child in fromlist or ():
            if child not in vars(module):
                load(f"{module.__name__}.{child}")
    return module


_BUILTINS = {**vars(builtins), "__import__": _import}
