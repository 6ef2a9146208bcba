"""Interrupt the test's own thread from another one."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any

from . import cpython, cpython_sync
from .raw_locks import force_release
from .real import Real
from .signal_calls import Signals

_SIGNAL = getattr(signal, "SIGURG", None)
"""This signal is ignored by default, and pytest-timeout does not use it, as it does SIGALRM."""


class Interruption:
    """Lets another thread interrupt the one that makes this."""

    def __init__(self, on_signal: Callable[[], None], error: type[BaseException]) -> None:
        self._callback = on_signal
        self._error = error
        self._ident = Real.get_ident()
        self._handler: Any = None
        if _SIGNAL is not None:
            with contextlib.suppress(ValueError):  # only the main thread can handle signals
                self._handler = Signals.set_handler(_SIGNAL, self._on_signal) or Signals.DEFAULT

    def close(self) -> None:
        if self._has_the_signal():
            with contextlib.suppress(ValueError):
                Signals.set_handler(_SIGNAL, self._handler)

    def _has_the_signal(self) -> bool:
        """A test may have set a handler of its own."""
        return self._handler is not None and bool(Signals.handler_of(_SIGNAL) == self._on_signal)

    def send(self) -> None:
        """A signal also ends a sleep or a read. Without one, the error waits for the thread's next Python code."""
        if self._has_the_signal():
            Signals.send_to_thread(self._ident, _SIGNAL)
        else:
            cpython_sync.raise_in_thread(self._ident, self._error)
            wake(self._ident)

    def _on_signal(self, number: int, frame: object) -> None:
        __tracebackhide__ = True
        self._callback()
        if callable(self._handler):
            self._handler(number, frame)


def wake(ident: int) -> None:
    """End the waits that may end early: an event loop's, and a Condition's, as in events, queues and futures."""
    frame = cpython.current_frames().get(ident)
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if name == "threading.Condition.wait":
            waiter: Any = cpython.frame_values(frame, (cpython_sync.CONDITIONS_WAITER,))[0]
            if waiter is not None:
                force_release(waiter)
            return
        if name == f"asyncio.base_events.BaseEventLoop.{cpython_sync.RUN_LOOP_TURN}":
            loop: Any = cpython.frame_values(frame, ("self",))[0]
            if loop is not None:
                cpython_sync.wake_loop(loop)
            return
        frame = frame.f_back
