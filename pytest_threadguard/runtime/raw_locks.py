"""These locks are for our own use, and the instrumentation never sees them."""

import inspect
from typing import TYPE_CHECKING, Any

from . import cpython_sync
from .real import Real


def original(cls: type, name: str) -> Any:
    """Return a C method as it was, even if an outer pytest run has it patched."""
    return inspect.unwrap(getattr(cls, name))


if TYPE_CHECKING:
    from _thread import RLock as Mutex
else:

    class Mutex(cpython_sync.RLock):
        __enter__ = original(cpython_sync.RLock, "__enter__")
        __exit__ = original(cpython_sync.RLock, "__exit__")
        acquire = original(cpython_sync.RLock, "acquire")
        release = original(cpython_sync.RLock, "release")


_ACQUIRE, _RELEASE = original(cpython_sync.Lock, "acquire"), original(cpython_sync.Lock, "release")
_TRY_RLOCK, _RELEASE_RLOCK = original(cpython_sync.RLock, "acquire"), original(cpython_sync.RLock, "release")


class Gate:
    """One thread waits at it until another opens it. It closes again behind the waiter."""

    def __init__(self) -> None:
        self._lock = Real.new_lock()
        _ACQUIRE(self._lock)

    def wait(self, seconds: float = -1) -> bool:
        return bool(_ACQUIRE(self._lock, True, seconds))

    def open(self) -> None:
        if self._lock.locked():
            _RELEASE(self._lock)


def is_free(lock: Any) -> bool:
    """Return whether a thread other than the caller could take it now."""
    if type(lock) is cpython_sync.Lock:
        return not lock.locked()
    if cpython_sync.owns(lock) or not _TRY_RLOCK(lock, False):
        return False
    _RELEASE_RLOCK(lock)
    return True


def force_release(lock: Any) -> None:
    """Give up a lock that the calling thread was made to abandon."""
    if type(lock) is not cpython_sync.Lock:
        while cpython_sync.owns(lock):
            _RELEASE_RLOCK(lock)
    elif lock.locked():
        _RELEASE(lock)


__all__ = ["Gate", "Mutex", "force_release", "is_free", "original"]
