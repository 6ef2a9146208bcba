"""A plugin that adds the kind "socket", using only the public API."""

import psutil

from pytest_threadguard import Detector, Resource


class SocketDetector(Detector):
    kind = "socket"
    fix = "close it, in the test or in a fixture's teardown"
    ends_by_itself = False

    def scan(self):
        for connection in psutil.Process().net_connections("inet"):
            state = "listening" if connection.status == psutil.CONN_LISTEN else "open"
            yield Resource(
                key=(connection.fd, connection.laddr),
                name=f"{state} on {connection.laddr.ip}:{connection.laddr.port}",
                target=state,  # no port, which changes from run to run
            )


def pytest_threadguard_detectors(config):
    return [SocketDetector()]


def pytest_threadguard_ignore_rules(config):
    return ["kind=socket fixture=process_wide_*"]


def pytest_threadguard_finding(config, finding):
    if finding.kind == "socket" and hasattr(config, "cache"):
        config.cache.set("sockets/last-leak", finding.message)
