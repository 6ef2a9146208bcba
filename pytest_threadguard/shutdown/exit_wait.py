"""Tell a forced exit whether waiting can still help, and tell the user what it waits for.

Waiting cannot help at a standstill: every thread and every descendant process sleeps for longer than we would wait,
and none has used the CPU since the last look. Daemon threads count too, since they may wake the others.
Whatever we cannot see into counts as running.
"""

import contextlib
import math
import threading
from collections.abc import Sequence

from ..detectors.processes.family import children_by_parent, descendants_of, is_helper
from ..judging.inventory import Inventory
from ..judging.rating import Rater
from ..ownership.records import Record
from ..recorder.threads import RawThreadNote
from ..reports.text import first_few, printable
from ..runtime import cpython, cpython_waits, kernel_waits, thread_clocks
from ..runtime.process_table import open_table
from ..runtime.real import Real, uncaptured_stderr

_CPU_SECONDS_WHEN_IDLE = 0.005
"""The helpers that we leave out may use this much between two looks."""


class ExitWait:
    def __init__(
        self, idle_threads: Sequence[threading.Thread], inventory: Inventory, rater: Rater, run_began: float
    ) -> None:
        self._idle_threads = idle_threads
        self._inventory = inventory
        self._rater = rater
        self._run_began = run_began
        self._table = open_table()
        self._last_look: tuple[float, dict[int, float | None]] | None = None
        """This has the CPU time of our other threads and of each child, if all were asleep."""

    def is_at_a_standstill(self, seconds: float) -> bool:
        """Return whether nothing has moved since the last call, and nothing will for that long."""
        before, self._last_look = self._last_look, None
        if any(self._seconds_asleep(thread) < seconds for thread in self._threads()):
            return False
        if self._seconds_raw_threads_are_asleep() < seconds:
            return False
        descendants = descendants_of(Real.getpid(), children_by_parent(self._table))
        children = [pid for pid in descendants if not is_helper(self._table, pid)]
        if any(self._seconds_child_is_asleep(pid) < seconds for pid in children):
            return False
        # Two threads that wake each other may both be asleep whenever we look.
        of_threads = thread_clocks.Raw.process_cpu() - thread_clocks.Raw.own_cpu()
        of_children = {pid: thread_clocks.cpu_of_process(pid) for pid in children}
        self._last_look = of_threads, of_children
        return before is not None and of_threads - before[0] < _CPU_SECONDS_WHEN_IDLE and of_children == before[1]

    def on_waiting(self, stuck: Sequence[Record], seconds: float) -> None:
        _say(f"waiting up to {seconds:g} s for what may still end by itself", stuck)

    def on_cutting_off(self, stuck: Sequence[Record]) -> None:
        _say("ending the process, which cuts off what has not finished", stuck)

    def _threads(self) -> list[threading.Thread]:
        """Leave out the main thread, which waits for the rest, and the helpers that a library keeps for itself."""
        records = (each for each in self._inventory.records() if each.kind == "thread")
        helpers = [each.subject() for each in records if self._rater.is_by_design(each)]
        left_out = set(map(id, [*helpers, *self._idle_threads]))
        threads = cpython.running_threads().copy().values()
        return [each for each in threads if id(each) not in left_out and not cpython.is_foreign(each)]

    def _seconds_asleep(self, thread: threading.Thread) -> float:
        # A wait that began before the run did is taken for one that began with it.
        longest_so_far = Real.monotonic() - self._run_began
        return max(
            cpython_waits.timeout_of_wait(cpython.thread_ident(thread)) - longest_so_far,
            kernel_waits.seconds_asleep(Real.getpid(), thread.native_id or 0, longest_so_far),
        )

    def _seconds_raw_threads_are_asleep(self) -> float:
        """Those from `_thread` have no native id that we know, so any thread that `threading` lacks may be one."""
        notes = (each.creation.note for each in self._inventory.records() if not self._rater.is_by_design(each))
        idents = [note.ident for note in notes if isinstance(note, RawThreadNote) and not note.is_over()]
        if not idents:
            return math.inf
        pid, longest_so_far = Real.getpid(), Real.monotonic() - self._run_began
        known = {each.native_id for each in cpython.running_threads().copy().values() if not cpython.is_foreign(each)}
        others = set(kernel_waits.threads_of(pid)) - known - {threading.main_thread().native_id}
        return max(
            min(map(cpython_waits.timeout_of_wait, idents)) - longest_so_far,
            min((kernel_waits.seconds_asleep(pid, each or 0, longest_so_far) for each in others), default=0),
        )

    def _seconds_child_is_asleep(self, pid: int) -> float:
        threads, age = kernel_waits.threads_of(pid), self._table.age(pid)
        return min((kernel_waits.seconds_asleep(pid, thread, age) for thread in threads), default=0)


def named(blockers: Sequence[Record], verbose: bool) -> Sequence[str]:
    return first_few([f"  {each.kind} '{each.name}' of {each.creation.owner}" for each in blockers], verbose)


def _say(heading: str, stuck: Sequence[Record]) -> None:
    lines = [f"threadguard: {heading}{':' if stuck else ''}", *named(stuck, verbose=False)]
    with contextlib.suppress(OSError, ValueError):  # nobody reads the stream any longer
        print(*map(printable, lines), sep="\n", file=uncaptured_stderr(), flush=True)
