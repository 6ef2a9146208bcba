"""Serve `threadguard.watch`. A watch lasts as long as the test or fixture that asked for it."""

import functools
from collections.abc import Generator
from typing import Any

import pytest

from ...model.severity import Severity
from ...run import RUN
from ...runtime.cpython import get_frame
from .watches import Watch, Watches

_WATCHING = pytest.StashKey["Watching"]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_WATCHING] = Watching(config)
    config.pluginmanager.register(config.stash[_WATCHING], "threadguard-races-hooks")


class Watching:
    def __init__(self, config: pytest.Config) -> None:
        queue = config.stash[RUN].queue
        self._ownership = config.stash[RUN].ownership
        self._guard = queue.guard("the race check")
        self._watches = Watches(queue, config.stash[RUN].stacks)
        config.stash[RUN].inventory.listen("before_repeat", self._end_with_test, queue.guard("the end of a watch"))

    def begin(self, obj: object, severity: Severity) -> Any:
        with self._guard:
            creation = self._ownership.creation(get_frame(3))
            obj, watch = self._watches.begin(obj, creation, severity)
            if watch is not None:
                creation.owner.lifetime.on_settled.append(functools.partial(self._end, watch))
        return obj

    def _end(self, watch: Watch) -> None:
        with self._guard:
            self._watches.end(watch)

    # Settling can come tests later, if something is in its grace period. That is too late to fail this one.
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._end_with_test()

    def _end_with_test(self) -> None:
        test = self._ownership.test
        for watch in self._watches:
            lifetime = watch.creation.owner.lifetime
            if lifetime.ended_at is not None or (test is not None and lifetime is test.lifetime):
                self._end(watch)

    def pytest_unconfigure(self) -> None:
        for watch in self._watches:
            self._end(watch)


def watch(config: pytest.Config, obj: object, severity: Severity) -> Any:
    if severity is Severity.OFF:
        return obj
    config.stash[RUN].loader.load("races")
    return config.stash[_WATCHING].begin(obj, severity)
