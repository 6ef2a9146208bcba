"""One file a kind. Detectors say what is alive and describe it."""

from collections.abc import Callable, Sequence
from types import ModuleType

from ..core.detector import Detector
from ..core.tracking import Tracker
from .late_logs import LateLogs
from .loops import Loops
from .processes import Processes
from .threads import Threads


def built_in_detectors() -> list[Detector]:
    loops = Loops()
    pool_modules = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")
    return [
        loops,
        Threads(loops),
        Processes(),
        LateLogs(),
        OnImport("job", pool_modules, lambda: _pool_detectors(loops)),
        OnImport("task", ("asyncio",), lambda: _asyncio_detectors(loops)),
    ]


def _pool_detectors(loops: Loops) -> list[Detector]:
    from .pools import Pools

    return [Pools(loops)]


def _asyncio_detectors(loops: Loops) -> list[Detector]:
    from .callbacks import Callbacks
    from .loop_timers import LoopTimers
    from .tasks import Tasks

    callbacks = Callbacks(loops)
    tasks = Tasks(loops, callbacks)
    return [callbacks, tasks, LoopTimers(loops, callbacks, tasks)]


class OnImport(Tracker):
    """Loads detectors once the user imports something for them to watch."""

    def __init__(self, kind: str, modules: Sequence[str], load: Callable[[], list[Detector]]) -> None:
        self.kind = kind
        self._modules = modules
        self._loaders = [load]

    def install(self) -> None:
        for name in self._modules:
            self.engine.when_imported(self.kind, name, self._load_once)

    def _load_once(self, module: ModuleType) -> None:
        if self._loaders:
            for detector in self._loaders.pop()():
                self.engine.add_detector(detector)
