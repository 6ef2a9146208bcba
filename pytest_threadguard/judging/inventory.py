"""Keep the record of each live resource under its owner, and tell detectors of test boundaries.

- A pool's workers are filed under the pool, so that they are one finding.
- What starts after its owner has ended is marked as leaked at once, and shares the rating of the leak that started it.
- Once an owner is settled, only the records of its leaks are kept.
- A detector that crashes while it is asked counts as "gone": we never blame on a guess.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, get_args

from ..ownership.records import Description, Lifetime, Record, State
from .finding_queue import CrashGuard, FindingQueue

Boundary = Literal[
    "sweep",  # catch up on creations that no patch saw; they go to the owner in the foreground
    "sweep_between_tests",  # the same before a test, when they go to the session
    "snapshot",  # (dict): put what is alive under the kind's name
    "begin",  # (lifetime): an owner with must_stop requirements begins
    "before_teardown",  # a test's fixtures are about to be torn down
    "after_teardown",
    "before_repeat",  # a run of an explored test is over, and another may follow
    "before_judging",  # (lifetime): an owner that has resources has ended
    "leaked",  # (record): it was first seen alive after its owner's end; told in the foreground
    "flush",  # (last): report what happened since the last test boundary
    "forking",  # this process is about to fork between tests, perhaps to run one in the child
    "forked",  # this process is now a forked child that runs tests
    "release",  # undo whatever the Patcher does not
]
_Listeners = Sequence[tuple[CrashGuard, Callable[..., object]]]


class Inventory:
    def __init__(self, queue: FindingQueue) -> None:
        self._listeners: dict[Boundary, _Listeners] = dict.fromkeys(get_args(Boundary), ())
        self.listeners: Mapping[Boundary, _Listeners] = self._listeners
        """Lets code that runs for every test skip an event that nobody listens to."""
        self.look = 0
        """Goes up before each look, so that detectors can share one scan within it."""
        self.grace_pauses = 0
        """Goes up for as long as the run waits for leaks to end, which no time limit counts."""
        self._queue = queue
        self._lifetimes: dict[Lifetime, None] = {}

    def add(self, record: Record) -> None:
        if record.creation.pool is not None:
            record.creation.pool.admit(record)
            return
        lifetime = record.creation.owner.lifetime
        record.home = lifetime.resources
        record.home[record] = None
        self._lifetimes[lifetime] = None
        if lifetime.ended_at is not None:
            if lifetime.settled:
                lifetime.pass_rating_to(record.creation)
            self.mark_leaked(record)

    def lifetimes(self) -> list[Lifetime]:
        """Those that have resources, or had some and are not settled yet."""
        return list(self._lifetimes.copy())

    def records(self) -> Iterator[Record]:
        for lifetime in self.lifetimes():
            yield from lifetime.resources.copy()

    def is_empty(self) -> bool:
        return not self._lifetimes

    def new_look(self) -> None:
        self.look += 1

    def state_of(self, record: Record) -> State:
        with self._queue.guard(record.kind):
            return record.state()
        return State.GONE

    def have_all_gone(self, lifetime: Lifetime) -> bool:
        """Spares most tests a grace period. What ends while we look may first have started a successor."""
        self.new_look()
        records = lifetime.resources.copy()
        have_gone = all(self.state_of(each) is State.GONE for each in records)
        return have_gone and lifetime.resources.copy().keys() <= records.keys()

    def describe(self, record: Record, parts: Sequence[Record] = ()) -> Description:
        with self._queue.guard(record.kind):
            return record.describe(parts)
        return Description()

    def exit_blockers(self) -> list[Record]:
        """What the interpreter would wait for if it exited now."""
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
        lifetime.settled = True
        if lifetime.resources:
            for record in lifetime.resources.copy():
                if lifetime.rating and not record.creation.rating and self.state_of(record) is not State.GONE:
                    lifetime.pass_rating_to(record.creation)
                if record.creation.rating is None:
                    record.forget()
        if not lifetime.resources:
            self._lifetimes.pop(lifetime, None)
        while lifetime.on_settled:
            lifetime.on_settled.pop()()

    def listen(self, event: Boundary, callback: Callable[..., object], guard: CrashGuard) -> None:
        """Listening twice is the same as once, so a detector can wait to listen until it has work."""
        if (guard, callback) not in self._listeners[event]:
            self._listeners[event] = (*self._listeners[event], (guard, callback))

    def notify(self, event: Boundary, *arguments: object) -> None:
        for guard, listener in self._listeners[event]:
            try:  # cheaper than `with`, and this runs for every test
                if not guard.broken or event == "release":
                    listener(*arguments)
            except Exception as error:
                guard.caught(error)

    def continue_in_fork(self) -> None:
        """What the parent process had is still the parent's to judge."""
        for record in list(self.records()):
            record.forget()
        self.notify("forked")

    def release(self) -> None:
        self.notify("release")
        self._listeners.update(dict.fromkeys(self._listeners, ()))
