"""One file a kind. Detectors say what is alive and describe it."""

from ..core.detector import Detector
from .late_logs import LateLogs
from .loop_timers import LoopTimers
from .loops import Loops
from .pools import Pools
from .processes import Processes
from .tasks import Tasks
from .threads import Threads


def built_in_detectors() -> list[Detector]:
    loops = Loops()
    return [loops, Threads(loops), Pools(loops), Tasks(loops), LoopTimers(loops), Processes(), LateLogs()]
