import json
import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
# As pytest-forked does, which cannot send the reports of pytest 9.2.
FORKING = """
import os, pathlib, pickle
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item):
    file = pathlib.Path("reports.pickle")
    if not (child := os.fork()):
        file.write_bytes(pickle.dumps(runtestprotocol(item, log=False)))
        os._exit(0)
    os.waitpid(child, 0)
    for report in pickle.loads(file.read_bytes()):
        item.ihook.pytest_runtest_logreport(report=report)
    return True
"""


def test_findings_come_back_from_the_fork_and_stay_in_the_baseline(suite):
    suite.file("conftest.py", FORKING)
    outcome = suite(
        """
        def test_thread():
            leak()

        def test_process():
            KEPT.append(subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE))

        @pytest.mark.allow_leak
        def test_allowed():
            leak()
        """,
        level="warn",
    )
    assert outcome.blamed("warn") == [("process", "test_process"), ("thread", "test_thread")]
    assert outcome.report["stale"] == []
    assert suite.run("--threadguard-baseline=known.json", "--threadguard-write-baseline").status == 0
    assert len(json.loads((suite.path / "known.json").read_text())["entries"]) == 2
