"""Build suites whose right verdict is known by construction.

A scenario is a module of the project or of a library, and the tests that call its `use()`. The module keeps what
`make()` starts in one of the ways of keeping.py. Which kind that is, and how it is started, must not matter.
"""

import itertools
import random
import textwrap
from typing import NamedTuple

from keeping import GROWS, HELD_BY_OLDER, LEAK, SINGLETON, WAYS_TO_KEEP

KINDS = {
    "thread": "it = threading.Thread(target=made.END.wait, daemon=True); it.start()",
    "timer": "it = threading.Timer(600, int); it.daemon = True; it.start()",
    "pool": "it = ThreadPoolExecutor(1); it.submit(int).result()",
    "process": "it = subprocess.Popen([sys.executable, '-ISc', 'import time; time.sleep(600)'])",
    "handle": "it = socket.socket()",
}
WAYS_TO_START = {
    "function": "def make():\n    {start}\n    return it",
    "tuple": "def make():\n    {start}\n    return 'name', it",
    "constructor": "class make:\n    def __init__(self):\n        {start}\n        self.it = it",
    "slots": "class make:\n    __slots__ = ('it',)\n    def __init__(self):\n        {start}\n        self.it = it",
    "start": (
        "class Worker:\n    it = None\n    def start(self):\n        if self.it is None:\n            {start}\n"
        "            self.it = it\n        return self\ndef make():\n    return Worker().start()"
    ),
    "decorated": (
        "def logged(function):\n    def wrapper():\n        return function()\n    return wrapper\n"
        "@logged\ndef make():\n    {start}\n    return it"
    ),
}
IMPORTS = """\
import collections, contextlib, contextvars, dataclasses, enum, functools, os, socket, subprocess, sys, threading, types
import weakref
from concurrent.futures import ThreadPoolExecutor
import made
LOCK = threading.RLock()
State = enum.Enum("State", "NEW RUNNING")
"""
MADE = """
import threading

END, ALL = threading.Event(), []
STOP = dict(Thread="signal join", Timer="cancel join", ThreadPoolExecutor="shutdown", Popen="kill wait", socket="close")

def stop(resources):
    for it in resources:
        for method in STOP[type(it).__name__].split():
            END.set() if method == "signal" else getattr(it, method)()
"""
CONFTEST = """
import threading, made, pytest

@pytest.fixture(autouse=True)
def own_event():
    made.END = threading.Event()

@pytest.fixture
def stopped():
    before = len(made.ALL)
    yield
    made.stop(made.ALL[before:])

def pytest_unconfigure():
    made.stop(it for it in made.ALL if not isinstance(it, threading.Thread))
"""
OPTIONS = ("-o", "pythonpath=site-packages .", "--threadguard-enable=unclosed", "--tb=line")


class Scenario(NamedTuple):
    keeping: str
    kind: str
    starting: str
    is_library: bool
    is_stopped: bool

    @property
    def name(self):
        place, end = "library" if self.is_library else "project", "stopped" if self.is_stopped else "left"
        return f"{self.keeping}_{self.kind}_{self.starting}_{place}_{end}"

    @property
    def verdict(self):
        verdict = WAYS_TO_KEEP[self.keeping].verdict
        if verdict == HELD_BY_OLDER:  # A library's older object may be a pool, which only repetition tells.
            verdict = GROWS if self.is_library else LEAK
        return "nothing" if self.is_stopped else verdict

    def write(self, suite):
        way = WAYS_TO_KEEP[self.keeping]
        make = WAYS_TO_START[self.starting].format(start=f"{KINDS[self.kind]}; made.ALL.append(it)")
        folder = "site-packages/" if self.is_library else ""
        suite.file(f"{folder}{self.name}.py", f"{IMPORTS}{make}\n{textwrap.dedent(way.module)}")
        fixtures = "monkeypatch, stopped" if self.is_stopped else "monkeypatch"
        return (
            f"import {self.name}\n"
            f"@pytest.mark.parametrize('key', {list('abc' if self.verdict == GROWS else 'ab')})\n"
            f"def test_{self.name}(key, {fixtures}):\n"
            f"    {way.test.replace('it.', f'{self.name}.').replace('(it,', f'({self.name},')}\n"
        )

    def verdict_in(self, findings):
        """Put what the plugin said in the words of `verdict`."""
        own = [each for each in findings if f"::test_{self.name}[" in (each["during"] or "")]
        blamed = {each["test"][-2] for each in own if each["severity"] == "error"}
        if blamed:
            return LEAK if blamed >= set(WAYS_TO_KEEP[self.keeping].leaks_in) else "some tests blamed"
        if not own:
            return "nothing"
        is_doubted = any(each["severity"] == "warn" and "'but " in str(each["notes"]) for each in own)
        return GROWS if is_doubted else SINGLETON


def draw(seed):
    """Return each way of keeping twice, in the project and in a library, with the rest drawn by the seed."""
    chance = random.Random(seed)
    return [
        Scenario(keeping, chance.choice([*KINDS]), chance.choice([*WAYS_TO_START]), is_library, chance.random() < 0.1)
        for keeping, is_library in itertools.product(WAYS_TO_KEEP, (False, True))
    ]


def wrong_verdicts(suite, scenarios):
    """Run them as one suite. Return (name, right verdict, given verdict) for each that the plugin got wrong."""
    suite.file("made.py", MADE)
    suite.file("conftest.py", CONFTEST)
    outcome = suite("".join(each.write(suite) for each in scenarios), *OPTIONS, grace="0")
    assert [case.get("name") for case in outcome.junit if case.find("failure") is not None] in ([], ["threadguard"])
    assert not outcome.report["unchecked"]
    findings = outcome.findings
    given = {each: each.verdict_in(findings) for each in scenarios}
    return [(each.name, each.verdict, verdict) for each, verdict in given.items() if verdict != each.verdict]
