"""A pool is one resource with all its workers. A job on a pool that lives on is one of its own."""

from collections.abc import Mapping, Sequence

from ..introspection.stacks import Stacks
from ..judging.inventory import Inventory
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..model.findings import Note
from ..ownership.callers import Caller, callers_of
from ..ownership.records import Creation, Description, NotedRecord, Record, State
from ..recorder.code_info import RawStack
from ..recorder.instrumentation import unwrapped
from ..recorder.pools import JobNote, PoolNote
from ..runtime import cpython
from ..runtime.real import pause
from .aio.loops import LoopRecord, Loops


class PoolRecord(NotedRecord[PoolNote]):
    may_have_holder = True

    def __init__(self, note: PoolNote, creation: Creation, inventory: Inventory, loop: LoopRecord | None) -> None:
        """`loop` is given for a loop's default executor."""
        super().__init__(note, creation)
        self.loop = loop
        self._members: dict[Record, None] = {}
        self._found_idle = False
        self._inventory = inventory

    def admit(self, member: Record) -> None:
        if not self._members and self.target.endswith("ThreadPoolExecutor"):
            self.name = member.name  # It carries the user's thread_name_prefix.
        member.home = self._members
        self._members[member] = None
        if self.home is None or self not in self.home:
            self._inventory.add(self)

    def starting_calls(self) -> Sequence[Caller]:
        return callers_of((self.loop or self).creation.note)

    def runs_method_of(self) -> object:
        return self.loop and self.loop.ref()

    def created_after(self, serial: int) -> bool:
        return (self.loop or self).creation.serial > serial

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """A default executor goes with the thread that still runs its loop."""
        thread = self.loop and self.loop.running_thread()
        return alive.get(thread.serial) if thread else None

    def _running_members(self) -> list[Record]:
        return [member for member in self._members.copy() if member.state() is State.RUNNING]

    def state(self) -> State:
        if self.loop is not None and self.loop.is_managed and not self.loop.closed:
            return State.GONE  # the runner shuts it down with its loop
        if (self._found_idle and not self.note.shut_down) or self._running_members():
            return State.RUNNING
        return State.GONE

    def before_deferring(self, others: Sequence[Record]) -> None:
        # A collection during later tests would end this pool and hide the leak.
        if not self.note.shut_down and all(isinstance(other, PoolRecord) for other in others):
            for _ in range(3):
                pause(0.001)  # a worker refers to its pool for a moment after each job
            self._found_idle = self.subject() is not None and not self._jobs_running()

    def _jobs_running(self) -> bool:
        jobs = (
            each for each in (self.home or {}).copy() if isinstance(each, JobRecord) and each.note.runs_on is self.note
        )
        return any(job.state() is State.RUNNING for job in jobs)

    def describe(self, parts: Sequence[Record]) -> Description:
        members = self._running_members()
        jobs = [part for part in parts if isinstance(part, JobRecord)]
        lines = [f"{self.note.name}, {'shut down' if self.note.shut_down else 'never shut down'}"]
        if members:
            lines.append("still running: " + _listed([f"{member.kind} '{member.name}'" for member in members]))
        if jobs:
            lines.append("unfinished jobs: " + _listed([job.name for job in jobs]))
        stacks = (self._inventory.describe(each).stack for each in (*jobs, *members))
        if self.loop is not None:
            fix = "close the loop: this is its default executor"
        elif self.note.shut_down:
            is_executor = hasattr(type(self.subject()), "submit") or self.target.endswith("Executor")
            fix = "let its jobs finish, and " + ("wait for it to shut down" if is_executor else "call join()")
            fix += "" if is_executor or self.kind == "thread" else ", or call terminate(): close() ends no job"
        else:
            fix = "use the pool in a with block, or shut it down in a fixture's teardown"
        return Description(stack=next(filter(None, stacks), ()), notes=[Note("pool", tuple(lines))], fix=fix)


def _listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class JobRecord(NotedRecord[JobNote]):
    def __init__(self, note: JobNote, creation: Creation, stacks: Stacks) -> None:
        super().__init__(note, creation)
        self._stacks = stacks
        function, arguments = cpython.call_of_work_item(note.ref())
        self.name_after(unwrapped(function, creation.stack), arguments, stacks)
        self.name = self.target.rpartition(".")[2]

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        return alive.get(self.note.runs_on.serial)

    def blocks_exit(self) -> bool:
        # Executors finish their jobs at exit, while multiprocessing's pools are terminated.
        return self.note.is_pending is not cpython.pool_result_is_pending and not self.note.is_over()

    def describe(self, parts: Sequence[Record]) -> Description:
        worker, pool = self.note.worker, self.note.runs_on
        stack: RawStack = self._stacks.stack_of_thread(worker) if worker else ()
        state = "running" if worker else "queued" if pool.kind == "thread" else "unfinished"
        # Cancelling does nothing to a job that has begun, and multiprocessing's jobs cannot be cancelled at all.
        can_be_cancelled = state == "queued" and self.note.is_pending is not cpython.pool_result_is_pending
        remedy = "wait for its result or cancel it" if can_be_cancelled else "let it finish and wait for its result"
        return Description(
            stack=stack,
            notes=[Note("pool", (f"{state} on {pool.target}",))],
            fix=f"{remedy}, in the test or in a fixture's teardown",
        )


class Pools(BuiltInDetector):
    kind = "job"

    def start_monitoring(self, monitor: Monitor) -> None:
        self.inventory.reads(JobNote, lambda note, creation: JobRecord(note, creation, self.stacks))
        self.inventory.reads(PoolNote, self._new_pool)

    def _new_pool(self, note: PoolNote, creation: Creation) -> PoolRecord:
        loop = None if note.serves is None else self.needs(Loops).record_of_note(note.serves)
        return PoolRecord(note, creation, self.inventory, loop)
