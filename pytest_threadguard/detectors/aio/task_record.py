"""What we know about one asyncio task, and when it counts as leaked."""

import weakref
from collections.abc import Mapping, Sequence
from inspect import CO_ASYNC_GENERATOR
from typing import Any

from ...introspection import coroutines
from ...introspection.stacks import RawStack, Role, Stacks
from ...model.findings import Note
from ...ownership.records import Creation, Description, Record, State
from ...runtime import cpython
from ...runtime.identity import Entry
from .loops import LoopRecord

_PARTS_SHOWN = 3


def awaits_cleanup(parent: Entry["TaskRecord"] | None, creation: Creation, loop: LoopRecord) -> bool:
    """What made it is unwinding, and its `finally` may yet cancel it."""
    record: TaskRecord | None = getattr(parent, "value", None)
    if record is not None and record.is_winding_down():
        return True
    closing = any((task := ref()) is not None and not task.done() for ref in loop.generators_closing)
    return closing and any(info.code.co_flags & CO_ASYNC_GENERATOR for info, _ in creation.stack)


def in_leaked_thread(creation: Creation, loop: LoopRecord, alive: Mapping[int, Record]) -> Record | None:
    """What a leaked thread runs on its loop is that thread's own work, which the test cannot reach."""
    return None if creation.thread is None or loop.running_in is None else alive.get(creation.thread.serial)


class TaskRecord(Record):
    kind = "task"
    may_have_holder = True
    ref: Entry["TaskRecord"]
    # Defaults stand in the class, since a test may make very many.
    starter: "TaskRecord | None" = None
    """The task that awaits this one through gather, wait_for, a task group or the like."""
    parent: Entry["TaskRecord"] | None = None
    """The task that made it. Weak, since a chain of tasks may be endless."""
    spared = False
    fate = ""
    """Set when it was found pending as its loop ended, after which it cannot be examined."""
    name_at_end = ""
    stack_at_end: RawStack = ()
    signal: weakref.ref[Any] | None = None
    """The event or queue on which it then waited."""
    first_seen_cancelled: tuple[float, int, RawStack, int] | None = None

    def __init__(self, creation: Creation, target: str, loop: LoopRecord, stacks: Stacks) -> None:
        self.creation, self.home = creation, None
        self.target = target
        self.loop = loop
        self._stacks = stacks

    @property
    def name(self) -> str:  # type: ignore[override]
        task = self.ref()
        name = self.name_at_end if task is None else task.get_name()
        # "Task-17" says nothing, and changes from run to run.
        is_default = not name or (name.startswith("Task-") and name[5:].isdigit())
        return self.target.rpartition(".")[2] if is_default else name

    def subject(self) -> object:
        return self.ref()

    def pending_task(self) -> Any:
        task = self.ref()
        return None if task is None or task.done() else task

    @property
    def is_runners_own(self) -> bool:
        """A runner's main task, or the one that closes an abandoned async generator."""
        if self.creation.stands_in or self.target == coroutines.GENERATOR_CLOSER:
            return True
        for info, _ in self.creation.stack:
            if info.role is Role.AWAITS_TASK or not (info.hidden or info.module.startswith("asyncio.")):
                return info.role is Role.AWAITS_TASK and (self.loop.is_managed or info.class_name == "Runner")
        return False

    def freeze(self, task: Any, fate: str) -> None:
        self.fate, self.name_at_end = fate, task.get_name()
        self.stack_at_end = coroutines.await_stack(self._stacks, task)
        if (signal := coroutines.awaited_signal(task)) is not None:
            self.signal = weakref.ref(signal)

    def state(self) -> State:
        if self.spared:
            return State.GONE
        if self.fate:
            return State.STUCK
        if self.pending_task() is None or self.is_runners_own:
            return State.GONE
        state = self.loop.state_of_pending()
        if state is not State.RUNNING and self.loop.will_run_again and self.is_winding_down():
            return State.EXCUSED
        return state

    def is_winding_down(self) -> bool:
        """It was asked to cancel or was signalled, or what made it is unwinding, and it has not refused."""
        task = self.pending_task()
        if task is None:
            return False
        if not task.cancelling():
            is_signalled = coroutines.has_fired(coroutines.awaited_signal(task))
            return is_signalled or awaits_cleanup(self.parent, self.creation, self.loop)
        return coroutines.cancellation_is_on_its_way(task) or not self._refuses(task)

    def _refuses(self, task: Any) -> bool:
        grace = self.creation.owner.lifetime.policy.grace
        awaited = cpython.awaited_future(task)
        stack = coroutines.await_stack(self._stacks, task)
        if self.first_seen_cancelled is None:
            self.first_seen_cancelled = (self.loop.seconds_run, self.loop.runs, stack, id(awaited))
        seconds_run, runs, first_stack, first_awaited = self.first_seen_cancelled
        asleep_for = cpython.seconds_until_woken(task.get_loop(), awaited)
        if self.loop.seconds_run - seconds_run > grace or (asleep_for or 0) > grace:
            return True
        if coroutines.is_handling_cancellation(task) or awaited is None or awaited.done():  # its next step may end it
            return False
        # It swallowed the cancellation. Only a short last sleep is still a way out.
        came_round_again = self.loop.runs > runs and stack == first_stack and id(awaited) != first_awaited
        return came_round_again or (asleep_for is None and self.loop.shows_timers)

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        starter = None if self.starter is None else alive.get(self.starter.creation.serial)
        return starter or in_leaked_thread(self.creation, self.loop, alive)

    def can_interfere(self) -> bool:
        return not self.fate and not self.loop.closed

    def stack(self) -> RawStack:
        task = self.pending_task()
        return self.stack_at_end if self.fate or task is None else coroutines.await_stack(self._stacks, task)

    def describe(self, parts: Sequence[Record]) -> Description:
        task = self.pending_task()
        fate = self.fate
        if not fate and task is not None and task.cancelling():
            is_on_its_way = coroutines.cancellation_is_on_its_way(task)
            fate = "cancelled, but its loop never ran again" if is_on_its_way else "cancelled, but it did not end"
        notes = [Note("state", (fate,))] if fate else []
        awaited = [part for part in parts if isinstance(part, TaskRecord)]
        for part in awaited[:_PARTS_SHOWN]:
            notes.append(Note("awaits", (f"task '{part.name}'",), self._stacks.resolve(part.stack())))
        if len(awaited) > _PARTS_SHOWN:
            notes.append(Note("awaits", (f"{len(awaited) - _PARTS_SHOWN} more tasks",)))
        return Description(
            stack=self.stack(),
            notes=notes,
            problem="was left pending by",
            fix="await it, or cancel it and then await it, in the test or in a fixture's teardown",
        )
