"""Keep the findings of a test that runs in a forked child, as under pytest-forked.

Only the test's reports come back from there. So the child waits out grace at once, and its findings ride on
the last one.
"""

from collections.abc import Generator

import pytest

from ..judging.inventory import Inventory
from ..judging.leak_checker import LeakChecker
from ..runtime.real import Real
from .results import Results
from .stale import StaleExemptions

_KEY = "threadguard_forked"


class ForkedTests:
    """Registered when the process forks between tests, so that the parent and the child both have it."""

    def __init__(self, inventory: Inventory, checker: LeakChecker, results: Results, stale: StaleExemptions) -> None:
        self._inventory = inventory
        self._checker = checker
        self._results = results
        self._stale = stale
        self._parent = self._pid = Real.getpid()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, object, object]:
        if Real.getpid() != self._pid:
            self._pid = Real.getpid()
            self._inventory.continue_in_fork()
            self._results.continue_in_fork()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._pid != self._parent and report.when == "teardown":
            self._checker.end_grace()
            self._results.take_from_queue()
            setattr(report, _KEY, self._results.pack() or "")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if Real.getpid() == self._parent and (packed := vars(report).pop(_KEY, None)) is not None:
            self._stale.lose_sight_of(report.nodeid)  # the child did not say which exemptions it used
            if packed:
                self._results.unpack(report.nodeid, packed)
