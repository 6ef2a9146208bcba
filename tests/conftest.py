import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    # Hundreds of subprocesses would each compile the plugin anew.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return Suite(pytester)


@pytest.fixture
def without_coverage(monkeypatch):
    """`tox -e coverage` would import multiprocessing in each subprocess, and replace its os._exit."""
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
