"""A thread that keeps an eye on the run, and a way to interrupt the test's own thread."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any, Protocol

from . import cpython, cpython_sync
from .raw_locks import Gate, force_release
from .real import Real, read_file

_IDLE_SECONDS = 0.05
_SIGNAL = getattr(signal, "SIGURG", None)
"""Ignored by default, and unlike SIGALRM not pytest-timeout's."""


class Watched(Protocol):
    tick_seconds: float

    def tick(self) -> None: ...
    def on_interrupt(self) -> None: ...


class Interruption:
    """Lets another thread interrupt the one that makes this."""

    def __init__(self, on_signal: Callable[[], None], error: type[BaseException]) -> None:
        self._callback = on_signal
        self._error = error
        self._ident = Real.get_ident()
        self._handler: Any = None
        if _SIGNAL is not None:
            with contextlib.suppress(ValueError):  # only the main thread can handle signals
                self._handler = signal.signal(_SIGNAL, self._on_signal) or signal.SIG_DFL

    def close(self) -> None:
        if _SIGNAL is not None and self._handler is not None and signal.getsignal(_SIGNAL) == self._on_signal:
            with contextlib.suppress(ValueError):
                signal.signal(_SIGNAL, self._handler)

    def send(self) -> None:
        """A signal also ends a sleep or a read. Without one, the error waits for the thread's next Python code."""
        if _SIGNAL is not None and self._handler is not None:
            signal.pthread_kill(self._ident, _SIGNAL)
        else:
            cpython_sync.raise_in_thread(self._ident, self._error)
            _wake(self._ident)

    def _on_signal(self, number: int, frame: object) -> None:
        __tracebackhide__ = True
        self._callback()
        if callable(self._handler):
            self._handler(number, frame)


class Interrupter:
    """Its thread is a raw one, so a test that counts or lists threads does not see it."""

    def __init__(self, guard: Callable[[Callable[[], None]], None], interruption: type[BaseException]) -> None:
        self._watched: Watched | None = None
        self._guard = guard
        self._interruption = Interruption(self._on_signal, interruption)
        self._closing = False
        self._wake, self._reply = Gate(), Gate()
        cpython_sync.start_raw_thread(self._run, ())
        self._reply.wait()

    def watch(self, watched: Watched | None) -> None:
        self._watched = watched
        if watched is not None:
            self._wake.open()

    def close(self) -> None:
        self._closing = True
        self._wake.open()
        self._reply.wait()
        self._interruption.close()

    def interrupt(self) -> None:
        self._interruption.send()

    def _on_signal(self) -> None:
        __tracebackhide__ = True
        if self._watched is not None:
            self._watched.on_interrupt()

    def _run(self) -> None:
        self._reply.open()
        try:
            while not self._closing:
                watched = self._watched
                woken = self._wake.wait(_IDLE_SECONDS if watched is None else watched.tick_seconds)
                if not woken and watched is not None and watched is self._watched:
                    self._guard(watched.tick)
        finally:
            self._reply.open()


def _wake(ident: int) -> None:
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


def is_asleep(native_id: int) -> bool | None:
    """Whether a thread is blocked in the kernel; None where the system does not say."""
    status = read_file(f"/proc/self/task/{native_id}/stat")
    return None if status is None else status.rpartition(b") ")[2].startswith(b"S")
