"""Event loops and their callbacks: whose they are, and when they run and close.

A loop is no finding itself. The task, timer, thread and pool detectors build on this.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ..core import cpython
from ..core.identity import Entry, IdentityMap
from ..core.owners import Birth, Owner
from ..core.patching import Function
from ..core.real import Real
from ..core.tracking import State, Tracker

_SCHEDULING_MODULE = "asyncio.base_events"


class LoopRecord:
    ref: Entry["LoopRecord"]

    def __init__(self, birth: Birth, shows_timers: bool) -> None:
        self.birth = birth
        self.shows_timers = shows_timers
        self.is_managed = not any(site.user for site, _ in birth.stack)
        """Made by a test runner or another plugin, which will also close it."""
        self.closed = False
        self.runs = 0
        self.seconds_run = 0.0
        self.running_in: int | None = None
        self.awaited = 0
        """How many checks on this very loop are letting it run between looks."""

    def state_of_pending(self) -> State:
        """The state of a task or timer that is pending here."""
        if self.closed:
            return State.STUCK
        loop = self.ref()
        if self.awaited or (loop is not None and loop.is_running() and self.running_in != threading.get_ident()):
            return State.RUNNING
        # A thread of the user's may be about to run it.
        return State.STUCK if self.is_managed else State.WAITING

    @property
    def will_run_again(self) -> bool:
        return not self.closed and (self.is_managed or self.birth.owner.lifetime.ended_at is None)


class Loops(Tracker):
    kind = "task"

    def __init__(self) -> None:
        self.handing_off: dict[int, LoopRecord] = {}
        """By thread ident: the loop whose run_in_executor may be making its default executor."""
        self.on_default_executor: Callable[[object, LoopRecord], None] = lambda pool, loop: None
        self.on_close: list[Callable[[LoopRecord, bool], None]] = []
        """Called before a loop closes, with whether the user's own code closes it."""
        self.is_creating_task = False
        """Spares on_task_step the first step of a task that create_task is about to record."""
        self.on_task_step: Callable[[Any, FrameType], None] = lambda task, frame: None
        self.on_timer: Callable[[Any, object, LoopRecord, Birth], None] = lambda timer, callback, loop, birth: None
        self.on_timer_fired: Callable[[object], None] = lambda timer: None
        self._records: IdentityMap[LoopRecord] = IdentityMap()
        self._callbacks: IdentityMap[Birth] = IdentityMap()

    def install(self) -> None:
        self._shield = self.engine.shield(self.kind)
        self.for_each_loop_class(self._patch_loop)
        self.engine.when_imported(self.kind, "asyncio", self._patch_handles)
        self.engine.when_imported(self.kind, "uvloop", self._patch_uvloop_callbacks)

    def for_each_loop_class(self, patch: Callable[[type], None]) -> None:
        self.engine.when_imported(self.kind, "asyncio", lambda asyncio: patch(asyncio.BaseEventLoop))
        self.engine.when_imported(self.kind, "uvloop", lambda uvloop: patch(uvloop.Loop))

    def record_of(self, loop: object, made_in: FrameType | None = None) -> LoopRecord:
        record = self._records.get(loop)
        if record is None:
            ownership = self.engine.ownership
            birth = ownership.birth(made_in) if made_in else ownership.birth_for(ownership.session)
            if any(site.code.co_name == "get_event_loop" for site, _ in birth.stack[:6]):
                birth.owner = ownership.session  # the thread's implicit loop is a singleton
            record = LoopRecord(birth, cpython.lists_its_timers(type(loop)))
            record.ref = self._records.add(loop, record)
        return record

    def records(self) -> list[LoopRecord]:
        return self._records.values()

    def running_loop(self) -> LoopRecord | None:
        asyncio = sys.modules.get("asyncio")
        loop = asyncio and cpython.running_loop(asyncio)
        return None if loop is None else self.record_of(loop)

    def owner_of(self, loop: LoopRecord) -> Owner:
        """Who answers for the loop's helpers: the session, if the loop outlived its maker."""
        owner = loop.birth.owner
        return owner if owner.lifetime.ended_at is None else self.engine.ownership.session

    def owner_of_running_loop(self) -> Owner | None:
        loop = self.running_loop()
        return None if loop is None else self.owner_of(loop)

    def ends_with(self, loop: LoopRecord, owner: Owner) -> bool:
        """False if `owner` lives on while the loop ends, so that nothing on the loop outlives it."""
        if owner.type == "session":
            return False
        in_foreground = owner in self.engine.ownership.foreground
        return not owner.is_wide_fixture or owner.finished or in_foreground or owner is loop.birth.owner

    def _patch_loop(self, cls: type) -> None:
        wrap = self.engine.patcher.wrap
        wrap(cls, "__init__", self._watch_init)
        wrap(cls, "run_forever", self._watch_run)
        wrap(cls, "close", self._watch_close)
        wrap(cls, "run_in_executor", self._watch_hand_off)
        wrap(cls, "set_default_executor", self._watch_default_executor)

    def _watch_init(self, original: Function) -> Function:
        def make_loop(loop: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            with self._shield:
                self.record_of(loop, cpython.get_frame(1))
            original(loop, *args, **kwargs)

        return make_loop

    def _watch_run(self, original: Function) -> Function:
        ownership = self.engine.ownership

        def run_loop(loop: Any, /) -> Any:
            __tracebackhide__ = True
            record = None
            with self._shield:
                record = self.record_of(loop)
            if record is None or record.running_in is not None:
                return original(loop)
            # A callback that we did not see registered must not count against whichever test is running.
            is_shared = record.birth.owner.lifetime.test is None
            previous = ownership.act_as(record.birth) if is_shared else None
            record.running_in, began = threading.get_ident(), Real.monotonic()
            try:
                return original(loop)
            finally:
                record.running_in = None
                record.runs += 1
                record.seconds_run += Real.monotonic() - began
                if is_shared:
                    ownership.act_as(previous)

        return run_loop

    def _watch_close(self, original: Function) -> Function:
        def close(loop: Any, /) -> Any:
            __tracebackhide__ = True
            with self._shield:
                record = self._records.get(loop)
                if record is not None and not record.closed and not loop.is_running():
                    closer = cpython.get_frame(1)
                    while closer.f_back and self._is_loop_code(closer):
                        closer = closer.f_back
                    for listener in self.on_close:
                        listener(record, self.engine.sites.of(closer).user)
                    record.closed = True
            return original(loop)

        return close

    def _is_loop_code(self, frame: FrameType) -> bool:
        site = self.engine.sites.of(frame)
        is_loop_module = site.module.startswith("asyncio.") and site.module.endswith("_events")
        return is_loop_module or site.module == "contextlib" or site.module.startswith("pytest_threadguard.")

    def _watch_hand_off(self, original: Function) -> Function:
        def run_in_executor(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = threading.get_ident()
            with self._shield:
                self.handing_off[ident] = self.record_of(loop)
            try:
                return original(loop, *args, **kwargs)
            finally:
                self.handing_off.pop(ident, None)

        return run_in_executor

    def _watch_default_executor(self, original: Function) -> Function:
        def set_default_executor(loop: object, /, executor: object) -> None:
            __tracebackhide__ = True
            original(loop, executor)
            with self._shield:
                if executor is not None:
                    self.on_default_executor(executor, self.record_of(loop))

        return set_default_executor

    def _patch_handles(self, asyncio: ModuleType) -> None:
        self._asyncio = asyncio
        self.engine.patcher.wrap(asyncio.Handle, "__init__", self._watch_registration)
        self.engine.patcher.wrap(asyncio.Handle, cpython.RUN_HANDLE, self._watch_callback)

    def _watch_registration(self, original: Function) -> Function:
        asyncio, shield = self._asyncio, self._shield

        def make_handle(handle: Any, callback: Any, args: Any, loop: Any, context: Any = None) -> None:
            original(handle, callback, args, loop, context)
            try:  # cheaper than `with`, and this runs for every step of every task
                cpython.hide_wrapper_from_debug_trace(handle)
                kind = type(callback).__name__
                if kind == cpython.TASK_STEP:
                    if not self.is_creating_task:
                        self.on_task_step(callback.__self__, cpython.get_frame(1))
                elif kind != "builtin_function_or_method" or not isinstance(callback.__self__, asyncio.Task):
                    self._register(handle, callback, loop, context, cpython.get_frame(1))
            except Exception as error:
                shield.__exit__(None, error, error.__traceback__)

        return make_handle

    def _register(self, handle: Any, callback: object, loop: object, context: object, frame: FrameType) -> None:
        ownership = self.engine.ownership
        if isinstance(handle, self._asyncio.TimerHandle):
            if _is_asyncios_own_timer(frame):
                return
            birth = ownership.birth(frame.f_back or frame)
            self.on_timer(handle, callback, self.record_of(loop), birth)
        elif context is None:
            birth = ownership.birth(frame)
        else:
            # A future's callback. Its registration is invisible, so it acts for whoever finished the future.
            birth = ownership.actor() or ownership.birth_for(ownership.foreground[-1])
        self._callbacks.add(handle, birth)

    def _watch_callback(self, original: Function) -> Function:
        callbacks, act_as = self._callbacks.entries, self.engine.ownership.act_as

        def run_callback(handle: Any) -> Any:
            entry = callbacks.get(id(handle))
            previous = act_as(entry.value) if entry else None
            try:
                return original(handle)
            finally:
                if entry:
                    act_as(previous)
                    self.on_timer_fired(handle)
                del handle  # a failed callback's traceback reaches this frame, and would close a cycle

        return run_callback

    def _patch_uvloop_callbacks(self, uvloop: ModuleType) -> None:
        # Its handles are C objects, so the callback itself has to carry the owner.
        for name, position in (("call_soon", 0), ("call_soon_threadsafe", 0), ("call_later", 1)):
            self.engine.patcher.wrap(uvloop.Loop, name, functools.partial(self._carry_owner, position))

    def _carry_owner(self, position: int, original: Function) -> Function:
        ownership = self.engine.ownership

        def schedule(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if kwargs.get("context") is None and len(args) > position and callable(args[position]):
                with self._shield:
                    callback = _Acting(args[position], ownership.birth(cpython.get_frame(1)), ownership.act_as)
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

    def __init__(self, callback: Function, birth: Birth, act_as: Callable[[Birth | None], Birth | None]) -> None:
        self.__wrapped__ = callback
        self._birth = birth
        self._act_as = act_as

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        previous = self._act_as(self._birth)
        try:
            return self.__wrapped__(*args)
        finally:
            self._act_as(previous)
            del self, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
