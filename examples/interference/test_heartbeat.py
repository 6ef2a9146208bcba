"""A heartbeat that is left running calls the time.sleep mock of a later test, which then fails."""

import threading
import time
from unittest import mock


class Heartbeat:
    def __init__(self):
        self._stopping = False
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def _beat(self):
        while not self._stopping:
            time.sleep(0.01)

    def stop(self):
        self._stopping = True
        self._thread.join()


def retry_slow_request():
    threading.Event().wait(0.3)
    time.sleep(5)


def test_fixed():
    heartbeat = Heartbeat()
    heartbeat.stop()


def test_broken():
    Heartbeat()


def test_victim():
    with mock.patch("time.sleep") as sleep:
        retry_slow_request()
    assert sleep.call_count == 1
