"""Plugins that set up, run or report tests in ways of their own."""

import types

import pytest
from harness import needs

from pytest_threadguard.session.outcomes import add_section

DOCUMENTS = """
import pytest, test_it

class Step(pytest.Item):
    def runtest(self):
        exec(self.name, vars(test_it), {"shared": self.parent.shared})

class Document(pytest.File):
    def collect(self):
        return [Step.from_parent(self, name=line) for line in self.path.read_text().splitlines()]

    def setup(self):
        self.shared = test_it.threading.Event()
        self.thread = test_it.leak("of the document", self.shared)

    def teardown(self):
        if self.shared.is_set():
            self.thread.join()

def pytest_collect_file(file_path, parent):
    return Document.from_parent(parent, path=file_path) if file_path.suffix == ".steps" else None
"""
OWN_WAYS = """
import pytest
from _pytest.runner import call_and_report

def pytest_runtestloop(session):
    first, second, again, outside, last = session.items
    for phase in "setup", "call", "teardown":
        for item in first, second:
            if phase == "setup":
                session._setupstate.stack.pop(first, None)
            if phase != "teardown":
                call_and_report(item, phase)
            else:
                call_and_report(item, phase, nextitem=again)
    call_and_report(again, "setup")
    session._setupstate.stack.pop(again)
    for item in again, last:
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    outside.function()
    return True
"""


def test_a_documents_steps_share_what_it_sets_up(suite):
    suite.file("conftest.py", DOCUMENTS)
    suite.file("clean.steps", "KEPT.append(leak('of a step', shared))\nshared.set(); KEPT.pop().join()")
    suite.file("leaks.steps", "pass")
    outcome = suite("")
    [finding] = outcome.errors
    assert (finding["name"], finding["owner"]["name"], outcome.status) == ("of the document", "Document.setup", 1)
    assert finding["owner"]["defined_in"] == "leaks.steps"


def test_tests_that_overlap_or_run_outside_the_phases_are_unchecked_and_not_blamed(suite):
    suite.file("conftest.py", OWN_WAYS)
    outcome = suite("""
        def test_first(): leak()
        def test_second(): pass
        def test_set_up_twice(): pass
        def test_outside(): leak()
        def test_last(): leak()
    """)
    outcome.assert_blames(("thread", "test_last"))
    assert {each["test"].split("::")[1]: each["reason"] for each in outcome.report["unchecked"]} == {
        "test_first": "it ran at the same time as another test",
        "test_second": "it ran at the same time as another test",
        "test_outside": "its body ran outside pytest's phases",
    }


def test_ctrl_c_in_xdists_controller_leaves_the_run_unchecked(suite):
    needs("xdist")
    suite.file(
        "conftest.py", "def pytest_runtest_logreport(report):\n if hasattr(report, 'node'): raise KeyboardInterrupt"
    )
    outcome = suite("def test_it(): pass", "-p", "xdist", "-n1")
    assert (outcome.status, outcome.report["complete"]) == (pytest.ExitCode.INTERRUPTED, False)
    assert "Ctrl-C came before the xdist workers had judged everything" in outcome.text


def test_a_failure_in_a_plugins_own_form_gets_a_section_beside_it():
    report = types.SimpleNamespace(longrepr=object(), sections=[])
    add_section(report, "threadguard", "text")
    assert report.sections == [("threadguard", "text")]
