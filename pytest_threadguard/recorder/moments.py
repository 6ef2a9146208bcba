"""Note what is running at the instant of a test's failure. Late work often ends while the report is being made."""

from ..runtime import cpython
from .code_info import RawStack
from .notes import StartNote
from .processes import ProcessNote, ProcessWatcher
from .recorder import Recorder

_WORK = ("thread", "job", "task", "process")

Moment = dict[StartNote, RawStack]
"""The stack is empty for work that has no thread of its own."""


def what_runs(recorder: Recorder) -> Moment:
    """Return the work that is alive and may be the running test's. The judge says whose it is."""
    notes = recorder.survivors()
    if recorder.test is not None:  # The judge may have taken some already.
        notes += [record.creation.note for record in recorder.test.lifetime.resources.copy()]
    notes = [note for note in notes if note.kind in _WORK and note.pool is None and not note.is_over()]
    # Ask this now, since unittest cleans up before the report is made, and a task that it cancels is then spared.
    notes = [note for note in notes if not getattr(note, "spared", False)]
    frames = cpython.current_frames()
    moment = {note: recorder.code.capture(frames.get(_thread_of(note) or 0)) for note in notes}
    frames.clear()  # This frame is among them, and the cycle would keep every thread's locals.
    # Children come last, since other threads run while we ask the system.
    return {note: stack for note, stack in moment.items() if not _is_ended_child(recorder, note)}


def _thread_of(note: StartNote) -> int | None:
    if note.kind == "thread" and (thread := note.ref()) is not None and hasattr(type(thread), "join"):
        return cpython.thread_ident(thread)
    return getattr(note, "worker", None) or getattr(note, "ident", None)


def _is_ended_child(recorder: Recorder, note: StartNote) -> bool:
    if not isinstance(note, ProcessNote):
        return False
    child = recorder.watcher(ProcessWatcher).table.info(note.pid) if note.pid else None
    return child is None or child.is_zombie or child.started != note.started
