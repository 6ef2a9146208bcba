"""Tell watchers, detectors and checks of the moments between which tests run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, get_args

from .guard import CrashGuard

Boundary = Literal[
    "sweep",  # Catch up on starts that no patch saw. They go to the owner in the foreground.
    "sweep_between_tests",  # The same happens before a test, when they go to the session.
    "snapshot",  # (dict): Put what is alive under the kind's name.
    "begin",  # (lifetime): An owner with must_stop requirements begins.
    "before_teardown",  # A test's fixtures are about to be torn down.
    "after_teardown",
    "before_repeat",  # A run of an explored test is over, and another may follow.
    "loop_ending",  # (loop, closer): A loop that has pending work is closed, or its runner cancels that work.
    "before_judging",  # (lifetime): An owner that has resources has ended.
    "leaked",  # (record): It was first seen alive after its owner's end.
    "flush",  # (last): Report what has happened since the last test boundary.
    "forking",  # This process is about to fork between tests, perhaps to run one in the child.
    "forked",  # This process is now a forked child that runs tests.
    "release",  # Undo whatever the Patcher does not.
]


class Boundaries:
    def __init__(self) -> None:
        self.listeners: dict[Boundary, Sequence[tuple[CrashGuard, Callable[..., object]]]]
        self.listeners = dict.fromkeys(get_args(Boundary), ())
        """Code that runs for every test reads this, to skip a boundary that nobody listens to."""

    def listen(self, event: Boundary, callback: Callable[..., object], guard: CrashGuard) -> None:
        """Listening twice is the same as once, so a detector can wait to listen until it has work."""
        if (guard, callback) not in self.listeners[event]:
            self.listeners[event] = (*self.listeners[event], (guard, callback))

    def notify(self, event: Boundary, *arguments: object) -> None:
        for guard, listener in self.listeners[event]:
            try:  # This is cheaper than `with`, and runs for every test.
                if not guard.broken or event == "release":
                    listener(*arguments)
            except Exception as error:
                guard.caught(error)

    def release(self) -> None:
        self.notify("release")
        self.listeners.update(dict.fromkeys(self.listeners, ()))
