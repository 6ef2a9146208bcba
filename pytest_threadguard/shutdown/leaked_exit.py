"""Keep an `os._exit` in background work from making the run look green.

- While tests run, the process ends as asked, but never with status 0, and we say whose work it was.
- Once they are over, the call may come only because we waited out a grace period. It is then held back, and the run
  ends with its own reports and status.
- This holds at every level, and whatever is ignored. Those decide only whether there is a finding too.
"""

import contextlib
import os
import threading
from collections.abc import Generator
from types import FrameType
from typing import NoReturn

import pytest

from ..judging.leak_checker import LeakChecker
from ..judging.parts import Parts
from ..model.findings import Note
from ..ownership.records import Creation, Description, Event
from ..reports.text import frame_lines, printable
from ..runtime import cpython, pytest_private
from ..runtime.real import is_main_thread, uncaptured_stderr
from ..session.results import Results
from .forced_exit import Ending, end_now
from .session_end import SessionEnd

_SECONDS_FOR_REPORTS = 10


class _NoFurtherTests:
    """Keeps the main thread out of the way while another writes the reports."""

    def __init__(self, ending: Ending) -> None:
        self._ending = ending

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self) -> NoReturn:
        self._ending.hold_this_thread()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        yield self._ending.hold_this_thread()


class LeakedExit:
    def __init__(
        self, config: pytest.Config, parts: Parts, checker: LeakChecker, results: Results, session_end: SessionEnd
    ) -> None:
        self._config = config
        self._ownership, self._queue, self._inventory, _, self._stacks = parts
        self._checker, self._results, self._session_end = checker, results, session_end
        self._ending = session_end.ending
        self._final_status: int | None = None

    @property
    def _finished(self) -> pytest.Session | None:
        return self._session_end.session

    def stop(self) -> None:
        if self._finished is not None and self._ending.is_ours:
            self._final_status = int(self._finished.exitstatus)
            if self._final_status and not self._inventory.is_empty():
                return  # the interpreter may yet wait for a leak that makes the call
        self._final_status = self._final_status or 0
        self._ownership.recorder.exit_patcher.undo()

    def before_exit(self, status: int, caller: FrameType) -> int:
        """Return the status to end with."""
        actor = self._ownership.running()
        if actor is None:
            return status
        is_zero = (status % 256 if os.name == "posix" else status) == 0
        if self._final_status is not None:
            return self._final_status if is_zero else status
        final = int(pytest.ExitCode.TESTS_FAILED) if is_zero else status
        if is_zero or actor.seconds_since_owner_ended is not None:
            with contextlib.suppress(Exception):  # whatever happens, the process must end as it was asked to
                if self._may_hold(is_zero):
                    self._ending.forces_any |= not cpython.is_daemon(threading.current_thread())
                    self._report(actor, status, caller, "held back, so that the run could finish")
                    self._ending.hold_this_thread()
                self._cut_short(actor, status, caller, final)
        return final

    def _may_hold(self, is_zero: bool) -> bool:
        if self._finished is None or is_main_thread():
            return False
        # Plain pytest would wait for a thread that is no daemon, and end with its status.
        return cpython.is_daemon(threading.current_thread()) or (is_zero and self._ending.is_ours)

    def _deed(self, actor: Creation, status: int) -> str:
        test = self._ownership.test
        work = "background work of" if actor.seconds_since_owner_ended is None else "work left by"
        when = f"during {test.name}" if test else "after the last test" if self._finished else "between tests"
        return f"{work} {actor.owner} called os._exit({status}) {when}"

    def _report(self, actor: Creation, status: int, caller: FrameType, outcome: str) -> None:
        if actor.seconds_since_owner_ended is not None:
            description = Description(
                message=f"interference: {self._deed(actor, status)}",
                notes=[Note("acted", (outcome,), self._stacks.resolve(self._stacks.capture(caller)))],
                fix="stop it before its owner ends",
            )
            self._queue.report(Event("interference", "os._exit", actor), description)

    def _cut_short(self, actor: Creation, status: int, caller: FrameType, final: int) -> None:
        config, stacks = self._config, self._stacks
        if not is_main_thread():
            config.pluginmanager.register(_NoFurtherTests(self._ending))
        # First what cannot fail or be ignored.
        lines = [f"threadguard: {self._deed(actor, status)}"]
        for label, stack in ("started", actor.stack), ("acted", stacks.capture(caller)):
            lines += [f"  {label:9} {line}" for line in frame_lines(stacks.resolve(stack))]
        pytest_private.stop_capturing(config)
        print("", *map(printable, lines), sep="\n", file=uncaptured_stderr(), flush=True)
        if self._finished is None:
            end_now(final, lambda: self._write_reports(actor, status, caller), _SECONDS_FOR_REPORTS)

    def _write_reports(self, actor: Creation, status: int, caller: FrameType) -> None:
        from .early_end import EarlyEnd

        self._report(actor, status, caller, "ended the process")
        test = self._ownership.test
        early_end = EarlyEnd(self._config, self._results, self._checker, self._session_end)
        item = test.body if test and isinstance(test.body, pytest.Item) else None
        early_end.report(item, "call", (), f"os._exit({status})")
