"""The one place where we end the process, be it for a leak, a hang or an `os._exit` in background work.

- `end_now` is for a run that cannot reach its end. It gives the caller a last word, and exits whatever comes of that.
- `force` is for leaks that would hang the interpreter's exit. That exit begins normally. What can still end by itself
  gets some time. Then a thread of ours runs the atexit handlers and exits with the status that pytest would have had.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ..judging.inventory import Inventory
from ..model.severity import Severity
from ..ownership.records import Record
from ..runtime import cpython
from ..runtime.real import Real, pause

if TYPE_CHECKING:
    from .exit_wait import ExitWait

SECONDS_TO_FINISH = 10.0
"""This is enough for a writer to finish its file, and short enough that nobody takes it for a hang."""
SECONDS_TO_FINISH_IN_A_WORKER = 7.0
"""xdist kills a worker 10 s after it told it to exit, and the atexit handlers need the rest."""
_SECONDS_FOR_NORMAL_EXIT = 0.3
"""Most exits are over by then, and we never look."""
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_HANDLERS = 2.3
"""An atexit handler may itself join the leaked thread."""
_SECONDS_FOR_CHILDREN = 0.5
SYSTEM = sys.modules[os.name]
"""This is the module behind `os`, which tests' mocks and our own stand-in for `os._exit` leave alone."""


def failed_the_run(record: Record) -> bool:
    return record.creation.rating is not None and record.creation.rating.severity is Severity.ERROR


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """Exit without flushing, which could wait for a lock that a stuck thread holds."""
    exit: Callable[[int], NoReturn] = SYSTEM._exit
    exit(status)


def end_now(status: int, last_word: Callable[[], int | None], seconds: float | None = None) -> NoReturn:
    """Call `last_word`, which may return a better status, and exit. With `seconds`, exit by then even if it hangs."""
    try:
        if seconds is not None:
            Real.Timer(seconds, exit_now, [status]).start()
        if (better := last_word()) is not None:
            status = better
    finally:
        flush_streams()
        exit_now(status)


class Ending:
    """How this run's process ends, once pytest is done with it."""

    def __init__(
        self, inventory: Inventory, is_ours: bool, seconds_to_finish: float, status: Callable[[], int]
    ) -> None:
        self.is_ours = is_ours
        """This is false if another program called pytest.main(). Its exit is never forced."""
        self.status = status
        """This gives pytest's final status. Ask only once the interpreter has begun to exit."""
        self.seconds_at_most = seconds_to_finish + _SECONDS_FOR_NORMAL_EXIT + _SECONDS_FOR_HANDLERS
        self.forces_any = False
        """Whether to end whatever blocks the exit, and not only leaks that failed the run."""
        self.idle_threads: list[threading.Thread] = []
        """These are our own threads, and those that we hold. Any thread may add itself."""
        self._inventory = inventory
        self._seconds_to_finish = seconds_to_finish
        self._exiting = threading.Event()
        self._taking_over = threading.Event()
        self._handlers = threading.Lock()
        """Taken by whichever thread runs the atexit handlers, so that they run once."""

    def hold_this_thread(self) -> NoReturn:
        """Never return. A forced exit knows that waiting for this thread is of no use."""
        self.idle_threads.append(threading.current_thread())
        while True:
            pause(60)

    def force(self, wait: "ExitWait", has_failed_late: Callable[[], bool]) -> None:
        """Arrange to finish the interpreter's exit if it gets stuck, or if the run fails while it waits."""
        self._has_failed_late = has_failed_late
        # They start now, because 3.12 refuses new threads during shutdown.
        self._watcher = Real.Thread(target=self._watch, args=(wait,), name="threadguard-exit", daemon=True)
        deadline = Real.Thread(target=self._enforce_deadline, name="threadguard-exit-deadline", daemon=True)
        for thread in (self._watcher, deadline):
            self.idle_threads.append(thread)
            thread.start()
        cpython.before_joining_threads(self._exiting.set)
        atexit.register(self._first_exit_handler)

    def _first_exit_handler(self) -> None:
        if threading.current_thread() is not self._watcher:
            self._handlers.acquire()  # for good, if the watcher is running the handlers
            if self._has_failed_late():
                atexit.unregister(self._first_exit_handler)
                end_now(self.status(), cpython.run_exit_handlers)

    def _watch(self, wait: "ExitWait") -> None:
        self._exiting.wait()
        deadline = Real.monotonic() + self._seconds_to_finish
        pause(_SECONDS_FOR_NORMAL_EXIT)
        try:
            self._let_finish(wait, deadline)
        finally:  # a fault in looking must not leave the process hanging
            self._take_over()

    def _let_finish(self, wait: "ExitWait", deadline: float) -> None:
        looks = 0
        while True:
            stuck = self._until_stuck()
            seconds_left = deadline - Real.monotonic()
            if seconds_left <= 0:
                wait.on_cutting_off(stuck)
                return
            if wait.is_at_a_standstill(seconds_left):
                return
            looks += 1
            if looks == 3:  # a standstill shows at the second look, or the third if a thread was just waking
                wait.on_waiting(stuck, self._seconds_to_finish)
            pause(_SECONDS_BETWEEN_LOOKS)

    def _until_stuck(self) -> list[Record]:
        """Wait until only what we may end blocks the exit, and return that. The exit may well succeed first."""
        while True:
            stuck = self._inventory.exit_blockers()
            if self.forces_any:
                threads = cpython.running_threads().copy().values()
                if stuck or any(not cpython.is_daemon(each) and not cpython.is_foreign(each) for each in threads):
                    return stuck
            elif stuck and all(map(failed_the_run, stuck)):
                return stuck
            pause(_SECONDS_BETWEEN_LOOKS)

    def _take_over(self) -> None:
        runs_handlers = self._handlers.acquire(blocking=False)
        self._taking_over.set()
        _end_multiprocessing_children()
        if runs_handlers:
            self._has_failed_late()
            end_now(self.status(), cpython.run_exit_handlers)

    def _enforce_deadline(self) -> None:
        self._taking_over.wait()
        pause(_SECONDS_FOR_HANDLERS)
        exit_now(self.status())


def _end_multiprocessing_children() -> None:
    """multiprocessing's atexit handler would join them."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return
    with contextlib.suppress(Exception):
        for child in multiprocessing.active_children():
            child.terminate()
        deadline = Real.monotonic() + _SECONDS_FOR_CHILDREN
        while multiprocessing.active_children() and Real.monotonic() < deadline:
            pause(0.01)
        for child in multiprocessing.active_children():
            child.kill()
