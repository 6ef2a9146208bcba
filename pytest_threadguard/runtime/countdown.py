"""End the process after some time, without the GIL, and yet not because it was suspended for that long.

faulthandler's timer sleeps once, so it ends a process the moment that this is resumed after Ctrl-Z. A countdown sleeps
in several steps, of which a suspension uses up only one. No Python code can run between them, so they are C calls that
glibc's `makecontext` links together, on a thread of which Python knows nothing.
"""

import ctypes
import os
import sys
from typing import Any

from .real import Real
from .signal_calls import signals_blocked

_EXIT_THREAD = 60
"""This system call's number and the layout of `_Context` are those of x86-64, where alone they were tested."""
_LAST_STEPS, _STEP_SECONDS = 6, 0.25
"""Together they give a resumed process the time to cancel the countdown, even on a busy machine."""
_CONTEXT_BYTES, _STACK_BYTES = 1 << 13, 1 << 16
"""Both are more than twice what is needed."""
_SLOT_BYTES = _CONTEXT_BYTES + _STACK_BYTES
_CLOCK_MONOTONIC = 1
_Word = ctypes.c_void_p


class _Context(ctypes.Structure):
    _fields_ = [(name, _Word) for name in ("flags", "link", "stack", "stack_flags", "stack_bytes")]


def _open_glibc() -> Any:
    if sys.platform != "linux" or os.uname().machine != "x86_64" or ctypes.sizeof(_Word) != 8:
        return None
    library = ctypes.PyDLL(None)
    library.calloc.restype = library.pthread_self.restype = _Word
    return library if hasattr(library, "makecontext") and hasattr(library, "sem_clockwait") else None


_libc = _open_glibc()
CAN_COUNT_DOWN = _libc is not None


class Countdown:
    def __init__(self, seconds: float, ident: int, last_signal: int) -> None:
        """After `seconds`, thread `ident` is sent `last_signal`, and the process then exits with status 1."""
        self._cancelled = (ctypes.c_long * 4)()
        self._thread = _Word()
        whole, fraction = divmod(Real.monotonic() + seconds - _LAST_STEPS * _STEP_SECONDS, 1)
        self._deadline = (ctypes.c_long * 2)(int(whole), int(fraction * 1e9))
        _libc.sem_init(self._cancelled, 0, 0)
        pause = (_libc.usleep, int(_STEP_SECONDS * 1e6))
        steps = [
            (
                _libc.sem_clockwait,
                ctypes.addressof(self._cancelled),
                _CLOCK_MONOTONIC,
                ctypes.addressof(self._deadline),
            ),
            *[pause] * _LAST_STEPS,
            (_libc.pthread_kill, ident, last_signal),
            pause,
            (_libc._exit, 1),
        ]
        self._steps = len(steps)
        # The thread may outlast the interpreter, so nothing that it uses may be freed with that.
        self._memory = _libc.calloc(self._steps + 1, _SLOT_BYTES)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        with signals_blocked():  # each context keeps the mask that it is made with
            for number, step in enumerate(steps):
                _libc.getcontext(_Word(self._slot(number)))
                self._make(number, number, *step)
            _libc.pthread_create(ctypes.byref(self._thread), None, _libc.setcontext, _Word(self._memory))

    def cancel(self) -> None:
        """Call this once. Whichever step comes next ends the thread, on a stack that no other step is using."""
        for number in range(1, self._steps):
            self._make(number, self._steps, _libc.syscall, _EXIT_THREAD, 0)
        _libc.sem_post(self._cancelled)
        if self._thread:  # the system may have refused another thread
            _libc.pthread_join(self._thread, None)
        _libc.free(_Word(self._memory))
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _slot(self, number: int) -> int:
        return int(self._memory + number * _SLOT_BYTES)

    def _make(self, number: int, stack: int, function: Any, *arguments: int) -> None:
        context = _Context.from_address(self._slot(number))
        context.link = self._slot(number + 1)
        context.stack, context.stack_bytes = self._slot(stack) + _CONTEXT_BYTES, _STACK_BYTES
        _libc.makecontext(ctypes.byref(context), function, len(arguments), *map(_Word, arguments))


_get_handler = ctypes.PYFUNCTYPE(_Word, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def native_handler(number: int) -> int:
    """Return the address of a signal's handler, or 0 for the default. `signal` does not know of a C library's."""
    return _get_handler(number) or 0
