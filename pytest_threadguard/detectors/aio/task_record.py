"""When an asyncio task counts as leaked, and what we say of it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from inspect import CO_ASYNC_GENERATOR
from typing import Any

from ...introspection.stacks import Stacks
from ...introspection.trampolines import awaited_behind_trampolines
from ...model.findings import Note
from ...ownership.callers import Caller, callers_of
from ...ownership.records import Creation, Description, NotedRecord, Record, State
from ...recorder.aio import coroutines
from ...recorder.aio.tasks import TaskNote
from ...recorder.code_info import CodeInfo, RawStack
from ...runtime import cpython
from ...runtime.attributes import instance_dict
from ...runtime.known_code import SUPERVISING_MODULES
from .loops import LoopRecord

_PARTS_SHOWN = 3
_UNSUPERVISED_CALLS = {"create_task", "ensure_future", "_ensure_future", "callback", "factory"}
_WAYS_TO_STOP = ("close", "aclose", "stop", "shutdown", "disconnect", "dispose", "terminate")


def library_calls(stack: RawStack) -> list[CodeInfo]:
    """Return the calls of a library between the start and the user's code. There are none if the user started it."""
    calls = []
    for info, _ in stack:
        if info.user:
            break
        if not info.hidden and not info.standard:
            calls.append(info)
    return calls


def can_be_stopped(calls: Iterable[CodeInfo]) -> bool:
    """Tell whether one of these is a method of a class that the user could have stopped or closed."""
    for info in calls:
        cls: Any = instance_dict(sys.modules.get(info.module)).get(info.class_name)
        if issubclass(type(cls), type) and any(name in vars(base) for base in cls.__mro__ for name in _WAYS_TO_STOP):
            return True
    return False


def awaits_cleanup(parent: "TaskRecord | None", creation: Creation, loop: LoopRecord) -> bool:
    """Tell whether what made it is unwinding, so that its `finally` may yet cancel it."""
    if parent is not None and parent.is_winding_down():
        return True
    closing = any(not note.is_over() for note in loop.note.generators_closing)
    return closing and any(info.code.co_flags & CO_ASYNC_GENERATOR for info, _ in creation.stack)


def in_leaked_thread(creation: Creation, loop: LoopRecord, alive: Mapping[int, Record]) -> Record | None:
    """What a leaked thread runs on its loop is that thread's own work, which the test cannot reach."""
    return None if creation.thread is None or loop.running_in is None else alive.get(creation.thread.serial)


def _is_supervised(stack: RawStack) -> bool:
    """Tell whether gather, wait_for, a task group or the like made it, on behalf of the task that awaits it."""
    for info, _ in stack:
        if info.module not in SUPERVISING_MODULES:
            return False
        if info.class_name or info.code.co_name not in _UNSUPERVISED_CALLS:
            return True
    return False


class TaskRecord(NotedRecord[TaskNote]):
    may_have_holder = True
    first_seen_cancelled: tuple[float, int, RawStack, int] | None = None

    def __init__(
        self, note: TaskNote, creation: Creation, loop: LoopRecord, parent: "TaskRecord | None", stacks: Stacks
    ) -> None:
        self.note, self.creation, self.home = note, creation, None
        self.kind, self.target, self.loop, self.parent = note.kind, note.target, loop, parent
        self.starter = parent if _is_supervised(note.stack) else None
        """That task awaits this one through gather, wait_for, a task group or the like."""
        self._stacks = stacks
        if note.body is not None and not note.body.user and (behind := awaited_behind_trampolines(self.stack())):
            self.target = behind.dotted

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.note.shown_name(self.note.ref())

    def pending_task(self) -> Any:
        task = self.note.ref()
        return None if task is None or task.done() else task

    def calls_of_first_use(self) -> Sequence[Caller]:
        """A task can serve later tests only on a loop that lasts."""
        lasts = not self.loop.closed and self.loop.creation.owner.lifetime.ended_at is None
        return callers_of(self.note, of_any_work=True) if lasts and not self.note.fate else ()

    def state(self) -> State:
        note = self.note
        if note.spared or note.is_runners_own:
            return State.GONE
        if note.fate:
            was_excused = note.fate_came_before > self.creation.owner.lifetime.settled_before
            return State.GONE if was_excused else State.STUCK
        if self.pending_task() is None:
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
        stack = coroutines.await_stack(self._stacks.code, task)
        if self.first_seen_cancelled is None:
            self.first_seen_cancelled = (self.loop.note.seconds_run, self.loop.note.runs, stack, id(awaited))
        seconds_run, runs, first_stack, first_awaited = self.first_seen_cancelled
        asleep_for = cpython.seconds_until_woken(task.get_loop(), awaited)
        if self.loop.note.seconds_run - seconds_run > grace or (asleep_for or 0) > grace:
            return True
        if coroutines.is_handling_cancellation(task) or awaited is None or awaited.done():  # its next step may end it
            return False
        # It swallowed the cancellation. Only a short last sleep is still a way out.
        came_round_again = self.loop.note.runs > runs and stack == first_stack and id(awaited) != first_awaited
        return came_round_again or (asleep_for is None and cpython.lists_its_timers(type(task.get_loop())))

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        starter = None if self.starter is None else alive.get(self.starter.creation.serial)
        return starter or in_leaked_thread(self.creation, self.loop, alive)

    def is_harmless(self) -> bool:
        """A library's private task that ends with its loop, and that no method could have stopped, is no leak."""
        note, body = self.note, self.note.body
        ends_with_loop = self.loop.closed or self.loop.is_managed
        if body is None or body.user or body.standard or not ends_with_loop:
            return False
        is_private = body.code.co_name.startswith("_") or "<locals>" in body.code.co_qualname
        starters = library_calls(note.stack)
        runs_users_code = any(info.user for info, _ in self.stack())
        return is_private and bool(starters) and not runs_users_code and not can_be_stopped([body, *starters])

    def can_interfere(self) -> bool:
        return not self.note.fate and not self.loop.closed

    def stack(self) -> RawStack:
        task = self.pending_task()
        return (
            self.note.stack_at_end
            if self.note.fate or task is None
            else coroutines.await_stack(self._stacks.code, task)
        )

    def describe(self, parts: Sequence[Record]) -> Description:
        task = self.pending_task()
        fate = self.note.fate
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
