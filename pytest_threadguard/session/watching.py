"""Start the recorder's watchers, each once the user has imported what it watches. Until then nothing is patched."""

from __future__ import annotations

import functools
import os
from traceback import walk_tb
from typing import Any

import pytest

from ..model.environment import VARIABLES
from ..model.kinds import BUILT_IN, POOL_MODULES
from ..recorder.alarms import AlarmWatcher
from ..recorder.failures.coroutines import CoroutineWatcher
from ..recorder.failures.threads import ThreadFailureWatcher
from ..recorder.moments import what_runs
from ..recorder.observing import Observer, observed_caller
from ..recorder.processes import ProcessWatcher
from ..recorder.recorder import Recorder
from ..recorder.threads import ThreadWatcher
from ..runtime import cpython, own_modules, pytest_private
from ..runtime.known_code import MOCK_MODULES
from ..runtime.patching import Function
from ..runtime.real import Real

_ONCE_IMPORTED = {
    "recorder.aio.callbacks:CallbackWatcher": ("asyncio",),
    "recorder.aio.loop_changes:LoopChangeWatcher": ("asyncio",),
    "recorder.patches:PatchWatcher": tuple(MOCK_MODULES),
    "recorder.failures.loops:LoopFailureWatcher": ("asyncio",),
    "recorder.failures.jobs:JobFailureWatcher": POOL_MODULES,
    "recorder.failures.done_callbacks:DoneCallbackWatcher": ("concurrent.futures",),
    "session.doctests:DoctestWatcher": ("doctest",),
}
_CURRENT_TEST = "PYTEST_CURRENT_TEST" if os.name == "nt" else b"PYTEST_CURRENT_TEST"
"""pytest sets this for every phase, and it is no secret."""


def start_watching(recorder: Recorder) -> None:
    if recorder.is_watching:
        return
    recorder.is_watching = True
    recorder.collector.start_watching()
    # This comes before any leak, since `Timer(5, os._exit, [0])` keeps what it was given.
    recorder.exit_patcher.wrap(os, "_exit", functools.partial(_watch_exit, recorder))
    VARIABLES.update(os.environ.items())
    recorder.patcher.wrap(os, "putenv", _watch_environment)
    for cls in ThreadWatcher, ProcessWatcher, ThreadFailureWatcher, CoroutineWatcher, AlarmWatcher:
        recorder.watcher(cls)
    # A hook would be called for every phase of every test. This is called only for one that raises.
    observer = Observer(recorder.patcher, recorder.guard("the explanation of failures"))
    observer.observe_attribute(pytest.ExceptionInfo, "from_exc_info", functools.partial(_on_error, recorder))
    observer = Observer(recorder.patcher, recorder.guard("the start of a watcher"))
    for watcher, modules in _ONCE_IMPORTED.items():
        for module in modules:
            observer.when_imported(module, functools.partial(_start, recorder, watcher))
    for module in {module for kind in BUILT_IN if kind.needs_judge for module in kind.once_imported}:
        observer.when_imported(module, lambda imported: recorder.load_judge())


def _start(recorder: Recorder, watcher: str, imported: object) -> None:
    module, _, name = watcher.partition(":")
    recorder.watcher(getattr(own_modules.load(f"{own_modules.PACKAGE}.{module}"), name))


def _on_error(recorder: Recorder, cls: type, /, exc_info: Any, *args: object, **kwargs: object) -> None:
    test = recorder.test
    item: Any = test and test.body
    if test is None or item is None or not pytest_private.is_making_a_report(observed_caller()):
        return
    lines = {frame.f_code: line for frame, line in walk_tb(exc_info[2]) if line}
    test.lifetime.cut_short_at = {**test.lifetime.cut_short_at, **lines}
    if not issubclass(exc_info[0], pytest.skip.Exception | pytest.xfail.Exception):
        moment = what_runs(recorder)
        from .failures import Failures  # Only now, since other threads run during an import.

        Failures.expect(item.config, recorder, exc_info[1], moment)


def _watch_exit(recorder: Recorder, original: Function) -> Function:
    pid = Real.getpid()

    def _exit(status: int) -> None:
        try:
            if isinstance(status, int) and Real.getpid() == pid and recorder.running() is not None:
                status = recorder.load_judge().leaked_exit.before_exit(status, cpython.get_frame(1))
        finally:  # Whatever happens, the process must end as it was asked to.
            original(status)

    return _exit


def _watch_environment(original: Function) -> Function:
    def putenv(name: Any, value: Any, /) -> None:
        __tracebackhide__ = True
        original(name, value)
        if name != _CURRENT_TEST:
            VARIABLES.add((name, value))

    return putenv
