"""Keep the virtual clock of one schedule."""

from collections.abc import Callable, Sequence

from ....runtime.real import Real

_TICK, _LONGEST_TICK = 1e-6, 1e-3
_OVERSHOOT = 1e-4
_TOGETHER = 0.002
"""Real timers this close fire in either order."""
_FIRST_STRIDE, _PACED_STRIDE, _LONGEST_STRIDE = 1e-3, 3e-4, 10.0


class VirtualClock:
    def __init__(self, paced: bool, others_can_run: Callable[[], bool], is_one_held: Callable[[], bool]) -> None:
        self.now = 0.0
        """This counts the seconds since the schedule began."""
        self.is_paced = paced
        self.has_children = False
        self.is_doubtful = False
        """Something took part that does not keep our time."""
        self.has_skipped = False
        self._others_can_run = others_can_run
        self._is_one_held = is_one_held
        self._idle_since: float | None = None
        self._idle_from: float | None = None
        self._real_since: float | None = None
        self._stride = _FIRST_STRIDE
        self._readings = 0

    def read(self) -> float:
        if self._real_since is not None:
            return self.now + Real.monotonic() - self._real_since
        # Each reading costs a little more, so that a loop that only watches the clock ends.
        self._readings = 1 if self._is_one_held() else self._readings + 1
        tick = min(_TICK * (1 + self._readings // 100) ** 2, _LONGEST_TICK)
        if tick > _TICK and self._others_can_run():
            self.is_doubtful = True  # it may be waiting, with a deadline, for one that would have been in time
            tick = _TICK if self.is_paced else tick
        self.now += tick
        return self.now

    def idle(self, deadlines: Sequence[float], really: bool) -> None:
        """Nothing can run. Move on to the first deadline, or as far towards it as real time has."""
        self._stride, self._readings = _FIRST_STRIDE, 0
        first = min(deadlines, default=None)
        if really or self.is_paced or self.has_children:
            real = Real.monotonic()
            self._idle_from = self._idle_from or real
            passed, self._idle_since = real - (self._idle_since or real), real
            if first is None or self.now + passed < first:
                self.now += passed
                return
        elif first is None:
            return
        else:
            self.has_skipped = True
        self.now = max(self.now, *(each for each in deadlines if each <= first + _TOGETHER)) + _OVERSHOOT

    def stall_until(self, deadline: float) -> None:
        if self.is_paced or self.has_children:
            Real.sleep(max(deadline - self.now, 0))
        else:
            self.has_skipped = True
        self.now = max(self.now, deadline) + _OVERSHOOT

    def end_idling(self) -> None:
        self._idle_since = self._idle_from = None

    def idle_seconds(self) -> float:
        return 0.0 if self._idle_from is None else Real.monotonic() - self._idle_from

    def hurry(self, deadlines: Sequence[float]) -> None:
        """Threads have long been running. They may be spinning until a sleeper wakes."""
        if self.is_paced:
            self.now += _PACED_STRIDE
            return
        first = min(deadlines, default=float("inf"))
        if self._readings or self._stride > _TOGETHER or self.now + self._stride >= first:
            self.is_doubtful = self.has_skipped = True  # they may as well be doing work that would have been in time
        if self.now + self._stride < first:
            self.now += self._stride
            self._stride = min(self._stride * 2, _LONGEST_STRIDE) if deadlines else _FIRST_STRIDE
        else:
            self.now, self._stride = max(self.now, first) + _OVERSHOOT, _FIRST_STRIDE

    def resume_real_time(self) -> None:
        self._real_since = Real.monotonic()
