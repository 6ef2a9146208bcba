"""See callbacks and timers being given to a loop. While one runs, it acts for whoever registered it."""

import functools
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, FrameType, MethodType, ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.names import code_of, dotted_name
from ...runtime.patching import Function
from ...runtime.real import Real, current_ident
from ..notes import LoopWorkNote, StartNote
from ..recorder import Watcher
from .loops import LoopNote, LoopWatcher
from .tasks import TaskWatcher

_SCHEDULING_MODULE = "asyncio.base_events"
_FROM_ANOTHER_THREAD = f"{_SCHEDULING_MODULE}.BaseEventLoop.call_soon_threadsafe"


class CallbackNote(StartNote):
    """It is judged only if it was sent to another thread's loop: until it has run, we cannot know what it starts."""

    kind = "task"
    loop: LoopNote
    is_waiting = True

    def is_over(self) -> bool:
        return not self.is_waiting or self.ref() is None


class TimerNote(CallbackNote):
    kind = "loop-timer"
    fired_at: float | None = None
    stops_loop = False
    cancels: Callable[[], Any] | None = None
    """This leads to the future that it would cancel."""

    def is_over(self) -> bool:
        return not self.is_waiting  # A handle that is collected while it is armed went with its loop.


class CallbackWatcher(Watcher):
    kind = "task"

    def start(self) -> None:
        self.notes: dict[int, StartNote] = {}
        """They go by the id of the handle, until it runs. Each new handle replaces what a dead one left there."""
        self._loops, self._tasks = self.recorder.watcher(LoopWatcher), self.recorder.watcher(TaskWatcher)
        self._loops.has_pending_work.append(lambda loop, note: note.has_timers and bool(self.timers_on(note)))
        self.observer.when_imported("asyncio", self._patch_handles)
        self._loops.for_each_loop_class(self._patch_uvloop)

    def timers_on(self, loop: LoopNote) -> list[TimerNote]:
        notes = self.notes.copy().values()
        return [each for each in notes if type(each) is TimerNote and each.loop is loop and each.is_waiting]

    def _patch_handles(self, asyncio: ModuleType) -> None:
        self._task_class, self._timer_class = asyncio.Task, asyncio.TimerHandle  # A test may mock them.
        self.patcher.wrap(asyncio.Handle, "__init__", self._watch_registration)
        self.patcher.wrap(asyncio.Handle, cpython.RUN_HANDLE, self._watch_callback)
        self.patcher.wrap(asyncio.TimerHandle, "cancel", self._watch_cancel)

    def _watch_registration(self, original: Function) -> Function:
        task_class, notes, tasks, task_notes = self._task_class, self.notes, self._tasks, self._tasks.notes
        debug_trace_of, get_frame = cpython.debug_trace_of, cpython.get_frame

        def make_handle(handle: Any, callback: Any, args: Any, loop: Any, context: Any = None) -> None:
            original(handle, callback, args, loop, context)
            try:  # This is cheaper than `with`, and runs for every step of every task.
                if trace := debug_trace_of(handle):
                    del trace[-1]
                if notes:
                    notes.pop(id(handle), None)
                kind = type(callback)
                if kind.__name__ == cpython.TASK_STEP:
                    if not tasks.is_creating_task and task_notes.get(callback.__self__) is None:
                        tasks.on_first_step(callback.__self__, get_frame(1))
                elif kind is not BuiltinMethodType or not isinstance(callback.__self__, task_class):  # no wake-up
                    self._register(handle, callback, args, loop, context, get_frame(1))
            except Exception as error:
                self.guard.caught(error)

        return make_handle

    def _register(self, handle: object, callback: Any, args: Any, loop: object, context: object, frame: Any) -> None:
        recorder = self.recorder
        if isinstance(handle, self._timer_class):
            if not _is_asyncios_own_timer(frame):
                self._register_timer(handle, callback, loop, frame.f_back or frame)
        elif context is None:
            self.notes[id(handle)] = note = recorder.fill(CallbackNote(), frame)
            for info, _ in note.stack[:3]:
                if info.dotted == _FROM_ANOTHER_THREAD:
                    self._keep(note, handle, loop)
        # add_done_callback is C code, so we see only who finished the future.
        elif args and isinstance(args[0], self._task_class):
            self.notes[id(handle)] = recorder.running() or recorder.fill_unseen(StartNote())
        else:
            work = LoopWorkNote(self._loops.note_of(loop), code_of(callback) or False)
            self.notes[id(handle)] = recorder.fill(work, None)

    def _keep(self, note: CallbackNote, handle: object, loop: object) -> None:
        note.ref, note.loop = weakref.ref(handle), self._loops.note_of(loop)  # type: ignore[method-assign]
        self.recorder.keep(note)

    def _register_timer(self, timer: object, callback: object, loop: object, frame: FrameType) -> None:
        self.notes[id(timer)] = note = self.recorder.fill(TimerNote(), frame)
        note.target = dotted_name(callback)
        note.name = note.target.rpartition(".")[2]
        receiver = callback.__self__ if isinstance(callback, MethodType | BuiltinMethodType) else None
        note.stops_loop = note.name == "stop" and receiver is loop
        if note.name == "cancel" and hasattr(type(receiver), "add_done_callback"):
            note.cancels = weakref.ref(receiver)
        self._keep(note, timer, loop)
        note.loop.has_timers = True

    def _watch_cancel(self, original: Function) -> Function:
        notes = self.notes

        def cancel(timer: object, /) -> Any:
            if notes and type(note := notes.pop(id(timer), None)) is TimerNote:
                note.is_waiting = False
            return original(timer)

        return cancel

    def _watch_callback(self, original: Function) -> Function:
        notes, acting, tasks = self.notes, self.recorder.acting, self._tasks
        task_that_failed_in = cpython.task_that_failed_in

        def run_callback(handle: Any) -> Any:
            note = notes.pop(id(handle), None) if notes else None
            if note is not None:  # This does what `act_as` does, which would double the cost.
                previous = acting.get(ident := current_ident())
                acting[ident] = note
            try:
                return original(handle)
            finally:
                if note is None:
                    if task_that_failed_in(handle) is not None:
                        tasks.on_failed_task(task_that_failed_in(handle))
                else:
                    if previous is None:
                        acting.pop(ident, None)
                    else:
                        acting[ident] = previous
                    if isinstance(note, CallbackNote) and note.ref() is handle:
                        _has_run(note)
                del handle  # A failed callback's traceback reaches this frame, and would close a cycle.

        return run_callback

    def _patch_uvloop(self, cls: type) -> None:
        if cpython.lists_its_timers(cls):
            return
        # Its handles are C objects, so the callback itself has to carry the owner.
        for name, position in (("call_soon", 0), ("call_soon_threadsafe", 0), ("call_later", 1)):
            self.patcher.wrap(cls, name, functools.partial(self._carry_owner, name, position))

    def _carry_owner(self, name: str, position: int, original: Function) -> Function:
        def schedule(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if kwargs.get("context") is None and len(args) > position and callable(args[position]):
                with self.guard:
                    note = self.recorder.fill(CallbackNote(), cpython.get_frame(1))
                    callback = _Acting(args[position], note, self.recorder.act_as)
                    if name == "call_soon_threadsafe":
                        self._keep(note, callback, loop)
                    args = (*args[:position], callback, *args[position + 1 :])
            return original(loop, *args, **kwargs)

        return schedule


def _has_run(note: CallbackNote) -> None:
    note.is_waiting = False
    if type(note) is TimerNote:
        note.fired_at = Real.monotonic()


def _is_asyncios_own_timer(frame: FrameType) -> bool:
    """The timer of a sleep or a timeout ends with its task. `frame` is that of TimerHandle.__init__."""
    caller = frame.f_back
    while caller is not None and caller.f_globals.get("__name__") == _SCHEDULING_MODULE:
        caller = caller.f_back
    module = str(caller and caller.f_globals.get("__name__"))
    return module.startswith("asyncio.") and module != "asyncio.events"


class _Acting:
    """A callback that acts for whoever registered it, and otherwise looks like itself."""

    def __init__(self, callback: Function, note: CallbackNote, act_as: Function) -> None:
        self.__wrapped__ = callback
        self._note = note
        self._act_as = act_as

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        note = self._note  # `note_of_failed` finds it in the traceback.
        previous = self._act_as(note)
        try:
            return self.__wrapped__(*args)
        finally:
            self._act_as(previous)
            _has_run(note)
            del self, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def callback_of(handle: Any) -> object:
    return handle.__wrapped__ if type(handle) is _Acting else cpython.handle_callback(handle)


def note_of_failed(error: BaseException) -> StartNote | None:
    """Return that of the uvloop callback that raised it, which has stopped acting when its loop handles the error."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code is not _Acting.__call__.__code__:
        trace = trace.tb_next
    note: Any = trace and cpython.frame_values(trace.tb_frame, ("note",))[0]
    return note if isinstance(note, StartNote) else None
