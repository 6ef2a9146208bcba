"""See threads being started, by `threading` or by `_thread`."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any

from ..runtime import cpython
from ..runtime.known_code import ANYIO_WORKER, REUSED_WORKERS
from ..runtime.names import call_name
from ..runtime.patching import Function
from ..runtime.real import Real
from .code_info import RawStack
from .instrumentation import hide_wrappers, unwrapped
from .notes import NotesByObject, StartNote
from .observing import observed_caller
from .owners import Owner
from .recorder import Watcher

_LATEST_KEPT = 16


class ThreadNote(StartNote):
    kind = "thread"
    may_be_held = True
    due_at: float | None = None
    """A timer whose start we saw has this, until it is cancelled."""
    is_replaced = False
    """A reused worker gets a new note with each job."""

    def __init__(self, thread: threading.Thread) -> None:
        self.ref = weakref.ref(thread)  # type: ignore[method-assign]
        self.name = cpython.thread_name(thread)

    def is_over(self) -> bool:
        thread = self.ref()
        return thread is None or self.is_replaced or not cpython.is_running(thread)


class RawThreadNote(StartNote):
    """It is in no list of `threading`. Its `ref` leads to its keyword arguments, which live as long as it runs."""

    kind = "thread"
    may_be_held = True
    ident = 0

    def is_over(self) -> bool:
        return self.ref() is None


class _Keywords(dict[str, Any]):
    """Unlike a plain dict, this can be weakly referenced."""


def target_of(thread: threading.Thread, wrappers: RawStack) -> str:
    function, arguments = cpython.target_and_arguments(thread)
    if not callable(function):
        function = vars(thread).get("run") or type(thread).run
    return call_name(unwrapped(function, wrappers) if wrappers else function, arguments)


class ThreadWatcher(Watcher):
    kind = "thread"

    def start(self) -> None:
        self.notes: NotesByObject[ThreadNote] = NotesByObject()
        self.raw_notes: dict[int, RawThreadNote] = {}
        self.wrap_raw_body: Callable[[Function, RawThreadNote], Function] = lambda function, note: function
        self.latest: deque[ThreadNote] = deque(maxlen=_LATEST_KEPT)
        """These stay after their threads have ended, since a hang may be a wait for one of them."""
        self._queues: NotesByObject[StartNote] = NotesByObject()
        self._idents_at_last_sweep: list[int] = []
        self.recorder.running_thread = self._running
        self.recorder.sources.append(self._running)
        # Instrumentation wraps and unwraps start() itself, and would take our patch off with its own.
        self.patcher.on_lookup(Real.Thread, cpython.THREAD_BODY, self._on_start)
        self.observer.observe_attribute(Real.Timer, "cancel", self._on_cancel)
        self.observer.observe("multiprocessing.queues:Queue.__init__", self._on_new_queue)
        self.observer.when_imported("_thread", self._patch_raw_start)
        self.listen("sweep", self._sweep)
        self.listen("sweep_between_tests", self._sweep)
        self._sweep(self.recorder.session)

    def _running(self, ident: int) -> StartNote | None:
        note = self.notes.by_id.get(id(thread := cpython.running_threads().get(ident)))
        if note is not None and note.ref() is thread:
            return note
        raw = self.raw_notes.get(ident)
        return None if raw is None or raw.is_over() else raw

    def _sweep(self, owner: Owner | None = None) -> None:
        table = cpython.running_threads()
        if (idents := list(table)) != self._idents_at_last_sweep:
            self._idents_at_last_sweep = idents
            for thread in table.copy().values():
                if self.notes.get(thread) is None and not cpython.is_foreign(thread):
                    self._keep(thread, self.recorder.fill_unseen(ThreadNote(thread), owner))

    def _on_start(self, thread: threading.Thread) -> None:
        try:
            if not (self.patcher.is_active and cpython.is_starting(thread)):
                return
            start = self.code.first_shown(cpython.get_frame(2))
            frame = start.f_back or start
            hide_wrappers(self.code, frame, vars(Real.Thread)["start"])
            note = self.recorder.fill_for_worker(ThreadNote(thread), frame, thread)
            self._keep(thread, note)
            if note.target == cpython.QUEUE_FEEDER and note.pool is None:
                queue = cpython.first_argument(self.code.first_shown(frame))
                note.serves = self._queues.get(queue) or self.recorder.foreign
            elif type(thread).run is Real.Timer.run and type(vars(thread).get("interval")) in (int, float):
                note.due_at = Real.monotonic() + vars(thread)["interval"]
        except Exception as error:
            self.guard.caught(error)

    def _keep(self, thread: threading.Thread, note: ThreadNote) -> None:
        # The thread deletes its target when it ends, which is before its error is reported.
        note.target = target_of(thread, note.stack if self.code.has_wrappers else ())
        self._replace(thread, note)
        if note.target in REUSED_WORKERS:
            note.may_stand_in = True
        if note.target == ANYIO_WORKER:
            self._follow_jobs(note, vars(thread).get("queue"))

    def _replace(self, thread: threading.Thread, note: ThreadNote) -> None:
        if (earlier := self.notes.get(thread)) is not None:
            earlier.is_replaced = True
        self.notes.add(thread, note)
        self.latest.append(note)
        self.recorder.keep(note)

    def _follow_jobs(self, first: ThreadNote, jobs: object) -> None:
        """An idle worker is no leak, so it can belong to whoever gave it its latest job, as does what that starts."""
        if not hasattr(jobs, "put_nowait"):
            return
        queue: Any = weakref.ref(jobs)

        def put_nowait(job: object) -> None:
            with self.guard:
                if job is not None and self.patcher.is_active and (worker := first.ref()) is not None:
                    note = ThreadNote(worker)
                    note.target, note.may_be_held = first.target, False
                    self._replace(worker, self.recorder.fill(note, cpython.get_frame(1)))
            type(queue()).put_nowait(queue(), job)

        vars(jobs)["put_nowait"] = put_nowait

    def _on_cancel(self, timer: object, /) -> None:
        if (note := self.notes.get(timer)) is not None and note.due_at is not None and note.due_at > Real.monotonic():
            note.due_at = None

    def _on_new_queue(self, queue: object, /, *args: object, **kwargs: object) -> None:
        note = self.recorder.fill(StartNote(), observed_caller())
        note.ref = weakref.ref(queue)  # type: ignore[method-assign]
        self._queues.add(queue, note)

    def _patch_raw_start(self, module: ModuleType) -> None:
        for name in "start_new_thread", "start_new":
            self.patcher.wrap(module, name, self._watch_raw_start)

    def _watch_raw_start(self, original: Function) -> Function:
        def start_new_thread(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            note = None
            with self.guard:
                if self.patcher.is_active and _is_raw_start(args):
                    note = self.recorder.fill(RawThreadNote(), cpython.get_frame(1))
                    args = (args[0], args[1], _Keywords(*args[2:]))
                    note.ref = weakref.ref(args[2])  # type: ignore[method-assign]
                    note.target = call_name(args[0], args[1])
                    note.name = note.target.rpartition(".")[2]
                    args = (self.wrap_raw_body(args[0], note), *args[1:])
            ident = original(*args, **kwargs)
            if note is not None:
                note.ident, self.raw_notes[ident] = ident, note
                self.recorder.keep(note)
            return ident

        return start_new_thread


def _is_raw_start(args: Sequence[Any]) -> bool:
    """A wrong call is left to raise its own error, and a copy of `threading` starts a Thread that is seen anyway."""
    if len(args) not in (2, 3) or any(type(keywords) is not dict for keywords in args[2:]):
        return False
    return not (type(args[0]) is MethodType and issubclass(type(args[0].__self__), Real.Thread))
