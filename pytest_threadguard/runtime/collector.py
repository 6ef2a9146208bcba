"""Tell whether this thread is inside a garbage collection, where the finalizers of any test's objects run."""

import functools
import gc
import threading
from typing import Any


class Collector:
    """Its callbacks are C code: they cost next to nothing, and an exception from a signal handler is not lost in them.

    Each is called with the phase, "start" or "stop", and a dict that is new for each call of them all.
    """

    def __init__(self) -> None:
        self.latest = BaseException("stop", None)
        """Its `args` are those of the latest call. It is an exception only because such an `__init__` keeps them."""
        self._of_thread = threading.local()
        in_thread = functools.partial(setattr, self._of_thread)
        self._callbacks: list[Any] = [in_thread, self.latest.__init__]  # type: ignore[misc]

    def start_watching(self) -> None:
        gc.callbacks.extend(self._callbacks)

    def stop_watching(self) -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if not any(each is ours for ours in self._callbacks)]

    def runs_in_this_thread(self) -> bool:
        phase, details = self.latest.args
        return phase == "start" and getattr(self._of_thread, "start", None) is details
