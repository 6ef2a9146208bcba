"""The real plugins that collect, rewrite or report in ways of their own. `tox -e company` installs them."""

import json

from harness import needs

LEAK = ("thread", "test_leaks")
SUITE = """
    def test_leaks():
        leak()

    def test_clean():
        together(int, int)
"""


def test_xdoctest(suite):
    needs("xdoctest")
    documented = """
    def documented():
        '''
        >>> together(int)
        '''
    """
    outcome = suite(SUITE + documented, "-p", "xdoctest", "--xdoctest")
    outcome.assert_blames(LEAK)
    assert len(outcome.junit) == 3


def test_testmon_deselects_what_passed_and_repeats_what_leaked(suite):
    needs("testmon")
    suite.write(SUITE)
    for _ in range(2):
        outcome = suite.run("-p", "pytest-testmon", "--testmon")
        outcome.assert_blames(LEAK)
    assert [case.get("name") for case in outcome.junit] == ["test_leaks"]


def test_beartype(suite):
    needs("beartype")
    suite.file("conftest.py", "from beartype.claw import beartype_all\nbeartype_all()")
    suite(SUITE).assert_blames(LEAK)


def test_nbval(suite):
    needs("nbval")
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {}, "outputs": []}
    cells = [cell | {"id": f"cell{number}", "source": source} for number, source in enumerate(["x = 1", "assert x"])]
    suite.file("book.ipynb", json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}))
    outcome = suite(SUITE, "-p", "nbval", "--nbval-lax", "--nbval-current-env")
    outcome.assert_blames(LEAK)
    assert len(outcome.junit) == 4


def test_allure(suite):
    needs("allure_pytest")
    suite(SUITE, "-p", "allure_pytest", "--alluredir=allure").assert_blames(LEAK)
    results = [json.loads(file.read_text()) for file in suite.path.glob("allure/*-result.json")]
    assert {each["name"] for each in results if each["status"] != "passed"} == {"test_leaks"}


def test_json_report(suite):
    needs("pytest_jsonreport")
    suite(SUITE, "-p", "pytest_jsonreport", "--json-report").assert_blames(LEAK)
    report = json.loads((suite.path / ".report.json").read_text())
    assert (report["exitcode"], [each["outcome"] for each in report["tests"]]) == (1, ["error", "passed"])
