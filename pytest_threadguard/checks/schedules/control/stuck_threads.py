"""Tell when the thread that has the turn is blocked or busy where the scheduler cannot see."""

from ....runtime import cpython
from ....runtime.interrupter import is_asleep
from .own_threads import OwnThread

_LOOKS_AT_A_SLEEPER = 3
_BLIND_PATIENCE, _BUSY_PATIENCE, _WAKING_PATIENCE = 0.02, 0.5, 2.0


class StuckThreads:
    def __init__(self) -> None:
        self._sleepy_looks = 0

    def is_stuck(self, own_thread: OwnThread, idle: float) -> bool:
        """A thread that merely gets no CPU keeps its turn, or schedules would not repeat on a busy machine."""
        # A thread whose target is written in C reaches no switch point to end its start.
        is_starting = own_thread.is_starting and not (
            own_thread.is_new and own_thread.ident in cpython.running_threads()
        )
        if not idle or own_thread.is_waking or own_thread.inside or is_starting:
            self._sleepy_looks = 0
            return own_thread.is_waking and not own_thread.inside and own_thread.ident != 0 and idle > _WAKING_PATIENCE
        asleep = is_asleep(own_thread.native_id)
        if asleep is None:
            return idle > _BLIND_PATIENCE
        self._sleepy_looks = self._sleepy_looks + 1 if asleep else 0
        return self._sleepy_looks >= _LOOKS_AT_A_SLEEPER or idle > _BUSY_PATIENCE
