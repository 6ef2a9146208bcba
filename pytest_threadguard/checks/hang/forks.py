"""Keep the watchdog's threads out of a fork, since Python warns of a fork beside any other thread."""

import os
import sys
import warnings
import weakref
from typing import Any

from ...runtime import cpython

LISTENERS: "weakref.WeakSet[Any]" = weakref.WeakSet()
_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_MAY_COUNT_AFTER_HOOKS = (3, 13) <= sys.version_info < (3, 15)
"""Some of these releases count the threads only after we have started ours again."""


def _before() -> None:
    for listener in list(LISTENERS):
        listener.before_fork()


def _after_in_parent() -> None:
    if LISTENERS and _MAY_COUNT_AFTER_HOOKS:
        filters: Any = warnings.filters
        filters[:] = [each for each in filters if getattr(each[1], "pattern", None) != _WARNING]
        if len(cpython.current_frames()) == 1:
            warnings.filterwarnings("ignore", _WARNING, DeprecationWarning)
    for listener in list(LISTENERS):
        listener.after_fork_in_parent()


def _after_in_child() -> None:
    for listener in list(LISTENERS):
        listener.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
