"""/proc and psutil give the same answers about a child."""

import os
import signal
import subprocess
import sys
import time

import pytest

from pytest_threadguard.runtime import kernel_waits, thread_clocks
from pytest_threadguard.runtime.process_table import LinuxTable, PsutilTable, open_tags

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compares with /proc")


def until(condition):
    while not condition():
        time.sleep(0.001)


@pytest.fixture
def child():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        yield child
        child.kill()


@pytest.mark.parametrize("make", [LinuxTable, PsutilTable])
def test_a_child_runs_stops_and_ends(make, child):
    table = make()
    assert child.pid in table.children()
    assert (table.is_stopped(child.pid), table.handles_sigterm(child.pid)) == (False, False)
    assert 0 <= table.age(child.pid) < 600
    child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)
    assert table.is_stopped(child.pid)
    child.kill()
    until(lambda: table.info(child.pid).is_zombie)
    assert table.info(child.pid).parent == os.getpid()


def test_a_process_that_has_gone_has_no_threads_clock_or_tag(child):
    tags = open_tags(LinuxTable())
    until(lambda: kernel_waits.is_at_work(child.pid, child.pid))  # It reads, which is no wait for a lock.
    child.kill()
    child.wait()
    tags.put(tags.next(), child.pid)
    assert (kernel_waits.threads_of(child.pid), thread_clocks.cpu_of_process(child.pid)) == ([], None)
    assert not tags.is_on(child.pid)


def test_a_hard_limit_on_locks_leaves_children_untagged():
    source = """
import resource
from pytest_threadguard.runtime.process_table import LinuxTable, open_tags
tags = open_tags(LinuxTable())
resource.prlimit(0, 10, (5, 5))
tags.put(tags.next())
assert not tags.is_on(0) and open_tags(LinuxTable()) is None
"""
    subprocess.run([sys.executable, "-c", source], check=True)
