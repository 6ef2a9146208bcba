"""What the operating system knows of a thread's time. Only Linux answers all of it."""

import os
import sys
import time
from collections.abc import Callable

from .real import Real


class Raw:
    """Class attributes are out of reach of the user's mocks."""

    own_cpu = time.thread_time
    process_cpu = time.process_time
    clock_of_thread = getattr(time, "pthread_getcpuclockid", None)
    read_clock = getattr(time, "clock_gettime", None)
    ident = Real.get_ident
    new_lock = Real.new_lock
    start_thread = Real.start_thread


def cpu_of_thread(native_id: int | None) -> float | None:
    """Safe for a thread that has just ended, which pthread_getcpuclockid is not."""
    return None if native_id is None else _read_linux_clock(~native_id << 3 | 6)


def cpu_of_process(pid: int) -> float | None:
    return _read_linux_clock(~pid << 3 | 2)


def _read_linux_clock(clock: int) -> float | None:
    """The kernel makes a clock's id from that of its thread or process."""
    try:
        return float(Raw.read_clock(clock)) if sys.platform == "linux" and Raw.read_clock else None
    except OSError:
        return None


class ThreadClocks:
    """Made in the thread itself, and read from any."""

    def __init__(self) -> None:
        self.ident = Raw.ident()
        self._folder = f"/proc/self/task/{Real.native_ident()}"
        self._clock = Raw.clock_of_thread(self.ident) if Raw.clock_of_thread else None

    def cpu(self) -> float | None:
        try:
            return None if self._clock is None or Raw.read_clock is None else float(Raw.read_clock(self._clock))
        except OSError:  # it has ended
            return None

    def seconds_queued(self, resumed: Callable[[], object]) -> float | None:
        """How long it has been ready to run with no core to run on."""
        fields = self._read("schedstat", resumed).split()
        return int(fields[1]) / 1e9 if len(fields) > 1 else None

    def is_ready_to_run(self, resumed: Callable[[], object]) -> bool:
        return self._state(resumed) in (b"R", b"T", b"t")

    def is_known_to_exist(self) -> bool:
        return bool(self._state(lambda: None))

    def _state(self, resumed: Callable[[], object]) -> bytes:
        return self._read("stat", resumed).rpartition(b") ")[2][:1]

    def _read(self, name: str, resumed: Callable[[], object]) -> bytes:
        """Each system call gives up the GIL. `resumed` is called whenever we have it back."""
        try:
            descriptor = Real.open(f"{self._folder}/{name}", os.O_RDONLY)
            try:
                resumed()
                text = Real.read(descriptor, 512)
                resumed()
            finally:
                Real.close(descriptor)
            resumed()
            return text
        except OSError:
            return b""
