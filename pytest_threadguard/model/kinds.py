"""Every built-in kind of finding, with a row for each of its detectors."""

from collections.abc import Collection
from typing import NamedTuple

from .severity import Severity


class Kind(NamedTuple):
    name: str
    detector: str = ""
    """As "module:Class" under detectors/."""
    once_imported: tuple[str, ...] = ()
    """The detector is loaded when the user imports one of these. Without any, it is loaded at the start."""
    until_named: Severity = Severity.ERROR
    """Its highest level until a setting names it, so that an upgrade fails no run that was green."""
    check: str = ""
    """The folder of checks/ to load once a setting names the kind. Markers load the other checks."""
    once_leaked: bool = False
    """The detector is loaded when something first outlives its owner."""


_POOL_MODULES = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")

BUILT_IN = (
    Kind("thread", "threads:Threads"),
    Kind("job", "pools:Pools", _POOL_MODULES),
    Kind("task", "aio.tasks:Tasks", ("asyncio",)),
    Kind("loop-timer", "aio.loop_timers:LoopTimers", ("asyncio",)),
    Kind("process", "processes.detector:Processes"),
    Kind("lost-error", "lost_errors:LostErrors", until_named=Severity.WARN),
    Kind("lost-error", "lost_job_errors:LostJobErrors", _POOL_MODULES, Severity.WARN),
    Kind("lost-error", "aio.lost_errors:LostLoopErrors", ("asyncio",), Severity.WARN),
    Kind("interference", "interference:Interference", until_named=Severity.WARN, once_leaked=True),
    Kind("unclosed", "unclosed:Unclosed", until_named=Severity.OFF),
    Kind("resource"),
    Kind("late-log", "late_logs:LateLogs"),
    Kind("race"),
    Kind("starvation"),
    Kind("blocked-loop"),
    Kind("interleaving"),
    Kind("deadlock"),
    Kind("hang", until_named=Severity.WARN),  # a timeout names it
    Kind("lock-order", until_named=Severity.OFF, check="lock_order"),
)
KINDS = tuple({kind.name: None for kind in BUILT_IN})
NEWER = tuple({kind.name: None for kind in BUILT_IN if kind.until_named < Severity.ERROR})


def ceilings(named: Collection[str]) -> dict[str, Severity]:
    return {kind.name: kind.until_named for kind in BUILT_IN if kind.name in NEWER and kind.name not in named}
