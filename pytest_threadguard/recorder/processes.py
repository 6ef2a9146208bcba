"""See child processes being started, and mark them so that their orphans can be traced."""

from __future__ import annotations

import functools
import math
import os
import subprocess
import sys
import weakref
from collections.abc import Generator, Mapping, Sequence
from types import FrameType
from typing import Any

from ..model.severity import Severity
from ..runtime import cpython, forks
from ..runtime.attributes import instance_dict
from ..runtime.names import call_name, dotted_name
from ..runtime.patching import Function
from ..runtime.process_table import LinuxTable, Tags, open_table, open_tags
from ..runtime.real import Real, current_ident
from .instrumentation import hide_wrappers, unwrapped
from .notes import StartNote
from .observing import observed_caller
from .owners import Owner
from .recorder import Watcher

CURRENT_TEST = "PYTEST_CURRENT_TEST"
_VARIABLES = (CURRENT_TEST, "PYTEST_XDIST_WORKER", "PYTEST_XDIST_TESTRUNUID")
_POPEN = subprocess.Popen
_CLOCK_SLACK = 1.0
"""The process table may count from a boot time in whole seconds, and so lag behind the wall clock."""
_CLOCK_TICKS = 0.05
_SPARE_PIDS = 1000
"""The ids of children that have ended are dropped once there may be this many."""


class Launch:
    """This is what a child inherits anyway, where it cannot be given a mark."""

    pid = 0
    is_wide = False

    def __init__(self, handle: object, environment: Mapping[Any, Any] | None) -> None:
        self.variables = variables_of(Real.environ if environment is None else environment)
        self.reserves_pid = issubclass(type(handle), _POPEN)
        """On Windows it does, until the handle is collected."""
        self.orphans: set[tuple[int, float]] = set()
        self.started = Real.wall_time()
        """This is on the process table's clock, like `released`. The table's own figure replaces it, if it has one."""
        self._began = Real.monotonic()
        self._released: list[float] = []
        released = self._released
        self._handle = None if handle is None else weakref.ref(handle, lambda _: released.append(Real.monotonic()))

    @property
    def released(self) -> float:
        """When the user's code let go of its Popen or Process."""
        return self.started + min(self._released, default=math.inf) - self._began


def variables_of(environment: Mapping[Any, Any]) -> dict[str, object]:
    return {name: environment[name] for name in _VARIABLES if name in environment}


class ProcessNote(StartNote):
    """Only a scan of all processes shows whether it has left an orphan, so the judge reads every one of these."""

    kind = "process"
    may_be_held = True
    pid: int | None = None
    started: float | None = None
    tag: int | Launch | None = None
    command: Sequence[str] = ()
    is_command_line = False
    """Its first word is a whole line for a shell, or a title, rather than the path of a program."""
    is_joined_at_exit = is_terminated_at_exit = False


class ProcessWatcher(Watcher):
    kind = "process"

    def start(self) -> None:
        self.table = open_table()
        self._pid = Real.getpid()
        self._launching: dict[int, ProcessNote] = {}
        """It goes by thread. Launches nest: multiprocessing forks, for example."""
        self._children_before_fork: dict[int, list[int]] = {}
        self._known_pids: dict[int, None] = {}
        self._children_at_last_sweep: list[int] = []
        self._swept_at = -math.inf
        self._is_tagged = False
        observe = self.observer.observe
        observe(f"subprocess:Popen.{cpython.EXECUTE_CHILD}", functools.partial(self._on_launch, _describe_popen))
        observe("multiprocessing.process:BaseProcess.start", functools.partial(self._on_launch, _describe_process))
        observe("os:system", self._on_shell_command)
        forks.add(listener := forks.ForkListener(self._before_fork, self._after_fork))
        self.listen("release", lambda: forks.remove(listener))
        self.listen("sweep", self._sweep)
        self.listen("forked", self._continue_in_fork)
        self._sweep(self.recorder.session)

    @functools.cached_property
    def tags(self) -> Tags | None:
        return open_tags(self.table)

    def is_active_here(self) -> bool:
        """It is not in a forked child, whose launches keep the tag of the fork."""
        return Real.getpid() == self._pid

    def _sweep(self, owner: Owner | None = None) -> None:
        now = Real.monotonic()
        children, swept_at, self._swept_at = self.table.cheap_children(), self._swept_at, now
        if children != self._children_at_last_sweep:
            self._children_at_last_sweep = children
            for pid in children:
                if pid in self._known_pids or self._launching or not self.is_active_here():
                    continue
                if self._is_adopted(pid, Real.monotonic() - swept_at):
                    self._known_pids[pid] = None
                else:
                    self._finish(self.recorder.fill_unseen(ProcessNote(), owner), pid)

    def _is_adopted(self, pid: int, seconds: float) -> bool:
        """Tell whether a new child is an orphan that the kernel gave us, as it does to process 1 or a subreaper.

        It then carries the tag of a launch, or is older than the `seconds` since we last listed our children.
        """
        return (self.tags is not None and self.tags.is_on(pid)) or self.table.age(pid) > seconds + _CLOCK_TICKS

    def _continue_in_fork(self) -> None:
        self._pid = Real.getpid()
        self._launching.clear()
        self._children_before_fork.clear()

    def _begin(self, frame: FrameType, handle: object = None) -> ProcessNote | None:
        if current_ident() in self._launching or not self.patcher.is_active or not self.is_active_here():
            return None
        return self.recorder.fill_for_worker(ProcessNote(), frame, handle)

    def _tag(self, note: ProcessNote, handle: object = None, environment: Any = None) -> None:
        self._launching[current_ident()] = note
        policy = self.recorder.foreground[-1].lifetime.policy
        # Under a run's level of off, a block in the test may still ask.
        if (policy.marker_level or policy.kind_levels.get(self.kind)) is Severity.OFF:
            return
        if self.tags is not None:
            self._is_tagged, note.tag = True, self.tags.next()
            self.tags.put(note.tag)
        elif not isinstance(self.table, LinuxTable):
            note.tag = Launch(handle, environment)

    def _end(self, note: ProcessNote, pid: object) -> None:
        if not self.is_active_here():
            return
        try:
            if type(pid) is int:
                self._finish(note, pid)
        finally:
            self._launching.pop(current_ident(), None)
            if self._is_tagged and self.tags is not None and not self._launching:
                self._is_tagged = False
                self.tags.remove()

    def _finish(self, note: ProcessNote, pid: int) -> None:
        info = self.table.info(pid)
        note.pid, note.started = pid, info.started if info else None
        if isinstance(note.tag, Launch):
            note.tag.pid, note.tag.started = pid, self.table.started(pid) or note.tag.started
        elif info and self.tags is not None and note.tag is not None:
            self.tags.put(note.tag, pid)  # A fork server's child did not inherit it from us.
        self._known_pids[pid] = None
        if len(self._known_pids) > 2 * len(self._children_at_last_sweep) + _SPARE_PIDS:
            self._known_pids = {known: None for known in list(self._known_pids) if self.table.info(known)}
        self.recorder.keep(note)

    def _on_launch(
        self, describe: Function, handle: Any, /, *args: object, **kwargs: object
    ) -> Generator[None, object]:
        caller = observed_caller()
        hide_wrappers(self.code, caller, *_launchers(handle))
        if note := self._begin(caller, handle):
            pid = None
            try:
                self._tag(note, handle, cpython.given_environment(args))
                note.ref = weakref.ref(handle)  # type: ignore[method-assign]
                describe(note, handle, args)
                yield
                pid = handle.pid
            finally:
                self._end(note, pid)

    def _on_shell_command(self, command: object = None, *args: object, **kwargs: object) -> Generator[None, object]:
        """os.system waits for its shell and never tells its id, so only what that leaves behind can be found."""
        if isinstance(command, str | bytes) and (note := self._begin(observed_caller())):
            try:
                note.command, note.is_command_line = [os.fsdecode(command)], True
                self._tag(note)
                if isinstance(note.tag, Launch):
                    note.tag.started -= _CLOCK_SLACK
                yield
                self.recorder.keep(note)
            finally:
                self._end(note, None)

    def _before_fork(self) -> None:
        """os.fork cannot be wrapped without moving its warnings."""
        with self.guard:
            if self.recorder.test is None and self.recorder.running() is None:
                self.recorder.load_judge()  # The child may be about to run a test, and to send its findings.
                self.recorder.boundaries.notify("forking")
            if note := self._begin(cpython.get_frame()):
                note.target = "os.fork"
                self._tag(note)
                self._children_before_fork[current_ident()] = self.table.children()

    def _after_fork(self) -> None:
        ident = current_ident()
        if (before := self._children_before_fork.pop(ident, None)) is not None:
            with self.guard:
                self._end(self._launching[ident], max(set(self.table.children()) - set(before), default=None))


def _launchers(handle: object) -> list[object]:
    """What stands in the place of the functions that instrumentation wraps."""
    standard = next(cls for cls in reversed(type(handle).__mro__) if cls.__name__ in ("Popen", "BaseProcess"))
    module = instance_dict(sys.modules.get(standard.__module__))
    return [*map(vars(standard).get, ("__init__", "start")), *map(module.get, ("Popen", "run", "call", "check_output"))]


def _describe_popen(note: ProcessNote, popen: Any, call: Sequence[object]) -> None:
    arguments = popen.args
    note.is_command_line = cpython.uses_shell(call) or (sys.platform == "win32" and isinstance(arguments, str))
    # Anything but a list or tuple may be an iterator, which is Popen's to consume.
    listed = arguments if isinstance(arguments, list | tuple) else [arguments]
    note.command = [os.fsdecode(each) for each in listed if isinstance(each, str | bytes | os.PathLike)]


def _describe_process(note: ProcessNote, process: Any, call: Sequence[object]) -> None:
    function, arguments = cpython.target_and_arguments(process)
    note.name = str(process.name)
    note.target = (
        call_name(unwrapped(function, note.stack), arguments) if callable(function) else dotted_name(type(process).run)
    )
    # At exit a daemon is terminated, and a manager is asked to shut down.
    note.is_joined_at_exit = not process.daemon and not note.target.endswith(cpython.MANAGER_SERVER)
    note.is_terminated_at_exit = process.daemon
