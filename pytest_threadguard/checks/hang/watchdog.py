"""Time the running phase from a thread of our own, and end a phase that is over its limit.

1. At the limit the hang is explained, and the test's thread is interrupted.
2. If the phase still goes on, it is interrupted again: the test may have swallowed that, or its cleanup may hang too.
3. If that does not end it either, the reports are written and the process ends.
4. If this thread cannot run, for want of the GIL, the `ExitTimer` ends the process.

A wider fixture's teardown has a clock of its own. No clock runs during grace, under a debugger or between phases.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from ...core.inventory import Inventory
from ...core.ownership import Ownership
from ...core.records import Owner
from ...runtime import cpython
from ...runtime.interrupter import Interruption
from ...runtime.known_code import DEBUGGER_PROMPTS
from ...runtime.raw_locks import Mutex
from ...runtime.real import Real
from ...runtime.ticker import Ticker
from .actors import places_from
from .last_resort import ExitTimer, SigtermTrap

_TICK = 0.1
_INTERRUPTS_AFTER = (0.0, 1.5, 2.0, 2.4, 2.7, 3.0)
_GIVE_UP_AFTER = 3.3
_RUNS_A_TEST_MANY_TIMES = f"{__name__.partition('.')[0]}.checks.schedules.explorer"
INTERRUPTIBLE = ("setup", "call", "teardown")


class Phase:
    __slots__ = ("began", "hangs", "interrupts", "item", "limit", "name", "owner", "phase_limit", "stuck_at", "ticks")

    def __init__(self, name: str, limit: float, item: Any = None) -> None:
        self.name = name
        self.item = item
        self.phase_limit = self.limit = limit
        """The second is the one in force, which may be a wider fixture's."""
        self.began = Real.monotonic()
        self.owner: Owner | None = None
        self.stuck_at = 0.0
        self.ticks = self.interrupts = 0
        self.hangs: tuple[Any, ...] = ()


class Listener(Protocol):
    def on_limit(self, phase: Phase) -> None: ...
    def on_interrupt(self, phase: Phase) -> None: ...
    def on_giving_up(self, phase: Phase) -> NoReturn: ...
    def on_sigterm(self, phase: Phase | None) -> None: ...


class Watchdog:
    def __init__(
        self,
        listener: Listener,
        ownership: Ownership,
        inventory: Inventory,
        timer: ExitTimer,
        guard: Any,
        interruption: type[BaseException],
    ) -> None:
        self.is_running = False
        self.phase: Phase | None = None
        self.also_on_tick: Callable[[], None] | None = None
        self._listener = listener
        self._ownership = ownership
        self._inventory = inventory
        self._timer = timer
        self._guard = guard
        self._error = interruption
        self._lock = Mutex()
        self._ticker = Ticker(self._guarded_tick, _TICK)
        self._is_interrupting = False
        self._grace_pauses = 0
        self._last_tick = self._ended_at = 0.0

    def _start(self) -> None:
        self.ident = Real.get_ident()
        self._interruption = Interruption(self._on_interrupt, self._error)
        self._trap = SigtermTrap()
        self.is_running = True
        self._ticker.start()
        _listen_to_forks()
        _RUNNING.add(self)

    def stop(self) -> None:
        if self.is_running:
            self._ticker.stop(for_good=False)
            self._trap.unset()
            self._obey_sigterm()
            self._release()

    def _release(self) -> None:
        _RUNNING.discard(self)
        self.is_running, self.phase = False, None
        self._timer.cancel()
        self._trap.close()
        self._interruption.close()

    def begin(self, phase: Phase) -> None:
        if not self.is_running:
            self._start()
        with self._lock:
            self.phase = phase
            if phase.limit:
                self._timer.follow(phase.began + phase.limit)
            else:
                self._timer.cancel()

    def end(self) -> None:
        self._is_interrupting = False
        with self._lock:
            self.phase, self._is_interrupting = None, False
            if self.is_running and self._trap.is_set:
                self._trap.unset()

    def _guarded_tick(self) -> None:
        with self._lock, self._guard:
            self._tick()

    def _tick(self) -> None:
        now, phase = Real.monotonic(), self.phase
        previous, self._last_tick = self._last_tick, now
        self._obey_sigterm()
        if phase is None:
            if self._ended_at:  # not at the short gap between two phases
                self._timer.cancel()
            self._ended_at = now
            return
        self._ended_at = 0.0
        phase.ticks += 1
        if phase.ticks < 2:
            return
        # Not sooner: with the trap set, SIGTERM cannot end a phase that takes the GIL and keeps it.
        self._trap.set()
        self._follow_owner(phase, now)
        if self._stands_still(phase, now):
            paused = now - max(previous, phase.began)
            phase.began += paused
            phase.stuck_at += paused if phase.stuck_at else 0
        elif phase.stuck_at:
            self._insist(phase, now)
        elif phase.limit and now - phase.began >= phase.limit:
            self._timer.follow(now)
            with self._guard:
                self._listener.on_limit(phase)
            phase.stuck_at = Real.monotonic()
            self._insist(phase, phase.stuck_at)
        elif self.also_on_tick is not None:
            self.also_on_tick()
        if phase.limit:
            self._timer.follow(Real.monotonic() if phase.stuck_at else phase.began + phase.limit)
        else:
            self._timer.cancel()

    def _follow_owner(self, phase: Phase, now: float) -> None:
        """Restart the clock for a wider fixture's teardown, and for the fixture that comes after a stuck one."""
        before, phase.owner = phase.owner, self._ownership.current
        if phase.owner is before or phase.name not in ("teardown", "finish"):
            return
        is_wide = phase.owner.is_wide_fixture
        if is_wide or phase.stuck_at or (before is not None and before.is_wide_fixture):
            phase.began, phase.stuck_at, phase.interrupts = now, 0.0, 0
            phase.limit = max(phase.phase_limit, phase.owner.lifetime.policy.timeout if is_wide else 0)
            self._is_interrupting = False

    def _stands_still(self, phase: Phase, now: float) -> bool:
        pauses, self._grace_pauses = self._grace_pauses, self._inventory.grace_pauses
        if pauses != self._grace_pauses and phase.ticks > 2:
            return True
        is_due = bool(phase.limit) and now - phase.began >= phase.limit
        if not is_due and not cpython.has_gil():
            return False  # it is not safe to follow the frames of a running thread
        frames = cpython.current_frames()
        # A breakpoint may be in any thread, but looking at them all is too slow for every tick.
        for innermost in frames.values() if is_due else [frames.get(self.ident)]:
            for frame, _ in places_from(innermost):
                module = frame.f_globals.get("__name__")
                if (module, frame.f_code.co_name) in DEBUGGER_PROMPTS or module == _RUNS_A_TEST_MANY_TIMES:
                    phase.began = now if is_due and not phase.stuck_at else phase.began
                    return True
        return False

    def _insist(self, phase: Phase, now: float) -> None:
        waited = now - phase.stuck_at
        if waited >= _GIVE_UP_AFTER or phase.name not in INTERRUPTIBLE:
            self._timer.follow(now)
            self._listener.on_giving_up(phase)
        if phase.interrupts < len(_INTERRUPTS_AFTER) and waited >= _INTERRUPTS_AFTER[phase.interrupts]:
            phase.interrupts += 1
            self._is_interrupting = True
            self._interruption.send()

    def _on_interrupt(self) -> None:
        """In the test's thread."""
        __tracebackhide__ = True
        if self._is_interrupting and (phase := self.phase) is not None:
            self._is_interrupting = False
            self._listener.on_interrupt(phase)

    def _obey_sigterm(self) -> None:
        if self._trap.has_caught():
            self._trap.unset()  # so that a second one ends the process at once
            self._timer.follow(Real.monotonic())
            try:
                self._listener.on_sigterm(self.phase)
            finally:
                self._trap.end_process()

    def before_fork(self) -> None:
        """A child must not inherit the trap or the timer, and Python warns of a fork beside any other thread."""
        self._timer.cancel()
        self._ticker.stop(for_good=False)
        self._timer.cancel()  # the last tick may have set it
        self._trap.unset()

    def after_fork_in_parent(self) -> None:
        self._ticker.start()

    def after_fork_in_child(self) -> None:
        """It starts again only if the child goes on to run a test."""
        self._lock, self._ticker = Mutex(), Ticker(self._guarded_tick, _TICK)
        self._release()


_RUNNING: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


@functools.cache
def _listen_to_forks() -> None:
    """Once, since these hooks cannot be removed."""

    def tell(method: Callable[[Watchdog], object]) -> Callable[[], object]:
        return lambda: [method(watchdog) for watchdog in list(_RUNNING)]

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=tell(Watchdog.before_fork),
            after_in_parent=tell(Watchdog.after_fork_in_parent),
            after_in_child=tell(Watchdog.after_fork_in_child),
        )
