"""See asyncio tasks being made, and examine them before their loop ends."""

from collections import OrderedDict
from types import FrameType, ModuleType
from typing import Any

from ...introspection import coroutines
from ...introspection.stacks import CodeInfo, RawStack
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Creation, Lifetime
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.known_code import RUNNER_TASKS, SUPERVISING_MODULES
from ...runtime.patching import Function
from ...runtime.real import Real, pause
from .callbacks import Callbacks
from .late_cancel import LateCancel
from .loops import LoopRecord, Loops, message_of
from .task_record import TaskRecord

_REACH = 24
"""Tasks are too many to search their whole stack for a fixture, an import or a cache."""
_REMEMBERED_AFTER_COLLECTION = 200
_UNSUPERVISED_CALLS = {"create_task", "ensure_future", "_ensure_future", "callback", "factory"}


class Tasks(BuiltInDetector):
    kind = "task"

    def __init__(self) -> None:
        self._records: IdentityMap[TaskRecord] = IdentityMap(self._collected)
        self._recently_collected: OrderedDict[int, TaskRecord] = OrderedDict()
        self._late_cancel = LateCancel()

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops, self._callbacks = self.needs(Loops), self.needs(Callbacks)
        self._loops.on_close.append(self._before_close)
        self._callbacks.known_tasks, self._callbacks.on_unknown_task = self._records.entries, self._notice_direct_task
        self.observer.when_imported("asyncio", self._patch_asyncio)
        self._loops.for_each_loop_class(self._patch_loop)
        self.listen("snapshot", self._snapshot)
        self.listen("before_teardown", self._late_cancel.teardown_begins)
        self.listen("after_teardown", self._late_cancel.teardown_ends)
        self.listen("before_judging", self._before_judging)
        self.listen("release", self._release)

    def _snapshot(self, alive: dict[str, object]) -> None:
        loops = filter(None, (record.ref() for record in self._loops.records() if not record.closed))
        alive[self.kind] = tuple(task for loop in loops for task in self._all_tasks(loop))

    def _release(self) -> None:
        self._records.stop_calling_back()
        self._late_cancel.teardown_ends()

    def _before_judging(self, lifetime: Lifetime) -> None:
        if lifetime.policy.loop_grace:
            records = [each for each in lifetime.resources.copy() if isinstance(each, TaskRecord)]
            for loop in {record.loop: None for record in records if record.loop.creation.owner.is_wide_fixture}:
                self._run_for(loop, [record for record in records if record.loop is loop])

    def _patch_asyncio(self, asyncio: ModuleType) -> None:
        self._all_tasks, self._current_task = asyncio.all_tasks, asyncio.current_task  # a test may mock them
        self._running_loop = cpython.running_loop_getter(asyncio)
        self.ownership.running_task = self.running
        self.patcher.wrap(asyncio.runners, cpython.CANCEL_ALL_TASKS, self._watch_runner_cancel)

    def _patch_loop(self, cls: type) -> None:
        self.patcher.wrap(cls, "create_task", self._watch_create_task)
        self.patcher.wrap(cls, "call_exception_handler", self._watch_destruction)

    def record_of(self, task: object) -> TaskRecord | None:
        """Also while the task is being collected."""
        return self._records.get(task) or self._recently_collected.get(id(task))

    def running(self) -> TaskRecord | None:
        if (loop := self._running_loop()) is None or (task := self._current_task(loop)) is None:
            return None
        entry = self._records.entries.get(id(task))
        return None if entry is None else entry.value

    def _watch_create_task(self, original: Function) -> Function:
        ownership, guard, callbacks = self.ownership, self.guard, self._callbacks

        def create_task(loop: Any, /, coro: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            record = previous = task = None
            may_be_eager = False
            try:  # cheaper than `with`, and a test may make many tasks
                parent = self.running()
                creation = ownership.creation(cpython.get_frame(1), coro, False, _REACH, parent)
                record = self._new_record(loop, coro, creation, parent)
                may_be_eager = "eager_start" in kwargs or loop.get_task_factory() is not None
                if may_be_eager:
                    previous = ownership.act_as(creation)  # it would start before we can record it
            except Exception as error:
                guard.caught(error)
            callbacks.is_creating_task = not may_be_eager
            try:
                task = original(loop, coro, **kwargs) if kwargs else original(loop, coro)  # the second is cheaper
                if record is not None:
                    self._track(task, record)
                    if may_be_eager and cpython.exception_is_unread(task):
                        callbacks.on_failed_task(task)
                return task
            finally:
                callbacks.is_creating_task = False
                if may_be_eager:
                    ownership.act_as(previous)
                del task, coro  # a failed eager task's traceback reaches this frame, and would close a cycle

        return create_task

    def _new_record(self, loop: object, coroutine: object, creation: Creation, parent: TaskRecord | None) -> TaskRecord:
        stacks = self.stacks
        target = coroutines.coroutine_name(stacks, coroutine)
        its_loop = parent.loop if parent is not None and parent.loop.ref() is loop else self._loops.record_of(loop)
        record = TaskRecord(creation, target, its_loop, stacks)
        creation.stands_in = target in RUNNER_TASKS
        if creation.parent and parent is not None:
            record.parent = parent.ref
            if _is_supervised(creation.stack):
                record.starter = parent
                if (ended := parent.starter) is not None and ended.pending_task() is None:
                    parent.starter = ended.starter  # or a chain of tasks would keep the record of each
        return record

    def _track(self, task: Any, record: TaskRecord) -> None:
        try:
            if id(task) in self._records.entries and (earlier := self._records.pop(task)) is not None:
                earlier.forget()  # a task factory made it, and we noticed that first
            record.ref = self._records.add(task, record)
            self.inventory.add(record)
            if record.target == coroutines.GENERATOR_CLOSER:
                record.loop.generators_closing = [*(ref for ref in record.loop.generators_closing if ref()), record.ref]
            if self._recently_collected:
                self._recently_collected.clear()
            if trace := cpython.debug_trace_of(task):
                del trace[-1]
        except Exception as error:
            self.guard.caught(error)

    def _notice_direct_task(self, task: Any, scheduling: FrameType) -> None:
        """`asyncio.Task(coro)` bypasses create_task, but schedules its first step."""
        creator = scheduling.f_back and scheduling.f_back.f_back
        if creator is not None and not _is_loops_own(self.stacks.of(creator)):
            self._record_unseen(task, self.ownership.creation(creator))

    def _record_unseen(self, task: Any, creation: Creation) -> TaskRecord:
        record = self._new_record(task.get_loop(), task.get_coro(), creation, self.running())
        record.ref = self._records.add(task, record)
        self.inventory.add(record)
        return record

    def _collected(self, task_id: int, record: TaskRecord) -> None:
        """Only its finalizer, which runs after this, can tell whether it was still pending."""
        if not record.fate:
            record.forget()
            self._recently_collected[task_id] = record
            if len(self._recently_collected) > _REMEMBERED_AFTER_COLLECTION:
                self._recently_collected.popitem(last=False)

    def _watch_destruction(self, original: Function) -> Function:
        def call_exception_handler(loop: object, /, context: dict[str, Any]) -> Any:
            __tracebackhide__ = True
            with self.guard:
                if message_of(context).startswith("Task was destroyed but it is pending"):
                    self._destroyed(context.get("task"))
            return original(loop, context)

        return call_exception_handler

    def _destroyed(self, task: Any) -> None:
        record = self._records.get(task) or self._recently_collected.pop(id(task), None)
        if record is None or record.fate or record.spared or record.creation.rating or record.is_runners_own:
            return
        if not record.creation.owner.lifetime.settled:
            record.freeze(task, "garbage-collected while pending: nothing kept a reference to it")
            self.inventory.add(record)

    def _watch_runner_cancel(self, original: Function) -> Function:
        def cancel_all_tasks(loop: object, /) -> Any:
            __tracebackhide__ = True
            frozen = []
            with self.guard:
                frozen = self._examine(self._loops.record_of(loop), "pending until the runner cancelled it", False)
            try:
                return original(loop)
            finally:
                with self.guard:
                    self._late_cancel.watch(frozen)

        return cancel_all_tasks

    def _before_close(self, loop: LoopRecord, by_user: bool) -> None:
        frozen = self._examine(loop, "pending when its loop was closed", by_user)
        if not by_user:
            self._late_cancel.watch(frozen)

    def _examine(self, loop: LoopRecord, fate: str, by_user: bool) -> list[TaskRecord]:
        """Decide now about each task, since the end of the loop destroys the evidence."""
        records = self._pending_on(loop)
        if not by_user and loop.is_managed and self._run_for(loop, records):
            records = self._pending_on(loop)
        leaked = []
        for record in records:
            is_fine = record.is_runners_own or not self._loops.ends_with(loop, record.creation.owner)
            if not is_fine and not by_user:
                # A runner's task is pending here only if the test was interrupted.
                is_fine = record.is_winding_down() or _serves_a_runner(record)
            if is_fine:
                record.spared = True
            else:
                leaked.append(record)
        for record in leaked:
            if (task := record.pending_task()) is not None:
                record.freeze(task, f"cancelled, but still {fate}" if task.cancelling() else fate)
        return leaked

    def _pending_on(self, loop: LoopRecord) -> list[TaskRecord]:
        ownership, records = self.ownership, []
        owner = self._loops.owner_of(loop)
        if ownership.test is not None and owner.lifetime is ownership.test.lifetime:
            owner = ownership.test
        event_loop = loop.ref()
        for task in () if event_loop is None else self._all_tasks(event_loop):
            record = self._records.get(task) or self._record_unseen(task, ownership.creation_for(owner))
            if not (record.fate or record.spared or record.creation.rating):
                records.append(record)
        return sorted(records, key=lambda record: record.creation.serial)

    def _run_for(self, loop: LoopRecord, records: list[TaskRecord]) -> bool:
        """With loop_grace, step a stopped loop until these end. Its own clock may be frozen."""
        event_loop = loop.ref()
        graces = {record: record.creation.owner.lifetime.policy.loop_grace for record in records}
        if not any(graces.values()) or event_loop is None or event_loop.is_running() or event_loop.is_closed():
            return False
        if self._running_loop() is not None:
            return False
        groups = [each for each in records if not each.is_runners_own and self.rater.rate(each).severity > Severity.OFF]
        deadline = Real.monotonic() + max(graces.values())
        while any(record.pending_task() for record in groups) and Real.monotonic() < deadline:
            event_loop.call_soon(event_loop.stop)
            event_loop.run_forever()
            self.inventory.grace_pauses += 1
            pause(0.001)
        return True


def _is_loops_own(info: CodeInfo) -> bool:
    return info.code.co_name == "create_task" and (info.standard or info.is_ours)


def _is_supervised(stack: RawStack) -> bool:
    """Made by gather, wait_for, a task group or the like, on behalf of the task that awaits it."""
    for info, _ in stack:
        if info.module not in SUPERVISING_MODULES:
            return False
        if info.class_name or info.code.co_name not in _UNSUPERVISED_CALLS:
            return True
    return False


def _serves_a_runner(record: TaskRecord) -> bool:
    starter = record.starter
    return (
        starter is not None
        and starter.pending_task() is not None
        and (starter.is_runners_own or _serves_a_runner(starter))
    )
