"""How long a callback itself held its loop, and at which line.

Wall time would blame a callback that had no core, or that waited for the GIL or the garbage collector.
So the sum is of its own CPU time and of the waits that samples prove to be its own.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from ...introspection.stacks import RawFrame, RawStack, Stacks
from ...ownership.records import Creation
from ...runtime import cpython
from ...runtime.known_code import ASYNC_TEST_RUNNERS, TRACERS
from ...runtime.real import Real
from ...runtime.thread_clocks import CPU_TICK, Raw, ThreadClocks

_STACK_DEPTH = 100
_LONGEST_TRAIL = 1000
_TICKS_OF_PROOF = 3
_WRAPPING_MODULE = f"{__package__}.plugin"
_OUR_WRAPPERS = ("pytest_threadguard.detectors.", "pytest_threadguard.checks.")
"""These lie around the user's own calls. The rest of our code does work of its own."""
_TOOLS = ("pytest_threadguard.", "_pytest.", "pluggy.", "asyncio.format_helpers.", *TRACERS)
_RUNNERS = tuple(ASYNC_TEST_RUNNERS)
_Resumed = Callable[[], None]


class Collections:
    """A gc callback that adds up the collector's time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.running: dict[int, Stopwatch] = {}
        """By thread ident."""
        self.began: tuple[float, float] | None = None

    def __call__(self, phase: str, info: object) -> None:
        if phase == "start":
            self.began = Real.monotonic(), Raw.own_cpu()
        elif (began := self.began) is not None:
            self.seconds += Real.monotonic() - began[0]
            if (stopwatch := self.running.get(Raw.ident())) is not None:
                stopwatch.collecting += Raw.own_cpu() - began[1]
            self.began = None


@dataclass(frozen=True, slots=True)
class _Reading:
    at: float
    cpu: float | None
    others_cpu: float
    collections: float


@dataclass(slots=True)
class Place:
    stack: RawStack
    seconds: float = 0.0


class Stopwatch:
    """For one run of one callback. Most are over before the first sample, so making one is cheap."""

    collecting = 0.0
    """CPU time that the collector took in this thread."""
    excused = 0.0
    """CPU time of the test runner's and ours."""
    waited = 0.0
    acts_for: Creation | None = None
    """Who registered the callback, which can be read only while it runs."""
    places: dict[RawFrame | None, Place] | None = None
    """By the user's innermost frame."""
    trail: list[tuple[float, RawStack]] | None = None
    """When and where it was seen computing."""
    _last: _Reading | None = None
    _placed = 0.0
    _moved_at = 0.0
    _queued: float | None = None
    _debt = 0.0
    _unproven = 0.0
    """A wait so far too short for a coarse CPU clock to show that the thread is not running."""

    def __init__(self, clocks: ThreadClocks) -> None:
        self.clocks = clocks
        self.began = Real.monotonic()
        self.cpu_at_start = Raw.own_cpu()

    def computed(self, cpu_now: float | None) -> float:
        return 0.0 if cpu_now is None else max(0.0, cpu_now - self.cpu_at_start - self.collecting - self.excused)

    @property
    def is_blind(self) -> bool:
        """It was sampled without a CPU clock, so its waits may have been undercounted."""
        return self._last is not None and self._last.cpu is None

    def busiest_place(self) -> RawStack:
        places = self.places.copy().values() if self.places else ()
        return max(places, key=lambda place: place.seconds).stack if places else ()

    def sample(self, stacks: Stacks, collections: Collections, interval: float, longest_gap: float) -> None:
        """Called by the ticker, which meant to sleep for `interval` since the last call."""
        cpu, last = self.clocks.cpu(), self._last
        others = Raw.process_cpu() - Raw.own_cpu() - (cpu or 0.0)
        now = _Reading(Real.monotonic(), cpu, others, collections.seconds)
        is_still = cpu is not None and last is not None and cpu == last.cpu
        place = self._look(stacks, collections, cpu, is_still)
        self._last = now
        if not is_still:
            self._moved_at, self._unproven = now.at, 0.0
        if place is None:
            return

        def resumed() -> None:
            # It may have begun and ended a long call that holds the GIL, and this is our one chance to see where.
            cpu_now = self.clocks.cpu()
            if cpu_now is not None and cpu_now - self.cpu_at_start - self.collecting - self._placed > 2 * interval:
                self._look(stacks, collections, cpu_now, is_still=False)

        if last is not None and is_still:
            self._unproven += self._wait_while_still(last, now, longest_gap, resumed)
            waited = self._unproven if now.at - self._moved_at >= _TICKS_OF_PROOF * CPU_TICK else 0.0
            self._unproven -= waited
        else:
            waited = 0.0 if CPU_TICK else self._wait(last, now, interval, resumed)
        place.seconds += waited if cpu is not None else interval
        self.waited += waited

    def _look(self, stacks: Stacks, collections: Collections, cpu: float | None, is_still: bool) -> Place | None:
        """Put its CPU time since the last look down to where it is now. None if that is not its own work."""
        began = Real.monotonic()
        stack = _stack_of(stacks, self.clocks.ident, is_still)
        if not is_still:
            self._debt += Real.monotonic() - began  # looking holds it up: by the GIL, or by stopping the world
        if collections.running.get(self.clocks.ident) is not self or collections.began is not None:
            return None
        computed = 0.0 if cpu is None else max(0.0, cpu - self.cpu_at_start - self.collecting - self._placed)
        self._placed += computed
        if _is_tools_work(stack):
            self.excused += computed
            return None
        place = self._place(stack)
        if stack and stack[0][0].hidden and stack[0][0].module != _WRAPPING_MODULE:
            self.excused += computed  # our wrapper's CPU time is ours, but a wait in it is its caller's
        elif computed:
            place.seconds += computed
            self.trail = self.trail or []
            if len(self.trail) < _LONGEST_TRAIL:
                self.trail.append((Real.monotonic(), stack))
        return place

    def _place(self, stack: RawStack) -> Place:
        if self.places is None:
            self.places = {}
        return self.places.setdefault(next((raw for raw in stack if raw[0].user), None), Place(stack))

    def _wait_while_still(self, last: _Reading, now: _Reading, longest_gap: float, resumed: _Resumed) -> float:
        """It has not run at all. A thread that wants the GIL would have, to ask again at each switch interval."""
        gap = now.at - last.at - (now.collections - last.collections)
        if now.at - self._moved_at < 2 * sys.getswitchinterval():
            gap -= 2 * max(0.0, now.others_cpu - last.others_cpu)
        if self.clocks.is_ready_to_run(resumed) or self.clocks.cpu() != now.cpu:
            return 0.0
        return max(0.0, min(gap, longest_gap))

    def _wait(self, last: _Reading | None, now: _Reading, interval: float, resumed: _Resumed) -> float:
        """It has run: what is left of the gap once everything that could have held it up is taken off."""
        queued_before, self._queued = self._queued, self.clocks.seconds_queued(resumed)
        if last is None:
            return 0.0
        if queued_before is not None and self._queued is not None:
            # The kernel adds this only once the thread has a core again, so it may belong to an earlier gap.
            self._debt += self._queued - queued_before
        elif self.clocks.is_ready_to_run(resumed):
            return 0.0
        gap = now.at - last.at - (now.collections - last.collections)
        spare = gap - ((now.cpu or 0.0) - (last.cpu or 0.0))
        paid = max(0.0, min(self._debt, spare))
        self._debt -= paid
        lateness = max(0.0, gap - 1.5 * interval)  # what held the ticker up may have held the callback up
        return max(0.0, spare - paid - lateness - 2 * max(0.0, now.others_cpu - last.others_cpu))


def _stack_of(stacks: Stacks, ident: int, is_still: bool) -> RawStack:
    # Without the GIL, following the frames of a thread that is running can crash the interpreter.
    depth = _STACK_DEPTH if is_still or cpython.has_gil() else 1
    frame = cpython.current_frames().get(ident)
    return stacks.capture(frame, depth) if depth > 1 or frame is None else [(stacks.of(frame), frame.f_lasti)]


def _is_tools_work(stack: RawStack) -> bool:
    """Whether pytest, a debugger or this plugin is at work, nearer than any code of the user's."""
    for info, _ in stack:
        if info.user:
            return False
        if f"{info.module}.".startswith(_TOOLS) and not info.module.startswith(_OUR_WRAPPERS):
            return True
    return any(f"{info.module}.".startswith(_RUNNERS) for info, _ in stack)
