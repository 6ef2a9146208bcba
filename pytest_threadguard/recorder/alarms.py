"""See `signal.alarm` and `signal.setitimer` being armed. Each call replaces the one timer of its sort."""

import signal
from collections.abc import Generator
from typing import Any

from ..runtime.known_code import TOOLS
from ..runtime.real import Real
from .notes import StartNote
from .observing import observed_caller
from .recorder import Watcher

SIGNALS = ("SIGALRM", "SIGVTALRM", "SIGPROF")
"""They go by the number of the timer that sends them."""
_ROUNDING = 1.0
"""`alarm` counts in whole seconds."""


class AlarmNote(StartNote):
    kind = "loop-timer"
    which = 0
    is_replaced = False

    def is_over(self) -> bool:
        return self.is_replaced or not Real.getitimer(self.which)[0]


class _Displaced:
    """This timer was somebody else's, and a polite caller arms it again when it is done."""

    def __init__(self, note: AlarmNote | None, seconds: float, by: object) -> None:
        self.note, self.seconds, self.at, self.by = note, seconds, Real.monotonic(), by


class AlarmWatcher(Watcher):
    kind = "loop-timer"

    def start(self) -> None:
        self._armed: dict[int, AlarmNote | None] = {}
        self._displaced: dict[int, _Displaced] = {}
        if Real.getitimer is not None:
            self.observer.observe_attribute(signal, "alarm", self._on_alarm)
            self.observer.observe_attribute(signal, "setitimer", self._on_timer)

    def _on_alarm(self, *args: object, **kwargs: object) -> Generator[None, Any]:
        self._on_change(signal.ITIMER_REAL, "signal.alarm", (yield))

    def _on_timer(self, which: Any = None, /, *args: object, **kwargs: object) -> Generator[None, Any]:
        self._on_change(which, "signal.setitimer", (yield)[0])

    def _on_change(self, which: int, function: str, seconds_before: float) -> None:
        earlier, seconds = self._armed.get(which), Real.getitimer(which)[0]
        lifetime = self.recorder.foreground[-1].lifetime
        displaced = self._displaced.get(which)
        note = None
        if displaced and displaced.by is lifetime and _is_same_timer(displaced, seconds):
            note = self._displaced.pop(which).note
        elif seconds:
            note = self._note(which, function, earlier)
        # What an earlier test has leaked is not put back: the same delay is then a new leak.
        is_anothers = earlier is None or (earlier.foreground.lifetime is not lifetime and not _has_ended(earlier))
        if seconds_before and is_anothers:
            self._displaced[which] = _Displaced(earlier, seconds_before, lifetime)
        self._armed[which] = note
        if earlier is not None:
            earlier.is_replaced = True
        if note is not None:
            note.is_replaced = False
            if not _has_ended(note) or note is not earlier:
                self.recorder.keep(note)

    def _note(self, which: int, function: str, earlier: AlarmNote | None) -> AlarmNote | None:
        """Return None for the alarm of a tool or of a hook, which may be cancelled after the test's teardown."""
        caller = observed_caller()
        if self.code.of(caller).module.startswith(tuple(TOOLS)):
            return None
        note = self.recorder.fill(AlarmNote(), caller)
        handler = signal.getsignal(getattr(signal, SIGNALS[which]))
        if earlier and any(info.code is getattr(handler, "__code__", None) for info, _ in note.stack):
            return earlier  # The handler arms it again, on top of whichever test is running.
        users = [info for info, _ in note.stack if info.user]
        if not users or users[-1].code.co_name.startswith("pytest_"):
            return None
        note.which, note.name, note.target = which, SIGNALS[which], function
        return note


def _has_ended(note: AlarmNote) -> bool:
    return note.foreground.lifetime.ended_at is not None


def _is_same_timer(displaced: _Displaced, seconds: float) -> bool:
    """Callers put back the time that was left, with or without what has passed since."""
    least = displaced.seconds - (Real.monotonic() - displaced.at) - _ROUNDING
    return seconds > 0 and least <= seconds <= displaced.seconds
