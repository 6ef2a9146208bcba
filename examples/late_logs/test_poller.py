"""A poller keeps logging after its test. To see it here, run with -o threadguard_late_log_after=0.1."""

import logging
import threading

log = logging.getLogger("poller")


class Poller:
    def __init__(self):
        self.polled = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="poller", daemon=True)
        self._thread.start()

    def _poll(self):
        while not self._stopping.wait(0.02):
            log.warning("the queue is empty")
            self.polled.set()

    def stop(self):
        self._stopping.set()
        self._thread.join()


def test_broken():
    assert Poller().polled.wait(10)


def test_fixed():
    poller = Poller()
    assert poller.polled.wait(10)
    poller.stop()
