"""A run that has started nothing does not load the checks. Whatever starts first is still seen as usual."""

import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info >= (3, 14),
    reason="standby is for Linux, and from Python 3.14 pytest itself imports asyncio",
)
BEFORE = """
import sys, pytest

def start_thread():
    import threading
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # origin

def test_in_standby(tmp_path):
    assert "pytest_threadguard.wiring" not in sys.modules
"""
AFTER = "\ndef test_bystander(): pass\n"
FIRST = {
    "thread": ("def test_first(): start_thread()", "thread", "::test_first"),
    "setup": ("@pytest.fixture\ndef a(): start_thread()\ndef test_first(a): pass", "thread", "fixture 'a'"),
    "teardown": ("@pytest.fixture\ndef a(): yield; start_thread()\ndef test_first(a): pass", "thread", "fixture 'a'"),
    "task": (
        """
def test_first():
    import asyncio
    async def main():
        asyncio.create_task(asyncio.sleep(60))  # origin
    asyncio.run(main())
""",
        "task",
        "::test_first",
    ),
    "child": (
        """
def test_first():
    import os, subprocess
    subprocess.Popen(["cat"], stdin=os.pipe()[0])  # origin
""",
        "process",
        "::test_first",
    ),
    "fork": (
        """
def test_first():
    import os
    read, write = os.pipe()
    if not os.fork():  # origin
        os.close(write), os.read(read, 1), os._exit(0)
""",
        "process",
        "::test_first",
    ),
}


def run(suite, source):
    """With no JSON report, which would end standby at once."""
    suite.write(source, prelude="")
    return suite.pytester.runpytest_subprocess("-p", "threadguard", "--threadguard=error", "--threadguard-grace=0.1")


@pytest.mark.parametrize("first", FIRST)
def test_the_first_leak_ends_standby_and_has_its_owner_and_line(suite, first):
    source, kind, owner = FIRST[first]
    result = run(suite, BEFORE + source + AFTER)
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["threadguard: error, grace 0.1 s", f"error: {kind} *{owner}*", "  started *# origin"])


def test_a_child_that_no_patch_sees_ends_standby(suite):
    spawn = "os.posix_spawnp('cat', ['cat'], {}, file_actions=[(os.POSIX_SPAWN_DUP2, os.pipe()[0], 0)])"
    result = run(suite, f"{BEFORE}def test_first(): import os; {spawn}{AFTER}")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["error: process 'cat' outlived *::test_first*"])


@pytest.mark.parametrize(
    "source",
    [
        "@pytest.fixture(scope='module')\ndef a(): start_thread()\ndef test_it(request): request.getfixturevalue('a')",
        "@pytest.fixture\ndef a(): start_thread()\n"
        "@pytest.mark.parametrize('a', [1], indirect=True, scope='module')\ndef test_it(a): pass",
    ],
    ids=["requested late", "widened"],
)
def test_a_wider_fixture_keeps_what_it_starts(suite, source):
    result = run(suite, BEFORE.partition("def test_in")[0] + source)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["error: thread * outlived module-scoped fixture 'a'*"])


def test_a_test_that_is_cut_short_in_standby_is_unchecked(suite):
    result = run(suite, BEFORE + "def test_first(): pytest.exit('enough')")
    result.stdout.fnmatch_lines(["unchecked: *test_first: the run stopped before the test's teardown"])


def test_an_exit_that_was_imported_in_standby_is_still_guarded(suite):
    source = """
from os import _exit

def test_first():
    import threading
    thread = threading.Thread(target=_exit, args=(0,))
    thread.start()
    thread.join()
"""
    assert run(suite, BEFORE + source).ret == 1
