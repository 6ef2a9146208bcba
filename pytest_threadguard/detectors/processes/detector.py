"""When a child process, or what descends from it, counts as leaked, and what we say of it."""

import os
from collections.abc import Sequence

from ...introspection.commands import file_name, program_of, shown_command
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.findings import Note
from ...ownership.records import Creation, Description, NotedRecord, Record, State
from ...recorder.processes import Launch, ProcessNote, ProcessWatcher
from ...runtime.process_table import ProcessInfo
from ...runtime.real import Real, exists
from .family import Family, is_helper

_PROCESSES_SHOWN = 5
_LONGEST_NAME = 80
_WHOLE_FAMILY = (
    "its whole process tree while it runs (taskkill /T /F /PID)"
    if os.name == "nt"
    else "its whole process group (start_new_session=True, then os.killpg)"
)


class ProcessRecord(NotedRecord[ProcessNote]):
    """One start of a child. It is a leak while the child, or anything that descends from it, runs."""

    may_have_holder = True

    def __init__(self, note: ProcessNote, creation: Creation, family: Family) -> None:
        self.note, self.creation, self.home = note, creation, None
        self.kind, self.pid = note.kind, note.pid
        self._family = family
        self._table = family.table

    @property
    def name(self) -> str:  # type: ignore[override]
        if self.note.name:
            return self.note.name
        name = shown_command(self._named_command(), self.note.is_command_line).text
        return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."

    def other_names(self) -> Sequence[str]:
        """A rule may name the arguments that we do not show."""
        return [] if self.note.name else [" ".join(self._named_command())]

    def _named_command(self) -> list[str]:
        program, *arguments = self._command() or [self.note.target or "process"]
        return [program if self.note.is_command_line and " " in program else file_name(program), *arguments]

    @property
    def target(self) -> str:  # type: ignore[override]
        return self.note.target or program_of(self._command(), self.note.is_command_line)

    def _command(self) -> Sequence[str]:
        if not self.note.command and self.pid is not None:
            self.note.command = self._table.command(self.pid)
            self.note.is_command_line = not any(map(exists, self.note.command[:1]))
        return self.note.command

    def _child(self) -> ProcessInfo | None:
        info = None if self.pid is None else self._table.info(self.pid)
        if info is None or not (info.is_zombie or info.started == self.note.started):
            self.pid = None  # so that a later process with its id is not taken for it
            return None
        return info

    def _is_running(self) -> bool:
        child = self._child()
        if child is None or child.is_zombie or self.pid is None:
            return False
        return not is_helper(self._table, self.pid)

    def _survivors(self) -> list[int]:
        """Return its descendants, orphaned or not."""
        return [pid for pid in self._family.carrying(self.note.tag) if pid != self.pid]

    def _is_unreaped(self) -> bool:
        child = self._child()
        return child is not None and child.is_zombie and child.parent == Real.getpid()

    def state(self) -> State:
        if not self._family.is_active_here():
            return State.GONE
        if self._is_running() or self._survivors():
            return State.RUNNING
        return State.STUCK if self._is_unreaped() else State.GONE

    def is_over(self) -> bool:
        return self.state() is State.GONE

    def is_harmless(self) -> bool:
        return self._is_unreaped() and not self._survivors()

    def blocks_exit(self) -> bool:
        if self.note.is_joined_at_exit:
            return self._is_running()
        # A daemon is joined after the signal. The session's own are trusted to heed it.
        may_linger = self.note.is_terminated_at_exit and self.creation.owner.type != "session" and self._is_running()
        return may_linger and self.pid is not None and self._table.handles_sigterm(self.pid)

    def describe(self, parts: Sequence[Record]) -> Description:
        own = [self.pid] if self.pid is not None and self._is_running() else []
        others = [*(self._family.descendants(own[0]) if own else ()), *self._survivors()]
        commands = {pid: shown_command(self._table.command(pid)) for pid in (*own, *others)}
        lines = [f"pid {pid}: {command.text}" for pid, command in commands.items()]
        if len(lines) > _PROCESSES_SHOWN:
            lines[_PROCESSES_SHOWN:] = [f"and {len(lines) - _PROCESSES_SHOWN} more"]
        given = shown_command(self._command(), self.note.is_command_line)
        secrets = [secret for each in (given, *commands.values()) for secret in each.secrets]
        problem, fix = "", "terminate it and wait for it, in the test or in a fixture's teardown"
        if own:
            label = "running"
        elif others:
            label, problem = "orphaned", "has ended, but what it started outlived"
            fix = f"end {_WHOLE_FAMILY}, or have it end its children"
        elif self._is_unreaped():
            label, problem, lines = "exited", "exited, and was never waited for by", [f"pid {self.pid}"]
            fix = "wait for it or join it"
        else:
            label, lines = "ended", ["just after the grace period"]
        return Description(notes=[Note(label, tuple(lines))], problem=problem, fix=fix, secrets=secrets)


class Processes(BuiltInDetector):
    kind = "process"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._family = Family(self.recorder.watcher(ProcessWatcher), self.inventory, self.queue.cannot_check)
        self.inventory.reads(ProcessNote, self._new_record)
        self.listen("snapshot", self._snapshot)

    def _new_record(self, note: ProcessNote, creation: Creation) -> ProcessRecord:
        if isinstance(note.tag, Launch):
            note.tag.is_wide = creation.owner.lifetime.test is None
            self._family.follow(note.tag)
        return ProcessRecord(note, creation, self._family)

    def _snapshot(self, alive: dict[str, object]) -> None:
        descendants = self._family.descendants(Real.getpid())
        alive[self.kind] = tuple(pid for pid in descendants if not is_helper(self._family.table, pid))
