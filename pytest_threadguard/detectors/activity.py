"""Tell whether a leak ran between two looks, without tracing it."""

import weakref
from typing import Any

from ..introspection.stacks import Stacks
from ..ownership.records import Record
from ..runtime import cpython
from ..runtime.real import Real, uses_green_threads
from ..runtime.thread_clocks import cpu_of_process, cpu_of_thread
from .aio.task_record import TaskRecord
from .pools import JobRecord
from .processes.detector import ProcessRecord


def progress_of(record: Record, stacks: Stacks) -> object:
    """Return a value that changes when it runs, or None for what can only be seen to end, such as a timer."""
    subject: Any = record.subject()
    if isinstance(record, TaskRecord):
        awaited = cpython.awaited_future(subject)
        # Without a future it is ready, and runs whenever its loop does.
        return (record.loop.note.runs, record.loop.running_in and object()) if awaited is None else weakref.ref(awaited)
    if isinstance(record, ProcessRecord):
        return record.pid and cpu_of_process(record.pid)
    if isinstance(record, JobRecord):
        subject = cpython.running_threads().get(record.note.worker or 0)
    if not issubclass(type(subject), Real.Thread):
        return None
    cpu = None if uses_green_threads() else cpu_of_thread(subject.native_id)
    return stacks.stack_of_thread(cpython.thread_ident(subject)) if cpu is None else cpu
