"""Some errors can only be seen in the log or on stderr. A test that reads those may be checking for just that."""

from __future__ import annotations

import logging
import sys
from typing import Any

from ...runtime.attributes import instance_dict
from ...runtime.known_code import RUNNERS_LOOP_HANDLERS
from ...runtime.names import dotted_name
from ..owners import Owner

_STDERR_FIXTURES = frozenset({"capsys", "capsysbinary", "capfd", "capfdbinary", "capteesys"})


def has_handler(loop: Any) -> bool:
    """Tell whether the user gets the loop's errors, by a handler or by a mock in the place of the call to it."""
    handler = loop.get_exception_handler()
    is_mocked = "call_exception_handler" in instance_dict(loop)
    return is_mocked or (handler is not None and dotted_name(handler) not in RUNNERS_LOOP_HANDLERS)


def reads_stderr(test: Owner | None) -> bool:
    return not _STDERR_FIXTURES.isdisjoint(_fixtures_of(test)) or not _is_console(sys.stderr)


def reads_log(test: Owner | None, logger: Any) -> bool:
    """`logger` is what the error is logged to, which may be a mock."""
    code = None if test is None else test.code
    if "caplog" in _fixtures_of(test) or (code is not None and "assertLogs" in code.co_names):
        return True
    if not issubclass(type(logger), logging.Logger) or vars(logger).keys() & {"error", "exception", "critical"}:
        return True
    while logger is not None:
        if logger.filters or any(_is_read(handler, test) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _is_read(handler: logging.Handler, test: Owner | None) -> bool:
    if type(handler) is logging.StreamHandler:
        return reads_stderr(test) or not _is_console(handler.stream)
    return type(handler) is not logging.NullHandler and not _is_pytests(handler)


def _fixtures_of(test: Owner | None) -> Any:
    return getattr(test and test.body, "fixturenames", ())


def _is_console(stream: object) -> bool:
    return stream is sys.__stderr__ or stream is sys.__stdout__ or _is_pytests(stream)


def _is_pytests(value: object) -> bool:
    return type(value).__module__.startswith("_pytest.")
