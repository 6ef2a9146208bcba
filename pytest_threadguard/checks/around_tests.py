"""Run a check around each test that carries its marker."""

from collections.abc import Callable, Generator
from typing import Any, Protocol

import pytest

from ..model.severity import Severity
from ..recorder.owners import Owner
from ..run import RUN
from ..settings.markers import markers_of
from .marker_arguments import Parsers, given_to

_LOADED = pytest.StashKey[list["AroundTests"]]()


class Check(Protocol):
    """Watches one run of one test."""

    def start(self) -> None: ...
    def body_ended(self) -> None: ...
    def stop(self) -> None: ...
    def report(self) -> None: ...


class AroundTests:
    """A pytest plugin. `make` gets the test and the marker's arguments."""

    def __init__(
        self, config: pytest.Config, marker: str, parsers: Parsers, make: Callable[[Owner, dict[str, Any]], Check]
    ) -> None:
        self._run = run = config.stash[RUN]
        self._marker = marker
        self._parsers = parsers
        self._make = make
        self._guard = run.queue.guard(f"the {marker} check")
        self._check: Check | None = None
        self._loaded = config.stash.setdefault(_LOADED, [])
        self._loaded.append(self)
        # A thread that explore_schedules holds back would look starved or blocked.
        run.inventory.listen("before_repeat", self._end_with_test, self._guard)

    # Registered late, so it runs after the test has begun and before its fixtures are set up.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._stop()
        self._start(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        # A fixture may have added a marker. A check that loads only now is too late for this hook, so we stand in.
        loaded_before = len(self._loaded)
        self._run.loader.prepare_for(markers_of(item))
        plugins = [self, *self._loaded[loaded_before:]]
        for plugin in plugins:
            plugin._start(item)
        try:
            return (yield)
        finally:
            for plugin in plugins:
                if plugin._check is not None:
                    plugin._check.body_ended()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._end_with_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stop()

    def pytest_unconfigure(self) -> None:
        self._stop()

    def _start(self, item: pytest.Item) -> None:
        given, test = given_to(item, self._marker, self._parsers), self._run.ownership.test
        if given is None or given.get("severity") is Severity.OFF:
            return
        if test is not None and self._check is None:
            with self._guard:
                self._check = self._make(test, given)
                self._check.start()

    def _stop(self) -> Check | None:
        check, self._check = self._check, None
        if check is not None:
            with self._guard:
                check.stop()
        return check

    def _end_with_test(self) -> None:
        if (check := self._stop()) is not None:
            with self._guard:
                check.report()
