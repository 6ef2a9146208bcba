"""Run a small suite in a subprocess and read what the plugin said about it."""

import ctypes
import importlib.util
import json
import sys
import textwrap
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

PRELUDE = """\
import asyncio, logging, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import pytest

NEVER = threading.Event()
KEPT = []


def leak(name="leaked", until=NEVER, daemon=True):
    thread = threading.Thread(target=until.wait, name=name, daemon=daemon)
    thread.start()  # origin
    return thread


def together(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


"""
ASYNCIO = ("-p", "asyncio", "-o", "asyncio_mode=auto", "-o", "asyncio_default_fixture_loop_scope=function")
HAS_LOOP_SCOPE = tuple(map(int, version("pytest-asyncio").split(".")[:2])) >= (0, 24)
XDIST = ("-p", "xdist", "-n", "2")
PATIENT = "--threadguard-grace=30"
"""For what should end within grace: the wait stops as soon as it does."""
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
SECONDS_FOR_A_RUN = 600
"""This only ends a run that hangs. Under Wine or on a loaded machine, a sound one can take minutes."""


def needs(library):
    """Skip without it. Importing it here could change this process: dask's imports replace the entry point finder."""
    if library in ("PySide6", "PyQt6") and UNDER_WINE:
        pytest.skip("Qt's DLLs do not load under Wine")
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    if library == "trio" and UNDER_WINE:
        pytest.skip("Wine lacks the socket calls that trio starts with")


@dataclass
class Outcome:
    result: pytest.RunResult
    folder: Path

    @property
    def status(self):
        return self.result.ret

    @property
    def text(self):
        return self.result.stdout.str() + "\n" + self.result.stderr.str()

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def findings(self):
        return self.report["findings"]

    def at(self, severity):
        return [finding for finding in self.findings if finding["severity"] == severity]

    @property
    def errors(self):
        return self.at("error")

    def blamed(self, severity="error"):
        """Sorted (kind, owner), where a test is known by its last name."""
        return sorted((each["kind"], each["owner"]["name"].split("::")[-1]) for each in self.at(severity))

    @property
    def junit(self):
        return list(ElementTree.parse(self.folder / "junit.xml").iter("testcase"))

    @property
    def failed(self):
        """The names of the JUnit entries that failed, the plugin's own left out."""
        red = (case for case in self.junit if case.find("failure") is not None or case.find("error") is not None)
        return {case.get("name") for case in red if not case.get("name").startswith("threadguard")}

    def assert_blames(self, *expected, failed=None):
        """Exactly these errors, each from a line marked "# origin", and no other test failed."""
        assert self.blamed() == sorted(expected)
        assert not [each for each in self.report["unchecked"] if each["crash"]]
        assert all(each["origin"]["source"].endswith("# origin") for each in self.errors)
        blamed_tests = {each["test"].split("::")[-1] for each in self.errors if each["test"]}
        assert self.failed == (blamed_tests if failed is None else set(failed))
        assert self.status == (1 if expected or self.failed else 0)

    def assert_clean(self):
        self.assert_blames()
        assert self.at("warn") == []


class Suite:
    """Only the plugins named with -p are loaded."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path

    def write(self, source, name="test_it.py", prelude=PRELUDE):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if not HAS_LOOP_SCOPE:
            source = source.replace("mark.asyncio(loop_scope=", "mark.asyncio(scope=")
        file.write_text(prelude + textwrap.dedent(source), encoding="utf-8")

    def file(self, name, text):
        self.write(text, name, prelude="")

    def run(self, *args, level="error", grace="0.1"):
        options = [f"--threadguard={level}"] if level else []
        options += [f"--threadguard-grace={grace}"] if grace else []
        options += [f"--threadguard-json={self.path / 'report.json'}", f"--junitxml={self.path / 'junit.xml'}"]
        (self.path / "report.json").unlink(missing_ok=True)
        if any("pythonpath=" in arg for arg in map(str, args)):
            (self.path / "pytest.ini").touch()  # pytest 8.0 needs a settings file for a path, even from -o.
        result = self.pytester.runpytest_subprocess("-p", "threadguard", *options, *args, timeout=SECONDS_FOR_A_RUN)
        outcome = Outcome(result, self.path)
        assert "INTERNALERROR" not in outcome.text
        return outcome

    def __call__(self, source, *args, **settings):
        self.write(source)
        return self.run(*args, **settings)
