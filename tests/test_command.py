import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import XDIST
from sample_findings import finding

from pytest_threadguard import command
from pytest_threadguard.model import baseline
from pytest_threadguard.model.baseline import Entry
from pytest_threadguard.model.findings import Unchecked
from pytest_threadguard.model.report import Checked, Lane, LeftOut, Report, SettingsFile, Span
from pytest_threadguard.reports import json_report

RELEASED = Path(__file__).parent / "data" / "report-of-released-suite.json"
"""As the first release wrote it, so never regenerate it."""
GOOD = json_report.render(Report([finding()]))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (command.main([str(each) for each in arguments]), *capsys.readouterr())


def test_shards_give_the_summary_and_the_baseline_of_the_whole_run(suite):
    suite.file(
        "conftest.py", "import pytest, test_a\n@pytest.fixture(scope='session')\ndef wide(): test_a.leak('wide')"
    )
    for name in "ab":
        suite.write(f"def test_{name}(wide): leak()", f"test_{name}.py")
    for name in "ab":
        suite.run(f"test_{name}.py")
        (suite.path / "report.json").rename(suite.path / f"{name}.json")
    whole = suite.run()

    def tool(*arguments):
        return subprocess.check_output([sys.executable, "-m", "pytest_threadguard", *arguments], text=True)

    shown = tool("show", "a.json", "b.json")
    assert shown.startswith("3 findings, 2 causes.")
    assert shown.splitlines()[-1] in whole.text
    assert set(tool("show", "report.json").splitlines()) < set(whole.result.outlines)
    assert "first record these with --threadguard-baseline=" in whole.text
    tool("baseline", "a.json", "b.json", "--write", "known.json")
    assert suite.run("--threadguard-baseline=known.json", "--threadguard-fail-stale").status == 0


def test_a_report_of_the_first_release(run):
    status, out, _ = run("show", RELEASED, "--html", "page.html")
    assert (status, out.partition(".")[0]) == (0, "5 findings, 5 causes")
    assert "test_wrapped_job" in Path("page.html").read_text()
    assert run("baseline", RELEASED, "--write", "known.json")[0] == 0
    stored = baseline.load(RELEASED.with_name("baseline-of-released-suite.json"))
    assert baseline.load(Path("known.json")) == dict.fromkeys(stored, 1)


def test_what_no_baseline_covers_is_not_recorded(run):
    findings = [finding(kind=kind) for kind in ("hang", "late-log", "thread")]
    Path("a.json").write_text(json_report.render(Report(findings)))
    assert run("baseline", "a.json", "--write", "known.json")[0] == 0
    assert [entry.kind for entry in baseline.load(Path("known.json"))] == ["thread"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_or_by_a_later_release(run, encoding):
    Path("a.json").write_text(GOOD)
    Path("b.json").write_text(GOOD.replace('"kind"', '"novel": {"line": 1}, "kind"'), encoding, newline="\r\n")
    assert run("show", "b.json") == run("show", "a.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("", "empty"),
        (GOOD[:200], "not valid JSON"),
        ("[" * 100_000, "nesting"),
        ('{"results": [{"severity": "high", "line": 3}]}', 'no "format"'),
        (baseline.render({}), "is a baseline"),
        (GOOD.replace('"format": 1', '"format": 2'), "newer format"),
        (GOOD.replace('"complete": true', '"complete": "no"'), "true or false"),
        (GOOD.replace('"owner"', '"onwer"'), "item 1: 'owner' is missing"),
        (GOOD.replace('"line": 6', '"line": "6"'), "wrong type"),
        (GOOD.replace('"join it"', "3"), "wrong type"),
        (GOOD.replace('"timeline": []', '"timeline": [3]'), '"timeline"'),
        (GOOD.replace('"stale": []', '"stale": "x"'), 'in "stale", a list is expected'),
        (GOOD.replace('"definitions": []', '"definitions": [["a"]]'), "a list of 2 is expected"),
        (GOOD.replace('"type": "test"', '"type": "suite"'), "none of test, fixture, session"),
        (GOOD.replace('"error"', '"grave"'), "grave"),
        (json_report.render(Report([], timeline=[Lane("", ["a"], "..", [])])), "do not fit its tests"),
        (GOOD.replace("join it", "caf\xe9"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_report_is_refused_by_name_and_nothing_is_written(run, text, cause):
    Path("good.json").write_text(GOOD)
    if text is not None:
        Path("bad.json").write_text(text, encoding="latin-1")
    for arguments in (("show", "--html"), ("baseline", "--write")):
        status, out, error = run(*arguments, "out", "good.json", "bad.json")
        assert (status, out, Path("out").exists()) == (2, "", False)
        assert "bad.json" in error
        assert cause in error


def test_no_other_file_is_overwritten(run):
    for name in ("a.json", "b.json"):
        Path(name).write_text(GOOD)
    assert run("show", "a.json", "--html", "./a.json")[0] == run("baseline", "a.json", "--write", "b.json")[0] == 2
    assert "b.json exists and is not an HTML report" in run("show", "a.json", "--html", "b.json")[2]
    assert Path("a.json").read_text() == Path("b.json").read_text() == GOOD


@pytest.mark.parametrize(
    ("change", "removed"),
    [
        ({}, {"test_fixed", "test_deleted", "mended"}),
        ({"complete": False}, set()),
        ({"checked": Checked(["task"], ["mended"])}, {"test_deleted"}),
    ],
    ids=["complete", "cut short", "threads not checked"],
)
def test_an_entry_goes_only_on_evidence(run, change, removed):
    tests = {
        name: f"test_a.py::test_{name}" for name in ("leaks", "fixed", "failed", "skipped", "other_shard", "deleted")
    }
    Path("test_a.py").write_text("".join(f"def test_{name}(): pass\n" for name in list(tests)[:-1]))
    Path("tests").mkdir()
    Path("tests/conftest.py").write_text("def mended(): pass\ndef unused(): pass")
    before = [*map(finding, tests.values()), finding(fixture="mended"), finding(fixture="unused")]
    Path("known.json").write_text(baseline.render(dict.fromkeys(map(Entry.of_finding, before), 1)))
    lane = Lane("", list(tests.values())[:4], "E.Fs", [])
    checked = Checked(["thread"], ["mended"], definitions=[("tests/conftest.py::mended", "mended")], left_out=[])
    report = Report(before[:1] * 3, timeline=[lane], checked=checked)._replace(**change)
    Path("a.json").write_text(json_report.render(report))
    status, out, _ = run("baseline", "a.json", "--write", "known.json")
    counts = {
        each["owner"].split("::")[1]: each["count"] for each in json.loads(Path("known.json").read_text())["entries"]
    }
    assert {each.owner.name.split("::")[-1] for each in before} - counts.keys() == removed
    assert (status, counts["test_leaks"], "a.json is incomplete" in out) == (0, 3, not report.complete)


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_what_only_a_missing_shard_runs_keeps_its_entry(run, suite, args):
    source = """
        @pytest.fixture
        def store(request): request.param and leak()
        @pytest.mark.parametrize("store", [0, 1], indirect=True, ids=["here", "there"])
        def test_store(store): pass

        @pytest.mark.parametrize("count", [1, 9], ids=["here", "there"])
        def test_pool(count): [leak() for _ in range(count)]

        @pytest.fixture
        def db(): pass
        def test_here(db): pass
        class TestThere:
            @pytest.fixture
            def db(self): leak()
            def test_it(self, db): pass
    """
    known = suite.path / "known.json"
    suite(source, f"--threadguard-baseline={known}", "--threadguard-write-baseline")
    before = known.read_text()
    here, there = (suite.path / f"{name}.json" for name in ("here", "there"))
    fixed = source.replace("and leak()", "").replace("self): leak()", "self): pass").replace("[1, 9]", "[1, 2]")
    for shard, selection in ((here, "not there"), (there, "there")):
        suite(fixed, "-k", selection, *args)
        (suite.path / "report.json").rename(shard)
    run("baseline", here, "--write", known)
    assert known.read_text() == before
    run("baseline", here, there, "--write", known)
    assert {entry.owner: count for entry, count in baseline.load(known).items()} == {"test_it.py::test_pool": 2}


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (("--threadguard=off",), "threadguard was off"),
        (("--setup-only",), "no test ran"),
        (("-k", "skipped", *XDIST), "no test ran"),
        (("-k", "no_such_test"), "no test ran"),
    ],
    ids=["off", "dry run", "skipped", "deselected"],
)
def test_a_run_that_checked_nothing_never_looks_clean(run, suite, args, reason):
    outcome = suite("def test_a(): pass\n@pytest.mark.skip\ndef test_skipped(): pass", *args)
    assert (outcome.report["complete"], [each["reason"] for each in outcome.report["unchecked"]]) == (False, [reason])
    report, clean, page = (suite.path / name for name in ("report.json", "clean.json", "page.html"))
    assert run("show", report, "--html", page)[1].endswith("threadguard: nothing was checked\n")
    assert "Nothing was checked." in page.read_text()
    clean.write_text(json_report.render(Report([])))
    assert run("show", clean)[1] == "threadguard: no findings\n"
    together = run("show", clean, report, "--html", page)[1]
    assert f"report.json is incomplete: {reason}\n" in together
    assert together.endswith("no findings, but not everything was checked\n")
    assert f"report.json: {reason}" in page.read_text()


def test_a_report_is_read_back_as_it_was_written(tmp_path):
    entry = Entry("t.py::db", "fixture", "thread", "app.py", "start", "app.poll", "TestA.db")
    checked = Checked(["thread"], ["db"], [entry], [entry.definition], [LeftOut(["t.py::a[1]"], ["db"])])
    lanes = [Lane("gw0", ["t.py::a"], "E", [Span("thread", 0, 0)])]
    report = Report([finding(fixture="db")], [Unchecked(None, "why")], ["old"], False, lanes, checked)
    report = report._replace(settings=SettingsFile("pytest.ini", ["name=x"]))
    (tmp_path / "a.json").write_text(json_report.render(report))
    assert json_report.load(tmp_path / "a.json") == report


def test_a_report_that_is_too_large_is_not_read(run, monkeypatch):
    monkeypatch.setattr(json_report, "_MOST_MEGABYTES", 0)
    Path("a.json").write_text(GOOD)
    assert "the limit for a report" in run("show", "a.json")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe raises another error there")
def test_a_reader_that_has_gone_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert command.main(["show", str(RELEASED)]) == 0
