"""`threadguard.watch`: a watch lasts as long as the test or fixture that asked for it."""

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..checks.races.watches import Watch, Watches
from ..core.cpython import get_frame
from ..core.findings import Severity

if TYPE_CHECKING:
    from .run import Run

_NAME = "threadguard-watching"


class Watching:
    def __init__(self, run: "Run") -> None:
        self._engine = run.engine
        self._shield = run.engine.shield("the race check")
        self._watches = Watches(run.engine)

    def begin(self, obj: object, severity: Severity) -> Any:
        with self._shield:
            birth = self._engine.ownership.birth(get_frame(3))
            obj, watch = self._watches.begin(obj, birth, severity)
            if watch is not None:
                birth.owner.lifetime.on_settled.append(functools.partial(self._end, watch))
        return obj

    def _end(self, watch: Watch) -> None:
        with self._shield:
            self._watches.end(watch)

    # Settling can come tests later, if something is in its grace period. That is too late to fail this one.
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self.end_with_test()

    def end_with_test(self) -> None:
        test = self._engine.ownership.test
        for watch in self._watches:
            lifetime = watch.birth.owner.lifetime
            if lifetime.ended_at is not None or (test is not None and lifetime is test.lifetime):
                self._end(watch)

    def pytest_unconfigure(self) -> None:
        for watch in self._watches:
            self._end(watch)


def watch(run: "Run", obj: object, severity: Severity) -> Any:
    if severity is Severity.OFF:
        return obj
    manager = run.config.pluginmanager
    watching: Any = manager.get_plugin(_NAME)
    if watching is None:
        manager.register(watching := Watching(run), _NAME)
    return watching.begin(obj, severity)
