"""A singleton starts its thread on first use. Who owns the thread depends on how the singleton is kept."""

import functools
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


@functools.cache
def cached_metrics():
    return Metrics()


@pytest.fixture(scope="session")
def metrics():
    metrics = Metrics()
    yield metrics
    metrics.stop()


def test_broken():
    assert global_metrics().flusher.is_alive()


def test_fixed_by_a_cache():
    assert cached_metrics().flusher.is_alive()


def test_fixed_by_a_fixture(metrics):
    assert metrics.flusher.is_alive()
