"""See asyncio tasks being made, and call the judge before their loop ends."""

import weakref
from collections.abc import Callable
from types import CoroutineType, FrameType, ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.known_code import RUNNER_TASKS
from ...runtime.names import dotted_name
from ...runtime.patching import Function
from ..code_info import CodeInfo, CodeTable, RawStack
from ..notes import NotesByObject, StartNote
from ..recorder import Watcher
from ..stack_reading import positions_given
from . import coroutines
from .loops import LoopNote, LoopWatcher, message_of


class TaskNote(StartNote):
    kind = "task"
    loop: LoopNote
    body: CodeInfo | None = None
    spared = False
    has_failure = was_read = False
    """The first says that its error has been noted, and the second that we saw somebody retrieve it."""
    fate = ""
    """It is set when the task was found pending as its loop or its life ended, after which it cannot be examined."""
    fate_came_before = 0
    stack_at_end: RawStack = ()
    signal: Callable[[], Any] | None = None
    """This leads to the event or queue on which it then waited."""

    def is_over(self) -> bool:
        if self.fate:
            return False
        task = self.ref()
        return task is None or (task.done() and not cpython.exception_is_unread(task))

    @property
    def is_runners_own(self) -> bool:
        """Tell whether it is a runner's main task, or the one that closes an abandoned async generator."""
        if self.may_stand_in or self.target == coroutines.GENERATOR_CLOSER:
            return True
        for info, _ in self.stack:
            if info.awaits_task or not (info.hidden or info.package == "asyncio"):
                return info.awaits_task and (self.loop.is_managed or info.class_name == "Runner")
        return False

    def shown_name(self, task: Any) -> str:
        name = task.get_name() if hasattr(task, "get_name") else self.name
        # "Task-17" says nothing, and changes from run to run.
        is_default = not name or (name.startswith("Task-") and name[5:].isdigit())
        return self.target.rpartition(".")[2] if is_default else name

    def freeze(self, task: Any, fate: str, code: CodeTable, serial: int) -> None:
        self.fate, self.fate_came_before, self.name = fate, serial, task.get_name()
        self.stack_at_end = coroutines.await_stack(code, task)
        if (signal := coroutines.awaited_signal(task)) is not None:
            self.signal = weakref.ref(signal)


class TaskWatcher(Watcher):
    kind = "task"

    def start(self) -> None:
        self.notes: NotesByObject[TaskNote] = NotesByObject()
        self.is_creating_task = False
        """This spares `on_first_step` a task that create_task is about to note."""
        self.on_failed_task: Callable[[Any], None] = lambda task: None
        self.after_runner_cancelled: Callable[[], None] = lambda: None
        self._loops = self.recorder.watcher(LoopWatcher)
        self.observer.when_imported("asyncio", self._patch_asyncio)
        self._loops.for_each_loop_class(self._patch_loop)

    def _patch_asyncio(self, asyncio: ModuleType) -> None:
        # These are saved, since a test may mock them.
        self.all_tasks, self._current_task = asyncio.all_tasks, asyncio.current_task
        self._running_loop = cpython.running_loop_getter(asyncio)
        if self.running not in self.recorder.sources:
            self.recorder.sources.insert(0, self.running)
            self._loops.has_pending_work.append(lambda loop, note: bool(self.all_tasks(loop)))
        self.patcher.wrap(asyncio.runners, cpython.CANCEL_ALL_TASKS, self._watch_runner_cancel)

    def _patch_loop(self, cls: type) -> None:
        self.patcher.wrap(cls, "create_task", self._watch_create_task)
        self.patcher.wrap(cls, "call_exception_handler", self._watch_destruction)

    def note_of(self, task: object) -> TaskNote | None:
        """This also works while the task is being collected."""
        note = self.notes.by_id.get(id(task))
        return note if note is not None and (note.ref() is task or note.ref() is None) else None

    def running(self, ident: int) -> TaskNote | None:
        if (loop := self._running_loop()) is None or (task := self._current_task(loop)) is None:
            return None
        note = self.notes.by_id.get(id(task))
        return note if note is not None and note.ref() is task else None

    def new_note(self, loop: object, coroutine: Any) -> TaskNote:
        note = TaskNote()
        note.loop = self._loops.note_of(loop)
        if type(coroutine) is not CoroutineType:
            note.target = dotted_name(type(coroutine))
            if note.target == coroutines.GENERATOR_CLOSER:
                closing = note.loop.generators_closing
                note.loop.generators_closing = [*(each for each in closing if not each.is_over()), note]
            return note
        body = self.code.known.get(id(coroutine.cr_code))
        if body is None and coroutine.cr_frame is not None:
            body = self.code.learn(coroutine.cr_frame)
        note.body, note.target = body, coroutine.__qualname__ if body is None else body.dotted
        if note.target in RUNNER_TASKS:
            note.may_stand_in = True
        return note

    def keep(self, task: Any, note: TaskNote) -> None:
        note.ref = weakref.ref(task)  # type: ignore[method-assign]
        self.notes.add(task, note)
        self.recorder.keep(note)

    def on_first_step(self, task: Any, scheduling: FrameType) -> None:
        """`asyncio.Task(coro)` bypasses create_task, but schedules its first step."""
        creator = scheduling.f_back and scheduling.f_back.f_back
        if creator is not None and not _is_loops_own(self.code.of(creator)):
            self.keep(task, self.recorder.fill(self.new_note(task.get_loop(), task.get_coro()), creator))

    def _watch_create_task(self, original: Function) -> Function:
        recorder, guard, get_frame = self.recorder, self.guard, cpython.get_frame

        def create_task(loop: Any, /, coro: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            note = previous = task = None
            may_be_eager = False
            try:  # This is cheaper than `with`, and a test may make many tasks.
                note = recorder.fill(self.new_note(loop, coro), get_frame(1), coro)
                if (note.receivers or note.variables) and any(info.awaits_task for info, _ in note.stack):
                    note.passed_through = positions_given(coro, note, get_frame(1))
                may_be_eager = "eager_start" in kwargs or loop.get_task_factory() is not None
                if may_be_eager:
                    previous = recorder.act_as(note)  # It would start before we know the task.
            except Exception as error:
                guard.caught(error)
            self.is_creating_task = not may_be_eager
            try:
                task = original(loop, coro, **kwargs) if kwargs else original(loop, coro)  # The second is cheaper.
                if note is not None:
                    self._created(task, note, may_be_eager)
                return task
            finally:
                self.is_creating_task = False
                if may_be_eager:
                    recorder.act_as(previous)
                del task, coro  # A failed eager task's traceback reaches this frame, and would close a cycle.

        return create_task

    def _created(self, task: Any, note: TaskNote, may_be_eager: bool) -> None:
        try:
            if may_be_eager and (earlier := self.notes.get(task)) is not None:
                earlier.spared = True  # A task factory made it, and we noticed that first.
            self.keep(task, note)
            if not may_be_eager:  # A factory may return any object, and its own frame ends the trace.
                if trace := cpython.debug_trace_of(task):
                    del trace[-1]
            elif cpython.exception_is_unread(task):
                self.on_failed_task(task)
        except Exception as error:
            self.guard.caught(error)

    def _watch_destruction(self, original: Function) -> Function:
        def call_exception_handler(loop: object, /, context: dict[str, Any]) -> Any:
            __tracebackhide__ = True
            with self.guard:
                if message_of(context).startswith("Task was destroyed but it is pending"):
                    self._destroyed(context.get("task"))
            return original(loop, context)

        return call_exception_handler

    def _destroyed(self, task: Any) -> None:
        note = None if task is None else self.note_of(task)
        if note is not None and not note.fate:
            fate = "garbage-collected while pending: nothing kept a reference to it"
            note.freeze(task, fate, self.code, self.recorder.next_serial())
            self.recorder.keep(note)

    def _watch_runner_cancel(self, original: Function) -> Function:
        def cancel_all_tasks(loop: object, /) -> Any:
            __tracebackhide__ = True
            had_work = False
            with self.guard:
                had_work = self._loops.before_end(loop, None)
            try:
                return original(loop)
            finally:
                if had_work:
                    with self.guard:
                        self.after_runner_cancelled()

        return cancel_all_tasks


def _is_loops_own(info: CodeInfo) -> bool:
    return info.code.co_name == "create_task" and (info.standard or info.is_ours)
