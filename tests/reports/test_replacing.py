"""A report replaces only an empty file, or an earlier report of its kind."""

import argparse
import os
import types
from pathlib import Path

import pytest
from sample_findings import finding

from pytest_threadguard.model import baseline
from pytest_threadguard.model.findings import Link
from pytest_threadguard.model.parsing import BadValue
from pytest_threadguard.model.report import Report
from pytest_threadguard.reports import graphs, html_report, json_report
from pytest_threadguard.runtime import files
from pytest_threadguard.session.failed_start import replace_earlier_reports

OURS = {
    files.JSON_REPORT: json_report.render(Report([finding()])),
    files.HTML_REPORT: html_report.render(Report([finding()])),
    files.GRAPH: graphs.graphviz(finding(held_by=(Link("app", "module"),))),
}
THEIRS = [
    "def test_a(): pass",
    '{"format": 1}',
    "<!DOCTYPE html><title>Coverage</title>",
    baseline.render({}),
    "\0\xff",
]


@pytest.mark.parametrize("format", OURS, ids=lambda format: format.name)
def test_only_our_own_kind_is_replaced(tmp_path, format):
    path = tmp_path / "out"
    for data in (b"", OURS[format].encode(), OURS[format].replace("\n", "\r\n").encode("utf-16")):
        path.write_bytes(data)
        files.check_writable(path, format)
    for text in (*THEIRS, *(text for other, text in OURS.items() if other != format)):
        path.write_text(text, encoding="utf-8")
        with pytest.raises(BadValue, match=f"out exists and is not {format.name}"):
            files.check_writable(path, format)


def test_a_report_of_the_first_release_is_ours():
    files.check_replaceable(Path(__file__).parents[1] / "data" / "report-of-released-suite.json", files.JSON_REPORT)


@pytest.mark.parametrize("name", ["2-thread-poller.dot", "2-thread-poller.png"])
def test_a_folder_of_graphs_may_hold_nothing_else_under_their_names(tmp_path, name):
    for other in ("1-intro.png", "1-thread-a.png"):
        (tmp_path / other).write_text("a picture")
    (tmp_path / "1-thread-a.dot").write_text(OURS[files.GRAPH])
    graphs.check_folder(tmp_path, ["thread"])
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadValue, match=name):
        graphs.check_folder(tmp_path, ["thread"])


def test_a_forgotten_value_or_a_shared_path_is_a_usage_error(suite):
    suite.write("def test_a(): pass")
    source = (suite.path / "test_it.py").read_text()
    for args, cause in [
        (("--threadguard-json", "test_it.py"), "is not a JSON report"),
        (("--threadguard-html", "test_it.py"), "is not an HTML report"),
        (("--threadguard-baseline=report.json", "--threadguard-write-baseline"), "the same file"),
    ]:
        outcome = suite.run(*args)
        assert (outcome.status, cause in outcome.text) == (pytest.ExitCode.USAGE_ERROR, True)
    assert (suite.path / "test_it.py").read_text() == source


def test_an_empty_file_of_the_projects_or_a_tests_id_is_no_place_for_a_report(tmp_path):
    for name in "__init__.py", "guide.rst", "tmp.Xa81":
        (tmp_path / name).touch()
    files.check_writable(tmp_path / "tmp.Xa81", files.JSON_REPORT)
    for name in "__init__.py", "guide.rst", "test_a.py::test_b":
        with pytest.raises(BadValue, match="value forgotten"):
            files.check_writable(tmp_path / name, files.JSON_REPORT)


@pytest.mark.parametrize(
    ("conftest", "option"), [("import nope", "-q"), ("", "--no-such-option"), ("", "--threadguard-grace=soon")]
)
def test_a_run_that_cannot_start_leaves_no_earlier_report(suite, conftest, option):
    suite.file("conftest.py", conftest)
    (suite.path / "old.json").write_text(OURS[files.JSON_REPORT], encoding="utf-8")
    (suite.path / "mine.html").write_text("mine")
    outcome = suite.run("--threadguard-json=old.json", "--threadguard-html=mine.html", option)
    report = json_report.load(suite.path / "old.json")
    assert (outcome.status, report.complete, report.findings) == (pytest.ExitCode.USAGE_ERROR, False, [])
    assert (suite.path / "mine.html").read_text() == "mine"


@pytest.mark.parametrize("asks_for_help", [True, False])
def test_asking_for_help_is_no_failed_start(tmp_path, asks_for_help):
    (tmp_path / "old.json").write_text(OURS[files.JSON_REPORT])
    options = argparse.Namespace(help=asks_for_help, threadguard_json="old.json", threadguard_html=None)
    params = types.SimpleNamespace(dir=tmp_path)
    replace_earlier_reports(types.SimpleNamespace(known_args_namespace=options, invocation_params=params))
    assert json_report.load(tmp_path / "old.json").complete is asks_for_help


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.check_writable(pipe, files.JSON_REPORT)
        files.write_whole(pipe, "report")
        assert (reader.read(), pipe.is_fifo()) == ("report", True)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for dot is a shell script")
@pytest.mark.parametrize(("script", "said"), [('echo picture > "$3"', "poller.png"), ("exit 3", "dot failed")])
def test_dot_draws_each_graph(tmp_path, monkeypatch, script, said):
    (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [line] = graphs.write_graphs([finding(held_by=(Link("app", "module"),))], tmp_path)
    assert said in line
    assert (tmp_path / "1-thread-poller.png").exists() is (said == "poller.png")
