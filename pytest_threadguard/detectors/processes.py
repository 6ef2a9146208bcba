"""See child processes being started."""

import functools
import os
import re
import weakref
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from ..core import cpython
from ..core.names import call_name, dotted_name
from ..core.patching import Function
from ..core.real import Real, current_ident
from ..core.tracking import Tracker
from .launch import Launch
from .process_table import Tags, open_table, open_tags

_SUPPORT_COMMAND = r"from [\w.]*\b(?P<role>resource_tracker|forkserver) import main"


class Processes(Tracker):
    kind = "process"

    def __init__(self) -> None:
        self._launching: dict[int, Launch] = {}
        """By thread ident. Launches nest: multiprocessing forks, for example."""
        self._children_before_fork: dict[int, list[int]] = {}
        self._known_pids: dict[int, None] = {}
        self._children_at_last_sweep: list[int] = []
        self._scan: tuple[int, dict[int, list[int]]] = (-1, {})
        self._newest_tag_at_scan = 0

    def install(self) -> None:
        self._shield = self.engine.shield(self.kind)
        self._pid = Real.getpid()
        self.table = open_table()
        self.engine.when_imported(self.kind, "subprocess", self._patch_subprocess)
        self.engine.when_imported(self.kind, "multiprocessing.process", self._patch_multiprocessing)
        _listen_to_forks(self)

    @functools.cached_property
    def _tags(self) -> Tags | None:
        return open_tags(self.table)

    def release(self) -> None:
        _fork_listeners.discard(self)

    def is_active_here(self) -> bool:
        """False in a forked child, whose launches keep the tag of the fork."""
        return Real.getpid() == self._pid

    def sweep(self) -> None:
        children = self.table.cheap_children()
        if children != self._children_at_last_sweep:
            self._children_at_last_sweep = children
            ownership = self.engine.ownership
            for pid in children:
                if pid not in self._known_pids and not self._launching and self.is_active_here():
                    self._finish(Launch(ownership.birth_for(ownership.foreground[-1]), self), pid)

    def alive(self) -> Sequence[object]:
        return [pid for pid in self.table.descendants(Real.getpid()) if not self.is_support(pid)]

    def carrying(self, tag: int | None) -> list[int]:
        """The running processes that descend from a launch. One scan serves a whole look."""
        if tag is None or self._tags is None:
            return []
        if self._scan[0] != self.engine.looks or tag > self._newest_tag_at_scan:
            self._newest_tag_at_scan = self._tags.next()
            self._scan = (self.engine.looks, self._tags.scan())
        running = (pid for pid in self._scan[1].get(tag, ()) if (info := self.table.info(pid)) and not info.is_zombie)
        return [pid for pid in running if pid != self._pid and not self.is_support(pid)]

    def is_support(self, pid: int) -> bool:
        """multiprocessing's resource tracker and fork server, which live until exit by design."""
        match = re.search(_SUPPORT_COMMAND, " ".join(self.table.command(pid)))
        if match is None or match["role"] == "resource_tracker":
            return match is not None
        info = self.table.info(pid)  # the server's children share its command line
        return info is not None and info.parent == self._pid

    def _begin(self, frame: FrameType, handle: object = None) -> Launch | None:
        ident = current_ident()
        if ident in self._launching or not self.engine.started or not self.is_active_here():
            return None
        launch = Launch(self.engine.ownership.worker_birth(frame, handle), self)
        self._launching[ident] = launch
        if self._tags is not None:
            launch.tag = self._tags.next()
            self._tags.put(launch.tag)
        return launch

    def _end(self, launch: Launch, pid: object) -> None:
        if not self.is_active_here():
            return
        try:
            if type(pid) is int:
                self._finish(launch, pid)
        finally:
            self._launching.pop(current_ident(), None)
            if self._tags is not None and not self._launching:
                self._tags.remove()

    def _finish(self, launch: Launch, pid: int) -> None:
        info = self.table.info(pid)
        launch.pid, launch.started = pid, info.started if info else None
        if info and self._tags is not None and launch.tag is not None:
            self._tags.put(launch.tag, pid)  # a fork server's child did not inherit it from us
        self._known_pids[pid] = None
        if len(self._known_pids) > 2 * len(self._children_at_last_sweep) + 1000:
            self._known_pids = {known: None for known in list(self._known_pids) if self.table.info(known)}
        self.engine.track(launch)

    def _patch_subprocess(self, subprocess: ModuleType) -> None:
        watch = functools.partial(self._watch_launch, _describe_popen)
        self.engine.patcher.wrap(subprocess.Popen, cpython.EXECUTE_CHILD, watch)

    def _patch_multiprocessing(self, process: ModuleType) -> None:
        self.engine.patcher.wrap(process.BaseProcess, "start", functools.partial(self._watch_launch, _describe_process))

    def _watch_launch(self, describe: Function, original: Function) -> Function:
        def launch_child(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            launch = pid = None
            with self._shield:
                if launch := self._begin(cpython.get_frame(1), handle):
                    launch.handle = weakref.ref(handle)
                    describe(launch, handle)
            try:
                result = original(handle, *args, **kwargs)
                with self._shield:
                    pid = handle.pid
                return result
            finally:
                if launch is not None:
                    with self._shield:
                        self._end(launch, pid)

        return launch_child

    def before_fork(self, frame: FrameType) -> None:
        with self._shield:
            if launch := self._begin(frame):
                launch.given_target = "os.fork"
                self._children_before_fork[current_ident()] = self.table.children()

    def after_fork(self) -> None:
        ident = current_ident()
        if (before := self._children_before_fork.pop(ident, None)) is not None:
            with self._shield:
                self._end(self._launching[ident], max(set(self.table.children()) - set(before), default=None))


def _describe_popen(launch: Launch, popen: Any) -> None:
    arguments = popen.args
    # Anything but a list or tuple may be an iterator, which is Popen's to consume.
    listed = arguments if isinstance(arguments, list | tuple) else [arguments]
    launch.given_command = [os.fsdecode(each) for each in listed if isinstance(each, str | bytes | os.PathLike)]


def _describe_process(launch: Launch, process: Any) -> None:
    function, arguments = cpython.target_and_arguments(process)
    launch.given_name = str(process.name)
    launch.given_target = call_name(function, arguments) if callable(function) else dotted_name(type(process).run)
    # At exit a daemon is terminated, and a manager is asked to shut down.
    launch.is_joined_at_exit = not process.daemon and not launch.given_target.endswith(cpython.MANAGER_SERVER)
    launch.is_terminated_at_exit = process.daemon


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
