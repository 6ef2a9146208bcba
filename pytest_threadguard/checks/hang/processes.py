"""Find which process a wait for a child, or for the end of a pipe, depends on. Pipes are traced only on Linux."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from ...introspection.commands import shown_command
from ...recorder.code_info import CodeInfo
from ...run import Run
from ...runtime import kernel_waits
from ...runtime.process_table import LinuxTable, all_pids, open_table
from ...runtime.real import Real, read_file
from .actors import Actor
from .fork_notes import ForkNotes
from .source import locks_named_at

_LONGEST_COMMAND = 120


class ProcessActors:
    def __init__(self, run: Run, fork_notes: ForkNotes) -> None:
        self._inventory, self._ownership, self._fork_notes = run.inventory, run.ownership, fork_notes
        self._table = open_table()

    def is_running(self, pid: int) -> bool:
        info = self._table.info(pid)
        return info is not None and not info.is_zombie

    def actor(self, pid: int) -> Actor:
        command = self._table.command(pid) or ["?"]
        name, secrets = shown_command([os.path.basename(command[0]), *command[1:]])
        records = (record for record in self._inventory.records() if getattr(record, "pid", None) == pid)
        creation = next((record.creation for record in records), None)
        return Actor("process", name[:_LONGEST_COMMAND], subject=pid, creation=creation, secrets=secrets)

    def holder_at_fork(self, child: Actor) -> tuple[Actor, CodeInfo, int] | None:
        """Return a thread that held a lock when this child was forked, with the code and line that took it."""
        pid = child.subject
        if child.creation is None or self._table.command(pid) != self._table.command(Real.getpid()):
            return None
        if any(kernel_waits.is_at_work(pid, thread) for thread in kernel_waits.threads_of(pid)):
            return None
        for name, note, stack in self._fork_notes.threads_beside(child.creation.serial):
            for info, offset in stack:
                for item in () if info.hidden or info.standard else locks_named_at(info.code, offset):
                    return Actor("thread", name, creation=note and self._ownership.decide(note)), info, item.lineno
        return None

    def writers(self, descriptors: Iterable[int]) -> list[int]:
        """Return the processes that keep these pipes open for writing, this one included."""
        if not isinstance(self._table, LinuxTable):
            return []
        pipes = {name for each in descriptors if (name := _file_of("self", each)).startswith("pipe:")}
        found = []
        for pid in all_pids() if pipes else ():
            with contextlib.suppress(OSError):
                ends = (each for each in Real.listdir(f"/proc/{pid}/fd") if _file_of(pid, each) in pipes)
                found += [pid] if any(_is_for_writing(pid, each) for each in ends) else []
        return found


def descriptor_of(file: Any) -> int | None:
    """Return the descriptor for a number or for an open file of the standard library's, and otherwise None."""
    if type(file) is int:
        return file
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return file.fileno() if type(file).__module__ in ("_io", "multiprocessing.connection") else None
    return None


def is_full(descriptor: int) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl
    import mmap
    import termios

    with contextlib.suppress(OSError):
        unread = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
        return unread > fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) - mmap.PAGESIZE
    return False


def _file_of(pid: int | str, descriptor: int | str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def _is_for_writing(pid: int, descriptor: str) -> bool:
    flags = (read_file(f"/proc/{pid}/fdinfo/{descriptor}") or b"").partition(b"flags:")[2].split()
    return bool(flags and int(flags[0], 8) & os.O_WRONLY)
