"""JUnit XML and GitHub Actions."""

import pytest
from harness import XDIST
from sample_findings import finding

from pytest_threadguard import Severity
from pytest_threadguard.reports.github import job_summary

HOSTILE = "a\n::error::forged %0A | <b>&amp; \x1b[31m ##[error]x \udc80 \r`[x](y)"


@pytest.fixture
def github(suite, monkeypatch):
    summary = suite.path / "summary.md"
    summary.write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(suite.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    return summary


def commands(outcome):
    return [line for line in outcome.result.outlines if line.lstrip().startswith("::") or "##[" in line]


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_junit_shows_each_failing_finding(suite, args):
    outcome = suite(
        """
        @pytest.fixture(scope="module")
        def broker():
            leak("of the fixture")

        def test_leaks(broker):
            leak("of the test")
        """,
        *args,
    )
    texts = {case.get("name"): "".join(case.itertext()) for case in outcome.junit}
    assert "thread 'of the test' outlived" in texts.pop("test_leaks")
    ((name, text),) = texts.items()
    assert name.startswith("threadguard")
    assert "thread 'of the fixture' outlived module-scoped fixture 'broker'" in text


def test_one_annotation_a_cause_within_githubs_limits(suite, github):
    lines = "".join("\n    threading.Thread(target=NEVER.wait, daemon=True).start()" for _ in range(12))
    outcome = suite(
        f"def test_many():{lines}\n@pytest.mark.threadguard\ndef test_error(): leak(), leak()", level="warn"
    )
    levels = [line.split()[0] for line in commands(outcome)]
    assert levels == ["::error"] + ["::warning"] * 10
    line = outcome.errors[0]["origin"]["line"]
    assert commands(outcome)[0].startswith(f"::error file={suite.path.name}/test_it.py,line={line},")
    assert github.read_text().startswith("earlier step\n")
    assert github.read_text().count("| thread |") == 13


def test_annotations_can_be_turned_off(suite, github):
    assert commands(suite("def test_leaks(): leak()", "-o", "threadguard_github=false")) == []
    assert github.read_text() == "earlier step\n"


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_users_text_stays_text(suite, github, args):
    outcome = suite(f"def test_leaks(): leak({HOSTILE!a})\ndef test_fails(): assert 0", *args)
    assert outcome.errors[0]["name"] == HOSTILE
    assert outcome.failed == {"test_leaks", "test_fails"}
    (annotation,) = commands(outcome)
    assert "forged %250A" in annotation
    assert "\x1b" not in outcome.text
    row = github.read_text().strip().splitlines()[-1]
    assert row.count("|") == 6
    assert not set("<>`[") & set(row)


def test_the_job_summary_has_a_limit_and_no_info():
    assert job_summary([finding(severity=Severity.INFO)]) == ""
    table = job_summary([finding(name=f"poller{number}") for number in range(103)])
    assert (table.count("| thread |"), "3 more causes" in table) == (100, True)


def test_outputs_that_can_no_longer_be_written_fail_the_run_and_spare_the_summary(suite, github, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "out/summary.md")
    source = """
        import shutil

        def test_leaks():
            shutil.rmtree("out")
            open("out", "w").close()
            KEPT.append(leak())
    """
    options = ["--threadguard-html=out/page.html", "--threadguard-graphs=out", "--threadguard-baseline=out/known.json"]
    outcome = suite(source, *options, "--threadguard-write-baseline")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    outcome.result.stdout.fnmatch_lines(
        [
            "cannot write *known.json: *",
            "cannot write *page.html: *",
            "cannot write the graphs: *",
            "*failed this run: a baseline that could not be written*",
        ]
    )
    (suite.path / "out").unlink()
    (suite.path / "out").mkdir()
    outcome = suite.run(level="warn")
    assert (outcome.status, "cannot append to GITHUB_STEP_SUMMARY" in outcome.text) == (0, True)
    assert commands(outcome)[0].startswith("::warning file=test_it.py,")
