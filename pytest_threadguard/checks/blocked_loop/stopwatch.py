"""Measure how long a callback itself held its loop, and at which line.

Wall time would blame a callback that had no core, or that waited for the GIL or the garbage collector.
So the sum is of its own CPU time and of the waits that samples prove to be its own.
"""

import ast
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from types import CodeType

from ...introspection.source import line_at, source_of
from ...introspection.stacks import Stacks
from ...ownership.records import Creation
from ...recorder.code_info import RawFrame, RawStack
from ...runtime import cpython
from ...runtime.known_code import ASYNC_TEST_RUNNERS, TRACERS
from ...runtime.real import Real
from ...runtime.thread_clocks import CPU_TICK, Raw, ThreadClocks
from .. import spelling

_STACK_DEPTH = 100
_LONGEST_TRAIL = 1000
_TICKS_OF_PROOF = 3
"""A coarse CPU clock can miss a running thread for a tick or two."""
_WRAPPING_MODULE = f"{__package__}.plugin"
_OUR_WRAPPERS = ("pytest_threadguard.detectors.", "pytest_threadguard.checks.")
"""These lie around the user's own calls. The rest of our code does work of its own."""
_TOOLS = ("pytest_threadguard.", "_pytest.", "pluggy.", "asyncio.format_helpers.", *TRACERS)
_RUNNERS = tuple(ASYNC_TEST_RUNNERS)
_Resumed = Callable[[], None]
_LOOPS = (ast.While, ast.For, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_WAYS_OUT = (ast.Break, ast.Return, ast.Raise, ast.Await, ast.Yield)


class Collections:
    """This gc callback adds up the collector's time. It runs in whichever thread collects."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.running: dict[int, Stopwatch] = {}
        """Each loop's thread keeps its own stopwatch here, under its ident. The ticker only reads them."""
        self.began: tuple[float, float] | None = None

    def __call__(self, phase: str, info: object) -> None:
        if phase == "start":
            self.began = Real.monotonic(), Raw.own_cpu()
        elif (began := self.began) is not None:
            self.seconds += Real.monotonic() - began[0]
            if (stopwatch := self.running.get(Real.get_ident())) is not None:
                stopwatch.collecting += Raw.own_cpu() - began[1]
            self.began = None


@dataclass(frozen=True, slots=True)
class _Reading:
    at: float
    cpu: float | None
    others_cpu: float
    collections: float


@dataclass(slots=True)
class _Hotspot:
    stack: RawStack
    seconds: float = 0.0


class Stopwatch:
    """Times one run of one callback.

    Only the ticker's thread calls `sample`. Most callbacks are over before the first sample,
    so making a stopwatch is cheap.
    """

    collecting = 0.0
    """The collector took this much CPU time in this thread."""
    excused = 0.0
    """The test runner and this plugin took this much CPU time."""
    waited = 0.0
    acts_for: Creation | None = None
    """We note who registered the callback, since that can be read only while it runs."""
    places: dict[RawFrame | None, _Hotspot] | None = None
    """The key is the user's innermost frame."""
    trail: list[tuple[float, RawStack]] | None = None
    """Each entry says when and where the callback was seen computing."""
    _last: _Reading | None = None
    _placed = 0.0
    _moved_at = 0.0
    _queued: float | None = None
    _debt = 0.0
    _unproven = 0.0
    """This wait is still too short for a coarse CPU clock to show that the thread is not running."""

    def __init__(self, clocks: ThreadClocks) -> None:
        self.clocks = clocks
        self.began = Real.monotonic()
        self.cpu_at_start = Raw.own_cpu()

    def computed(self, cpu_now: float | None) -> float:
        return 0.0 if cpu_now is None else max(0.0, cpu_now - self.cpu_at_start - self.collecting - self.excused)

    @property
    def is_blind(self) -> bool:
        """Return whether it was sampled without a CPU clock, so its waits may have been undercounted."""
        return self._last is not None and self._last.cpu is None

    def busiest_place(self) -> RawStack:
        places = self.places.copy().values() if self.places else ()
        return max(places, key=lambda place: place.seconds).stack if places else ()

    def sample(self, stacks: Stacks, collections: Collections, interval: float, longest_gap: float) -> None:
        """Take one sample. The ticker meant to sleep for `interval` since the last one."""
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

    def _look(self, stacks: Stacks, collections: Collections, cpu: float | None, is_still: bool) -> _Hotspot | None:
        """Charge its CPU time since the last look to where it is now. Return None if that is not its own work."""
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

    def _place(self, stack: RawStack) -> _Hotspot:
        if self.places is None:
            self.places = {}
        return self.places.setdefault(next((raw for raw in stack if raw[0].user), None), _Hotspot(stack))

    def _wait_while_still(self, last: _Reading, now: _Reading, longest_gap: float, resumed: _Resumed) -> float:
        """Return the wait of a thread that has not run at all since the last sample.

        It was not waiting for the GIL, or it would have run to ask again at each switch interval.
        """
        gap = now.at - last.at - (now.collections - last.collections)
        if now.at - self._moved_at < 2 * sys.getswitchinterval():
            gap -= 2 * max(0.0, now.others_cpu - last.others_cpu)
        if self.clocks.is_ready_to_run(resumed) or self.clocks.cpu() != now.cpu:
            return 0.0
        return max(0.0, min(gap, longest_gap))

    def _wait(self, last: _Reading | None, now: _Reading, interval: float, resumed: _Resumed) -> float:
        """Return the wait of a thread that has run: the gap, less everything else that could have held it up."""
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
    """Return whether pytest, a debugger or this plugin is at work, nearer than any code of the user's."""
    called = ""
    for info, _ in stack:
        if info.user:
            return False
        if f"{info.module}.".startswith(_TOOLS) and not info.module.startswith(_OUR_WRAPPERS):
            return True
        if called == "traceback" and info.package == "asyncio":
            return True  # In debug mode, which unittest turns on, each future reads the stack that made it.
        called = info.module
    return any(f"{info.module}.".startswith(_RUNNERS) for info, _ in stack)


class Spins:
    """Recognises `while time.monotonic() < deadline:`.

    Such a loop lasts as long on an idle machine as on a busy one, so its wall time is its own even
    when it got little CPU time.
    """

    def __init__(self) -> None:
        self._loops: dict[CodeType, list[ast.stmt | ast.expr]] = {}

    def longest(self, trail: Sequence[tuple[float, RawStack]]) -> float:
        """Return the seconds that these samples of one callback show it to have spent in one such loop."""
        longest = 0.0
        for spin, samples in groupby(trail, key=lambda sample: self._spin_in(sample[1])):
            times = [at for at, _ in samples]
            # By the last sample the deadline may be long past.
            if spin is not None and len(times) > 2:
                longest = max(longest, times[-2] - times[0])
        return longest

    def _spin_in(self, stack: RawStack) -> object:
        """Only an outermost loop counts: many short spins do stretch on a busy machine."""
        callers: list[RawFrame] = []
        for raw in reversed(stack):
            if not raw[0].user:
                continue
            if (loop := self._outermost_loop(raw)) is not None:
                return (*callers, loop) if _ends_by_the_clock(loop) else None
            callers.append(raw)
        return None

    def _outermost_loop(self, raw: RawFrame) -> ast.stmt | ast.expr | None:
        code, line = raw[0].code, line_at(raw[0].code, raw[1])
        if code not in self._loops:
            loops = (node for node in source_of(code).parents if isinstance(node, _LOOPS))
            self._loops[code] = [loop for loop in loops if loop.lineno >= code.co_firstlineno]
        return next((loop for loop in self._loops[code] if loop.lineno <= line <= (loop.end_lineno or 0)), None)


def _ends_by_the_clock(loop: ast.AST) -> bool:
    if not isinstance(loop, ast.While) or not isinstance(loop.test, ast.Compare):
        return False
    called = [node.func for node in ast.walk(loop.test) if isinstance(node, ast.Call)]
    reads_clock = any(spelling.names_a_clock(getattr(each, "attr", getattr(each, "id", None))) for each in called)
    return reads_clock and not any(isinstance(node, _WAYS_OUT) for node in ast.walk(loop))
