"""One file a kind. Detectors say what is alive and describe it."""

from ..core.detector import Detector
from .loops import Loops
from .pools import Pools
from .threads import Threads


def built_in_detectors() -> list[Detector]:
    loops = Loops()
    return [loops, Threads(loops), Pools(loops)]
