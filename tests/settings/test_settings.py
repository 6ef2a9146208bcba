"""Settings as people type them."""

import pytest

from pytest_threadguard.model.kinds import KINDS
from pytest_threadguard.model.parsing import BadValue, parse_duration
from pytest_threadguard.model.rules import Rule
from pytest_threadguard.run import RUN

INI = """
threadguard = WARNING  # for now
threadguard_grace = 500ms
threadguard_loop_grace = 2s
threadguard_force_exit = Yes
threadguard_kind_severity =
    Processes = Error

    loop_timers=off
threadguard_ignore =
    # the cache
    Kind = Threads  name = "my worker #1"  # see the wiki

    started_by=app\\cache.py
"""
TOML = r"""
threadguard = "Warning"
threadguard_grace = "500 ms"
threadguard_loop_grace = 2
threadguard_force_exit = true
threadguard_kind_severity = ["Processes = Error", "loop_timers=off"]
threadguard_ignore = '''
    # the cache
    Kind = Threads  name = "my worker #1"

    started_by=app\cache.py
'''
"""
FILES = [
    ("pytest.ini", "[pytest]" + INI),
    ("tox.ini", "[pytest]" + INI),
    ("setup.cfg", "[tool:pytest]" + INI),
    ("pyproject.toml", "[tool.pytest.ini_options]" + TOML),
    pytest.param(
        "pyproject.toml",
        "[tool.pytest]" + TOML,
        marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 8 ignores its native table"),
    ),
]


@pytest.fixture
def settings(suite):
    def read(*args):
        return suite.pytester.parseconfigure("-p", "threadguard", *args).stash[RUN].settings

    return read


@pytest.mark.parametrize(("name", "text"), FILES, ids=["pytest", "tox", "setup", "ini_options", "native"])
def test_every_file_gives_the_tidy_result(suite, settings, name, text):
    (suite.path / name).write_text(text)
    read = settings("--threadguard-ignore=one more")
    policy = read.policy
    assert (policy.level, policy.grace, policy.loop_grace, read.force_exit) == ("warn", 0.5, 2, True)
    assert policy.kind_levels == {"process": "error", "loop-timer": "off"}
    rules = ['kind=thread name="my worker #1"', "started_by=app/cache.py", 'name="one more"']
    assert [str(rule) for rule in read.rules] == rules


def test_paths_are_relative_to_where_they_were_written(suite, settings, monkeypatch):
    suite.file("pytest.ini", "[pytest]\nthreadguard_baseline = ci\\known.json")
    (suite.path / "below").mkdir()
    monkeypatch.chdir(suite.path / "below")
    assert settings("--threadguard-write-baseline").baseline_path == suite.path / "ci/known.json"
    given = settings("--threadguard-write-baseline", "--threadguard-baseline=here.json")
    assert given.baseline_path == suite.path / "below/here.json"


@pytest.mark.parametrize(("text", "seconds"), [("2", 2), (".5", 0.5), ("2S", 2), ("'250ms'", 0.25), (0, 0)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("name=my worker", "quote a pattern that has spaces"),
        ('name="my worker', "is not closed"),
        ("name= kind=thread", "name has no pattern"),
        ("name=", "name has no pattern"),
        ("name=x, kind=thread", "spaces, not commas"),
        ("=x", "cannot read"),
    ],
)
def test_an_ambiguous_rule_is_refused(line, cause):
    with pytest.raises(BadValue, match=cause):
        Rule.parse(line, KINDS)


def test_only_the_star_is_special():
    rule = Rule.parse("name=w[1]?*", KINDS)
    assert rule.matches({"name": ["w[1]?\nmore"]})
    assert not rule.matches({"name": ["w1x"]})


def test_a_whole_rule_may_be_in_quotes():
    assert Rule.parse("'kind=thread name=a'", KINDS) == Rule.parse("kind=thread name=a", KINDS)
