import functools

import pytest
from fake_run import FakeRun

from pytest_threadguard import Severity
from pytest_threadguard.model.rules import Allowance, Rule


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, "error"),
        ({"kind_levels": {"thread": Severity.WARN}}, "warn"),
        ({"kind_levels": {"task": Severity.WARN}}, "error"),
        ({"kind_levels": {"thread": Severity.OFF}, "marker_level": Severity.INFO}, "info"),
        ({"allowances": (Allowance(Rule((("name", "work*"),)), "test_a"),)}, "off"),
        ({"allowances": (Allowance(Rule((("name", "other"),)), "test_a"),)}, "error"),
    ],
)
def test_the_nearest_setting_gives_the_level(policy, expected):
    run = FakeRun()
    run.begin(**policy)
    assert run.rater.rate(run.start()).severity == expected


@pytest.mark.parametrize(("rule", "expected"), [("kind=thread test=test_a", "off"), ("kind=job test=test_a", "error")])
def test_every_pair_of_a_rule_must_match(rule, expected):
    run = FakeRun(rules=[rule])
    run.begin()
    assert run.rater.rate(run.start()).severity == expected


def test_the_sessions_own_never_fails_the_run():
    run = FakeRun()
    assert run.rater.rate(run.start()).severity == "info"
    assert run.rater.rate(run.start(holds_exit=True)).severity == "warn"


def test_what_is_harmless_is_info():
    run = FakeRun()
    run.begin()
    assert run.rater.rate(run.start(harmless=True)).severity == "info"


def test_the_offered_rule_hides_its_own_cause():
    def leak(*rules):
        run = FakeRun(rules=rules, grace=0)
        run.begin()
        run.start()
        run.end_test()
        return run.queue.drain()[0]

    [finding] = leak()
    assert leak(finding.allow) == []


def test_a_wide_fixtures_rule_names_it_when_no_code_of_the_users_started_the_leak():
    run = FakeRun(grace=0)
    run.recorder.foreground.append(fixture := run.wide_fixture())
    record = run.start()
    record.target, record.creation.stack = "threading.Event.wait", ()
    run.recorder.leave(fixture)
    run.recorder.end(fixture)
    run.checker.judge()
    assert [each.allow for each in run.queue.drain()[0]] == ["kind=thread target=threading.Event.wait fixture=client"]


def test_a_fixture_without_code_has_no_file():
    assert FakeRun().rater.fixture_name("client", "module", functools.partial(dict), "t.py").defined_in == ""


def test_levels_order_by_weight_and_not_as_text():
    assert Severity.WARN <= Severity.ERROR <= "error"
    assert not Severity.INFO <= Severity.OFF
