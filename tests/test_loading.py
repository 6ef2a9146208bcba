import pytest
from harness import needs

import pytest_threadguard


@pytest.mark.parametrize("autoload", [True, False], ids=["autoload", "no-autoload"])
@pytest.mark.parametrize("way", ["-p pytest_threadguard", "-p threadguard", "conftest", "both"])
def test_it_loads_once_in_every_way(suite, monkeypatch, autoload, way):
    if autoload:
        monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    if way in ("conftest", "both"):
        suite.file("conftest.py", "pytest_plugins = ['pytest_threadguard']")
    args = {"conftest": [], "both": ["-p", "pytest_threadguard"]}.get(way, way.split())
    suite.write("def test_leaks(): leak()")
    strict = ["-W", "error::pytest.PytestAssertRewriteWarning", "--threadguard-grace=0"]
    result = suite.pytester.runpytest_subprocess(*args, *strict)
    assert result.ret == 0
    assert result.stdout.str().count("warn: thread 'leaked'") == 1


def test_it_can_be_blocked(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    suite.write("def test_leaks(): leak()")
    result = suite.pytester.runpytest_subprocess("-p", "no:threadguard")
    assert result.ret == 0
    assert "threadguard:" not in result.stdout.str()


def test_nothing_heavy_is_imported_until_needed(suite, without_coverage):
    suite.write(
        """
        import sys

        def test_modules():
            heavy = ("objgraph", "multiprocessing", "pytest_threadguard.checks")
            heavy += ("psutil",) if sys.platform == "linux" else ()  # elsewhere it must be there before a mock is
            heavy += ("asyncio",) if sys.version_info < (3, 14) else ()  # which pytest loads there, through pdb
            assert [name for name in heavy if name in sys.modules] == []
        """,
        prelude="",
    )
    suite.run().assert_clean()


def test_our_modules_escape_assertion_rewriting(suite):
    suite("""
        @pytest.mark.no_starvation
        def test_loaders():
            ours = [module for name, module in sys.modules.items() if name.startswith("pytest_threadguard.")]
            rewritten = {module.__name__ for module in ours if "Rewriting" in type(module.__loader__).__name__}
            assert "pytest_threadguard.checks.starvation.plugin" in sys.modules
            assert rewritten == set()
    """).assert_clean()


def test_the_public_api():
    names = {
        "Creation",
        "Detector",
        "Finding",
        "LeakError",
        "Monitor",
        "Resource",
        "Severity",
        "Snapshot",
        "ThreadGuard",
    }
    assert set(pytest_threadguard.__all__) == names
    assert all(hasattr(pytest_threadguard, name) for name in names)


RESTORES_MODULES = """
        from unittest import mock

        @pytest.fixture
        def isolated():
            with mock.patch.dict(sys.modules):
                yield
"""
FAKES_FILES = """
        @pytest.fixture
        def isolated(fs):
            pass
"""


@pytest.mark.parametrize("isolation", [RESTORES_MODULES, FAKES_FILES], ids=["patch.dict", "pyfakefs"])
def test_a_check_that_loads_under_a_test_is_loaded_once_and_with_the_real_os(suite, isolation):
    needs("pyfakefs")
    source = """
        import os

        class Box:
            value = 0

        @pytest.mark.parametrize("turn", range(2))
        def test_races(isolated, threadguard, turn):
            box = threadguard.watch(Box())
            def write():
                box.value = 1
            together(write, write)

        def test_afterwards():
            from pytest_threadguard.checks.sync import hooks
            assert (hooks.forks.os, hooks.__spec__.origin) == (os, hooks.__file__)
    """
    outcome = suite(isolation + source, "-p", "pyfakefs.pytest_plugin")
    assert outcome.blamed() == [("race", "test_races[0]"), ("race", "test_races[1]")]
    assert outcome.failed == {"test_races[0]", "test_races[1]"}


def test_a_finder_that_a_test_puts_first_stays_first(pytester):
    pytester.makepyfile("""
        import sys, pytest

        class Finder:
            find_spec = staticmethod(lambda *args: None)

        @pytest.fixture
        def finder():
            sys.meta_path.insert(0, Finder)
            yield
            assert sys.meta_path.pop(0) is Finder

        def test_leaks(finder):
            import threading
            threading.Thread(target=threading.Event().wait, daemon=True).start()

        def test_loads_a_check(finder, threadguard):
            threadguard.watch(Finder())
    """)
    pytester.runpytest_subprocess("-p", "threadguard", "--threadguard-grace=0").assert_outcomes(passed=2)
