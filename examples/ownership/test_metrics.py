"""A client starts a thread. Who owns the thread depends on what keeps the client."""

import threading

import pytest


class Metrics:
    def __init__(self):
        self._stopping = threading.Event()
        self.flusher = threading.Thread(target=self._flush, name="flusher", daemon=True)
        self.flusher.start()

    def _flush(self):
        self._stopping.wait()

    def stop(self):
        self._stopping.set()
        self.flusher.join()


_metrics = None


def global_metrics():
    global _metrics
    if _metrics is None:
        _metrics = Metrics()
    return _metrics


@pytest.fixture(scope="session")
def metrics():
    metrics = Metrics()
    yield metrics
    metrics.stop()


def test_broken():
    assert Metrics().flusher.is_alive()


def test_fixed_by_a_singleton():
    assert global_metrics().flusher.is_alive()


def test_fixed_by_a_fixture(metrics):
    assert metrics.flusher.is_alive()
