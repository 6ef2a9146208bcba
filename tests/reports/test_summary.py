import dataclasses
import tomllib

import iniconfig
import pytest
from harness import XDIST
from sample_findings import START, finding

from pytest_threadguard import Severity
from pytest_threadguard.model.findings import Frame
from pytest_threadguard.model.kinds import KINDS
from pytest_threadguard.model.report import Report, SettingsFile
from pytest_threadguard.model.rules import Rule
from pytest_threadguard.reports import summary
from pytest_threadguard.reports.offered_rules import offered_setting

HELPER = Frame("tests/util.py", 40, "make_server")


def lines(findings):
    return [text for text, _ in summary.lines(Report(findings), verbose=False)]


def many(count, **fields):
    return [finding(f"tests/test_a.py::test_{number}", **fields) for number in range(count)]


def test_it_opens_with_the_places_and_then_has_the_largest_cause_first():
    findings = [finding(name="lone"), *many(3, name="server", through=[HELPER]), *many(2, name="direct")]
    findings += [*many(5, name="monitor", fixture="client"), *many(4, name="sender", fixture="client")]
    text = lines([*findings, finding(name="quiet", severity=Severity.INFO)])
    assert text[:3] == [
        "15 findings, 5 causes. Fixing fixture 'client' (tests/conftest.py:12) removes 9.",
        "Fixing make_server() (tests/util.py:40) removes 3 more.",
        "Fixing the use of start() (app/poller.py:6) removes 3 more.",
    ]
    assert [line for line in text if line.startswith("error")] == [
        "error: thread 'monitor' outlived 5 tests, through fixture 'client'",
        "error: thread 'sender' outlived 4 tests, through fixture 'client'",
        "error: thread 'server' outlived 3 tests",
        "error: thread 'direct' outlived 2 tests",
        "error: thread 'lone' outlived tests/test_a.py::test_a",
    ]
    assert text[-1] == "threadguard: 15 errors, 1 info (-v lists them all)"


def test_errors_come_before_any_number_of_warnings():
    text = lines([*many(9, fixture="noisy", severity=Severity.WARN), *many(2, name="grave", fixture="client")])
    assert "fixture 'client'" in text[0]
    assert [line.split(":")[0] for line in text if "outlived" in line] == ["error", "warn"]


def test_a_fixture_is_not_the_place_for_errors_in_work_that_tests_start_through_it():
    owner = finding(fixture="client").owner
    by_tests = [dataclasses.replace(each, owner=owner) for each in many(2, kind="lost-error")]
    assert lines(by_tests)[0] == "2 findings, 1 cause. Fixing the use of start() (app/poller.py:6) removes 2."
    assert "fixture 'client'" in lines(many(2, kind="lost-error", fixture="client"))[0]


def test_a_helper_of_several_fixtures_is_the_place():
    findings = [*many(2, fixture="a", through=[HELPER]), *many(2, fixture="b", through=[HELPER])]
    assert lines(findings)[:2] == ["4 findings, 1 cause. Fixing make_server() (tests/util.py:40) removes 4.", ""]


def test_a_cause_of_any_kind_says_its_size():
    assert "error: it went wrong (3 findings)" in lines(many(3, kind="novel", message="it went wrong"))
    assert "error: thread 'poller' outlived 2 tests (4 findings)" in lines(many(2) * 2)


@pytest.mark.parametrize("file", ["pyproject.toml", "tox.ini"])
def test_the_offered_setting_reads_back_and_keeps_the_present_rules(file):
    names = [
        "plain",
        "two words",
        'say "hi"',
        "it's",
        "back\\slash",
        "a # b",
        "line\nbreak\x7f\udc80",
        "é" * 700,
        "##[x]",
    ]
    findings = [
        finding(origin=START._replace(line=n), allow=str(Rule((("name", name),)))) for n, name in enumerate(names)
    ]
    text = "\n".join(offered_setting(findings, SettingsFile(file, ["name=present"]))[1])
    if file.endswith(".toml"):
        rules = tomllib.loads(text)["threadguard_ignore"]
    else:
        rules = iniconfig.IniConfig(file, f"[pytest]\n{text}")["pytest"]["threadguard_ignore"].splitlines()
    for rule, name in zip(rules, ["present", *names], strict=True):
        assert Rule.parse(rule, KINDS).matches({"name": [name]})
    assert "##[" not in text


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_a_cause_is_in_full_once_in_the_terminal_and_for_each_test_in_junit(suite, args):
    suite.file("pyproject.toml", "[tool.pytest.ini_options]\nthreadguard_ignore = ['name=old']")
    outcome = suite("@pytest.mark.parametrize('n', range(3))\ndef test_it(n): leak()", *args)
    assert outcome.text.count("thread.start()  # origin") == 1
    assert all(f"\nerror: thread 'leaked' outlived test_it.py::test_it[{n}]" in outcome.text for n in range(3))
    assert ["# origin" in "".join(case.itertext()) for case in outcome.junit] == [True] * 3
    assert 'threadguard_ignore = [\n    "name=old",\n    "kind=thread' in outcome.text


@pytest.mark.parametrize("style", ["auto", "no"])
def test_a_finding_that_the_test_raised_is_in_full_once(suite, style):
    outcome = suite("def test_it(threadguard):\n    with threadguard.no_leaks():\n        leak()", f"--tb={style}")
    assert outcome.text.count("thread.start()  # origin") == 1


def test_no_summary_does_not_hide_why_the_run_failed(suite):
    source = "@pytest.fixture(scope='module')\ndef broker(): leak()\ndef test_it(broker): pass"
    outcome = suite(source, "--no-summary")
    assert outcome.status == 1
    assert outcome.text.count("error: thread 'leaked' outlived module-scoped fixture 'broker'") == 1
