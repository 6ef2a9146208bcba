"""How much longer a suite takes with `--threadguard-timing`, in wall and CPU time.

python benchmarks/timing.py

The suite is sound. A third of its tests wait for time in the usual ways, and the others have nothing to stall.
"""

import os
import time

from common import GUARDED, run_pytest, suite

SOURCE = """
import asyncio, threading, time
from concurrent.futures import ThreadPoolExecutor
import pytest

pytestmark = pytest.mark.parametrize("copy", range(5))

def test_polls(copy):
    done = []
    worker = threading.Timer(0.05, done.append, [1])
    worker.start()
    for _ in range(500):
        if done:
            break
        time.sleep(0.02)
    worker.join()
    assert done

def test_sleep_stands_for_work(copy):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(time.sleep, 0.1).result(30) is None

def test_expects_a_timeout(copy):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(asyncio.Event().wait(), 0.05))

def test_lower_bound(copy):
    began = time.monotonic()
    time.sleep(0.1)
    assert time.monotonic() - began > 0

@pytest.mark.parametrize("number", range(8))
def test_joins(copy, number):
    worker = threading.Thread(target=int)
    worker.start()
    worker.join(30)
"""


def measure(folder, args):
    before, began = os.times(), time.perf_counter()
    run_pytest(folder, [*GUARDED, *args])
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - began, cpu


if __name__ == "__main__":
    with suite(SOURCE) as folder:
        measure(folder, [])  # This one compiles the suite.
        plain, timed = measure(folder, []), measure(folder, ["--threadguard-timing"])
    for name, without, with_it in zip(("wall", "CPU"), plain, timed, strict=True):
        print(f"{name}: {without:.1f} s without, {with_it:.1f} s with, {with_it / without:.1f} times")
