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

_BYTES_OF_HEAD = 1024
"""Enough to tell each of our files, also in UTF-16."""
_SECONDS_FOR_LOCK = 30.0
"""The largest baseline is read and written in a few seconds."""


class Format(NamedTuple):
    """A kind of file that we write, and how every such file begins."""

    name: str
    beginning: str


JSON_REPORT = Format("a JSON report", r'\s*\{\s*"format":\s*\d+,\s*"(complete|findings)"')
HTML_REPORT = Format("an HTML report", r"(?s)<!DOCTYPE html>.*<title>threadguard report</title>")
GRAPH = Format("a graph", r"digraph held_by \{")


def check_replaceable(path: Path, format: Format) -> None:
    """An option whose value was forgotten takes the next argument for its path, which is often a test file."""
    if is_stream(path) or not path.exists():
        return
    with path.open("rb") as file:
        head = file.read(_BYTES_OF_HEAD)
    if head and not re.match(format.beginning, head.decode(json.detect_encoding(head), "replace")):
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
    import filelock  # slow to import, and few runs write a baseline

    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = real.with_name(f".{real.name}.lock")
    try:
        # The file of a FileLock would stay in the checkout, since removing it lets two writers in.
        with filelock.SoftFileLock(lock, timeout=_SECONDS_FOR_LOCK):
            yield
    except filelock.Timeout:
        raise BadValue(f"cannot write {path}: it is locked. If no other run is writing it, delete {lock}.") from None


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and (not path.is_file() or (path.parts[1:2] == ("dev",) and len(path.parts) == 3))


def _scratch_for(path: Path) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.name}.{os.getpid()}.tmp")
