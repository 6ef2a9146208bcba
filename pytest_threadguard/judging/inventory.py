"""Keep the record of each resource that has survived a boundary, under its owner.

- Whoever looks at the inventory first takes in the recorder's notes, so that nothing alive is missing from it.
- A pool's workers are filed under the pool, so that they are one finding.
- What starts after its owner has ended is marked as leaked at once, and shares the rating of the leak that started it.
- Once an owner is settled, only the records of its leaks are kept.
- A detector that crashes while it is asked counts as "gone": we never blame on a guess.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..ownership.ownership import Ownership
from ..ownership.records import Creation, Description, Record, State
from ..recorder.notes import FIRST_PRUNING, N
from ..recorder.owners import Lifetime
from .finding_queue import FindingQueue


class Inventory:
    def __init__(self, ownership: Ownership, queue: FindingQueue) -> None:
        self._ownership, self._recorder = ownership, ownership.recorder
        self.listen, self.notify = self._recorder.boundaries.listen, self._recorder.boundaries.notify
        self.look = 0
        """This goes up before each look, so that detectors can share one scan within it."""
        self.grace_pauses = 0
        """This goes up for as long as the run waits for leaks to end, which no time limit counts."""
        self._queue = queue
        self._lifetimes: dict[Lifetime, None] = {}
        self._readers: dict[type, Callable[[Any, Creation], Record]] = {}
        self._next_pruning = FIRST_PRUNING

    def reads(self, note_class: type[N], new_record: Callable[[N, Creation], Record]) -> None:
        """Say how a note of that class becomes a record."""
        self._readers[note_class] = new_record

    def record_of(self, note: Any) -> Any:
        if note.record is None:
            vars(note).setdefault("record", self._readers[type(note)](note, self._ownership.decide(note)))
        return note.record

    def take_notes(self) -> None:
        """Any thread may call this. A note leaves the recorder only once it is filed, so that no look misses it."""
        if self._recorder.unjudged:
            for note in self._recorder.survivors():
                with self._queue.guard(note.kind):
                    self.add(self.record_of(note))
                self._recorder.unjudged.pop(note, None)

    def add(self, record: Record) -> None:
        creation = record.creation
        if creation.note.pool is not None:
            self.record_of(creation.note.pool).admit(record)
            return
        lifetime = creation.owner.lifetime
        record.home = lifetime.resources
        record.home[record] = None
        self._lifetimes[lifetime] = None
        if creation.serial > lifetime.ended_before:
            if lifetime.settled:
                creation.take_owners_rating()
            self.mark_leaked(record)
        if len(lifetime.resources) > self._next_pruning:
            self._prune(lifetime)

    def _prune(self, lifetime: Lifetime) -> None:
        """Memory must not grow with what a long-lived owner has finished with."""
        self.new_look()
        for record in lifetime.resources.copy():
            if record.is_over():
                record.forget()
        self._next_pruning = 2 * len(lifetime.resources) + FIRST_PRUNING

    def resources_of(self, lifetime: Lifetime) -> list[Record]:
        self.take_notes()
        return list(lifetime.resources.copy())

    def lifetimes(self) -> list[Lifetime]:
        """Return the lifetimes that have resources, or had some and are not settled yet."""
        self.take_notes()
        return list(self._lifetimes.copy())

    def records(self) -> Iterator[Record]:
        for lifetime in self.lifetimes():
            yield from lifetime.resources.copy()

    def is_empty(self) -> bool:
        return not self._lifetimes and not self._recorder.unjudged

    def new_look(self) -> None:
        self.look += 1

    def state_of(self, record: Record) -> State:
        with self._queue.guard(record.kind):
            return record.state()
        return State.GONE

    def have_all_gone(self, lifetime: Lifetime) -> bool:
        """This spares most tests a grace period. What ends while we look may first have started a successor."""
        self.new_look()
        records = self.resources_of(lifetime)
        have_gone = {self.state_of(each) for each in records} <= {State.GONE}
        return have_gone and set(self.resources_of(lifetime)).issubset(records)

    def describe(self, record: Record, parts: Sequence[Record] = ()) -> Description:
        with self._queue.guard(record.kind):
            return record.describe(parts)
        return Description()

    def exit_blockers(self) -> list[Record]:
        """Return what the interpreter would wait for if it exited now."""
        self.new_look()
        found = []
        for record in self.records():
            with self._queue.guard(record.kind):
                found += [record] if record.blocks_exit() else []
        return found

    def mark_leaked(self, record: Record) -> None:
        owner = record.creation.owner
        if owner.type != "session":
            with self._queue.guard(record.kind):
                record.leaked(f"threadguard: this {record.kind} was left running by {owner}")

    def settle(self, lifetime: Lifetime) -> None:
        """Keep only the records of what was found leaked."""
        for record in self.resources_of(lifetime):
            if lifetime.rating and not record.creation.rating and self.state_of(record) is not State.GONE:
                record.creation.take_owners_rating()
            if record.creation.rating is None:
                record.forget()
        if not lifetime.resources:
            self._lifetimes.pop(lifetime, None)
        self._recorder.settle(lifetime)

    def continue_in_fork(self) -> None:
        """What the parent process had is still the parent's to judge."""
        self._recorder.continue_in_fork()
        for record in list(self.records()):
            record.forget()
        self.notify("forked")
