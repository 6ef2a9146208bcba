"""Read what the operating system knows of a thread's time. Only Linux answers all of it."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from .real import Real, read_file

_IS_WINDOWS = os.name == "nt"
CPU_TICK = 1 / 64 if _IS_WINDOWS else 0.0
"""A thread's CPU clock moves by this many seconds at a time."""
_QUERY_LIMITED_INFORMATION = 0x0800


class Raw:
    """Class attributes are out of reach of the user's mocks."""

    own_cpu = time.thread_time
    process_cpu = time.process_time
    clock_of_thread = getattr(time, "pthread_getcpuclockid", None)
    read_clock = getattr(time, "clock_gettime", None)


def cpu_of_thread(native_id: int | None) -> float | None:
    """This is safe for a thread that has just ended, which pthread_getcpuclockid is not."""
    return None if native_id is None else _read_linux_clock(~native_id << 3 | 6)


def cpu_of_process(pid: int) -> float | None:
    return _read_linux_clock(~pid << 3 | 2)


def is_asleep(native_id: int) -> bool | None:
    """Return whether a thread is blocked in the kernel, or None where the system does not say."""
    status = read_file(f"/proc/self/task/{native_id}/stat")
    return None if status is None else _state_in(status) == b"S"


def _state_in(status: bytes) -> bytes:
    return status.rpartition(b") ")[2][:1]


def _read_linux_clock(clock: int) -> float | None:
    """The kernel makes a clock's id from that of its thread or process."""
    try:
        return float(Raw.read_clock(clock)) if sys.platform == "linux" and Raw.read_clock else None
    except OSError:
        return None


@functools.cache
def _windows_clock() -> Callable[[int], float | None]:
    """Return a function that reads the CPU time of a thread by its id."""
    import ctypes

    kernel: Any = ctypes.PyDLL("kernel32")  # keeps the GIL, which a busy thread would be slow to give back
    kernel.OpenThread.restype = handle_type = ctypes.c_void_p
    times = ctypes.c_uint64 * 4

    def read(native_id: int) -> float | None:
        if not (opened := kernel.OpenThread(_QUERY_LIMITED_INFORMATION, False, native_id)):
            return None
        handle, values = handle_type(opened), times()
        is_known = kernel.GetThreadTimes(handle, *(ctypes.byref(values, 8 * index) for index in range(4)))
        kernel.CloseHandle(handle)
        _created, _exited, in_kernel, in_user_code = values
        return float(in_kernel + in_user_code) / 1e7 if is_known else None

    return read


def prepare_cpu_clocks() -> None:
    """Do now what would otherwise hold up the first look at a thread."""
    if _IS_WINDOWS:
        _windows_clock()


class ThreadClocks:
    """A thread makes its own clocks, and any thread may read them."""

    def __init__(self) -> None:
        self.ident = Real.get_ident()
        self._native_id = Real.native_ident()
        self._folder = f"/proc/self/task/{self._native_id}"
        self._clock = Raw.clock_of_thread(self.ident) if Raw.clock_of_thread else None

    def cpu(self) -> float | None:
        if _IS_WINDOWS:
            return _windows_clock()(self._native_id)
        try:
            return None if self._clock is None or Raw.read_clock is None else float(Raw.read_clock(self._clock))
        except OSError:  # it has ended
            return None

    def seconds_queued(self, resumed: Callable[[], object]) -> float | None:
        """Return how long it has been ready to run with no core to run on."""
        fields = self._read("schedstat", resumed).split()
        return int(fields[1]) / 1e9 if len(fields) > 1 else None

    def is_ready_to_run(self, resumed: Callable[[], object]) -> bool:
        return self._state(resumed) in (b"R", b"T", b"t")

    def is_known_to_exist(self) -> bool:
        return bool(self._state(lambda: None))

    def _state(self, resumed: Callable[[], object]) -> bytes:
        return _state_in(self._read("stat", resumed))

    def _read(self, name: str, resumed: Callable[[], object]) -> bytes:
        """Each system call gives up the GIL. `resumed` is called whenever we have it back."""
        if _IS_WINDOWS:
            return b""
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
