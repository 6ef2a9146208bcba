"""Processes where psutil is the only way to see them, as on Windows and macOS."""

import os
import subprocess
import time
from types import SimpleNamespace

import pytest

from pytest_threadguard.detectors.processes.orphans import Orphans
from pytest_threadguard.recorder.processes import Launch
from pytest_threadguard.runtime.process_table import ProcessInfo

US, CHILD, ORPHAN, OTHER = os.getpid(), -10, -20, -30
SHELL = {"HOME": "/home/me"}
IN_TEST = {**SHELL, "PYTEST_CURRENT_TEST": "test_a.py::test_a (call)"}


def test_children_and_orphans_are_found_whatever_the_test_does_to_psutil(suite):
    suite.file(
        "conftest.py",
        """
        from pytest_threadguard.recorder import processes
        from pytest_threadguard.runtime import process_table

        processes.open_table = process_table.PsutilTable
        """,
    )
    outcome = suite("""
        import os, psutil
        from unittest import mock
        from pytest_threadguard.runtime.process_table import PsutilTable

        READ, WRITE = os.pipe()
        WAITS = [sys.executable, "-c", "import sys; sys.stdin.read()"]

        def launching(command, how):
            return [sys.executable, "-c", f"import subprocess; subprocess.{how}({command!r}, stdin=0)"]

        class TestWithoutChildren:
            @pytest.fixture(scope="class")
            def asked(self):
                with mock.patch.object(PsutilTable, "_ask") as asked:
                    yield asked

            def test_starts_a_thread(self, asked): together(int)
            def test_nothing_was_scanned(self, asked): asked.assert_not_called()

        @pytest.mark.threadguard(grace=30)
        def test_tidy():
            before = dict(os.environ)
            shows = [sys.executable, "-c", "import os; print(*os.environ, sep='\\\\n')"]
            names = subprocess.run(shows, capture_output=True, text=True).stdout.splitlines()
            assert set(names) - {"LC_CTYPE", "__CF_USER_TEXT_ENCODING", "LINES"} <= set(before) == set(os.environ)
            subprocess.run(launching([sys.executable, "-c", ""], "run"))

        def test_orphan():
            subprocess.run([sys.executable, "-c", ""])
            subprocess.run(launching(WAITS, "Popen"), stdin=READ)  # origin
            subprocess.run([sys.executable, "-c", ""])

        def test_orphan_of_a_grandchild():
            subprocess.run(launching(launching(WAITS, "Popen"), "run"), stdin=READ, env=dict(os.environ))  # origin

        @pytest.fixture(scope="module")
        def mocks():
            with mock.patch.object(psutil.Process, "cmdline") as method, mock.patch("psutil.Process") as process:
                with mock.patch("psutil.pids") as pids, mock.patch("psutil.process_iter") as iterator:
                    yield [method, process, pids, iterator]

        def test_under_mocks(mocks):
            KEPT.append(subprocess.Popen(WAITS, stdin=READ))  # origin

        def test_the_mocks_saw_nothing(mocks):
            assert [each.mock_calls for each in mocks] == [[]] * 4 and not psutil._pmap
    """)
    outcome.assert_blames(
        *(("process", f"test_{name}") for name in ("orphan", "orphan_of_a_grandchild", "under_mocks"))
    )
    outcome.result.stdout.fnmatch_lines(["  orphaned  pid *: * -c [*][*][*]"])


class Machine:
    """A process table in which our child has ended."""

    def __init__(self, keeps_dead_parents):
        self.keeps_dead_parents = keeps_dead_parents
        self.processes, self.unchecked = {}, []
        self.orphans = Orphans(self, self.unchecked.append)
        self.run(US, parent=2, after=-50, environment=SHELL, command=["python", "-m", "pytest"])

    def run(self, pid, parent=None, after=1, environment=IN_TEST, command=("worker",), folder="/project"):
        parent = parent or (CHILD - 1 if self.keeps_dead_parents else 1)
        info = ProcessInfo(parent, time.time() + after, False)
        self.processes[pid] = SimpleNamespace(info=info, environment=environment, command=command, folder=folder)

    def launch(self, handle=None, is_wide=False, pid=CHILD):
        launch = Launch(handle, IN_TEST)
        launch.is_wide, launch.pid, launch.started = is_wide, pid, self.started(pid) or launch.started
        self.orphans.add(launch)
        return launch

    def __getattr__(self, question):
        return lambda pid: getattr(self.processes.get(pid), question, None)

    def pids(self):
        return list(self.processes)

    def started(self, pid):
        return self.info(pid) and self.info(pid).started

    def born_since(self, moment):
        return {pid: each.info for pid, each in self.processes.items() if each.info.started >= moment}


@pytest.fixture(params=[True, False], ids=["Windows", "macOS"])
def machine(request):
    return Machine(request.param)


def unstarted_popen():
    return subprocess.Popen.__new__(subprocess.Popen)


def test_an_orphan_comes_with_its_descendants(machine):
    launch = machine.launch()
    machine.run(ORPHAN)
    machine.run(OTHER, parent=ORPHAN, after=2, environment={})
    assert machine.orphans.scan() == {launch: [ORPHAN, OTHER]}


@pytest.mark.parametrize(
    "stranger",
    [
        {"after": -1},
        {"environment": SHELL},
        {"environment": {**IN_TEST, "PYTEST_CURRENT_TEST": "test_a.py::test_b (call)"}},
        {"environment": {**IN_TEST, "PYTEST_XDIST_WORKER": "gw1"}},
        {"parent": OTHER},
    ],
    ids=["older", "from no test", "from another test", "from another worker", "with a living parent"],
)
def test_a_stranger_is_not_taken_for_our_orphan(machine, stranger):
    launch = machine.launch()
    machine.run(OTHER, after=-10, environment=SHELL)
    machine.run(ORPHAN, **stranger)
    assert launch not in machine.orphans.scan()


@pytest.mark.parametrize(
    ("other_run", "orphan", "is_ours", "is_unchecked"),
    [("/copy", "/project", True, False), ("/copy", "/copy", False, False), ("/project", "/project", False, True)],
)
def test_another_run_of_the_same_test(machine, other_run, orphan, is_ours, is_unchecked):
    launch = machine.launch()
    machine.run(OTHER, parent=3, after=-10, environment=SHELL, command=["/venv/bin/pytest"], folder=other_run)
    machine.run(ORPHAN, folder=orphan)
    assert (launch in machine.orphans.scan(), bool(machine.unchecked)) == (is_ours, is_unchecked)


def test_a_parents_id_counts_only_while_it_cannot_have_been_reused():
    machine, popen = Machine(keeps_dead_parents=True), unstarted_popen()
    kept, collected = machine.launch(popen), machine.launch(unstarted_popen())
    machine.run(ORPHAN, parent=CHILD, after=1000, environment={})
    assert machine.orphans.scan() == {kept: [ORPHAN]}
    del kept
    machine.run(OTHER, parent=CHILD, after=1000, environment={})
    assert collected not in machine.orphans.scan()


def test_in_doubt_an_orphan_goes_to_the_wider_owner(machine):
    handles = unstarted_popen(), unstarted_popen()
    launches = machine.launch(handles[0], is_wide=True), machine.launch(handles[1])
    machine.run(ORPHAN)
    assert machine.orphans.scan() == {launches[0]: [ORPHAN]}


def test_within_one_tick_of_the_clock_ids_tell_which_launch_came_before_the_orphan():
    machine = Machine(keeps_dead_parents=False)
    before, after = machine.launch(pid=ORPHAN - 1), machine.launch(pid=ORPHAN + 1)
    machine.run(ORPHAN)
    before.started = after.started = machine.started(ORPHAN)
    assert machine.orphans.scan() == {before: [ORPHAN]}


def test_on_windows_ids_have_no_order():
    machine = Machine(keeps_dead_parents=True)
    launch = machine.launch(pid=ORPHAN + 1)
    machine.run(ORPHAN)
    launch.started = machine.started(ORPHAN)
    assert machine.orphans.scan() == {launch: [ORPHAN]}
