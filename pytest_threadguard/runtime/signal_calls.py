"""Use signals where a test's mocks of `signal` do not see it, and keep our own threads from taking any."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_C_MODULE: Any = sys.modules["_signal"]


class Signals:
    """These are the C functions behind `signal`, so they take and give plain numbers."""

    DEFAULT, TERM = _C_MODULE.SIG_DFL, _C_MODULE.SIGTERM
    handler_of, set_handler = _C_MODULE.getsignal, _C_MODULE.signal
    send_to_thread: Any = getattr(_C_MODULE, "pthread_kill", None)
    change_mask: Any = getattr(_C_MODULE, "pthread_sigmask", None)


_FAULTS = {getattr(_C_MODULE, f"SIG{name}", None) for name in ("SEGV", "BUS", "FPE", "ILL", "ABRT")}
"""A crash must still reach faulthandler."""
_BLOCKED = _C_MODULE.valid_signals() - _FAULTS


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that is started in here takes no signal, so one that the test has blocked stays pending."""
    if Signals.change_mask is None:
        yield
        return
    before = Signals.change_mask(_C_MODULE.SIG_BLOCK, ())  # on its own, since each call may run a handler that raises
    try:
        Signals.change_mask(_C_MODULE.SIG_BLOCK, _BLOCKED)
        yield
    finally:
        Signals.change_mask(_C_MODULE.SIG_SETMASK, before)
