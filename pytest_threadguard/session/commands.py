"""Commands that a report offers, ready to paste into the shell in which pytest was started."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import pytest


def command_line(words: Iterable[str]) -> str:
    if os.name != "nt":
        return shlex.join(words)
    # Double quotes are what cmd, PowerShell and Git's bash have in common.
    return " ".join(
        word if re.fullmatch(r"[\w./:=-]+", word) else '"' + word.replace('"', '""') + '"' for word in words
    )


def path_as_argument(config: pytest.Config, file: Path) -> str:
    start = config.invocation_params.dir
    return (Path(os.path.relpath(file, start)) if start.drive.lower() == file.drive.lower() else file).as_posix()


def as_argument(config: pytest.Config, nodeid: str) -> str:
    """An id is relative to the rootdir, and an argument to where pytest was started."""
    path, separator, rest = nodeid.partition("::")
    return path_as_argument(config, config.rootpath / path) + separator + rest
