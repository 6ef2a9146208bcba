"""End what an extra run leaves. A test that is made to fail skips its own clean-up."""

import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ...detectors.pools import PoolRecord
from ...detectors.processes.family import Family
from ...ownership.records import Record, State
from ...recorder.owners import Owner
from ...recorder.pools import JobNote
from ...recorder.processes import ProcessNote, ProcessWatcher
from ...recorder.threads import RawThreadNote, ThreadNote
from ...run import Run
from ...runtime import cpython, cpython_sync, interrupter
from ...runtime.real import Real
from .children import Children
from .probes import Probes

_ENDS_BY_ITSELF = ("thread", "job", "process")
_TIME_TO_END = 1.0
"""What we have ended needs far less, even on a busy machine."""
_POLL = 0.005


class Leftovers:
    """Make this just before an extra run."""

    def __init__(self, run: Run, probes: Probes, children: Children, owner: Owner, kept: list[Record]) -> None:
        """`kept` has what earlier runs of the test were allowed to leave, and this adds to it."""
        self._inventory, self._probes, self._children = run.inventory, probes, children
        self._rater, self._owner, self._kept = run.rater, owner, kept
        self._family = Family(run.ownership.recorder.watcher(ProcessWatcher), run.inventory, lambda reason: None)
        self._older = self._running([*run.inventory.records(), *kept])

    def end(self, patience: float) -> list[Record]:
        """Return the threads and processes that could not be ended."""
        self._inventory.notify("sweep")
        self._spare_replacements()
        self._wait(patience, self._has_only_idle_pools)
        for record in sorted(self._left(), key=_is_queued, reverse=True):  # It would begin as the one before it ends.
            with contextlib.suppress(Exception):  # It may be ending by itself.
                self._end(record)
        self._wait(_TIME_TO_END, self._have_all_ended)
        for record in self._inventory.resources_of(self._owner.lifetime):
            if record.kind == "process" and self._inventory.state_of(record) is State.STUCK:
                self._reap(record)
        return [record for record in self._left() if record.kind in _ENDS_BY_ITSELF]

    def _spare_replacements(self) -> None:
        """A test may restart a wider fixture's service, or a global one, and later tests need the new one."""
        still_running = self._running(self._older)
        ended = Counter((each.kind, each.target) for each in self._older if each not in still_running)
        for record in self._left():
            if ended[record.kind, record.target] > 0 and record.kind != "job":
                ended[record.kind, record.target] -= 1
                self._kept.append(record)

    def _running(self, records: Sequence[Record]) -> list[Record]:
        self._inventory.new_look()
        return [each for each in records if not self._is_over(each)]

    def _is_over(self, record: Record) -> bool:
        state = self._inventory.state_of(record)
        return state is State.GONE or (record.kind == "process" and state is State.STUCK)

    def _left(self) -> list[Record]:
        records = self._inventory.resources_of(self._owner.lifetime)
        return [each for each in self._running(records) if each not in self._kept and not self._lives_on(each)]

    def _lives_on(self, record: Record) -> bool:
        """A library's own helper may serve later tests."""
        return record.is_harmless() or self._rater.is_by_design(record)

    def _has_only_idle_pools(self) -> bool:
        return all(isinstance(each, PoolRecord) or each.kind not in _ENDS_BY_ITSELF for each in self._left())

    def _have_all_ended(self) -> bool:
        return all(each.kind not in _ENDS_BY_ITSELF for each in self._left())

    def _wait(self, seconds: float, is_over: Callable[[], bool]) -> None:
        deadline = Real.monotonic() + seconds
        while not is_over() and Real.monotonic() < deadline:
            Real.sleep(_POLL)

    def _end(self, record: Record) -> None:
        note: Any = record.creation.note
        subject: Any = record.subject()
        if isinstance(record, PoolRecord):
            if hasattr(subject, "terminate"):
                subject.terminate()
            else:
                subject.shutdown(wait=False, cancel_futures=True)
        elif isinstance(note, ProcessNote):
            self._end_processes(record, note)
        elif isinstance(note, ThreadNote):
            if isinstance(subject, Real.Timer):
                subject.cancel()
            self._end_thread(cpython.thread_ident(subject))
        elif isinstance(note, RawThreadNote):
            self._end_thread(note.ident)
        elif _is_queued(record):
            getattr(subject, "future", subject).cancel()
        elif record.kind == "job":
            self._end_thread(note.worker)
        elif record.kind == "task":
            subject.get_loop().call_soon_threadsafe(subject.cancel)
        elif record.kind == "loop-timer":
            subject.cancel()

    def _end_processes(self, record: Any, note: ProcessNote) -> None:
        """A record has a pid only for as long as that is still its child's."""
        tree = [] if record.pid is None else [record.pid, *self._family.descendants(record.pid)]
        for pid in {*tree, *self._family.carrying(note.tag)}:
            self._children.kill(pid)

    def _reap(self, record: Any) -> None:
        """The user's handle must learn of the end, or it would warn that its child still runs."""
        handle = record.subject()
        if (ask := getattr(handle, "poll", None) or getattr(handle, "is_alive", None)) is not None:
            with contextlib.suppress(Exception):
                ask()
        elif record.pid is not None:
            self._children.reap(record.pid)

    def _end_thread(self, ident: int | None) -> None:
        if ident is None or cpython_sync.why_untested():
            return
        cpython_sync.raise_in_thread(ident, SystemExit)
        interrupter.wake(ident)
        if (blocked_on := self._probes.sockets.get(ident)) is not None:
            blocked_on.shutdown(socket.SHUT_RDWR)


def _is_queued(record: Record) -> bool:
    return isinstance(note := record.creation.note, JobNote) and note.worker is None
