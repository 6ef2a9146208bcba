"""Write a file whole or not at all."""

import contextlib
import errno
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ..model.parsing import BadValue
from .real import Real

T = TypeVar("T")
_SECONDS_TO_OPEN = 2.0


def check_writable(path: Path) -> None:
    """Fail before the tests run rather than after."""
    if path.is_dir():
        raise BadValue(f"{path} is a folder. Give the path of a file.")
    if is_stream(path):
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = _scratch_for(path)
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        reason = "a file is in the place of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise BadValue(f"cannot write {path}: {reason}. Give a path in a folder that can be written.") from None


def write_whole(path: Path, text: str) -> None:
    if is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_for(path)
    try:
        scratch.write_text(text, encoding="utf-8", newline="\n")
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, scratch)
        os.replace(scratch, path.resolve())
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def one_writer(path: Path) -> Iterator[None]:
    """Around reading a file and replacing it. The lock is on something that is not replaced, and dies with us."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        if sys.platform == "win32":
            import msvcrt

            lock = folder / f".{path.name}.lock"
            cleanup.callback(_remove_unless_open, lock)
            descriptor = _once_permitted(lambda: os.open(lock, os.O_RDWR | os.O_CREAT), _SECONDS_TO_OPEN)
            cleanup.callback(os.close, descriptor)
            _once_permitted(lambda: msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1), math.inf)
        else:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _once_permitted(attempt: Callable[[], T], seconds: float) -> T:
    """Windows refuses, rather than waits, while another process has locked a file or is removing it."""
    deadline = Real.monotonic() + seconds
    while True:
        try:
            return attempt()
        except OSError as error:
            if error.errno not in (errno.EACCES, 0) or Real.monotonic() > deadline:  # Wine gives no number
                raise
        Real.sleep(0.01)


def _remove_unless_open(path: Path) -> None:
    """Windows does not remove a file that another process has open, so all who wait have the same one."""
    with contextlib.suppress(OSError):
        path.unlink()


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and (not path.is_file() or (path.parts[1:2] == ("dev",) and len(path.parts) == 3))


def _scratch_for(path: Path) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.name}.{os.getpid()}.tmp")
