"""Time the running phase from a thread of our own, and end a phase that is over its limit.

1. At the limit the hang is explained, and the test's thread is interrupted.
2. If the phase still goes on, it is interrupted again: the test may have swallowed that, or its cleanup may hang too.
3. If that does not end it either, the reports are written and the process ends.
4. If this thread cannot run, for want of the GIL, the `ExitTimer` ends the process.

A wider fixture's teardown has a clock of its own. No clock runs during grace, under a debugger or while the process
is suspended. Between phases, only a test's body that some plugin runs there has one.
To be cheap, a phase only notes that it begins. Whether it still runs is read from the stack, once it has lasted a tick.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Protocol

from ...introspection.tracebacks import outwards_from
from ...recorder.guard import CrashGuard
from ...recorder.owners import Owner
from ...run import Run
from ...runtime import cpython, forks
from ...runtime.interrupter import Interruption
from ...runtime.known_code import DEBUGGER_PROMPTS, DEBUGGERS, TRACING_DEBUGGERS
from ...runtime.names import dotted_name
from ...runtime.raw_locks import Mutex
from ...runtime.real import Real
from ...runtime.thread_clocks import Raw
from ...runtime.ticker import Ticker, excuse_in_fork_warning
from .bodies import Bodies, Body
from .fork_notes import ForkNotes
from .last_resort import ExitTimer, SigtermTrap

_TICK = 0.1
_LONGEST_IDLE_TICK = 1.0
"""A tick that is later than this, with no CPU time to show for it, means that the process was suspended."""
BETWEEN_PHASES = "between"
_INTERRUPTS_AFTER = (0.0, 1.5, 2.0, 2.4, 2.7, 3.0)
"""The first gap is the longest, to give the test's own cleanup its time."""
_GIVE_UP_AFTER = 3.3
_SECONDS_TO_EXPLAIN = 10.0
_PACKAGE = __name__.partition(".")[0]
_RUNS_A_TEST_MANY_TIMES = (f"{_PACKAGE}.checks.schedules.search.explorer", f"{_PACKAGE}.checks.timing.extra_runs")


class Phase:
    """The watchdog's thread makes and changes a phase.

    One without an item is "finish", the session's end, or "exit".
    """

    def __init__(self, name: str, item: Any, limit: float, began: float) -> None:
        self.name = name
        self.item = item
        self.phase_limit = self.limit = limit
        """`limit` is the one in force, which may be a wider fixture's."""
        self.began = began
        self.owner: Owner | None = None
        self.stuck_at = 0.0
        self.interrupts = 0
        self.hangs: list[Any] = []

    def includes(self, innermost: FrameType | None) -> bool:
        """Return whether this stack is inside another plugin's hook for the phase, as pytest's own runs the test."""
        hook, frames = f"pytest_runtest_{self.name}", outwards_from(innermost)
        if self.name == BETWEEN_PHASES:
            return False
        if self.item is None or not any(_module_of(frame).startswith("pluggy") for frame in frames):
            return True  # a greenlet's stack does not show who switched to it
        return any(
            frame.f_code.co_name == hook
            and not _module_of(frame).startswith(_PACKAGE)
            and cpython.frame_values(frame, ("item",))[0] is self.item
            for frame in frames
        )


class BodyPhase(Phase):
    """A test's body has reached its limit outside its call phase."""

    def __init__(self, body: Body, bodies: Bodies, now: float) -> None:
        super().__init__("call", body.item, body.limit, now - body.limit)
        self._key, self._bodies = body.key, bodies

    def includes(self, innermost: FrameType | None) -> bool:
        return any(body.key == self._key for body in self._bodies.running(outwards_from(innermost)))


class WatchdogListener(Protocol):
    def end_wait(self, phase: Phase) -> bool:
        """Ask the runtime in which the test waits to end that wait. Return whether that takes the signal's place."""

    def error_for(self, phase: Phase) -> BaseException: ...
    def on_limit(self, phase: Phase) -> None: ...
    def on_giving_up(self, phase: Phase) -> NoReturn: ...
    def on_sigterm(self, phase: Phase | None) -> None: ...


class Watchdog:
    def __init__(
        self, listener: WatchdogListener, run: Run, timer: ExitTimer, guard: CrashGuard, error: type[BaseException]
    ) -> None:
        self.is_running = False
        self.phase: Phase | None = None
        """This is the last phase that a tick has seen.

        Either thread replaces it only under the lock, or with the ticker stopped.
        """
        self.also_on_tick: Callable[[Phase], None] | None = None
        self.bodies = Bodies(run.policies)
        self.fork_notes = ForkNotes(run)
        self._listener = listener
        self._ownership = run.ownership
        self._inventory = run.inventory
        self._timer = timer
        self._guard = guard
        self._error = error
        self._lock = Mutex()
        self._ticker = Ticker(self._on_tick, _TICK)
        self._on_forks = forks.ForkListener(self._before_fork, self._after_fork_in_parent, self._after_fork_in_child)
        self._begun: tuple[str, Any, float, float] | None = None
        self._seen: object = None
        self._timed: object = None
        self._is_interrupting = False
        self._grace_pauses = 0
        self._looked_for_bodies_at = 0.0
        self._clock = self._cpu = self._seen_at = 0.0
        """The clock counts the seconds for which the process has not been suspended."""
        self._ticked_at = self._last_tick = self._limit = self._ready_until = 0.0

    def begin(self, name: str, item: Any, limit: float) -> None:
        now = Real.monotonic()
        self._begun = (name, item, limit, now)
        if now > self._ready_until or limit != self._limit:
            self._prepare(limit, now)

    def prepare_again(self) -> None:
        """pytest has cancelled faulthandler's timer, or set it for itself."""
        self._timer.forget()
        self._ready_until = 0.0

    def _prepare(self, limit: float, now: float) -> None:
        if not self.is_running:
            self._start()
        with self._lock:
            self.phase, self._is_interrupting = None, False
            self._trap.unset()
            self._follow(limit and now + limit)
            self._limit, self._ready_until = limit, now + self._timer.spare_seconds(now + limit)

    def _follow(self, limit_at: float) -> None:
        if limit_at and not is_debugger_attached():
            self._timer.follow(limit_at)
        else:
            self._timer.cancel()

    def _start(self) -> None:
        self.ident = Real.get_ident()
        self._interruption = Interruption(self._on_interrupt, self._error)
        self._trap = SigtermTrap()
        self.is_running, self._ticked_at, self._cpu = True, Real.monotonic(), Raw.process_cpu()
        self._ticker.start()
        forks.add(self._on_forks)

    def stop(self) -> None:
        if self.is_running:
            self._ticker.stop(for_good=False)
            self._trap.unset()
            self._obey_sigterm()
            self._release()

    def _release(self) -> None:
        forks.remove(self._on_forks)
        self.is_running, self._ready_until = False, 0.0
        self.phase = self._begun = self._seen = self._timed = None
        self._timer.cancel()
        self._trap.close()
        self._interruption.close()

    def _on_tick(self) -> None:
        begun, seen, suspended = self._begun, self._seen, self._advance_clock()
        if begun is not seen:
            self._seen, self._seen_at = begun, self._clock
        elif suspended and (phase := self.phase) is not None:
            phase.began += suspended
            phase.stuck_at += suspended if phase.stuck_at else 0
            self._last_tick += suspended
        if self._trap.was_set:
            self._obey_sigterm()
        # Not sooner than its second tick: with the trap set, SIGTERM cannot end a phase that keeps the GIL.
        if begun is not None and begun is seen:
            with self._lock, self._guard:
                self._ready_until = 0.0
                if begun is self._begun:
                    self._time(begun)

    def _advance_clock(self) -> float:
        """Return the seconds since the last tick for which the process was suspended."""
        now, cpu = Real.monotonic(), Raw.process_cpu()
        passed, worked = now - self._ticked_at, cpu - self._cpu
        suspended = passed - worked if passed - worked > _LONGEST_IDLE_TICK else 0.0
        self._ticked_at, self._cpu, self._clock = now, cpu, self._clock + passed - suspended
        return suspended

    def _time(self, begun: tuple[str, Any, float, float]) -> None:
        now, phase = Real.monotonic(), self.phase
        if phase is None or begun is not self._timed:
            self.phase = phase = Phase(*begun)
            phase.began = max(phase.began, now - (self._clock - self._seen_at) - _LONGEST_IDLE_TICK / 4)
            self.bodies.forget()
            self._timed, self._last_tick, self._grace_pauses = begun, now, self._inventory.grace_pauses
        previous, self._last_tick = self._last_tick, now
        self._trap.set()
        self.phase = phase = self._overdue_body(phase, now) or phase
        self._follow_owner(phase, now)
        is_due = bool(phase.limit) and now - phase.began >= phase.limit
        if self._stands_still(phase, is_due):
            phase.began = now if is_due and not phase.stuck_at else phase.began + now - previous
            phase.stuck_at += now - previous if phase.stuck_at else 0
        elif phase.stuck_at:
            self._insist(phase, now)
        elif is_due:
            self._timer.follow(now + _SECONDS_TO_EXPLAIN)
            with self._guard:
                self._listener.on_limit(phase)
            phase.stuck_at = self._last_tick = self._ticked_at = Real.monotonic()
            self._insist(phase, phase.stuck_at)
        elif self.also_on_tick is not None:
            self.also_on_tick(phase)
        self._follow(phase.limit and (Real.monotonic() if phase.stuck_at else phase.began + phase.limit))

    def _overdue_body(self, phase: Phase, now: float) -> Phase | None:
        # Without the GIL it is not safe to follow the frames of a running thread, so we do it seldom. Nor do we before
        # the limit: a frame that we have seen keeps its locals after it returns, until this thread next runs.
        is_early = self._clock - self._seen_at < phase.limit
        if not cpython.has_gil() and (is_early or now < self._looked_for_bodies_at + _LONGEST_IDLE_TICK):
            return None
        self._looked_for_bodies_at, innermost = now, self._innermost()
        if phase.includes(innermost) or is_debugger_attached():
            return None
        frames = outwards_from(innermost)
        if any(map(stops_the_clock, frames)):
            self.bodies.forget()
        body = self.bodies.overdue(frames, self._clock)
        return None if body is None else BodyPhase(body, self.bodies, now)

    def _innermost(self) -> FrameType | None:
        return _frames_of_others().get(self.ident) if Real.get_ident() != self.ident else cpython.get_frame(1)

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

    def _stands_still(self, phase: Phase, is_due: bool) -> bool:
        pauses, self._grace_pauses = self._grace_pauses, self._inventory.grace_pauses
        if pauses != self._grace_pauses or is_debugger_attached():
            return True
        if not is_due and not cpython.has_gil():
            return False  # it is not safe to follow the frames of a running thread
        threads = _frames_of_others()
        own = threads.get(self.ident)
        # A breakpoint may be in any thread, but looking at them all is too slow for every tick.
        frames = (frame for innermost in (threads.values() if is_due else [own]) for frame in outwards_from(innermost))
        return not phase.includes(own) or any(map(stops_the_clock, frames))

    def _insist(self, phase: Phase, now: float) -> None:
        waited = now - phase.stuck_at
        if waited >= _GIVE_UP_AFTER or phase.item is None:
            self._timer.follow(now)
            self._listener.on_giving_up(phase)
        if phase.interrupts < len(_INTERRUPTS_AFTER) and waited >= _INTERRUPTS_AFTER[phase.interrupts]:
            phase.interrupts += 1
            with self._guard:
                if self._listener.end_wait(phase):
                    return
            self._is_interrupting = True
            # Explaining took time, and without a signal nothing in the test's thread looks again.
            if phase.includes(self._innermost()):
                self._interruption.send()

    def _on_interrupt(self) -> None:
        """The signal handler calls this, in the test's thread."""
        __tracebackhide__ = True
        if self._is_interrupting and (phase := self.phase) is not None and phase.includes(cpython.get_frame()):
            self._is_interrupting = False
            asyncio = sys.modules.get("asyncio")
            if phase.interrupts > 1 and asyncio and (loop := cpython.running_loop(asyncio)):
                loop.stop()  # uvloop only logs what a signal handler raises
            raise self._listener.error_for(phase)

    def _obey_sigterm(self) -> None:
        if self._trap.has_caught():
            self._trap.unset()  # so that a second one ends the process at once
            self._timer.follow(Real.monotonic())
            phase = self.phase if self._begun is self._timed else None
            try:
                is_current = phase is not None and phase.includes(self._innermost())
                self._listener.on_sigterm(phase if is_current else None)
            finally:
                self._trap.end_process()

    def _before_fork(self) -> None:
        """A child must inherit neither the trap nor the timer, whose thread it would wait for at exit."""
        self._ready_until = 0.0
        self._timer.cancel()  # first, so that its thread has time to go
        self._ticker.stop(for_good=False)
        self._timer.cancel()
        self._trap.unset()
        with self._guard:
            self.fork_notes.take()

    def _after_fork_in_parent(self) -> None:
        excuse_in_fork_warning()
        self._seen = self._begun  # so that the first tick, which comes at once, sets the timer again
        self._ticker.start()

    def _after_fork_in_child(self) -> None:
        """It starts again only if the child goes on to run a test."""
        self._lock, self._ticker = Mutex(), Ticker(self._on_tick, _TICK)
        self._release()


def is_debugged() -> bool:
    """Return whether a debugger follows the calling thread."""
    trace = sys.gettrace()
    return (trace is not None and dotted_name(trace).startswith(TRACING_DEBUGGERS)) or is_debugger_attached()


def is_debugger_attached() -> bool:
    """From 3.12 an editor's debugger sets no trace function, and a breakpoint stops every thread, ours included."""
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) in DEBUGGERS
    return False


def _frames_of_others() -> dict[int, FrameType]:
    threads = cpython.current_frames()
    del threads[Real.get_ident()]  # our frames would hold this dict, and so all the others until a collection
    return threads


def stops_the_clock(frame: FrameType) -> bool:
    module = _module_of(frame)
    return (module, frame.f_code.co_name) in DEBUGGER_PROMPTS or module in _RUNS_A_TEST_MANY_TIMES


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
