"""Keep leaked threads and children from hanging the interpreter's exit.

The exit begins normally. If it is then stuck only on leaks that failed the run, or on any with force, a thread of ours
runs the atexit handlers, flushes the streams and ends the process with pytest's status.
"""

import atexit
import contextlib
import os
import sys
import threading
from typing import NoReturn

from ..model.severity import Severity
from ..runtime import cpython
from ..runtime.real import Real, pause
from .inventory import Inventory
from .records import Record

_SECONDS_FOR_NORMAL_EXIT = 0.3
_SECONDS_FOR_HANDLERS = 2.3
_SECONDS_FOR_CHILDREN = 0.5
SECONDS_AT_MOST = 3.0


def failed_the_run(record: Record) -> bool:
    return record.creation.rating is not None and record.creation.rating.severity is Severity.ERROR


class ForcedExit:
    """Lets the interpreter begin a normal exit, and finishes the job if it gets stuck."""

    def __init__(self, inventory: Inventory, status: int, force: bool) -> None:
        self._inventory = inventory
        self._status = status
        self._force = force
        self._exiting = threading.Event()
        self._taking_over = threading.Event()
        self._handlers = threading.Lock()
        """Taken by whichever thread runs the atexit handlers, so that they run once."""

    def arm(self) -> None:
        # Started now, because 3.12 refuses new threads during shutdown.
        self._watcher = Real.Thread(target=self._watch, name="threadguard-exit", daemon=True)
        self._watcher.start()
        Real.Thread(target=self._enforce_deadline, name="threadguard-exit-deadline", daemon=True).start()
        cpython.before_joining_threads(self._exiting.set)
        atexit.register(self._first_exit_handler)

    def _first_exit_handler(self) -> None:
        if threading.current_thread() is not self._watcher:
            self._handlers.acquire()  # for good, if the watcher is running the handlers

    def _watch(self) -> None:
        self._exiting.wait()
        pause(_SECONDS_FOR_NORMAL_EXIT)
        while not self._is_stuck_on_what_may_go():
            pause(0.05)
        runs_handlers = self._handlers.acquire(blocking=False)
        self._taking_over.set()
        _end_multiprocessing_children()
        if runs_handlers:
            cpython.run_exit_handlers()
            self._exit()

    def _is_stuck_on_what_may_go(self) -> bool:
        """Without force, whatever was not an error may finish in its own time."""
        stuck = self._inventory.exit_blockers()
        if not self._force:
            return bool(stuck) and all(map(failed_the_run, stuck))
        threads = cpython.running_threads().copy().values()
        return bool(stuck) or any(not cpython.is_daemon(each) and not cpython.is_foreign(each) for each in threads)

    def _enforce_deadline(self) -> None:
        """An atexit handler may itself join the leaked thread."""
        self._taking_over.wait()
        pause(_SECONDS_FOR_HANDLERS)
        os._exit(self._status)

    def _exit(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(self._status)


def _end_multiprocessing_children() -> None:
    """multiprocessing's atexit handler joins them."""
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
