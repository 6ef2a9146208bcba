"""Keep vector clocks, which say what each thread or pool job knows to have happened."""

import threading
from typing import Any

from ...runtime.raw_locks import Mutex
from ..sync.held_locks import Holding

Clock = dict[int, int]
"""For each slot, a clock has the last of its epochs that came before."""
NO_SLOT = -1


def merge(clock: Clock, other: Clock) -> None:
    for slot, epoch in other.copy().items():
        if clock.get(slot, 0) < epoch:
            clock[slot] = epoch


class Strand:
    """A strand is a thread, or one job on a pool, since jobs that share a worker by chance are still concurrent."""

    __slots__ = (
        "clock",
        "epoch",
        "held",
        "ident",
        "jobs",
        "last_access",
        "measured",
        "name",
        "slot",
        "unsure",
        "waited",
    )

    def __init__(self, clock: Clock, name: str) -> None:
        self.clock = clock
        self.name = name
        self.ident: tuple[object, ...] = ()
        """The user's code may know the strand's thread by any of these."""
        self.slot = NO_SLOT
        """A strand gets its slot at its first watched access, so that bystanders do not lengthen every clock."""
        self.epoch = self.last_access = 0
        self.held: list[Holding[Strand]] = []
        self.unsure: list[Any] = []
        """It holds these locks of a library. They count once it touches a watched object under them."""
        self.jobs: Clock = {}
        """For a pool's worker, this clock is past the end of every job that it ran."""
        self.waited = False
        self.measured: tuple[int, int] | None = None
        """This is the container whose length it last read, and in which epoch."""

    def bind(self, thread: object) -> None:
        self.ident = (threading.get_ident(), threading.get_native_id(), self.name, f"thread {id(thread)}")


class Slots:
    def __init__(self) -> None:
        self.published: Clock = {}
        """This has the last epoch of each slot that ended with a release."""
        self._finished: list[Strand] = []
        self._count = 0
        self._mutex = Mutex()

    def assign(self, strand: Strand) -> None:
        """Carry on the slot of a strand that ended before this one, if there is one, to keep clocks short."""
        with self._mutex:
            for earlier in self._finished[:-9:-1]:
                if strand.clock.get(earlier.slot, 0) >= earlier.last_access:
                    self._finished.remove(earlier)
                    strand.slot, strand.epoch = earlier.slot, earlier.epoch + 1
                    break
            else:
                strand.slot, strand.epoch = self._count, 1
                self._count += 1
            strand.clock[strand.slot] = strand.epoch

    def publish(self, strand: Strand, into: Clock) -> Clock:
        """Whoever merges `into` comes after all that the strand has done so far."""
        with self._mutex:
            merge(into, strand.clock)
        if strand.slot != NO_SLOT:
            self.published[strand.slot] = strand.epoch
            strand.clock[strand.slot] = strand.epoch = strand.epoch + 1
        return into

    def retire(self, strand: Strand) -> None:
        if strand.slot != NO_SLOT:
            with self._mutex:
                self._finished.append(strand)
                del self._finished[:-64]
