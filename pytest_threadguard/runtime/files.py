"""Write a file whole or not at all, and never over one of the user's."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..model.parsing import BadValue
from .real import Real, pause

_BYTES_OF_HEAD = 1024
"""Enough to tell each of our files, also in UTF-16."""
_SECONDS_FOR_LOCK = 30.0
"""The largest baseline is read and written in a few seconds."""
_LOCK_IS_TAKEN = (FileExistsError, PermissionError) if os.name == "nt" else (FileExistsError,)
"""Windows denies access to a file that is being deleted."""
_TEST_FILE = r"(?i).*\.(?:py[iwx]?|rst|md|txt|ipynb|feature|ya?ml|toml|ini|cfg)"
"""An empty file of such a name is the project's. Others come from mktemp or touch, and are meant for the report."""


class Format(NamedTuple):
    """A kind of file that we write, and how every such file begins."""

    name: str
    beginning: str


JSON_REPORT = Format("a JSON report", r'\s*\{\s*"format":\s*\d+,\s*"(complete|findings)"')
HTML_REPORT = Format("an HTML report", r"(?s)<!DOCTYPE html>.*<title>threadguard report</title>")
GRAPH = Format("a graph", r"digraph held_by \{")


def check_replaceable(path: Path, format: Format) -> None:
    """An option whose value was forgotten takes the next argument for its path, which is often a test file."""
    if re.search(r"\.py(?:$|::)", path.name) and not path.exists():
        raise BadValue(f"{path} names a test, not {format.name}. Was the option's value forgotten?")
    if is_stream(path) or not path.exists():
        return
    with path.open("rb") as file:
        head = file.read(_BYTES_OF_HEAD)
    is_placeholder = not head and not re.fullmatch(_TEST_FILE, path.name)
    if not is_placeholder and not re.match(format.beginning, head.decode(json.detect_encoding(head), "replace")):
        raise BadValue(
            f"{path} exists and is not {format.name} of threadguard's, so it is not replaced. "
            "Was the option's value forgotten? Give another path, or delete the file."
        )


def check_writable(path: Path, format: Format | None = None) -> None:
    """Fail before the tests run rather than after. With a `format`, a file that is there must be of it, or empty."""
    if path.is_dir():
        raise BadValue(f"{path} is a folder. Give the path of a file.")
    if format is not None:
        check_replaceable(path, format)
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
    """Hold this around reading a file and replacing it."""
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = real.with_name(f".{real.name}.lock")
    deadline = Real.monotonic() + _SECONDS_FOR_LOCK
    while not _has_created(lock):
        if Real.monotonic() >= deadline:
            raise BadValue(f"cannot write {path}: it is locked. If no other run is writing it, delete {lock}.")
        pause(0.02)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)


def _has_created(lock: Path) -> bool:
    """No library does this for us, since by now a module of the project's may have taken its name."""
    try:
        lock.touch(exist_ok=False)
    except _LOCK_IS_TAKEN:
        return False
    return True


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and (not path.is_file() or (path.parts[1:2] == ("dev",) and len(path.parts) == 3))


def _scratch_for(path: Path) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.name}.{os.getpid()}.tmp")
