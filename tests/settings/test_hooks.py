"""The three extension hooks, and crashes behind them."""

import pytest
from harness import XDIST

PLUGIN = """
        from pytest_threadguard import Detector, Resource

        OPEN = set()

        class Doors(Detector):
            kind = "door"

            def scan(self):
                if "booby trap" in OPEN:
                    raise KeyError("boom")
                return [Resource(key=name, name=name) for name in OPEN]

        def pytest_threadguard_detectors(config):
            return [Doors()]

        def pytest_threadguard_ignore_rules(config):
            return ["kind=door name=cat-*"]

        def pytest_threadguard_finding(config, finding):
            with open("told", "a") as file:
                print(finding.kind, finding.severity, finding.name, file=file)
"""
DOORS = """
        from conftest import OPEN

        @pytest.fixture(scope="module")
        def garage():
            OPEN.add("garage")
            yield
            OPEN.remove("garage")

        def test_leaks(garage):
            OPEN.update(["front", "cat-flap"])

        def test_bystander(garage):
            pass
"""


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_a_plugin_adds_a_kind_and_rules_and_is_told_once(suite, args):
    suite.file("conftest.py", PLUGIN)
    outcome = suite(DOORS, *args)
    assert (outcome.blamed(), outcome.failed) == ([("door", "test_leaks")], {"test_leaks"})
    assert (suite.path / "told").read_text() == "door error front\n"
    assert suite.run("-o", "threadguard_kind_severity=doors=warn").blamed("warn") == [("door", "test_leaks")]


def test_a_conftest_that_loads_during_collection_is_asked_too(suite):
    suite.file("deep/conftest.py", PLUGIN)
    suite.write(DOORS, "deep/test_it.py")
    assert suite.run().blamed() == [("door", "test_leaks")]


@pytest.mark.parametrize(("level", "status"), [("warn", 0), ("error", 1)])
def test_a_crashed_detector_is_named_once_and_the_others_go_on(suite, level, status):
    suite.file("conftest.py", PLUGIN)
    source = """
        from conftest import OPEN

        def test_springs_it():
            OPEN.add("booby trap")

        @pytest.mark.threadguard(severity="info")
        def test_later():
            leak()
    """
    outcome = suite(source, level=level)
    outcome.result.assert_outcomes(passed=2)
    assert outcome.status == status
    assert outcome.text.count("the door detector (Doors) crashed with KeyError: 'boom'") == 1
    assert outcome.blamed("info") == [("thread", "test_later")]


def test_a_hook_that_raises_does_not_take_pytest_down(suite):
    suite.file("conftest.py", "def pytest_threadguard_detectors(): 1 / 0\ndef pytest_threadguard_finding(): 1 / 0")
    outcome = suite("def test_leaks(): leak()")
    assert outcome.blamed() == [("thread", "test_leaks")]
    assert [each["crash"] for each in outcome.report["unchecked"]] == [True, True]


def test_a_bad_answer_is_a_usage_error(suite):
    suite.file("conftest.py", "def pytest_threadguard_ignore_rules(): return ['nme=x']")
    outcome = suite("def test_it(): pass")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    outcome.result.stderr.fnmatch_lines(
        ["ERROR: pytest_threadguard_ignore_rules in *conftest.py, in 'nme=x': unknown*"]
    )
