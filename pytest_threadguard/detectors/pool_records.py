"""What we know about a pool, which is one resource with all its workers, and about a job on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..introspection.stacks import RawStack, Stacks
from ..judging.inventory import Inventory
from ..model.findings import Note
from ..ownership.callers import Caller
from ..ownership.records import Creation, Description, Record, State
from ..recorder.instrumentation import unwrapped
from ..runtime import cpython
from ..runtime.identity import Entry
from ..runtime.names import dotted_name
from ..runtime.real import pause
from .aio.loops import LoopRecord


class PoolRecord(Record):
    may_have_holder = True
    ref: Entry["PoolRecord"]

    def __init__(
        self,
        inventory: Inventory,
        running_thread: Callable[[int], Creation | None],
        creation: Creation,
        pool: object,
        kind: str,
    ) -> None:
        super().__init__(creation)
        self.kind = kind
        self.target = dotted_name(type(pool))
        self.loop: LoopRecord | None = None
        """Set for a loop's default executor."""
        self.shut_down = self.terminated = False
        self._class_name = type(pool).__name__
        self._first_worker = ""
        self._members: dict[Record, None] = {}
        self._found_idle = False
        self._inventory = inventory
        self._running_thread = running_thread

    @property
    def name(self) -> str:  # type: ignore[override]
        """That of an executor's first worker, which carries the user's thread_name_prefix."""
        return self._first_worker if self.target.endswith("ThreadPoolExecutor") else self._class_name

    def admit(self, member: Record) -> None:
        member.home = self._members
        self._members[member] = None
        self._first_worker = self._first_worker or (member.name if member.kind == "thread" else "")
        if self.home is None or self not in self.home:
            self._inventory.add(self)

    def subject(self) -> object:
        return self.ref()

    def starting_calls(self) -> Sequence[Caller]:
        return [Caller(*each) for each in (self.loop or self).creation.callers or ()]

    def runs_method_of(self) -> object:
        return self.loop and self.loop.ref()

    def created_after(self, serial: int) -> bool:
        return (self.loop or self).creation.serial > serial

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """A default executor goes with the thread that still runs its loop."""
        thread = self._running_thread(self.loop.running_in or 0) if self.loop else None
        return None if thread is None else alive.get(thread.serial)

    def _running_members(self) -> list[Record]:
        return [member for member in self._members.copy() if member.state() is State.RUNNING]

    def state(self) -> State:
        if self.loop is not None and self.loop.is_managed and not self.loop.closed:
            return State.GONE  # the runner shuts it down with its loop
        if (self._found_idle and not self.shut_down) or self._running_members():
            return State.RUNNING
        return State.GONE

    def before_deferring(self, others: Sequence[Record]) -> None:
        # A collection during later tests would end this pool and hide the leak.
        if not self.shut_down and all(isinstance(other, PoolRecord) for other in others):
            for _ in range(3):
                pause(0.001)  # a worker refers to its pool for a moment after each job
            self._found_idle = self.ref() is not None and not self._jobs_running()

    def _jobs_running(self) -> bool:
        jobs = (each for each in (self.home or {}).copy() if isinstance(each, JobRecord) and each.pool is self)
        return any(job.state() is State.RUNNING for job in jobs)

    def describe(self, parts: Sequence[Record]) -> Description:
        members = self._running_members()
        jobs = [part for part in parts if isinstance(part, JobRecord)]
        lines = [f"{self._class_name}, {'shut down' if self.shut_down else 'never shut down'}"]
        if members:
            lines.append("still running: " + _listed([f"{member.kind} '{member.name}'" for member in members]))
        if jobs:
            lines.append("unfinished jobs: " + _listed([job.name for job in jobs]))
        stacks = (self._inventory.describe(each).stack for each in (*jobs, *members))
        if self.loop is not None:
            fix = "close the loop: this is its default executor"
        elif self.shut_down:
            fix = "let its jobs finish, and wait for it to shut down"
        else:
            fix = "use the pool in a with block, or shut it down in a fixture's teardown"
        return Description(stack=next(filter(None, stacks), ()), notes=[Note("pool", tuple(lines))], fix=fix)


def _listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class JobRecord(Record):
    __slots__ = ("_is_pending", "_stacks", "pool", "ref", "target", "worker")
    kind = "job"
    ref: Entry["JobRecord"]

    def __init__(
        self,
        stacks: Stacks,
        creation: Creation,
        pool: PoolRecord,
        function: object,
        is_pending: Callable[[Any], bool],
    ) -> None:
        super().__init__(creation)
        self.pool = pool
        self.target = dotted_name(unwrapped(function, creation.stack))
        self.worker: int | None = None
        self._is_pending = is_pending
        self._stacks = stacks

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.target.rpartition(".")[2]

    def subject(self) -> object:
        return self.ref()

    def state(self) -> State:
        handle = self.ref()
        if self.pool.terminated and self.worker is None:
            return State.GONE
        return State.RUNNING if handle is not None and self._is_pending(handle) else State.GONE

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        return alive.get(self.pool.creation.serial)

    def blocks_exit(self) -> bool:
        # Executors finish their jobs at exit; multiprocessing's pools are terminated.
        return self._is_pending is not cpython.pool_result_is_pending and self.state() is State.RUNNING

    def describe(self, parts: Sequence[Record]) -> Description:
        stack: RawStack = self._stacks.stack_of_thread(self.worker) if self.worker else ()
        state = "running" if self.worker else "queued" if self.pool.kind == "thread" else "unfinished"
        return Description(
            stack=stack,
            notes=[Note("pool", (f"{state} on {self.pool.target}",))],
            fix="wait for its result or cancel it, in the test or in a fixture's teardown",
        )
