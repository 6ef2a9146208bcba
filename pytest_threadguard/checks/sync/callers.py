"""Tell why a lock is being used, judged by the code that uses it."""

import enum
from types import CodeType, FrameType

from ...runtime import cpython_sync
from ...runtime.known_code import LOCKS_ANYWHERE, PRIVATE_LOCK_USERS

_MACHINERY = frozenset(
    {*PRIVATE_LOCK_USERS, "logging", "importlib", "_frozen_importlib"}
    | {"warnings", "_py_warnings", "tempfile", "functools", "_strptime"}
)
_MAX_CODES = 5000


class Use(enum.Enum):
    """The mutex inside an Event or a Future orders more than the class promises, which would hide races."""

    EXCLUDES = enum.auto()
    PUBLISHES = enum.auto()
    LEARNS = enum.auto()
    INCIDENTAL = enum.auto()
    """The lock guards the private state of a library, such as logging or an executor."""
    BOOKKEEPING = enum.auto()
    """The lock guards threading's own record of its threads, or a tracer's of its lines. No check sees it."""
    QUEUES = enum.auto()
    AWAITS_BARRIER = enum.auto()
    FORWARDS = enum.auto()
    """A Condition uses the lock on behalf of its caller."""
    SLEEPS = enum.auto()
    """Condition.wait uses the lock. Its own lock is a signal, and excludes nobody."""


_USES = {
    "threading": {
        "Condition.wait": Use.SLEEPS,
        "Condition": Use.FORWARDS,
        "Event.set": Use.PUBLISHES,
        "Event.wait": Use.LEARNS,
        "Semaphore.release": Use.PUBLISHES,
        "BoundedSemaphore.release": Use.PUBLISHES,
        "Semaphore.acquire": Use.LEARNS,
        cpython_sync.BARRIER_SLEEP: Use.AWAITS_BARRIER,
        "Thread": Use.BOOKKEEPING,
        "enumerate": Use.LEARNS,
        "active_count": Use.LEARNS,
    },
    "queue": {
        "Queue.put": Use.QUEUES,
        "Queue.get": Use.QUEUES,
        "Queue.task_done": Use.PUBLISHES,
        **dict.fromkeys(("Queue.join", "Queue.qsize", "Queue.empty", "Queue.full"), Use.LEARNS),
    },
    "concurrent.futures._base": {
        "Future.set_running_or_notify_cancel": Use.PUBLISHES,
        **dict.fromkeys(("Future.result", "Future.exception", "Future.done", "Future.running"), Use.LEARNS),
        **dict.fromkeys(("Future.cancelled", "Future.__repr__", "wait", "as_completed"), Use.LEARNS),
        cpython_sync.LOCK_FUTURES: Use.LEARNS,
    },
}
_known: dict[int, tuple[Use, CodeType]] = {}


def use_in(frame: FrameType) -> Use:
    code = frame.f_code
    entry = _known.get(id(code))
    if entry is None:
        if len(_known) > _MAX_CODES:
            _known.clear()
        entry = _known[id(code)] = (_classify(str(frame.f_globals.get("__name__")), code.co_qualname), code)
    return entry[0]


def real_caller(frame: FrameType) -> tuple[FrameType, Use]:
    """Return the first frame that is not a Condition's."""
    use = use_in(frame)
    while (use is Use.FORWARDS or use is Use.SLEEPS) and frame.f_back is not None:
        frame = frame.f_back
        use = use_in(frame)
    return frame, use


def _classify(module: str, function: str) -> Use:
    if module.partition(".")[0] in LOCKS_ANYWHERE:
        return Use.BOOKKEEPING
    if module.partition(".")[0] in _MACHINERY or module == "concurrent.futures.thread":
        return Use.INCIDENTAL
    uses = _USES.get(module, {})
    return uses.get(function) or uses.get(function.partition(".")[0], Use.EXCLUDES)
