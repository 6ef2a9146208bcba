"""Put off loading the checks for as long as a run has started nothing, since they cost more than many a short run.

Standby only knows which test is running. It ends for good, and the checks take over, at the first of these:
- before the tests run: any setting, marker, plugin or wider fixture that gives the checks work, or the import of
  something that can start a thread, task or process. Most suites leave standby here;
- during a test: the first thread, process or such import, which the checks then see as usual.
"""

import functools
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from importlib.machinery import ModuleSpec
from typing import Any

import pytest

from ..model.kinds import KINDS
from ..model.severity import Severity
from ..runtime import cpython, finders, known_code
from ..runtime.patching import Function, Patcher, StandIn
from ..runtime.real import Real, has_children
from . import markers, pytest_private
from .settings import Settings, read_settings

Configure = Callable[[Settings | None, pytest.Item | None], None]
_standing_by: list["Standby"] = []


def start(config: pytest.Config, configure: Configure) -> None:
    wake_all()  # a nested run patches the same functions
    finders.note_present()
    settings = read_settings(config, KINDS, ()) if _is_alone(config) else None
    if settings is not None and settings.needs_only_leaks and settings.policy.level is not Severity.OFF:
        config.pluginmanager.register(Standby(config, settings, configure), "threadguard-standby")
    else:
        configure(settings, None)


def wake_all() -> None:
    for standby in _standing_by.copy():
        standby.wake()


def _is_alone(config: pytest.Config) -> bool:
    others = (
        "threadguard_explore",
        "threadguard_replay",
        "numprocesses",
        "tx",
        "collectonly",
        "setuponly",
        "setupplan",
    )
    return (
        sys.platform == "linux"  # elsewhere psutil has to be loaded before a test can mock it
        and not _is_extended(config)
        and not any(config.getoption(name, None) for name in others)
        and pytest_private.is_command_line_run()
        and not os.environ.get("GITHUB_ACTIONS")
        and sys.modules.keys().isdisjoint((*known_code.BRINGS_CONCURRENCY, known_code.TIMEOUT_PLUGIN))
    )


def _is_extended(config: pytest.Config) -> bool:
    hooks = config.hook
    return (
        len(hooks.pytest_threadguard_detectors.get_hookimpls() + hooks.pytest_threadguard_ignore_rules.get_hookimpls())
        > 1
    )


def _has_imported_starters() -> bool:
    """Whether any module but pytest's and the standard library's has threading, subprocess, or one of their names."""
    ids = {
        id(each)
        for module in (threading, subprocess)
        for each in (module, *map(vars(module).get, module.__all__))
        if callable(each) or each is module
    }
    harmless = {*sys.stdlib_module_names, *known_code.TESTING_PACKAGES, *known_code.PYTESTS_LIBRARIES}
    modules = [module for name, module in sys.modules.copy().items() if str(name).partition(".")[0] not in harmless]
    return any(type(each) is not type(sys) or not ids.isdisjoint(map(id, vars(each).values())) for each in modules)


class _WakesOnLookup:
    """Stands for a method until it is first looked up, and then gives what the checks have put there."""

    def __init__(self, cls: type, name: str, wake: Callable[[], object]) -> None:
        self._cls, self._name, self._wake = cls, name, wake
        self._method = vars(cls)[name]

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        __tracebackhide__ = True
        was_outermost = vars(self._cls)[self._name] is self
        self._wake()
        now = vars(self._cls)[self._name]
        return (now if was_outermost and now is not self else self._method).__get__(instance, cls)


class _Exit(StandIn):
    """A reference to os._exit that is taken during standby must still reach the guard that comes later."""

    def __call__(self, /, status: int) -> None:
        guard: Any = os._exit
        (guard if issubclass(type(guard), StandIn) and type(guard) is not _Exit else self.func)(status)


class Standby:
    def __init__(self, config: pytest.Config, settings: Settings, configure: Configure) -> None:
        self._config = config
        self._settings = settings
        self._configure = configure
        self._item: pytest.Item | None = None
        self._thread = (Real.getpid(), Real.get_ident())
        self._is_due = False
        self._patcher = patcher = Patcher()
        patcher.replace(os, "_exit", _Exit.of(os, "_exit"))
        patcher.wrap(threading, cpython.MAKE_THREAD_HOOK, self._on_new_thread)
        for cls, name in (Real.Thread, cpython.THREAD_BODY), (subprocess.Popen, cpython.EXECUTE_CHILD):
            patcher.replace(cls, name, _WakesOnLookup(cls, name, self.wake))
        patcher.wrap(pytest_private.fixture_definition_class(), "__init__", self._on_new_fixture)
        finders.add(self)
        _watch_forks()
        _standing_by.append(self)
        config.add_cleanup(self._stop)

    def wake(self) -> bool:
        """True if this call ended standby. Only pytest's own thread can, so another leaves it to the next boundary."""
        self._is_due = True
        if self not in _standing_by or (Real.getpid(), Real.get_ident()) != self._thread:
            return False
        self._stop()
        self._config.pluginmanager.unregister(self)
        self._configure(self._settings, self._item)
        return True

    def _stop(self) -> None:
        if self in _standing_by:
            _standing_by.remove(self)
            self._patcher.undo()
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def _has_started_something(self) -> bool:
        return self._is_due or len(cpython.running_threads()) > 1 or has_children()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Before the import begins, so that the checks see all of it."""
        return importlib.util.find_spec(name) if name in known_code.BRINGS_CONCURRENCY and self.wake() else None

    def _on_new_thread(self, original: Function) -> Function:
        return lambda: getattr(threading, cpython.MAKE_THREAD_HOOK)() if self.wake() else original()

    def _on_new_fixture(self, original: Function) -> Function:
        def define(fixturedef: object, /, *args: Any, **kwargs: Any) -> None:
            original(fixturedef, *args, **kwargs)
            if pytest_private.is_wide_and_not_pytests(fixturedef):
                self._is_due = True
                if self._item is not None:
                    self.wake()

        return define

    def before_fork(self) -> None:
        if self.wake():  # the checks' own fork hook is too late for this fork
            from ..detectors.processes.detector import Processes
            from .stash import LOADER

            self._config.stash[LOADER].built_in(Processes).before_fork(cpython.get_frame())

    def pytest_report_header(self) -> str:
        return self._settings.header

    # Before any test is deselected, and again once other plugins have added their markers.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        if self._is_due or _is_extended(self._config) or any(markers.marked_among(items)):
            self.wake()
        result = yield
        has_work = any(markers.marked_among(items)) or any(map(pytest_private.widens_a_scope, items))
        if self in _standing_by and (has_work or self._has_started_something() or _has_imported_starters()):
            self.wake()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException:
            self._end_test(item)
            raise
        self._end_test(item)
        return result

    def _end_test(self, item: pytest.Item) -> None:
        if self._has_started_something():
            self.wake()
            from .stash import PHASES

            self._config.stash[PHASES].judge(item)  # the checks' own hook is too late for this teardown
        self._item = None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self.wake():
            interrupts: Any = self._config.pluginmanager.get_plugin("threadguard-interrupts")
            interrupts.pytest_keyboard_interrupt(excinfo)


@functools.cache
def _watch_forks() -> None:
    def before() -> None:
        for standby in _standing_by.copy():
            standby.before_fork()

    os.register_at_fork(before=before)
