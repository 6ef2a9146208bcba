"""What a timeout costs when it never fires, and how long a hang among many threads and tasks takes to explain.

python benchmarks/hangs.py [--no-instructions]
"""

import argparse
import re
import subprocess
import sys

from common import GUARDED, suite
from instructions import TESTS, WORKLOADS, instructions

CROWD = """
import asyncio, threading, time
from pytest_threadguard.checks.hang.explainer import Explainer

explain = Explainer.of_thread

def timed(*args):
    wall, cpu = time.perf_counter(), time.thread_time()
    hang = explain(*args)
    print(f"explained in {time.perf_counter() - wall:.2f} s, of which {time.thread_time() - cpu:.2f} s of CPU")
    return hang

Explainer.of_thread = timed

class Connection:
    def __init__(self):
        self.closed, self.reply, self.lock = threading.Event(), asyncio.Event(), threading.Lock()

    def serve(self):
        with self.lock:
            self.closed.wait()

    async def receive(self):
        await self.reply.wait()

    def send(self):
        with self.lock:
            pass

def test_crowd():
    connections = [Connection() for _ in range(10_000)]
    for each in connections[:1000]:
        threading.Thread(target=each.serve, daemon=True).start()

    async def main():
        tasks = [asyncio.create_task(each.receive()) for each in connections]
        try:
            await asyncio.gather(asyncio.to_thread(connections[0].send), *tasks)
        finally:
            for each in connections:
                each.closed.set()

    asyncio.run(main())
"""


def explaining():
    options = [*GUARDED, "--threadguard-timeout=8", "-q", "-s", "--tb=no", "-p", "no:cacheprovider"]
    with suite(CROWD) as folder:
        output = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True, text=True)
    finding = re.search(r"^error: .*stuck.*\n(  .*\n)+", output.stdout, re.MULTILINE)[0]
    print("1,000 threads and 10,000 tasks:", re.search("explained in .*", output.stdout)[0])
    print(f"{finding}({len(finding.splitlines())} lines)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-instructions", action="store_true", help="leave out the part that needs valgrind")
    options = parser.parse_args()
    explaining()
    if not options.no_instructions:
        runs = ([], ["--threadguard-timeout=600"])
        without, limited = (instructions(WORKLOADS["trivial"], [*GUARDED, *more]) for more in runs)
        print(f"{TESTS} trivial tests: {without / 1e9:.3f} G instructions, {limited / without - 1:+.2%} with a timeout")


if __name__ == "__main__":
    main()
