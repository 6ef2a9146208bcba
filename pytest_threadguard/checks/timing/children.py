"""Stop, continue and end the processes that the tests have started."""

import contextlib
import os
import signal
from collections.abc import Iterator

from ...introspection.commands import program_of
from ...runtime.process_table import PsutilTable
from ...runtime.real import Real, has_children

CAN_STOP = hasattr(signal, "SIGSTOP")


class Children:
    _kill, _reap = os.kill, os.waitpid
    """As class attributes they are out of reach of the user's mocks."""

    def __init__(self, table: PsutilTable) -> None:
        self._table = table
        self._stopped: dict[int, None] = {}
        self._foreign: set[int] = set()
        self._foreign.update(self.running())
        """These belong to whatever started pytest."""

    def running(self) -> Iterator[int]:
        """Yield our descendants. The nearest come first, since the scan for the others takes a while."""
        if not CAN_STOP or (Real.waitid is not None and not has_children()):
            return
        nearest = [pid for pid in self._table.cheap_children() if pid not in self._foreign]
        yield from nearest
        parents, family = self._table.parents(), [Real.getpid()]
        for ancestor in family:
            family += [pid for pid, parent in parents.items() if parent == ancestor and pid not in self._foreign]
        yield from (pid for pid in family[1:] if pid not in nearest)

    def name_of(self, pid: int) -> str:
        program = program_of(self._table.command(pid), False)
        return f"child process '{program}'" if program else "a child process"

    def stop(self, pid: int, is_new: bool) -> bool:
        """One that the test has stopped itself is left alone, since we would continue it."""
        if not CAN_STOP or (not is_new and self._table.is_stopped(pid)):
            return False
        self._stopped[pid] = None
        return self._signal(pid, signal.SIGSTOP)

    def resume(self, pid: int) -> None:
        if pid in self._stopped:
            self._signal(pid, signal.SIGCONT)
            self._stopped.pop(pid, None)

    def resume_all(self) -> None:
        for pid in self._stopped.copy():
            self.resume(pid)

    def kill(self, pid: int) -> None:
        self._signal(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def reap(self, pid: int) -> None:
        """Call this only for a child that has ended."""
        with contextlib.suppress(OSError):
            Children._reap(pid, getattr(os, "WNOHANG", 0))

    def _signal(self, pid: int, number: int) -> bool:
        try:
            Children._kill(pid, number)
        except OSError:
            return False
        return True
