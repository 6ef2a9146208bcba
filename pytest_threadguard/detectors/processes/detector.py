"""See child processes being started."""

import functools
import math
import os
import sys
import weakref
from collections.abc import Generator, Sequence
from types import FrameType
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Owner, Record, State
from ...recorder.instrumentation import hide_wrappers, unwrapped
from ...recorder.observing import observed_caller
from ...runtime import cpython
from ...runtime.attributes import instance_dict
from ...runtime.names import call_name, dotted_name
from ...runtime.patching import Function
from ...runtime.real import Real, current_ident
from .family import Family
from .orphans import Launch
from .record import ProcessRecord
from .table import LinuxTable, open_table

_RECORDS_BEFORE_PRUNING = 200


class Processes(BuiltInDetector):
    kind = "process"

    def __init__(self) -> None:
        self._launching: dict[int, ProcessRecord] = {}
        """By thread ident. Launches nest: multiprocessing forks, for example."""
        self._children_before_fork: dict[int, list[int]] = {}
        self._known_pids: dict[int, None] = {}
        self._children_at_last_sweep: list[int] = []
        self._swept_at = -math.inf
        self._is_tagged = False
        self._next_pruning = _RECORDS_BEFORE_PRUNING

    def start_monitoring(self, monitor: Monitor) -> None:
        self._table = open_table()
        self._family = Family(self._table, self.inventory, self.queue.cannot_check)
        monitor.observe(
            f"subprocess:Popen.{cpython.EXECUTE_CHILD}", functools.partial(self._on_launch, _describe_popen)
        )
        monitor.observe(
            "multiprocessing.process:BaseProcess.start", functools.partial(self._on_launch, _describe_process)
        )
        monitor.observe("os:system", self._on_shell_command)
        _listen_to_forks(self)
        self.listen("sweep", self._sweep)
        self.listen("forked", self._continue_in_fork)
        self.listen("snapshot", self._snapshot)
        self.listen("release", lambda: _fork_listeners.discard(self))
        self._sweep(self.ownership.session)

    def _sweep(self, owner: Owner | None = None) -> None:
        now = Real.monotonic()
        children, swept_at, self._swept_at = self._table.cheap_children(), self._swept_at, now
        if children != self._children_at_last_sweep:
            self._children_at_last_sweep = children
            ownership = self.ownership
            for pid in children:
                if pid not in self._known_pids and not self._launching and self._family.is_active_here():
                    if self._family.is_adopted(pid, Real.monotonic() - swept_at):
                        self._known_pids[pid] = None
                        continue
                    self._finish(ProcessRecord(ownership.creation_for(owner or ownership.current), self._family), pid)

    def _continue_in_fork(self) -> None:
        self._family.continue_in_fork()
        self._launching.clear()
        self._children_before_fork.clear()

    def _snapshot(self, alive: dict[str, object]) -> None:
        alive[self.kind] = tuple(
            pid for pid in self._family.descendants(Real.getpid()) if not self._family.is_support(pid)
        )

    def _begin(self, frame: FrameType, handle: object = None) -> ProcessRecord | None:
        if current_ident() in self._launching or not self.patcher.is_active or not self._family.is_active_here():
            return None
        return ProcessRecord(self.ownership.worker_creation(frame, handle), self._family)

    def _tag(self, record: ProcessRecord, handle: object = None, environment: Any = None) -> None:
        self._launching[current_ident()] = record
        policy = record.creation.owner.lifetime.policy
        # Under a run's level of off, a block in the test may still ask.
        if (policy.marker_level or policy.kind_levels.get(self.kind)) is Severity.OFF:
            return
        if self._family.tags is not None:
            self._is_tagged, record.tag = True, self._family.tags.next()
            self._family.tags.put(record.tag)
        elif not isinstance(self._table, LinuxTable):
            record.tag = Launch(record.creation.owner, handle, environment)

    def _end(self, record: ProcessRecord, pid: object) -> None:
        if not self._family.is_active_here():
            return
        try:
            if type(pid) is int:
                self._finish(record, pid)
        finally:
            self._launching.pop(current_ident(), None)
            if self._is_tagged and self._family.tags is not None and not self._launching:
                self._is_tagged = False
                self._family.tags.remove()

    def _finish(self, record: ProcessRecord, pid: int) -> None:
        info = self._table.info(pid)
        record.pid, record.started = pid, info.started if info else None
        if isinstance(record.tag, Launch):
            self._family.follow(record.tag, pid)
        elif info and self._family.tags is not None and record.tag is not None:
            self._family.tags.put(record.tag, pid)  # a fork server's child did not inherit it from us
        self._known_pids[pid] = None
        if len(self._known_pids) > 2 * len(self._children_at_last_sweep) + 1000:
            self._known_pids = {known: None for known in list(self._known_pids) if self._table.info(known)}
        self._keep(record)

    def _keep(self, record: ProcessRecord) -> None:
        self.inventory.add(record)
        if record.home is not None and len(record.home) > self._next_pruning:
            self._forget_ended(list(record.home.copy()))
            self._next_pruning = 2 * len(record.home) + _RECORDS_BEFORE_PRUNING

    def _forget_ended(self, records: list[Record]) -> None:
        """Memory must not grow with the children that one test has finished with."""
        self.inventory.new_look()
        for record in records:
            if isinstance(record, ProcessRecord) and record.state() is State.GONE:
                record.forget()

    def _on_launch(
        self, describe: Function, handle: Any, /, *args: object, **kwargs: object
    ) -> Generator[None, object]:
        caller = observed_caller()
        hide_wrappers(self.stacks, caller, *_launchers(handle))
        if record := self._begin(caller, handle):
            pid = None
            try:
                self._tag(record, handle, cpython.given_environment(args))
                record.handle = weakref.ref(handle)
                describe(record, handle, args)
                yield
                pid = handle.pid
            finally:
                self._end(record, pid)

    def _on_shell_command(self, command: object = None, *args: object, **kwargs: object) -> Generator[None, object]:
        """os.system waits for its shell and never tells its id, so only what that leaves behind can be found."""
        if isinstance(command, str | bytes) and (record := self._begin(observed_caller())):
            try:
                record.given_command, record.is_command_line = [os.fsdecode(command)], True
                self._tag(record)
                yield
                if isinstance(record.tag, Launch):
                    self._family.follow(record.tag, None)
                self._keep(record)
            finally:
                self._end(record, None)

    def before_fork(self, frame: FrameType) -> None:
        with self.guard:
            if self.ownership.test is None and self.ownership.running() is None:
                self.inventory.notify("forking")
            if record := self._begin(frame):
                record.given_target = "os.fork"
                self._tag(record)
                self._children_before_fork[current_ident()] = self._table.children()

    def after_fork(self) -> None:
        ident = current_ident()
        if (before := self._children_before_fork.pop(ident, None)) is not None:
            with self.guard:
                self._end(self._launching[ident], max(set(self._table.children()) - set(before), default=None))


def _launchers(handle: object) -> list[object]:
    """What stands in the place of the functions that instrumentation wraps."""
    standard = next(cls for cls in reversed(type(handle).__mro__) if cls.__name__ in ("Popen", "BaseProcess"))
    module = instance_dict(sys.modules.get(standard.__module__))
    return [*map(vars(standard).get, ("__init__", "start")), *map(module.get, ("Popen", "run", "call", "check_output"))]


def _describe_popen(record: ProcessRecord, popen: Any, call: Sequence[object]) -> None:
    arguments = popen.args
    record.is_command_line = cpython.uses_shell(call) or (sys.platform == "win32" and isinstance(arguments, str))
    # Anything but a list or tuple may be an iterator, which is Popen's to consume.
    listed = arguments if isinstance(arguments, list | tuple) else [arguments]
    record.given_command = [os.fsdecode(each) for each in listed if isinstance(each, str | bytes | os.PathLike)]


def _describe_process(record: ProcessRecord, process: Any, call: Sequence[object]) -> None:
    function, arguments = cpython.target_and_arguments(process)
    record.given_name = str(process.name)
    record.given_target = (
        call_name(unwrapped(function, record.creation.stack), arguments)
        if callable(function)
        else dotted_name(type(process).run)
    )
    # At exit a daemon is terminated, and a manager is asked to shut down.
    record.is_joined_at_exit = not process.daemon and not record.given_target.endswith(cpython.MANAGER_SERVER)
    record.is_terminated_at_exit = process.daemon


# os.fork cannot be wrapped without moving its warnings, and these hooks cannot be removed,
# so one pair serves every run in the process and does nothing once they have ended.
_fork_listeners: "weakref.WeakSet[Processes]" = weakref.WeakSet()


def _listen_to_forks(processes: Processes) -> None:
    _register_fork_hooks()
    _fork_listeners.add(processes)


@functools.cache
def _register_fork_hooks() -> None:
    def before() -> None:
        for listener in list(_fork_listeners):
            listener.before_fork(cpython.get_frame())

    def after() -> None:
        for listener in list(_fork_listeners):
            listener.after_fork()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after)
