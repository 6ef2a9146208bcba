"""The helpers that look at the user's objects and at the system hold up when those misbehave."""

import io
import logging
import os
import signal
import sys
from unittest import mock

import pytest

from pytest_threadguard.recorder import code_info
from pytest_threadguard.recorder.code_info import CodeTable
from pytest_threadguard.recorder.failures.failure import is_error, note_error
from pytest_threadguard.recorder.failures.onlookers import reads_log
from pytest_threadguard.runtime import names, own_modules, real, references
from pytest_threadguard.runtime.interrupter import Interruption


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__
    __class__ = property(__str__)  # A lazy proxy's may raise too.


def test_what_cannot_be_printed_is_named_by_its_class():
    assert names.describe_error(Unprintable()) == "Unprintable"
    assert names.safe_repr(Unprintable()) == "<Unprintable>"


def test_a_function_that_wraps_itself_has_no_code():
    def function():
        pass

    function.__wrapped__ = function
    assert names.code_of(function) is None


def test_a_group_is_an_error_only_if_a_member_is():
    group = BaseExceptionGroup("", [SystemExit(), ValueError("second")])
    assert (is_error(group), is_error(BaseExceptionGroup("", [SystemExit()]))) == (True, False)
    noted = note_error(CodeTable(os.getcwd()), group)
    assert [each.text() for each in noted if each.label == "holding"] == ["SystemExit", "ValueError: second"]


def test_the_search_for_what_a_container_frees_has_a_limit():
    container = [[[]] for _ in range(30_000)]
    assert 30_000 <= len(references.freed_with(container)) < 60_000


def test_an_alarms_timeout_is_not_taken_for_a_failed_read(monkeypatch):
    def interrupted(*args):
        raise TimeoutError

    monkeypatch.setattr(real.Real, "read", interrupted)
    with pytest.raises(TimeoutError):
        real.read_file(__file__)


def test_a_module_that_is_missing_or_fails_to_load_leaves_no_trace(monkeypatch, tmp_path):
    with pytest.raises(ModuleNotFoundError):
        own_modules.private_copy("no_such_extension")
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.setattr(own_modules, "_FOLDER", str(tmp_path))
    for name, error in ("missing", ModuleNotFoundError), ("broken", ZeroDivisionError):
        with pytest.raises(error):
            own_modules.load(f"pytest_threadguard.{name}")
        assert f"pytest_threadguard.{name}" not in sys.modules


@pytest.mark.skipif(not hasattr(signal, "SIGURG"), reason="there is no such signal")
def test_an_earlier_handler_of_our_signal_is_still_called():
    calls = []
    before = signal.signal(signal.SIGURG, lambda *args: calls.append("theirs"))
    interruption = Interruption(lambda: calls.append("ours"), BaseException)
    try:
        signal.raise_signal(signal.SIGURG)
    finally:
        interruption.close()
        signal.signal(signal.SIGURG, before)
    assert calls == ["ours", "theirs"]


def test_a_suite_that_keeps_making_code_does_not_fill_the_table(monkeypatch):
    monkeypatch.setattr(code_info, "_MOST_CODE_KNOWN", 10)
    table = CodeTable(os.getcwd())
    for number in range(50):
        table.of(eval(f"({number}, sys._getframe())")[1])
    assert 0 < len(table.known) <= 11


def test_an_error_that_is_logged_to_a_mock_or_to_a_buffer_may_be_read():
    logger = logging.Logger("alone")
    assert (reads_log(None, logger), reads_log(None, mock.Mock())) == (False, True)
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    assert reads_log(None, logger)
