"""Keep an `os._exit` in background work from making the run look green.

- While tests run, the process ends as asked, but never with status 0, and we say whose work it was.
- Once they are over, the call may come only because we waited out a grace period. It is then held back, and the run
  ends with its own reports and status.
- This holds at every level, and whatever is ignored. Those decide only whether there is a finding too.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import pytest

from ..core.finding_queue import FindingQueue
from ..core.forced_exit import ForcedExit
from ..core.inventory import Inventory
from ..core.ownership import Ownership
from ..core.records import Creation, Description, Event
from ..model.findings import Note
from ..reports.text import frame_lines, printable
from ..runtime import cpython
from ..runtime.patching import Patcher, StandIn
from ..runtime.real import Real, current_ident, pause
from ..runtime.stacks import Stacks
from . import pytest_private


class _Exit(StandIn):
    before: Callable[[int, FrameType], int]

    def __call__(self, /, status: int) -> None:
        self.func(self.before(status, cpython.get_frame(1)) if isinstance(status, int) else status)


class LeakedExit:
    def __init__(
        self, config: pytest.Config, ownership: Ownership, queue: FindingQueue, inventory: Inventory, stacks: Stacks
    ) -> None:
        self._config = config
        self._ownership = ownership
        self._queue = queue
        self._inventory = inventory
        self._stacks = stacks
        self._patcher = Patcher()
        self._pid = Real.getpid()
        self._may_end_process = hasattr(config, "workerinput") or pytest_private.is_command_line_run()
        self._finished: pytest.Session | None = None
        self._final_status: int | None = None
        self._holds_up_exit = False
        config.add_cleanup(self._stop)
        # Before any leak, since `Timer(5, os._exit, [0])` keeps what it was given.
        stand_in = _Exit.of(os, "_exit")
        stand_in.before = self._before_exit
        self._patcher.replace(os, "_exit", stand_in)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._finished = session

    def _stop(self) -> None:
        if self._finished is not None and self._may_end_process:
            self._final_status = int(self._finished.exitstatus)
            if self._holds_up_exit:
                ForcedExit(self._inventory, self._final_status, force=True).arm()
            if self._final_status and not self._inventory.is_empty():
                return  # the interpreter may yet wait for a leak that makes the call
        self._final_status = self._final_status or 0
        self._patcher.undo()

    def _before_exit(self, status: int, caller: FrameType) -> int:
        """The status to end with."""
        actor = self._ownership.running() if Real.getpid() == self._pid else None
        if actor is None:
            return status
        is_zero = (status % 256 if os.name == "posix" else status) == 0
        if self._final_status is not None:
            return self._final_status if is_zero else status
        if is_zero or actor.seconds_since_owner_ended is not None:
            with contextlib.suppress(Exception):  # whatever happens, the process must end as it was asked to
                if self._may_hold(is_zero):
                    self._hold(actor, status, caller)
                self._explain(actor, status, caller)
        return int(pytest.ExitCode.TESTS_FAILED) if is_zero else status

    def _may_hold(self, is_zero: bool) -> bool:
        if self._finished is None or current_ident() == threading.main_thread().ident:
            return False
        # Plain pytest would wait for a thread that is no daemon, and end with its status.
        return cpython.is_daemon(threading.current_thread()) or (is_zero and self._may_end_process)

    def _hold(self, actor: Creation, status: int, caller: FrameType) -> NoReturn:
        self._holds_up_exit |= not cpython.is_daemon(threading.current_thread())
        if actor.owner.type != "session":
            stack = self._stacks.capture(caller)
            description = Description(
                message=f"interference: work left by {actor.owner} called os._exit({status}) after the last test",
                notes=[Note("acted", ("held back, so that the run could finish",), self._stacks.resolve(stack))],
                fix="stop it before its owner ends",
            )
            self._queue.report(Event("interference", "os._exit", actor), description)
        while True:
            pause(60)

    def _explain(self, actor: Creation, status: int, caller: FrameType) -> None:
        test, stacks = self._ownership.test, self._stacks
        work = "background work of" if actor.seconds_since_owner_ended is None else "interference: work left by"
        when = f"during {test.name}" if test else "between tests"
        lines = [f"threadguard: {work} {actor.owner} called os._exit({status}) {when}, which cuts the run short"]
        for label, stack in ("started", actor.stack), ("acted", stacks.capture(caller)):
            lines += [f"  {label:9} {line}" for line in frame_lines(stacks.resolve(stack))]
        pytest_private.stop_capturing(self._config)
        print("", *map(printable, lines), sep="\n", file=sys.__stderr__, flush=True)
