import subprocess
import sys

import pytest

from pytest_threadguard.model.parsing import BadValue
from pytest_threadguard.runtime import files

COUNTS = """
import sys
from pathlib import Path
from pytest_threadguard.runtime.files import one_writer, write_whole

path = Path(sys.argv[1])
print(flush=True)
sys.stdin.read()
for _ in range(25):
    with one_writer(path):
        write_whole(path, str(int(path.read_text()) + 1))
"""
HOLDS = """
import sys
from pathlib import Path
from pytest_threadguard.runtime.files import one_writer

with one_writer(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def started(source, path):
    child = subprocess.Popen([sys.executable, "-c", source, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


def test_writers_take_turns_and_leave_nothing_beside_the_file(tmp_path):
    path = tmp_path / "count"
    path.write_text("0")
    children = [started(COUNTS, path) for _ in range(3)]
    for child in children:
        child.stdin.close()
    for child in children:
        with child:
            assert child.wait() == 0
    assert (path.read_text(), list(tmp_path.iterdir())) == ("75", [path])


def test_a_writer_that_gets_no_turn_names_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SECONDS_FOR_LOCK", 0)
    with (
        started(HOLDS, tmp_path / "count"),
        pytest.raises(BadValue, match=r"delete .*\.count\.lock"),
        files.one_writer(tmp_path / "count"),
    ):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_projects_own_filelock_does_not_keep_the_baseline_from_being_written(suite):
    suite.file("filelock.py", "")
    outcome = suite("def test_a(): leak()", "--threadguard-baseline=known.json", "--threadguard-write-baseline")
    assert "1 added" in outcome.text
