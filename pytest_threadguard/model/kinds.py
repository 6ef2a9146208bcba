"""Every built-in kind of finding and its detector."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    detector: str = ""
    """As "module:Class" under detectors/."""
    once_imported: tuple[str, ...] = ()
    """The detector is loaded when the user imports one of these. Without any, it is loaded with the judge."""
    is_optional: bool = False
    """It is off until a setting names it, because it costs more or fails many suites."""
    check: str = ""
    """The folder of checks/ to load once a setting names the kind. Markers load the other checks."""
    once_leaked: bool = False
    """The detector is loaded when something first outlives its owner."""
    needs_judge: bool = False
    """The recorder takes no notes for the detector, so the import of one of `once_imported` loads the judge."""
    option: str = ""
    """It is looked for only in a run with this command-line option, or in a test with `marker`."""
    marker: str = ""
    """A test with this marker is checked for it, although the run is not."""


POOL_MODULES = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")
QT_MODULES = ("PySide6.QtCore", "PyQt6.QtCore")

BUILT_IN = (
    Kind("thread", "threads:Threads"),
    Kind("job", "pools:Pools", POOL_MODULES),
    Kind("task", "aio.tasks:Tasks", ("asyncio",)),
    Kind("loop-timer", "aio.loop_timers:LoopTimers", ("asyncio",)),
    Kind("loop-timer", "alarms:Alarms"),
    Kind("process", "processes.detector:Processes"),
    Kind("lost-error", "lost_errors.judge:LostErrors"),
    Kind("interference", "interference:Interference", once_leaked=True),
    Kind("interference", "crossed_patches:CrossedPatches"),
    Kind("unclosed", "unclosed.detector:Unclosed", is_optional=True),
    Kind("unclosed", "unclosed.generators:AsyncGenerators", ("asyncio",), is_optional=True),
    Kind("unclosed", "unclosed.shared_memory:SharedMemory", ("multiprocessing.shared_memory",), is_optional=True),
    Kind("resource"),
    Kind("late-log", "late_logs:LateLogs", once_leaked=True),
    Kind("race"),
    Kind("starvation"),
    Kind("timing", option="threadguard_timing"),
    Kind("blocked-loop", is_optional=True, check="blocked_loop", marker="no_loop_blocking"),
    Kind("interleaving", option="threadguard_explore", marker="explore_schedules"),
    Kind("deadlock", option="threadguard_explore", marker="explore_schedules"),
    Kind("hang"),
    Kind("lock-order", is_optional=True, check="lock_order"),
    Kind("thread", "qt.threads:QtThreads", QT_MODULES, needs_judge=True),
    Kind("job", "qt.threads:QtJobs", QT_MODULES, needs_judge=True),
    Kind("loop-timer", "qt.timers:QtTimers", QT_MODULES, needs_judge=True),
    Kind("lost-error", "qt.slot_errors:SlotErrors", QT_MODULES, needs_judge=True),
    Kind("loop-timer", "twisted.delayed_calls:DelayedCalls", ("twisted",), needs_judge=True),
    Kind("job", "twisted.jobs:TwistedJobs", ("twisted",), needs_judge=True),
    Kind("lost-error", "twisted.deferreds:FailedDeferreds", ("twisted",), needs_judge=True),
    Kind("task", "greenlets:Greenlets", ("gevent",), needs_judge=True),
)
KINDS = tuple(dict.fromkeys(kind.name for kind in BUILT_IN))
OPTIONAL = frozenset(kind.name for kind in BUILT_IN if kind.is_optional)
REPLACEABLE = OPTIONAL | {"lost-error", "interference"}
"""No other kind builds on these, so another plugin's kind of the same name can take their place."""
