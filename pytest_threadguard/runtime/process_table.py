"""Read-only questions about processes. Nothing here waits for a child or signals one."""

import contextlib
import functools
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import cpython, own_modules
from .real import Real, has_children, read_file, reraise_alarm


class ProcessInfo(NamedTuple):
    parent: int
    started: float
    """Tells a process from a later one with the same id."""
    is_zombie: bool


@functools.cache
def _psutil() -> tuple[Any, Callable[[], list[int]]]:
    """A copy of the class behind psutil.Process, and the list of ids.

    The public names call each other, so a test's mock of one would see our calls. They also keep a cache.
    """
    import psutil

    system = vars(psutil)["_psplatform"]
    slots = {*system.Process.__slots__, "__slots__"}
    copy = type("Process", (), {name: each for name, each in vars(system.Process).items() if name not in slots})
    return copy, system.pids


class PsutilTable:
    """Works everywhere. The first is made before any test can have mocked psutil, or the platform that it loads for."""

    keeps_dead_parents = os.name == "nt"
    """An orphan still has its parent's id, which may since have been reused. There are no zombies."""

    def __init__(self) -> None:
        self._process, self.pids = _psutil()

    def _ask(self, pid: int, question: str, default: Any = None) -> Any:
        try:
            return getattr(self._process(pid), question)()
        except Exception as error:  # psutil raises even SystemError for a process that it cannot read.
            if cpython.came_from_outside(error):
                raise
            return default

    def started(self, pid: int) -> float | None:
        """Cheaper than info()."""
        started: float | None = self._ask(pid, "create_time")
        return started

    def info(self, pid: int) -> ProcessInfo | None:
        if (parent := self._ask(pid, "ppid")) is None:
            return None
        if not self.keeps_dead_parents and self._ask(pid, "status") == "zombie":
            return ProcessInfo(parent, 0, True)
        return None if (started := self.started(pid)) is None else ProcessInfo(parent, started, False)

    def command(self, pid: int) -> list[str]:
        return list(self._ask(pid, "cmdline", ()))

    def is_stopped(self, pid: int) -> bool:
        return bool(self._ask(pid, "status") == "stopped")

    def environment(self, pid: int) -> dict[str, str]:
        return dict(self._ask(pid, "environ", ()))

    def folder(self, pid: int) -> str:
        return str(self._ask(pid, "cwd", ""))

    def born_since(self, moment: float) -> dict[int, ProcessInfo]:
        """The running processes that are no older. On Windows, asking for one's parent is itself a scan."""
        young = (pid for pid in self.pids() if (self.started(pid) or 0) >= moment)
        return {pid: info for pid in young if (info := self.info(pid)) and not info.is_zombie}

    def parents(self) -> dict[int, int]:
        """Of every running process that may descend from this one."""
        young = self.born_since(self.started(Real.getpid()) or 0)
        return {
            pid: info.parent
            for pid, info in young.items()
            if info.parent in young and young[info.parent].started <= info.started
        }

    def children(self) -> list[int]:
        """Of this process; on Linux, only those that the calling thread started."""
        return [pid for pid, parent in self.parents().items() if parent == Real.getpid()]

    def cheap_children(self) -> list[int]:
        """Like children(), or nothing where that would take a scan of the process table."""
        return []

    def age(self, pid: int) -> float:
        """In seconds, where it is cheap to tell."""
        return 0

    def handles_sigterm(self, pid: int) -> bool:
        """Whether it catches or ignores that signal, where we can tell."""
        return False


class LinuxTable(PsutilTable):
    """Reads /proc through saved functions, because psutil sees the test's fake file system and mocks."""

    def __init__(self) -> None:
        self._lists_children = read_file("/proc/thread-self/children") is not None
        self._ticks_a_second = os.sysconf("SC_CLK_TCK")
        self._since_boot = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)

    def info(self, pid: int) -> ProcessInfo | None:
        fields = (read_file(f"/proc/{pid}/stat") or b"").rpartition(b")")[2].split()
        if len(fields) < 20 or fields[0] == b"X":
            return None
        # A process whose main thread has ended shows as a zombie while its other threads run.
        return ProcessInfo(int(fields[1]), int(fields[19]), fields[0] == b"Z" and int(fields[17]) <= 1)

    def command(self, pid: int) -> list[str]:
        text = (read_file(f"/proc/{pid}/cmdline") or b"").decode(errors="backslashreplace")
        return text.rstrip("\0").split("\0") if text else []

    def is_stopped(self, pid: int) -> bool:
        return (read_file(f"/proc/{pid}/stat") or b"").rpartition(b")")[2].startswith(b" T")

    def parents(self) -> dict[int, int]:
        return {each: info.parent for each in all_pids() if (info := self.info(each)) and not info.is_zombie}

    def age(self, pid: int) -> float:
        info = self.info(pid)
        return self._since_boot() - info.started / self._ticks_a_second if info else 0

    def handles_sigterm(self, pid: int) -> bool:
        lines = (read_file(f"/proc/{pid}/status") or b"").splitlines()
        masks = (int(line.split()[1], 16) for line in lines if line.startswith((b"SigIgn:", b"SigCgt:")))
        return any(mask >> (signal.SIGTERM - 1) & 1 for mask in masks)

    def children(self) -> list[int]:
        return self.cheap_children() if self._lists_children else super().children()

    def cheap_children(self) -> list[int]:
        if not has_children():
            return []
        listed = read_file("/proc/thread-self/children") if self._lists_children else None
        return list(map(int, listed.split())) if listed else []


def open_table() -> PsutilTable:
    return LinuxTable() if sys.platform == "linux" and read_file("/proc/self/stat") else PsutilTable()


def all_pids() -> list[int]:
    return [int(name) for name in Real.listdir("/proc") if name.isdigit()]


class Tags:
    """Marks a child, and everything that descends from it, so that orphans can be traced to their launch.

    The mark is the value of RLIMIT_LOCKS, which Linux has not enforced since 2.4. Unlike an environment
    variable, it survives `env={}`, and a child sees it only by asking for that limit.
    """

    _RLIMIT_LOCKS = 10

    def __init__(self) -> None:
        resource = own_modules.private_copy("resource")
        self._prlimit: Any = resource.prlimit
        self._own = self._prlimit(0, self._RLIMIT_LOCKS)
        if self._own[1] != resource.RLIM_INFINITY:
            raise OSError("RLIMIT_LOCKS has a hard limit")
        # A random start keeps apart the runs that share a machine.
        self._first = (1 << 62) + (int.from_bytes(Real.urandom(4)) << 28)
        self.next = itertools.count(self._first).__next__

    def put(self, tag: int, pid: int = 0) -> None:
        """On a process; by default this one, for the children that it starts next."""
        try:
            self._prlimit(pid, self._RLIMIT_LOCKS, (tag, self._own[1]))
        except OSError as error:
            reraise_alarm(error)
        except ValueError:  # the test has lowered the hard limit
            pass

    def is_on(self, pid: int) -> bool:
        """Whether a process carries a tag of this run's, other than one that we inherited ourselves."""
        with contextlib.suppress(OSError):
            tag = self._prlimit(pid, self._RLIMIT_LOCKS)[0]
            return bool(0 <= tag - self._first < 1 << 28 and tag != self._prlimit(0, self._RLIMIT_LOCKS)[0])
        return False

    def remove(self) -> None:
        self.put(self._own[0])

    def scan(self) -> dict[int, list[int]]:
        """Process ids by tag."""
        tagged: dict[int, list[int]] = {}
        for pid in all_pids():
            with contextlib.suppress(OSError):
                tagged.setdefault(self._prlimit(pid, self._RLIMIT_LOCKS)[0], []).append(pid)
        return tagged


def open_tags(table: PsutilTable) -> Tags | None:
    try:
        return Tags() if isinstance(table, LinuxTable) else None
    except (ImportError, AttributeError, OSError):
        return None
