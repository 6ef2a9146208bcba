"""Loop callbacks act for whoever registered them."""

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from types import BuiltinMethodType, FrameType, FunctionType, ModuleType
from typing import Any

from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...ownership.records import Creation, Description, Record, State
from ...runtime import cpython
from ...runtime.names import code_of, dotted_name
from ...runtime.patching import Function
from ...runtime.real import current_ident
from .loops import LoopRecord, Loops

_SCHEDULING_MODULE = "asyncio.base_events"
_FROM_ANOTHER_THREAD = f"{_SCHEDULING_MODULE}.BaseEventLoop.call_soon_threadsafe"
_Handed = tuple[weakref.ref[Any], weakref.ref[Any], Creation]
"""A handle, its loop, and who handed it over."""


class HandedCallback(Record):
    """Work sent to another thread's loop. Until it has run, we cannot know what it will start."""

    kind = "task"

    def __init__(self, creation: Creation, callback: object, loop: LoopRecord, is_queued: Callable[[], bool]) -> None:
        super().__init__(creation)
        self.target = dotted_name(callback)
        self.name = self.target.rpartition(".")[2]
        self._is_queued = is_queued
        self._loop = loop

    def state(self) -> State:
        return State.RUNNING if self._is_queued() and self._loop.state_of_pending() is State.RUNNING else State.GONE

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(problem="was left queued on a busy loop by", fix="wait until it has run")


class Callbacks(BuiltInDetector):
    kind = "task"

    def __init__(self) -> None:
        self.known_tasks: Container[int] = ()
        self.on_unknown_task: Callable[[Any, FrameType], None] = lambda task, frame: None
        self.on_failed_task: Callable[[Any], None] = lambda task: None
        self.is_creating_task = False
        """Spares on_unknown_task the first step of a task that create_task is about to record."""
        self.on_timer: Callable[[Any, object, LoopRecord, Creation], None] = lambda timer, callback, loop, creation: (
            None
        )
        self.on_timer_fired: Callable[[object], None] = lambda timer: None
        self.creations: dict[int, Creation] = {}
        """By id of the handle, until it runs. Each new handle replaces what a dead one left under its id."""
        self._handed: dict[int, _Handed] = {}
        """Those from other threads. Nearly all have run by the next sweep, so only the rest get a record."""
        self._recorded: weakref.WeakSet[Creation] = weakref.WeakSet()

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops = self.needs(Loops)
        self.observer.when_imported("asyncio", self._patch_handles)
        self._loops.for_each_loop_class(self._patch_uvloop)
        self.listen("sweep", self._sweep)

    def _patch_handles(self, asyncio: ModuleType) -> None:
        # Saved, since a test may mock them.
        self._task_class, self._timer_class = asyncio.Task, asyncio.TimerHandle
        self.patcher.wrap(asyncio.Handle, "__init__", self._watch_registration)
        self.patcher.wrap(asyncio.Handle, cpython.RUN_HANDLE, self._watch_callback)

    def _watch_registration(self, original: Function) -> Function:
        task_class, timer_class, creations = self._task_class, self._timer_class, self.creations
        ownership, debug_trace_of, get_frame = self.ownership, cpython.debug_trace_of, cpython.get_frame

        def make_handle(handle: Any, callback: Any, args: Any, loop: Any, context: Any = None) -> None:
            original(handle, callback, args, loop, context)
            try:  # cheaper than `with`, and this runs for every step of every task
                if trace := debug_trace_of(handle):
                    del trace[-1]
                kind = type(callback)
                if creations:
                    creations.pop(id(handle), None)
                if kind is BuiltinMethodType and isinstance(callback.__self__, task_class):
                    return  # it wakes a task
                if kind is not FunctionType and kind.__name__ == cpython.TASK_STEP:
                    if not self.is_creating_task and id(callback.__self__) not in self.known_tasks:
                        self.on_unknown_task(callback.__self__, get_frame(1))
                elif isinstance(handle, timer_class):
                    self._register_timer(handle, callback, loop, get_frame(1))
                elif context is not None:
                    creations[id(handle)] = self._creation_of_done_callback(callback, args, loop)
                else:
                    creation = creations[id(handle)] = ownership.creation(get_frame(1))
                    for info, _ in creation.stack[:3]:
                        if info.dotted == _FROM_ANOTHER_THREAD:
                            self._hand_over(handle, loop, creation)
                            break
            except Exception as error:
                self.guard.caught(error)

        return make_handle

    def _register_timer(self, timer: object, callback: object, loop: object, frame: FrameType) -> None:
        if not _is_asyncios_own_timer(frame):
            creation = self.creations[id(timer)] = self.ownership.creation(frame.f_back or frame)
            self.on_timer(timer, callback, self._loops.record_of(loop), creation)

    def _creation_of_done_callback(self, callback: object, args: Any, event_loop: object) -> Creation:
        """add_done_callback is C code, so we see only who finished the future."""
        ownership = self.ownership
        finisher = ownership.running() or ownership.creation_for(ownership.current)
        if args and isinstance(args[0], self._task_class):
            return finisher
        loop = self._loops.record_of(event_loop)
        if not loop.creation.owner.is_wide_fixture:
            return finisher
        # On a shared loop the callback may be any fixture's, unless the finisher's own body defines it.
        body = finisher.owner.code
        code: Any = code_of(callback)
        is_own = body is not None and code is not None and code.co_qualname.startswith(f"{body.co_qualname}.")
        return finisher if is_own or finisher.owner.lifetime.test is None else loop.creation

    def _hand_over(self, handle: object, loop: object, creation: Creation) -> None:
        if creation.owner.lifetime.ended_at is None and creation.owner.type != "session":
            self._handed[id(handle)] = (weakref.ref(handle), weakref.ref(loop), creation)

    def _sweep(self) -> None:
        for key, handed in self._handed.copy().items():
            handle, loop, creation = handed[0](), handed[1](), handed[2]
            if handle is None or loop is None:
                self._handed.pop(key, None)
            elif creation not in self._recorded:
                self._recorded.add(creation)
                callback = handle.__wrapped__ if type(handle) is _Acting else cpython.handle_callback(handle)
                is_queued = functools.partial(self._is_queued, key, handed)
                self.inventory.add(HandedCallback(creation, callback, self._loops.record_of(loop), is_queued))

    def _is_queued(self, key: int, handed: _Handed) -> bool:
        return self._handed.get(key) is handed and handed[0]() is not None

    def _has_run(self, handle: object) -> None:
        self._handed.pop(id(handle), None)

    def _watch_callback(self, original: Function) -> Function:
        creations, handed, acting, timer_class = self.creations, self._handed, self.ownership.acting, self._timer_class
        task_that_failed_in = cpython.task_that_failed_in

        def run_callback(handle: Any) -> Any:
            creation = creations.pop(id(handle), None) if creations else None
            if creation is not None:  # as Ownership.act_as does, which would double the cost
                previous = acting.get(ident := current_ident())
                acting[ident] = creation
            try:
                return original(handle)
            finally:
                if creation is not None:
                    if previous is None:
                        acting.pop(ident, None)
                    else:
                        acting[ident] = previous
                    if isinstance(handle, timer_class):
                        self.on_timer_fired(handle)
                    elif handed:
                        handed.pop(id(handle), None)
                elif task_that_failed_in(handle) is not None:
                    self.on_failed_task(task_that_failed_in(handle))
                del handle  # a failed callback's traceback reaches this frame, and would close a cycle

        return run_callback

    def _patch_uvloop(self, cls: type) -> None:
        if cpython.lists_its_timers(cls):
            return
        # Its handles are C objects, so the callback itself has to carry the owner.
        for name, position in (("call_soon", 0), ("call_soon_threadsafe", 0), ("call_later", 1)):
            self.patcher.wrap(cls, name, functools.partial(self._carry_owner, name, position))

    def _carry_owner(self, name: str, position: int, original: Function) -> Function:
        ownership = self.ownership

        def schedule(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if kwargs.get("context") is None and len(args) > position and callable(args[position]):
                with self.guard:
                    creation = ownership.creation(cpython.get_frame(1))
                    callback = _Acting(args[position], creation, ownership.act_as, self._has_run)
                    if name == "call_soon_threadsafe":
                        self._hand_over(callback, loop, creation)
                    args = (*args[:position], callback, *args[position + 1 :])
            return original(loop, *args, **kwargs)

        return schedule


def _is_asyncios_own_timer(frame: FrameType) -> bool:
    """The timer of a sleep or a timeout ends with its task. `frame` is that of TimerHandle.__init__."""
    caller = frame.f_back
    while caller is not None and caller.f_globals.get("__name__") == _SCHEDULING_MODULE:
        caller = caller.f_back
    module = str(caller and caller.f_globals.get("__name__"))
    return module.startswith("asyncio.") and module != "asyncio.events"


class _Acting:
    """A callback that acts for whoever registered it, and otherwise looks like itself."""

    def __init__(
        self,
        callback: Function,
        creation: Creation,
        act_as: Callable[[Creation | None], Creation | None],
        has_run: Callable[[object], None],
    ) -> None:
        self._has_run = has_run
        self.__wrapped__ = callback
        self._creation = creation
        self._act_as = act_as

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        creation = self._creation  # creation_of_failed finds it in the traceback
        previous = self._act_as(creation)
        try:
            return self.__wrapped__(*args)
        finally:
            self._act_as(previous)
            self._has_run(self)
            del self, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def creation_of_failed(error: BaseException) -> Creation | None:
    """Of the uvloop callback that raised it, which has stopped acting by the time that its loop handles the error."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code is not _Acting.__call__.__code__:
        trace = trace.tb_next
    creation: Any = trace and cpython.frame_values(trace.tb_frame, ("creation",))[0]
    return creation if isinstance(creation, Creation) else None
