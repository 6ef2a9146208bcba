"""A shim owns a context, which owns a tracker with a thread. Stopping the shim must reach the thread."""

import threading


class Tracker:
    def __init__(self):
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._track, name="tracker", daemon=True)
        self._thread.start()

    def _track(self):
        self._stopping.wait()

    def stop(self):
        self._stopping.set()
        self._thread.join()


class Context:
    def __init__(self):
        self._tracker = Tracker()

    def stop(self):
        self._tracker.stop()


class BrokenShim:
    def __init__(self):
        self.running = True
        self._context = Context()

    def stop(self):
        self.running = False


class FixedShim(BrokenShim):
    def stop(self):
        super().stop()
        self._context.stop()
