"""What a plugin, a marker or an ini file gets wrong is refused in words that name it. No test is run here."""

import types

import pytest

from pytest_threadguard import Detector
from pytest_threadguard.model.kinds import KINDS
from pytest_threadguard.model.parsing import BadValue
from pytest_threadguard.settings import markers
from pytest_threadguard.settings.extensions import Extensions
from pytest_threadguard.settings.settings import read_settings


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("detectors", [Detector], "is not an instance of"),
        ("detectors", [Detector()], "Detector needs a kind"),
        ("detectors", Detector(), "return a list, not Detector"),
        ("ignore_rules", [3], "a rule is a string"),
    ],
)
def test_a_hooks_answer(suite, hook, answer, message):
    config = suite.pytester.parseconfig("-p", "threadguard")
    plugin = types.ModuleType("theirs")
    setattr(plugin, f"pytest_threadguard_{hook}", lambda: answer)
    config.pluginmanager.register(plugin)
    extensions = Extensions(config)
    with pytest.raises(pytest.UsageError, match=f"in theirs.*{message}"):
        extensions.new_detectors()
        extensions.new_rules(KINDS)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--threadguard-enable=,", "name a kind, or all"),
        ("--threadguard-json=''", "is not a path"),
        (f"--threadguard-json={'long' * 100}/report.json", "cannot (use|write)"),
    ],
    ids=["kind", "empty", "long"],
)
def test_an_option(suite, option, message):
    with pytest.raises(pytest.UsageError, match=message):
        read_settings(suite.pytester.parseconfig("-p", "threadguard", option), KINDS)


def test_a_markers_argument_that_is_given_twice():
    with pytest.raises(BadValue, match="severity is given twice"):
        markers.arguments(pytest.mark.threadguard("warn", severity="off").mark, {"severity": str}, positional=1)


def test_must_stop_is_still_a_marker_like_any_other():
    assert pytest.mark.must_stop.with_args([list]).mark.args == ([list],)
