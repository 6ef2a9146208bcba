"""Run `no_starvation` and `no_loop_blocking` around the tests that carry them."""

from collections.abc import Callable, Generator, Mapping
from types import ModuleType
from typing import Any

import pytest

from ...detectors.aio.loops import Loops
from ...model.parsing import BadValue, parse_duration, parse_severity
from ...model.severity import Severity
from ...ownership.records import Owner
from ...run import RUN
from ...settings import markers
from . import loop_blocking, queue_makers
from .loop_blocking import BlockingLimits, LoopBlockingCheck
from .queue_makers import QueueMakers
from .starvation import StarvationCheck, StarvationLimits


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadValue(f"{value!r} is not a count. Allowed: a whole number, 1 or more.")
    return value


def _time_limit(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise BadValue(f"{value!r} would report everything. Allowed: seconds, more than zero, such as 0.1 or 50ms.")
    return seconds


def _packages(value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = tuple(each.__name__ if isinstance(each, ModuleType) else each for each in given)
    for name in names:
        if not isinstance(name, str) or not all(part.replace("*", "x").isidentifier() for part in name.split(".")):
            raise BadValue(f"{name!r} is not a package. Allowed: names as you import them, such as ['my_lib.queues'].")
    return tuple(map(str, names))


_STARVATION, _BLOCKING = "no_starvation", "no_loop_blocking"
_CHECK_NAMES = {_STARVATION: queue_makers.CHECK_NAME, _BLOCKING: loop_blocking.CHECK_NAME}
_PARSERS: Mapping[str, Mapping[str, Callable[[Any], Any]]] = {
    _STARVATION: {
        "overtakes": _count,
        "max_wait": markers.optional(_time_limit),
        "include": _packages,
        "severity": parse_severity,
    },
    _BLOCKING: {"threshold": _time_limit, "severity": parse_severity},
}


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Liveness(config), "threadguard-liveness-hooks")


def _asked_by(item: pytest.Item) -> dict[str, dict[str, Any]]:
    """The arguments of each check that is on. For each argument the nearest marker wins."""
    asked: dict[str, dict[str, Any]] = {}
    for node, mark in reversed(markers.markers_of(item)):
        if mark.name in _PARSERS:
            with markers.blaming(node, mark):
                asked.setdefault(mark.name, {}).update(markers.arguments(mark, _PARSERS[mark.name], positional=1))
    return {name: given for name, given in asked.items() if given.get("severity") is not Severity.OFF}


class Liveness:
    def __init__(self, config: pytest.Config) -> None:
        self._ownership = config.stash[RUN].ownership
        self._queue = config.stash[RUN].queue
        self._inventory = config.stash[RUN].inventory
        self._stacks = config.stash[RUN].stacks
        self._inventory.listen("before_repeat", self._end_with_test, self._queue.guard("the liveness checks"))
        self._loops = config.stash[RUN].loader.built_in(Loops)
        self._makers = QueueMakers(self._queue, self._stacks)
        self._checks: dict[str, StarvationCheck | LoopBlockingCheck] = {}

    # Registered late, so it runs after the test has begun and before its fixtures are set up.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._stop()
        self._start(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        self._start(item)  # a fixture may have added a marker
        try:
            return (yield)
        finally:
            for check in self._checks.values():
                check.body_ended()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._end_with_test()

    def _end_with_test(self) -> None:
        """Also before explore_schedules repeats the test: a thread that it holds back would look starved or blocked."""
        for name, check in self._stop().items():
            with self._queue.guard(_CHECK_NAMES[name]):
                check.report()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stop()

    def pytest_unconfigure(self) -> None:
        self._stop()
        self._makers.close()

    def _start(self, item: pytest.Item) -> None:
        try:
            asked = _asked_by(item)
        except markers.MarkerError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        test = self._ownership.test
        for name, given in asked.items():
            if test is not None and name not in self._checks:
                with self._queue.guard(_CHECK_NAMES[name]):
                    self._checks[name] = self._new_check(name, test, given)
                    self._checks[name].start()

    def _new_check(self, name: str, test: Owner, given: dict[str, Any]) -> StarvationCheck | LoopBlockingCheck:
        if name == _STARVATION:
            return StarvationCheck(
                self._ownership, self._queue, self._stacks, test, StarvationLimits(**given), self._makers
            )
        running = [record.ref() for record in self._loops.records() if record.running_in is not None]
        return LoopBlockingCheck(
            self._ownership, self._queue, self._inventory, self._stacks, test, BlockingLimits(**given), running
        )

    def _stop(self) -> dict[str, StarvationCheck | LoopBlockingCheck]:
        checks, self._checks = self._checks, {}
        for name, check in checks.items():
            with self._queue.guard(_CHECK_NAMES[name]):
                check.stop()
        return checks
