"""Time and memory added at scale, each against plain pytest.

python benchmarks/scale.py [NAME...]
"""

import re
import sys
import time

from common import GUARDED, PLAIN, run_pytest, suite, trivial_tests

STARTS = """
import asyncio, threading, time, pytest

class Client:
    def __init__(self):
        self.items = [1, 2, 3]

@pytest.fixture(scope="session", autouse=True)
def client():
    return Client()

def deep(frames, function):
    return deep(frames - 1, function) if frames else function()

def start_threads():
    # What the call costs the caller in CPU time, which leaves out the wait for the new thread.
    threads = [threading.Thread(target=int) for _ in range(BATCH)]
    began = time.thread_time()
    for thread in threads:
        thread.start()
    took = time.thread_time() - began
    for thread in threads:
        thread.join()
    return took / BATCH

@pytest.mark.parametrize("number", range(TESTS))
def test_threads(number):
    print(f"thread={min(deep(50, start_threads) for _ in range(ROUNDS // TESTS)) * 1e6}")

async def nothing():
    pass

async def create_tasks():
    def create():
        began = time.thread_time()
        tasks = [asyncio.create_task(nothing()) for _ in range(BATCH)]
        return (time.thread_time() - began) / BATCH, tasks
    took, tasks = deep(50, create)
    await asyncio.wait(tasks)
    return took

@pytest.mark.parametrize("number", range(TESTS))
def test_tasks(number):
    print(f"task={min(asyncio.run(create_tasks()) for _ in range(ROUNDS // TESTS)) * 1e6}")
"""
LEAKING = """
import threading, pytest

@pytest.mark.parametrize("number", range({tests}))
def test_leaks(number):
    for _ in range({threads}):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
"""
PEAK_MEMORY = """
import resource, pytest

@pytest.mark.parametrize("number", range(50_000))
def test_clean(number):
    pass

def test_last():
    print(f"peak={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}")
"""
CHURN = """
import asyncio, gc, threading, tracemalloc

async def run_tasks(batches):
    for _ in range(batches):
        await asyncio.gather(*(asyncio.sleep(0) for _ in range(1000)))

def churn(batches, threads):
    asyncio.run(run_tasks(batches))
    for _ in range(threads):
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()

def test_churn():
    churn(1, 1)
    tracemalloc.start()
    churn(100, 5000)
    gc.collect()
    print(f"kept={tracemalloc.get_traced_memory()[0] / 1024}")
"""
CPU_TIME = """
import time
def test_begin():
    global began
    began = time.process_time()
{tests}
def test_end():
    print(f"cpu={{time.process_time() - began}}")
"""


def printed(source, name, rounds=1):
    """The least value that the suite prints as name=..., without the plugin and with it."""
    with suite(source) as folder:
        runs = [[run_pytest(folder, [*args, "-s"]).stdout for args in (PLAIN, GUARDED)] for _ in range(rounds)]
    return [min(map(float, re.findall(rf"{name}=(\d+\.?\d*)", " ".join(texts)))) for texts in zip(*runs, strict=True)]


def starts():
    for name in ("thread", "task"):
        for title, tests in (("thousands in one test", 1), ("20 in each test", 100)):
            plain, guarded = printed(f"TESTS, ROUNDS, BATCH = {tests}, 100, 20{STARTS}", name, rounds=3)
            print(f"starting a {name}, 50 frames deep, {title}: {guarded - plain:+.1f} microseconds on {plain:.1f}")


def leaking_tests():
    def wall_time(args):
        began = time.monotonic()
        run_pytest(folder, args)
        return time.monotonic() - began

    baseline = [*GUARDED, "--threadguard=error", "--threadguard-baseline=known.json"]
    with suite(LEAKING.format(tests=200, threads=1)) as folder:
        run_pytest(folder, [*baseline, "--threadguard-write-baseline", "--threadguard-grace=0"])
        plain = wall_time(PLAIN)
        for name, args in (("at warn", GUARDED), ("baselined", baseline)):
            print(f"200 leaking tests {name}: {wall_time(args) - plain:+.2f} s")


def peak_memory():
    plain, guarded = printed(PEAK_MEMORY, "peak")
    print(f"50,000 clean tests, peak memory: {guarded - plain:+.1f} MB on {plain:.0f}")


def churn():
    plain, guarded = printed(CHURN, "kept")
    print(f"100,000 tasks and 5,000 threads, kept once they end: {guarded - plain:+.0f} KB")


def after_leaks():
    source = LEAKING.format(tests=1, threads=1000) + CPU_TIME.format(tests=trivial_tests(2000))
    plain, guarded = printed(source, "cpu", rounds=5)
    print(f"2,000 clean tests after 1,000 leaked threads, CPU time: {guarded / plain:.2f} of plain pytest's")


def report_size():
    for leaks in (100, 1000):
        with suite(LEAKING.format(tests=leaks, threads=1)) as folder:
            entries = run_pytest(folder, [*GUARDED, "--threadguard-json=report.json"]).stdout.count("warn: thread")
            size = (folder / "report.json").stat().st_size
        print(f"{leaks} leaks of one cause: {entries} entry, {size / leaks:.0f} bytes of JSON a finding")


BENCHMARKS = {each.__name__: each for each in (starts, leaking_tests, peak_memory, churn, after_leaks, report_size)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
