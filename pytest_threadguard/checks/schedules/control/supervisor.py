"""Let a test's threads run freely, knowing what each waits for, so that a run that hangs can be unwound."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ....model.findings import Note
from ....recorder.guard import CrashGuard
from ....reports.text import frame_lines
from ....run import Run
from ....runtime import cpython, cpython_sync
from ....runtime.identity import IdentityMap
from ....runtime.interrupter import Interruption
from ....runtime.patching import Patcher
from ....runtime.raw_locks import Mutex, force_release, is_free
from ....runtime.real import Real
from ....runtime.ticker import Ticker
from ...sync.callers import Use, real_caller, use_in
from ...sync.held_locks import HeldLocks
from ...sync.hooks import Attempt, Hooks
from ...sync.signals import ITEM
from .other_threads import OtherThreads, native_code_may_act
from .own_threads import OwnThread, Unwind, Wait, is_librarys_daemon
from .switch_points import SwitchPoints
from .wait_graph import describe_threads, lock_cycle

_SLICE = 0.05
"""A blocked thread wakes this often, to see whether its run was given up."""
_CYCLE_PATIENCE, _SILENCE_PATIENCE = 0.5, 3.0
"""A cycle of locks is near proof of a deadlock. Mere silence is not, so it must last longer."""
_CLEANUP_PATIENCE = 0.2
_UNWIND_PATIENCE = 2.0
_SECONDS_BETWEEN_INTERRUPTS = 3.0


class Deadlock(NamedTuple):
    is_cycle: bool
    summary: str
    notes: Sequence[Note]


class Setting:
    """Holds what all the runs of one test share, including the thread that looks at the current run."""

    def __init__(
        self, run: Run, points: SwitchPoints, guard: CrashGuard, error: Any, assertions: tuple[type, ...]
    ) -> None:
        """`error` is raised in the test's own thread, so it must be a kind of `pytest.fail.Exception`.

        `assertions` are the errors by which a test says that a check has failed.
        """
        self.assertions = assertions
        self.ownership = run.ownership
        self.stacks = run.stacks
        self.points = points
        self.error = error
        self.interruption = Interruption(self._on_signal, error)
        self.guard = guard
        self._watched: Supervisor | None = None
        self._ticker = Ticker(self._tick, _SLICE)
        self._ticker.start()
        self._ticker.await_start()  # or a run would count it among the test's threads

    def watch(self, supervisor: "Supervisor | None") -> None:
        self._watched = supervisor
        self._ticker.set_interval(supervisor.tick_seconds if supervisor else _SLICE)

    def close(self) -> None:
        self._ticker.stop(for_good=True)
        self.interruption.close()

    def _tick(self) -> None:
        if (watched := self._watched) is not None:
            with self.guard:
                watched.tick()

    def _on_signal(self) -> None:
        __tracebackhide__ = True
        if self._watched is not None:
            self._watched.on_interrupt()


class Supervisor:
    """Controls a test's normal run. The scheduler falls back on it when it lets go."""

    tick_seconds = _SLICE

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.stacks = setting.stacks
        self.other_threads = OtherThreads(self.stacks)
        self.main = OwnThread(threading.current_thread().name, None)
        self.main.bind()
        self.own_threads = {self.main.ident: self.main}
        self.living = [self.main]
        self.holdings: HeldLocks[OwnThread] = HeldLocks()
        self.deadlock: Deadlock | None = None
        self.stop_reason: str | None = None
        self.last_seen: Sequence[Note] = ()
        """These notes say where the threads were when time ran out."""
        self.spared: list[OwnThread] = []
        self.steps = 0
        self.errors_at: dict[tuple[int, CodeType], int] = {}
        """For an error's id and a function that it passed through, this is the visit of its thread at that time."""
        self.running: OwnThread | None = None
        """Under the scheduler, this thread has the turn."""
        self.on_first_start: Callable[[], object] = tuple
        self._threads: IdentityMap[OwnThread] = IdentityMap()
        self._jobs = itertools.count(-1, -1)
        self._cycle: tuple[list[Wait | None], float] = ([], 0.0)
        self._mutex = Mutex()
        self._patcher = Patcher()
        self._closed = False
        self._limit: tuple[float, float] | None = None
        self._last_step = (-1, 0.0)
        self._next_interrupt = 0.0
        self._threads_before = cpython_sync.count_threads()
        test = setting.ownership.test
        self._lifetime = test and test.lifetime

    def open(self) -> None:
        self._outer, Hooks.controller = Hooks.controller, self
        self.setting.watch(self)

    def close(self) -> list[str]:
        """End the run. Return the names of the threads that were to be unwound and are still there."""
        self._limit = None
        began, forced = Real.monotonic(), False
        while (doomed := self._doomed()) and (waited := Real.monotonic() - began) < _UNWIND_PATIENCE:
            if waited > _CLEANUP_PATIENCE * 2 and not forced:
                forced = True
                for own_thread in doomed:
                    if own_thread.ident and own_thread.wait is None:
                        cpython_sync.raise_in_thread(own_thread.ident, Unwind)
            Real.sleep(0.0002)
        if self.main.is_doomed:
            self._drop_locks(self.main)
        self._closed = True
        self.setting.watch(None)
        Hooks.controller = self._outer
        self._patcher.undo()
        return [own_thread.name for own_thread in doomed]

    def await_stragglers(self, seconds: float) -> None:
        """A thread that is on its way out would be taken for another thread by the next run."""
        deadline = Real.monotonic() + seconds
        while Real.monotonic() < deadline and not all(map(OwnThread.is_blocked, self.living[1:])):
            Real.sleep(0.001)

    def _doomed(self) -> list[OwnThread]:
        return [own_thread for own_thread in self.living.copy() if own_thread.is_doomed and own_thread is not self.main]

    def limit_to(self, seconds: float | None) -> None:
        self._limit = None if seconds is None else (Real.monotonic(), seconds)

    def me(self) -> OwnThread | None:
        own_thread = self.own_threads.get(threading.get_ident())
        return None if own_thread is None or own_thread.inside else own_thread

    def _user_of(self, subject: object, use: Use) -> OwnThread | None:
        own_thread = self.own_threads.get(threading.get_ident())
        if use is Use.BOOKKEEPING or (own_thread is not None and own_thread.inside):
            return None
        if use is not Use.INCIDENTAL:
            self.other_threads.note_use(subject, own_thread is not None)
        return own_thread

    def acquire(self, lock: object, attempt: Attempt, timeout: float, frame: FrameType) -> bool:
        __tracebackhide__ = True
        caller, use = real_caller(frame)
        if (me := self._user_of(lock, use)) is None:
            return attempt(timeout)
        is_signal = frame is not caller and type(lock) is cpython_sync.Lock and use_in(frame) is Use.SLEEPS
        if use is not Use.INCIDENTAL and (frame is caller or frame.f_code.co_name == "__enter__"):
            self.before_operation(me, caller)
        if not (got := self.running is me and attempt(0)):
            what, owned = ("a Condition to be notified", None) if is_signal else ("a lock", lock)
            got = self.wait(me, Wait(what, functools.partial(is_free, lock), owned), attempt, timeout)
        if got and not is_signal and self.holdings.holder_of(lock) is not me:
            self.holdings.take(me, lock, (self.stacks.of(caller), caller.f_lasti))
        return got

    def released(self, lock: object) -> None:
        holder = self.holdings.holder_of(lock)
        if holder and (type(lock) is cpython_sync.Lock or (holder is self.me() and not cpython_sync.owns(lock))):
            self.holdings.release(lock, fully=True)
        self.after_change()

    def put(self, queue: object, action: Callable[[], object], frame: FrameType) -> None:
        if (me := self._user_of(queue, use_in(frame))) is not None and use_in(frame) is not Use.INCIDENTAL:
            self.before_operation(me, frame)
        action()
        self.after_change()

    def get(self, queue: Any, attempt: Attempt, timeout: float, frame: FrameType) -> bool:
        __tracebackhide__ = True
        if (me := self._user_of(queue, use_in(frame))) is None:
            return attempt(timeout)
        self.before_operation(me, frame)
        what = "a job" if use_in(frame) is Use.INCIDENTAL else ITEM.what
        got = self.wait(me, Wait(what, lambda: not queue.empty()), attempt, timeout)
        if got and use_in(frame) is Use.INCIDENTAL:
            me.actor, me.has_new_job = next(self._jobs), True
        return got

    def join(self, thread: Any, attempt: Attempt, timeout: float, frame: FrameType) -> None:
        __tracebackhide__ = True
        me, other = self.me(), self._threads.get(thread)
        if me is None or other is None:
            if me is not None and timeout and cpython.is_running(thread):
                self.other_threads.involved = cpython.thread_name(thread)
            if timeout:
                attempt(timeout)
            return

        def finish(seconds: float) -> bool:
            if not other.ended:
                return bool(seconds) and attempt(seconds)
            me.is_waking = True  # the rest of its exit is out of our hands, and short
            try:
                return attempt(-1 if timeout < 0 else _UNWIND_PATIENCE)
            finally:
                me.is_waking = False

        self.before_operation(me, frame, is_join=True)
        self.wait(me, Wait(f"{other.name} to end", lambda: other.ended, thread=other), finish, timeout)

    def start(self, thread: Any, action: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if (me := self.me()) is None or self._threads.get(thread) is not None:
            action()
            return
        child = self.admit(me, cpython.thread_name(thread))
        self._threads.add(thread, child)
        me.is_starting = child.is_starting = True
        try:
            action()
        except Exception:
            if not child.ident:
                self._threads.pop(thread)
                self.dismiss(child)
            raise
        finally:
            me.is_starting = False

    def admit(self, parent: OwnThread, name: str) -> OwnThread:
        if not self.main.children:
            self.on_first_start()
        parent.children += 1
        child = OwnThread(name, parent)
        self.living.append(child)
        return child

    def dismiss(self, own_thread: OwnThread) -> None:
        own_thread.ended = own_thread.inside = True
        self.living.remove(own_thread)
        self.steps += 1

    def run(self, thread: object, body: Callable[[], object]) -> None:
        if (own_thread := self._threads.get(thread)) is None:
            self.own_threads.pop(threading.get_ident(), None)  # the ident of one of the test's, now ended
            body()
        else:
            self.run_as(own_thread, body)

    def run_as(self, me: OwnThread, body: Callable[[], object]) -> None:
        me.bind()
        self.own_threads[me.ident] = me
        try:
            self.begin(me)
            body()
        finally:
            if me.is_doomed:
                self._drop_locks(me)
            self.dismiss(me)

    def _drop_locks(self, me: OwnThread) -> None:
        """Release an unwound thread's locks. One that was taken without `with` could otherwise hang the next test."""
        for lock, holding in self.holdings.all():
            if holding.holder is me:
                self.holdings.release(lock, fully=True)
                force_release(lock)

    def begin(self, me: OwnThread) -> None:
        """A new thread is about to run."""

    def before_operation(self, me: OwnThread, frame: FrameType, is_join: bool = False) -> None:
        """Another thread could run here."""

    def after_change(self) -> None:
        """A wait may be over."""

    def wait(self, me: OwnThread, wait: Wait, attempt: Attempt, timeout: float) -> bool:
        __tracebackhide__ = True
        self.steps += 1
        if attempt(0):
            return True
        if not timeout:
            return False
        began = Real.monotonic()
        wait.deadline = None if timeout < 0 else began + timeout
        me.wait = wait
        try:
            while True:
                left = -1 if wait.deadline is None else max(wait.deadline - Real.monotonic(), 0)
                if me.is_doomed and not (self._closed and me is self.main):
                    if not me.was_unwound or Real.monotonic() - began > _CLEANUP_PATIENCE:
                        self.unwind(me)
                elif self._closed:
                    return attempt(left)
                if attempt(_SLICE if left < 0 else min(left, _SLICE)):
                    return True
                if 0 <= left <= _SLICE:
                    return False
        finally:
            me.wait = None
            self.steps += 1

    def unwind(self, me: OwnThread) -> None:
        __tracebackhide__ = True
        me.was_unwound = True
        if me is not self.main:
            raise Unwind
        lines = [f"threadguard: {self.stop_reason or ''}"]
        for note in self.last_seen:
            lines += [*note.lines, *(f"    {line}" for line in frame_lines(note.frames))]
        raise self.setting.error("\n".join(lines), pytrace=False)

    def stop(self, reason: str, main_too: bool = True) -> None:
        """Give the run up. Threads that belong to something wider than the test are left to run."""
        with self._mutex:
            self.stop_reason = self.stop_reason or reason
            self._next_interrupt = Real.monotonic() + (_SECONDS_BETWEEN_INTERRUPTS if self.deadlock else _SLICE)
            self._patcher.replace(logging.getLogger("concurrent.futures"), "disabled", True)
            for own_thread in self.living.copy():
                if own_thread is self.main:
                    own_thread.is_doomed = own_thread.is_doomed or main_too
                elif own_thread not in self.spared:
                    creation = self.setting.ownership.running_thread(own_thread.ident)
                    own_thread.is_doomed = creation is None or creation.owner.lifetime is self._lifetime

    def stop_what_is_left(self) -> None:
        """A library's daemon thread may be in a cache of the library's, and be handed the next test's work."""
        if self.stop_reason is None:
            self.spared = [own_thread for own_thread in self.living[1:] if is_librarys_daemon(own_thread, self.stacks)]
        self.stop("the test has ended", main_too=False)

    def declare_deadlock(self, own_threads: Sequence[OwnThread], main_too: bool = True) -> None:
        cycle = lock_cycle(own_threads, self.holdings)
        busy = [own_thread for own_thread in own_threads if own_thread not in cycle and not own_thread.is_idle()]
        summary = "every thread is blocked for good"
        if cycle:
            joins = any(own_thread.wait and own_thread.wait.thread for own_thread in cycle)
            summary = "threads wait for each other" + ("" if joins else "'s locks")
        self.deadlock = Deadlock(bool(cycle), summary, describe_threads([*cycle, *busy], self.holdings, self.stacks))
        self.stop(self.deadlock.summary, main_too)

    def idents(self) -> set[int]:
        return {own_thread.ident for own_thread in self.living.copy()}

    def tick(self) -> None:
        """The setting's ticker calls this, in its own thread."""
        now = Real.monotonic()
        if self._last_step[0] != self.steps:
            self._last_step = (self.steps, now)
        if (limit := self._limit) is None:
            return
        if self.main.is_doomed and not self.main.was_unwound:
            self._interrupt(now)
        elif any(owner.is_wide_fixture for owner in self.setting.ownership.foreground()):
            self._limit = (now, limit[1])  # its time is not the test's
        elif now - limit[0] > limit[1]:
            self.out_of_time(limit[1])
            self._interrupt(now)
        elif self.stop_reason is None:
            self.check_progress(now - self._last_step[1])

    def _interrupt(self, now: float) -> None:
        if now >= self._next_interrupt and self.main.is_doomed and self.main.wait is None:
            self._next_interrupt = now + _SECONDS_BETWEEN_INTERRUPTS
            self.setting.interruption.send()

    def on_interrupt(self) -> None:
        """The signal handler calls this in the test's own thread, which was stuck where we could not reach it."""
        __tracebackhide__ = True
        if self._limit is not None and self.main.is_doomed:
            self.unwind(self.main)

    def out_of_time(self, seconds: float) -> None:
        if self.stop_reason is None:
            self.last_seen = self.describe_running()
            self.stop(f"the test did not finish within its time limit of {seconds:g} s")

    def describe_running(self) -> list[Note]:
        return describe_threads([each for each in self.living.copy() if not each.is_idle()], self.holdings, self.stacks)

    def check_progress(self, idle: float) -> None:
        own_threads = self.living.copy()
        if self.age_of_cycle(own_threads) > _SILENCE_PATIENCE:
            self.declare_deadlock(lock_cycle(own_threads, self.holdings))
            return
        if idle < _CYCLE_PATIENCE or not all(map(OwnThread.is_blocked, own_threads)):
            return
        if lock_cycle(own_threads, self.holdings) or (idle > _SILENCE_PATIENCE and not self.help_may_come()):
            self.declare_deadlock(own_threads)

    def age_of_cycle(self, own_threads: Sequence[OwnThread]) -> float:
        """Return how long a cycle has lasted.

        It needs some patience while others run, since any thread may release a Lock.
        """
        waits = [own_thread.wait for own_thread in lock_cycle(own_threads, self.holdings)]
        if not waits or set(map(id, waits)) != set(map(id, self._cycle[0])):
            self._cycle = (waits, self.now())
        return self.now() - self._cycle[1] if waits else 0.0

    def now(self) -> float:
        return Real.monotonic()

    def help_may_come(self) -> bool:
        has_raw_threads = cpython_sync.count_threads() > self._threads_before + len(self.living) - 1
        return has_raw_threads or bool(self.other_threads.restless(self.idents())) or native_code_may_act()
