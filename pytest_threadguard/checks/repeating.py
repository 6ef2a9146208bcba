"""Run a test again with fresh function-scoped fixtures, without any report hearing of it."""

import contextlib
import functools
import gc
import logging
import os
import sys
import unittest
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ..model.findings import Finding
from ..model.test_ids import without_parameters
from ..recorder.owners import Lifetime, Owner
from ..run import RUN
from ..runtime import pytest_private
from ..runtime.patching import Patcher
from ..session.commands import command_line, path_as_argument

_REPORTING_HOOKS = ("pytest_runtest_logreport", "pytest_exception_interact")
_CURRENT_TEST = "PYTEST_CURRENT_TEST"


def key_of(item: pytest.Item) -> int:
    """Return the number by which a replay token names its test. pytest-xdist may append "@group" to the id."""
    return zlib.crc32(f"{without_parameters(item.nodeid)} {item.name}".encode(errors="replace"))


def target_of(item: pytest.Function) -> str:
    return f"{item.module.__name__}.{'.'.join(without_parameters(item.nodeid).split('::')[1:])}"


def replay_command(item: pytest.Item, token: object) -> str:
    nodeid = item.nodeid if item.nodeid.endswith(item.name) else item.nodeid.rpartition("@")[0] or item.nodeid
    test = f"{path_as_argument(item.config, item.path)}::{nodeid.partition('::')[2]}"
    return f"{command_line(['pytest', test])} --threadguard-replay={token}"


def recover_path(config: pytest.Config, given: str) -> bool:
    """In `--threadguard-timing tests/`, the parser takes the path for the value. Return whether `given` was a path."""
    if not given or not (config.invocation_params.dir / given.partition("::")[0]).exists():
        return False
    others = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
    config.args = list(dict.fromkeys([given, *others]))
    return True


def cancel_timeout(item: pytest.Item) -> None:
    """The limit of pytest-timeout was meant for one run, and the extra runs have limits of their own."""
    if cancel := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
        cancel(item=item)


def split_teardown(
    item: pytest.Item, patcher: Patcher, middle: Callable[[Callable[[], None], dict[Any, Any]], None]
) -> None:
    """Between the test's own fixtures and the wider ones is the only moment at which it can run again.

    `middle` gets a function that tears down the test's own fixtures, and the stash that a `Repeater` needs.
    """

    def split(teardown: Callable[[Any], None]) -> Callable[[Any], None]:
        def teardown_exact(next_item: Any) -> None:
            __tracebackhide__ = True
            patcher.undo()
            try:
                middle(functools.partial(teardown, item.parent), pytest_private.stash_contents(item).copy())
            finally:
                teardown(next_item)

        return teardown_exact

    patcher.wrap(pytest_private.setup_state(item), "teardown_exact", split)


class Repeater:
    """Runs a test again, once the normal run's own fixtures are torn down and while the wider ones still stand."""

    def __init__(self, item: pytest.Function, stash: dict[Any, Any], test: Owner) -> None:
        self._config = item.config
        self._run = item.config.stash[RUN]
        self._item = item
        self._stash = stash
        self._test = test
        self._subtest_failures: list[BaseException] = []
        self._races: list[Finding] = []
        self._has_failed = False

    @contextlib.contextmanager
    def unreported(self) -> Iterator[None]:
        item, patcher = self._item, Patcher()
        for name, text in zip(("stdout", "stderr"), pytest_private.take_captured_output(self._config), strict=True):
            item.add_report_section("teardown", name, text)
        for handler in pytest_private.log_handlers(self._config)[1:]:
            item.add_report_section("teardown", "log", handler.stream.getvalue().strip())
        properties, arguments, phase = item.user_properties.copy(), item.funcargs, os.environ.get(_CURRENT_TEST)
        stash = pytest_private.stash_contents(item)
        present = set(stash)
        patcher.wrap(self._config.pluginmanager, pytest_private.HOOK_EXECUTOR, self._without_reports)
        patcher.replace(sys, "unraisablehook", lambda _: None)
        os.environ[_CURRENT_TEST] = f"{item.nodeid} (call)".replace("\0", "(null)")
        try:
            with warnings.catch_warnings(record=True):
                yield
                if self._has_failed:
                    gc.collect()  # what was cut short may complain as it goes, and not in some later test
        finally:
            patcher.undo()
            os.environ[_CURRENT_TEST] = phase or ""
            item.user_properties[:], item.funcargs = properties, arguments
            for key in self._stash.keys() - present:
                stash.pop(key, None)
            self._drop_output()

    def _without_reports(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        """Subtests report from within the call."""

        def execute_hook(name: str, implementations: Any, arguments: Any, first_result: bool) -> Any:
            __tracebackhide__ = True
            if name in _REPORTING_HOOKS:
                return []
            if name == "pytest_runtest_makereport" and (raised := arguments["call"].excinfo) is not None:
                self._subtest_failures += [] if self.is_skip(raised.value) else [raised.value]
            return execute(name, implementations, arguments, first_result)

        return execute_hook

    def _drop_output(self) -> None:
        pytest_private.take_captured_output(self._config)
        self._drop_logs()

    def _drop_logs(self) -> None:
        for handler in pytest_private.log_handlers(self._config):
            handler.clear()

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """The run gets an owner of its own, which is never judged: the normal run has shown the test's leaks."""
        test = self._test
        self._run.inventory.notify("sweep")
        owner = Owner("test", test.name, Lifetime(test.lifetime.policy, test.name), test.body)
        self._run.ownership.set_test(owner)
        self._drop_output()
        with self._run.queue.only_crashes():
            try:
                with _without_new_log_handlers():
                    yield
            finally:
                self._run.inventory.notify("sweep")
                self._run.ownership.set_test(test)
                known = {finding.cause for finding in test.lifetime.findings}
                test.lifetime.findings += [each for each in self._races if each.cause not in known]
                self._races.clear()
                self._run.checker.abandon(owner)

    def run(self, before_teardown: Callable[[], object] = tuple) -> BaseException | None:
        item, state = self._item, pytest_private.setup_state(self._item)
        pytest_private.renew_request(item)
        # A fixture may consume what a plugin's report hook left for it, as tmp_path does.
        stash = pytest_private.stash_contents(item)
        stash.update(self._stash | stash)
        self._subtest_failures.clear()
        errors = _attempt(state.setup, item)
        if not errors:
            self._drop_logs()
            errors = _attempt(item.runtest)
        errors = [*self._subtest_failures, *errors, *pytest_private.take_unittest_outcomes(item)]
        before_teardown()
        errors += self.tear_down()
        item.funcargs = {}
        self._has_failed = self._has_failed or bool(errors)
        return errors[0] if errors else None

    def tear_down(self) -> list[BaseException]:
        """Tear down the run's own fixtures, and return the error if there is one."""
        return _attempt(pytest_private.setup_state(self._item).teardown_exact, self._item.parent)

    def conclude(self, is_sound: bool) -> None:
        self._run.inventory.notify("before_repeat")
        if is_sound and (owner := self._run.ownership.test) is not None:
            self._races += [finding for finding in owner.lifetime.findings if finding.kind == "race"]

    def is_skip(self, error: BaseException) -> bool:
        return isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest)


@contextlib.contextmanager
def _without_new_log_handlers() -> Iterator[None]:
    """Many a fixture never removes its handler. A hundred of those would slow every later test, and repeat its logs."""
    before = _log_handlers()
    try:
        yield
    finally:
        for key, (logger, handler) in _log_handlers().items():
            if key not in before:
                logger.removeHandler(handler)


def _log_handlers() -> dict[tuple[int, int], tuple[logging.Logger, logging.Handler]]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    pairs = [(each, handler) for each in loggers if isinstance(each, logging.Logger) for handler in each.handlers]
    return {(id(logger), id(handler)): (logger, handler) for logger, handler in pairs}


def _attempt(step: Callable[..., object], *arguments: object) -> list[BaseException]:
    try:
        step(*arguments)
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException as error:
        return [error]
    return []
