"""Every private CPython name by which we tell what a thread waits for.

tests/checks/hang/test_chain.py and tests/runtime/test_waits.py meet each.
"""

import gc
import math
import re
from types import FrameType, FunctionType
from typing import Any

from . import cpython
from .attributes import instance_dict

JOIN_THREADS_AT_EXIT = "threading._shutdown"
WAITS_ON_OWN_LOCK = ("threading.Condition.wait", "threading.Thread._wait_for_tstate_lock", JOIN_THREADS_AT_EXIT)
"""These block on a lock that only stands for something else."""
# Functions that wait for futures or threads, and the local that holds those.
AWAITED_LOCALS = {
    "concurrent.futures._base.Future.result": "self",
    "concurrent.futures._base.Future.exception": "self",
    "concurrent.futures._base.wait": "fs",
    "concurrent.futures._base.as_completed": "pending",
    "threading.Thread.join": "self",
    "asyncio.tasks._wait": "fs",
    "asyncio.tasks.wait_for": "fut",
    "asyncio.tasks._cancel_and_wait": "fut",
    "asyncio.base_events.BaseEventLoop.shutdown_default_executor": "thread",
}
LOOP_LOCALS = {
    "asyncio.base_events.BaseEventLoop.run_until_complete": "future",
    "asyncio.runners.Runner.run": "task",
}
LEAVE_TASK_GROUP = ("asyncio.taskgroups.TaskGroup.__aexit__", "asyncio.taskgroups.TaskGroup._aexit")
POOL_WORKER = "concurrent.futures.thread._worker"
_TAKES_A_TIMEOUT = ("threading.Condition.wait", "threading.Thread.join", "multiprocessing.connection.wait")
"""Events, queues, semaphores, futures and timers all wait in the first."""
_RUN_LOOP_ONCE = "asyncio.base_events.BaseEventLoop._run_once"
_PROACTOR = "asyncio.windows_events.IocpProactor."


def timeout_of_wait(ident: int | None) -> float:
    """Return the whole limit of the wait that a thread is in: infinity if it has none, and 0 if we see no wait."""
    frame = cpython.current_frames().get(ident or 0)
    if frame is not None and _name_of(frame) == POOL_WORKER:
        return math.inf
    if frame is not None and _name_of(frame) == f"{_PROACTOR}_poll":
        frame = frame.f_back
    is_selecting = frame is not None and _name_of(frame).startswith(("selectors.", f"{_PROACTOR}select"))
    if frame is not None and (is_selecting or _name_of(frame) == "threading.Thread._wait_for_tstate_lock"):
        inner, frame = frame, frame.f_back
    if frame is None:
        return 0
    # A loop always listens to its own wake-up socket. On any other, an answer may come at any moment.
    is_deaf_loop = is_selecting and _name_of(frame) == _RUN_LOOP_ONCE and _files_selected(inner) == 1
    if not is_deaf_loop and _name_of(frame) not in _TAKES_A_TIMEOUT:
        return 0
    timeout: Any = cpython.frame_values(frame, ("timeout",))[0]
    return math.inf if timeout is None else timeout if type(timeout) in (int, float) else 0


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _files_selected(frame: FrameType) -> int:
    """A selector lists its files, and a proactor its pending operations."""
    fields = instance_dict(cpython.first_argument(frame))
    return len(fields.get("_fd_to_key", fields.get("_cache", ())))


def rlock_owner(lock: object) -> int | None:
    """Return the ident of the thread that holds it, which only its repr tells."""
    found = re.match(r"<locked .* owner=(\d+)", repr(lock))
    return int(found[1]) if found else None


def lock_behind(obj: object) -> object:
    """Return a Condition's lock."""
    return instance_dict(obj).get("_lock")


def condition_of_future(future: object) -> object:
    return instance_dict(future).get("_condition")


def is_empty_queue(queue: object) -> bool:
    """This takes no lock, and serves threading's queues and asyncio's."""
    fields = instance_dict(queue)
    return not (fields.get("queue") or fields.get("_queue"))


def tasks_of_group(group: object) -> list[Any]:
    return list(instance_dict(group).get("_tasks") or ())


def future_of_job(frame: FrameType) -> object:
    """The frame must be one of cpython.RUN_WORK_ITEM."""
    return instance_dict(cpython.first_argument(frame)).get("future")


def queue_of_worker(frame: FrameType) -> object:
    """The frame must be one of POOL_WORKER."""
    return cpython.frame_values(frame, ("work_queue",))[0]


def queued_futures(work_queue: object) -> list[object]:
    """A SimpleQueue does not list its items. It refers to them, or up to 3.12 to a list of them."""
    items = [item for held in gc.get_referents(work_queue) for item in (held if type(held) is list else [held])]
    return [instance_dict(item).get("future") for item in items]


def source_of(future: Any) -> Any:
    """Return the future whose result this one copies, after wrap_future, run_coroutine_threadsafe or shield."""
    callbacks = instance_dict(future).get("_done_callbacks") or [
        callback for callback, _ in getattr(future, "_callbacks", None) or ()
    ]
    for callback in callbacks:
        if type(callback) is FunctionType and callback.__module__.startswith("asyncio."):
            for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True):
                if name in ("source", "inner") and cell.cell_contents is not future:
                    return cell.cell_contents
    return None


def is_pending(future: Any) -> bool:
    """This does not take the lock that a concurrent future's done() takes, which a stuck thread may hold."""
    return getattr(future, "_state", None) in ("PENDING", "RUNNING")
