"""How long Linux will leave a thread asleep unless something on this side of the network wakes it.

/proc shows the system call in which a thread of this process, or of a child, is blocked, with its arguments.
"""

import math
import os
import stat
import struct
import sys

from .real import Real, read_file

_NUMBERS_BY_MACHINE = {
    "x86_64": {
        "io": (0, 1),
        "poll": (7,),
        "ppoll": (271,),
        "futex": (202,),
        "sleep": (230,),
        "peer": (43, 61, 247, 288),
    },
    "aarch64": {"io": (63, 64), "ppoll": (73,), "futex": (98,), "sleep": (115,), "peer": (95, 202, 242, 260)},
}
"""Of system calls. "io" is read and write, and "peer" the untimed waits for a child or for a new connection."""
_NUMBERS = _NUMBERS_BY_MACHINE.get(os.uname().machine, {}) if sys.platform == "linux" else {}
_CALLS = {number: call for call, numbers in _NUMBERS.items() for number in numbers}
_FUTEX_WAIT_BITSET, _FUTEX_OPERATION, _FUTEX_CLOCK_REALTIME = 9, 0x7F, 0x100
_TIMER_ABSTIME = 1
_CLOCK_REALTIME = 0
_TIMESPEC, _POLLFD = struct.Struct("qq"), struct.Struct("ihh")


def threads_of(pid: int) -> list[int]:
    """Return their native ids, or nothing where the system does not tell."""
    try:
        return sorted(map(int, Real.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def seconds_asleep(pid: int, thread: int, longest_so_far: float) -> float:
    """Return the least time for which it sleeps on if left alone: 0 if it runs or we cannot tell.

    Some calls give a length and no deadline. `longest_so_far` is the most that can have passed of it.
    """
    fields = (read_file(f"/proc/{pid}/task/{thread}/syscall") or b"").split()
    if len(fields) < 5 or (call := _CALLS.get(int(fields[0]))) is None:
        return 0
    try:
        return _in_call(pid, call, [int(each, 16) for each in fields[1:5]], longest_so_far)
    except (OSError, struct.error):  # it has moved on, or is not ours to read
        return 0


def is_at_work(pid: int, thread: int) -> bool:
    """Return whether it is known to be doing something other than waiting for a lock."""
    fields = (read_file(f"/proc/{pid}/task/{thread}/syscall") or b"").split()
    return bool(fields and _CALLS) and (len(fields) < 5 or _CALLS.get(int(fields[0])) != "futex")


def _in_call(pid: int, call: str, arguments: list[int], longest_so_far: float) -> float:
    first, second, third, fourth = arguments
    if call == "peer":
        return math.inf
    if call == "io":
        return _for_pipes(pid, [first])
    if call in ("poll", "ppoll"):
        is_untimed = third == 0 if call == "ppoll" else third & 0xFFFFFFFF == 0xFFFFFFFF
        polled = _POLLFD.iter_unpack(_read(pid, first, second * _POLLFD.size))
        return _for_pipes(pid, [descriptor for descriptor, _, _ in polled]) if is_untimed else 0
    if call == "futex":
        limit, is_deadline = fourth, second & _FUTEX_OPERATION == _FUTEX_WAIT_BITSET
        on_wall_clock = bool(second & _FUTEX_CLOCK_REALTIME)
    else:
        limit, is_deadline, on_wall_clock = third, bool(second & _TIMER_ABSTIME), first == _CLOCK_REALTIME
    if not limit:
        return math.inf
    seconds: int = _TIMESPEC.unpack(_read(pid, limit, _TIMESPEC.size))[0]
    if not is_deadline:
        return seconds - longest_so_far
    return seconds - (Real.wall_time() if on_wall_clock else Real.monotonic())


def _for_pipes(pid: int, descriptors: list[int]) -> float:
    """A socket may get its answer from another machine at any moment."""
    are_pipes = all(stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/{each}").st_mode) for each in descriptors)
    return math.inf if are_pipes else 0


def _read(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        return memory.read(size)
