"""Loop callbacks act for whoever registered them."""

import functools
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from ...core.monitor import BuiltInDetector
from ...core.records import Creation, Description, Record, State
from ...model.detector import Monitor
from ...runtime import cpython
from ...runtime.identity import Entry, IdentityMap
from ...runtime.names import code_of, dotted_name
from ...runtime.patching import Function
from .loops import LoopRecord, Loops

_SCHEDULING_MODULE = "asyncio.base_events"


class HandedCallback(Record):
    """Work sent to another thread's loop. Until it has run, we cannot know what it will start."""

    kind = "task"
    ref: Entry["HandedCallback"]

    def __init__(self, creation: Creation, callback: object, loop: LoopRecord) -> None:
        super().__init__(creation)
        self.target = dotted_name(callback)
        self.name = self.target.rpartition(".")[2]
        self.has_run = False
        self._loop = loop

    def state(self) -> State:
        is_queued = not self.has_run and self.ref() is not None
        return State.RUNNING if is_queued and self._loop.state_of_pending() is State.RUNNING else State.GONE

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(problem="was left queued on a busy loop by", fix="wait until it has run")


class Callbacks(BuiltInDetector):
    kind = "task"

    def __init__(self) -> None:
        self.is_creating_task = False
        """Spares on_task_step the first step of a task that create_task is about to record."""
        self.on_task_step: Callable[[Any, FrameType], None] = lambda task, frame: None
        self.on_timer: Callable[[Any, object, LoopRecord, Creation], None] = lambda timer, callback, loop, creation: (
            None
        )
        self.on_timer_fired: Callable[[object], None] = lambda timer: None
        self._creations: IdentityMap[Creation] = IdentityMap()
        self._handed: IdentityMap[HandedCallback] = IdentityMap(lambda _, record: record.forget())

    def start_monitoring(self, monitor: Monitor) -> None:
        self._loops = self.needs(Loops)
        self.observer.when_imported("asyncio", self._patch_handles)
        self._loops.for_each_loop_class(self._patch_uvloop)

    def _patch_handles(self, asyncio: ModuleType) -> None:
        # Saved, since a test may mock them.
        self._task_class, self._timer_class = asyncio.Task, asyncio.TimerHandle
        self.patcher.wrap(asyncio.Handle, "__init__", self._watch_registration)
        self.patcher.wrap(asyncio.Handle, cpython.RUN_HANDLE, self._watch_callback)

    def _watch_registration(self, original: Function) -> Function:
        task_class, guard = self._task_class, self.guard

        def make_handle(handle: Any, callback: Any, args: Any, loop: Any, context: Any = None) -> None:
            original(handle, callback, args, loop, context)
            try:  # cheaper than `with`, and this runs for every step of every task
                cpython.hide_wrapper_from_debug_trace(handle)
                kind = type(callback).__name__
                if kind == cpython.TASK_STEP:
                    if not self.is_creating_task:
                        self.on_task_step(callback.__self__, cpython.get_frame(1))
                elif kind != "builtin_function_or_method" or not isinstance(callback.__self__, task_class):
                    self._register(handle, callback, args, self._loops.record_of(loop), context, cpython.get_frame(1))
            except Exception as error:
                guard.caught(error)

        return make_handle

    def _register(
        self, handle: Any, callback: object, args: Any, loop: LoopRecord, context: object, frame: FrameType
    ) -> None:
        ownership = self.ownership
        if isinstance(handle, self._timer_class):
            if _is_asyncios_own_timer(frame):
                return
            creation = ownership.creation(frame.f_back or frame)
            self.on_timer(handle, callback, loop, creation)
        elif context is None:
            creation = ownership.creation(frame)
            if any(info.code.co_name == "call_soon_threadsafe" and info.standard for info, _ in creation.stack[:3]):
                self._hand_over(handle, callback, loop, creation)
        else:
            creation = self._creation_of_done_callback(callback, args, loop)
        self._creations.add(handle, creation)

    def _creation_of_done_callback(self, callback: object, args: Any, loop: LoopRecord) -> Creation:
        """add_done_callback is C code, so we see only who finished the future."""
        ownership = self.ownership
        finisher = ownership.running() or ownership.creation_for(ownership.current)
        if not loop.creation.owner.is_wide_fixture or (args and isinstance(args[0], self._task_class)):
            return finisher
        # On a shared loop the callback may be any fixture's, unless the finisher's own body defines it.
        body = finisher.owner.code
        code: Any = code_of(callback)
        is_own = body is not None and code is not None and code.co_qualname.startswith(f"{body.co_qualname}.")
        return finisher if is_own or finisher.owner.lifetime.test is None else loop.creation

    def _hand_over(self, handle: object, callback: object, loop: LoopRecord, creation: Creation) -> None:
        if creation.owner.type != "session" and creation.owner.lifetime.ended_at is None:
            record = HandedCallback(creation, callback, loop)
            record.ref = self._handed.add(handle, record)
            self.inventory.add(record)

    def _has_run(self, handle: object) -> None:
        if (record := self._handed.pop(handle)) is not None:
            record.has_run = True
            record.forget()

    def _watch_callback(self, original: Function) -> Function:
        creations, act_as = self._creations.entries, self.ownership.act_as

        def run_callback(handle: Any) -> Any:
            entry = creations.get(id(handle))
            previous = act_as(entry.value) if entry else None
            try:
                return original(handle)
            finally:
                if entry:
                    act_as(previous)
                    self.on_timer_fired(handle)
                    self._has_run(handle)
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
                        self._hand_over(callback, args[position], self._loops.record_of(loop), creation)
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
