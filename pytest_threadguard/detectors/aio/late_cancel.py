"""Spare a task that a fixture's teardown stops after the runner has already cancelled it.

pytest-asyncio and anyio close their loop before sync fixtures are torn down. The fixture's
`task.cancel()` then does nothing, and a C task keeps no trace of it, so only a profiler can see the call.
Setting the event that it waited for, or feeding its queue, shows afterwards.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ...recorder.aio import coroutines
from ...recorder.recorder import Recorder
from ...runtime.known_code import ASYNC_TEST_RUNNERS
from ...runtime.real import is_main_thread
from .task_record import TaskRecord

_STOPPING_CALLS = ("cancel", "cancelled", "done")
_NOT_THE_FIXTURE = ("asyncio.", "pytest_threadguard.", *ASYNC_TEST_RUNNERS)


class LateCancel:
    def __init__(self, recorder: Recorder) -> None:
        self._records: list[TaskRecord] = []
        self._recorder = recorder

    def watch(self, records: Iterable[TaskRecord]) -> None:
        self._records += records

    def stop(self) -> None:
        if self._records:
            records, self._records = self._records, []
            if sys.getprofile() == self._on_call:
                sys.setprofile(None)
            for record in records:
                if record.note.signal is not None and coroutines.has_fired(record.note.signal()):
                    _spare_with_starters(record)

    def start(self) -> None:
        if self._records and self._recorder.is_tearing_down and sys.getprofile() is None and is_main_thread():
            sys.setprofile(self._on_call)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or function.__name__ not in _STOPPING_CALLS:
            return
        if not str(frame.f_globals.get("__name__")).startswith(_NOT_THE_FIXTURE):
            task = getattr(function, "__self__", None)
            for record in self._records:
                record.note.spared |= task is not None and _is_or_serves(record, task)


def _spare_with_starters(record: TaskRecord | None) -> None:
    while record is not None:
        record.note.spared, record = True, record.starter


def _is_or_serves(record: TaskRecord | None, task: object) -> bool:
    return record is not None and (record.note.ref() is task or _is_or_serves(record.starter, task))
