"""Every private pytest name that we use. tests/runtime/test_private_names.py pins them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import pytest

from . import cpython

DIRECT_PARAMETER = "get_direct_param_fixture_func"
"""The function of the fixture that stands for a parametrize argument."""


def command_line_frame() -> FrameType | None:
    """During configure: the frame of the `pytest` command's main function, if that started this run."""
    frame = cpython.get_frame()
    while not _is_in_config(frame, ("main", "_main")):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    caller = frame.f_back
    return caller if caller is not None and _is_in_config(caller, ("console_main", "_console_main")) else None


def status_returned_by(command_line: FrameType) -> int:
    """Once that frame has ended. No hook comes late enough to see a cleanup fail, or a plugin change the status."""
    code: Any = cpython.frame_values(command_line, ("code",))[0]
    return 1 if code is None else int(code)  # Python exits with 1 after an exception


def _is_in_config(frame: Any, functions: tuple[str, ...]) -> bool:
    return frame.f_globals.get("__name__") == "_pytest.config" and frame.f_code.co_name in functions


def capturing_teardown_output(item: pytest.Item) -> AbstractContextManager[object]:
    manager: Any = item.config.pluginmanager.get_plugin("capturemanager")
    return nullcontext() if manager is None else manager.item_capture("teardown", item)


def junit_writer(config: pytest.Config) -> Any:
    plugins = config.pluginmanager.get_plugins()
    return next((plugin for plugin in plugins if type(plugin).__name__ == "LogXML"), None)


def ini_names(config: pytest.Config) -> list[str]:
    """Every name in the ini file, known to a plugin or not."""
    values = getattr(config, "_inicfg", None)
    return list(config.inicfg if values is None else values)


def setup_state(item: pytest.Item) -> Any:
    """Its `setup(item)` and `teardown_exact(next_item)` run fixtures without firing the phases' hooks."""
    return item.session._setupstate


def stash_contents(item: pytest.Item) -> dict[Any, Any]:
    return item.stash._storage


def renew_request(item: Any) -> None:
    """Make a finished test function ready to be set up again, on a new instance of its class."""
    item._initrequest()
    if item.cls is not None:
        item._obj = None
        vars(item).pop("_instance", None)


def take_unittest_outcomes(item: pytest.Item) -> list[BaseException]:
    """A TestCase does not raise: its errors and skips are collected on the item."""
    return [info.value for info in vars(item).pop("_excinfo", None) or ()]


HOOK_EXECUTOR = "_inner_hookexec"
"""On the plugin manager: every hook call goes through it."""


def log_handlers(config: pytest.Config) -> list[Any]:
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    return [] if plugin is None else [plugin.caplog_handler, plugin.report_handler]


def take_captured_output(config: pytest.Config) -> tuple[str, str]:
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or not manager.is_globally_capturing():
        return "", ""
    out, err = manager.read_global_capture()
    return out, err


def stop_capturing(config: pytest.Config) -> None:
    """Before the process ends at once, so that its last words are seen."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is not None:
        manager.suspend()


def fixture_functions(item: object) -> list[object]:
    """Of the fixtures that a test uses."""
    by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return [definitions[-1].func for definitions in by_name.values() if definitions]


def duplicate_stderr(config: pytest.Config) -> int:
    """A descriptor that reaches the real stderr while output is captured."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    capture = getattr(getattr(manager, "_global_capturing", None), "err", None)
    return os.dup(getattr(capture, "targetfd_save", 2))


def print_summary(config: pytest.Config, reporter: Any) -> None:
    """The terminal's share of the end of a session."""
    reporter.line("")
    config.hook.pytest_terminal_summary(
        terminalreporter=reporter, exitstatus=pytest.ExitCode.TESTS_FAILED, config=config
    )
    reporter.summary_stats()
    reporter.flush()


def running_phase(frames: Iterable[FrameType]) -> tuple[str, float]:
    """The name of the phase that these frames are in, innermost first, and the seconds since it began."""
    from _pytest import timing

    for frame in frames:
        if frame.f_code is pytest.CallInfo.from_call.__code__:
            values: list[Any] = cpython.frame_values(frame, ("when", "instant", "precise_start"))
            name, instant, began_before_8_4 = values
            return name, timing.perf_counter() - (began_before_8_4 if instant is None else instant.perf_count)
    return "", 0.0


def exits_on_faulthandler_timeout(config: pytest.Config) -> bool:
    return pytest.version_tuple >= (9,) and bool(config.getini("faulthandler_exit_on_timeout"))


def fixture_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that sets up or tears down a fixture. Its `self` is the FixtureDef."""
    while frame is not None and frame.f_code.co_qualname not in ("FixtureDef.execute", "FixtureDef.finish"):
        frame = frame.f_back
    return frame


def is_torn_down(fixturedef: Any) -> bool:
    return fixturedef.cached_result is None


def is_making_a_report(frame: Any) -> bool:
    """Tell whether this caller of ExceptionInfo.from_exc_info has caught a test's error, unlike `pytest.raises`."""
    while frame.f_globals.get("__name__") == "_pytest._code.code":
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("_pytest.runner", "_pytest.unittest", "_pytest.subtests")


def kept_on(config: pytest.Config) -> list[object]:
    """Return what plugins and conftests have put in the stash, or in attributes of their own."""
    return [*config.stash._storage.values(), *vars(config).values()]
