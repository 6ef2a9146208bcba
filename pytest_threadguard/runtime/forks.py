"""Tell listeners of each fork. A hook of `os.register_at_fork` cannot be removed, so this one serves every run."""

import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple

FIRST_PID = os.getpid()
"""A process with another id is a fork."""


class ForkListener(NamedTuple):
    """Its functions are called in the thread that forks, one frame below the caller of `os.fork`. None may raise."""

    before: Callable[[], object] = tuple
    after_in_parent: Callable[[], object] = tuple
    after_in_child: Callable[[], object] = tuple


_listeners: list[ForkListener] = []
"""Any thread may change this list, since a fork works on a copy."""


def add(listener: ForkListener) -> None:
    """Start to call `listener`. It is kept alive until it is removed."""
    _listeners.append(listener)


def remove(listener: ForkListener) -> None:
    """Stop calling `listener`, if it was added."""
    if listener in _listeners:
        _listeners.remove(listener)


def _tell(listeners: list[ForkListener], moment: int) -> None:
    for listener in listeners.copy():
        listener[moment]()


if hasattr(os, "register_at_fork"):
    # The interpreter keeps its hooks to the very end. With this module's globals they would keep all our modules
    # alive, which makes the exit slower, so the hook gets empty globals and holds only the list.
    _hook = FunctionType(_tell.__code__, {"__builtins__": {}, "__name__": __name__})
    os.register_at_fork(
        **{name: functools.partial(_hook, _listeners, moment) for moment, name in enumerate(ForkListener._fields)}
    )
