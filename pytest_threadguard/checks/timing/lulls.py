"""Tell when the rest of a stall would change nothing, so that a sound test does not have to sit it out."""

import math
from collections.abc import Container

from ...runtime import cpython
from ...runtime.real import Real
from .stalls import How, Staller
from .steps import Step, Trace

_QUIET = 0.06
"""A thread that has been woken looks blocked until it gets its turn, which takes less than this on a busy machine."""


class Lull:
    """It is for a test that reads no clock and has no child, so that only the waits that we see can tell the time."""

    def __init__(self, trace: Trace, staller: Staller, waiting: Container[int], short_sites: Container[int]) -> None:
        """`waiting` has the threads that are in a call that we see."""
        self._trace, self._staller, self._waiting, self._short_sites = trace, staller, waiting, short_sites
        self._since = math.inf

    def tick(self) -> None:
        now = Real.monotonic()
        if not self._staller.holding or not self._is_quiet(now):
            self._since = math.inf
            return
        self._since = min(self._since, now)
        if now - max(self._since, self._trace.last_wake) > _QUIET:
            self._staller.release()

    def _is_quiet(self, now: float) -> bool:
        if any(self._is_counting_down(step, now) for step in self._trace.steps):
            return False
        frames = cpython.current_frames()
        others = [ident for ident in cpython.running_threads().copy() if ident not in self._staller.holding]
        return all(ident in self._waiting or cpython.is_idle_pool_worker(frames.get(ident)) for ident in others)

    def _is_counting_down(self, step: Step, now: float) -> bool:
        if step.timeout == math.inf or step.ended <= now or self._staller.is_at(step, How.BEFORE):
            return False
        return step.due <= self._staller.closes or step.site in self._short_sites
