"""A plugin that adds the kind "socket", using only the public API."""

from pytest_threadguard import Detector, Resource


class SocketDetector(Detector):
    kind = "socket"
    fix = "close it, in the test or in a fixture's teardown"
    ends_by_itself = False

    def start_monitoring(self, monitor):
        def on_init(sock, *args, **kwargs):
            yield  # the real __init__ runs here; if it raises, there is nothing to track
            monitor.track(sock)

        monitor.observe("socket:socket.__init__", on_init)

    def describe(self, sock):
        if sock.fileno() < 0:
            return None
        # The target has no port or descriptor, which change from run to run.
        return Resource(key=id(sock), name=f"{sock.family.name} fd {sock.fileno()}", target=sock.family.name)


def pytest_threadguard_detectors(config):
    return [SocketDetector()]


def pytest_threadguard_ignore_rules(config):
    return ["kind=socket fixture=process_wide_*"]


def pytest_threadguard_finding(config, finding):
    if finding.kind == "socket" and hasattr(config, "cache"):
        config.cache.set("sockets/last-leak", finding.message)
