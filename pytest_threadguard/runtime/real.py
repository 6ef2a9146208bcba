"""Functions as they were at import, out of reach of the user's mocks."""

import _thread
import os
import signal
import sys
import threading
import time
from typing import Any, TextIO

from .known_code import GREEN_THREAD_PACKAGES


class Real:
    """freezegun and pyfakefs rewrite module globals, but leave class attributes alone."""

    monotonic = time.monotonic
    wall_time = time.time
    environ = os.environ
    sleep = time.sleep
    get_ident = threading.get_ident
    native_ident = threading.get_native_id
    new_lock = _thread.allocate_lock
    start_thread = _thread.start_new_thread
    getpid = os.getpid
    waitid: Any = getattr(os, "waitid", None)
    any_child = (os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) if waitid else ()
    getitimer: Any = getattr(signal, "getitimer", None)
    urandom = os.urandom
    listdir = os.listdir
    access = os.access
    open = os.open
    read_only = os.O_RDONLY | getattr(os, "O_BINARY", 0)
    read = os.read
    close = os.close
    Thread = threading.Thread
    Timer = threading.Timer


def read_file(path: str) -> bytes | None:
    """For /proc, whose files come and go. None if it cannot be read."""
    try:
        descriptor = Real.open(path, Real.read_only)
    except OSError as error:
        reraise_alarm(error)
        return None
    try:
        data = b""
        while chunk := Real.read(descriptor, 4096):
            data += chunk
        return data
    except OSError as error:
        reraise_alarm(error)
        return None
    finally:
        Real.close(descriptor)


def uncaptured_stderr() -> TextIO | None:
    """Call this while pytest is not capturing. In an xdist worker on Windows, the original stream leads nowhere."""
    return sys.stderr if sys.platform == "win32" and "PYTEST_XDIST_WORKER" in Real.environ else sys.__stderr__


def has_children() -> bool:
    """Without reaping one. Only where there is waitid."""
    try:
        Real.waitid(*Real.any_child)
    except ChildProcessError:
        return False
    return True


def exists(path: str) -> bool:
    return Real.access(path, 0)


def reraise_alarm(error: OSError) -> None:
    """A test's alarm handler may raise TimeoutError in our code. Unlike a system call's error, it has no number."""
    if error.errno is None:
        raise error


def pause(seconds: float) -> None:
    """Sleep on the real clock, in a way that lets green threads run."""
    gevent = sys.modules.get("gevent.monkey")
    eventlet = sys.modules.get("eventlet.patcher")
    if gevent is not None and gevent.is_anything_patched():
        sys.modules["gevent"].sleep(seconds)
    elif eventlet is not None and eventlet.is_monkey_patched("thread"):
        sys.modules["eventlet"].sleep(seconds)
    else:
        Real.sleep(seconds)


def uses_green_threads() -> bool:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    return bool(
        (gevent and gevent.is_module_patched("threading")) or (eventlet and eventlet.is_monkey_patched("thread"))
    )


def current_ident() -> int:
    """threading's ident for this thread: the greenlet's under gevent, and never a mock's."""
    function = threading.get_ident
    if function is Real.get_ident or str(getattr(function, "__module__", "")).startswith(GREEN_THREAD_PACKAGES):
        return function()
    return Real.get_ident()


def is_main_thread() -> bool:
    """Under gevent, only the main greenlet is."""
    return current_ident() == threading.main_thread().ident
