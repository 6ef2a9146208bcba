"""Instructions for 3,000 trivial tests against plain pytest, counted by valgrind's cachegrind.

python benchmarks/instructions.py [--quick] [--no-peers]
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor

from common import GUARDED, PLAIN, entry_point, run_pytest, suite, trivial_tests

TESTS = 3000
CACHEGRIND = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
FIVE_FIXTURES = "import pytest\n" + "".join(f"@pytest.fixture\ndef {name}():\n    yield\n" for name in "abcde")
WORKLOADS = {
    "trivial tests": trivial_tests,
    "five fixtures a test": lambda count: FIVE_FIXTURES + trivial_tests(count, "a, b, c, d, e"),
}


def peers():
    return {
        "pytest-threadleak": ["-p", entry_point("pytest-threadleak"), "--threadleak"],
        "pyleak, no test marked": ["-p", entry_point("pyleak")],
        "pytest-hygiene": ["-p", entry_point("pytest-hygiene"), "--hygiene"],
    }


def instructions(source, args):
    with suite(source) as folder:
        run_pytest(folder, args)  # so that the counted run finds its bytecode cached
        counted = re.search(r"I\s+refs:\s+([\d,]+)", run_pytest(folder, args, CACHEGRIND).stderr)
    return int(counted[1].replace(",", ""))


def measure(workload, args, quick):
    if not quick:
        return instructions(workload(TESTS), args)
    few, more = instructions(workload(100), args), instructions(workload(400), args)
    return few + (more - few) / 300 * (TESTS - 100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="count 100 and 400 tests, and extend the line")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    plugins = {"plain pytest": PLAIN, "pytest-threadguard": GUARDED, **({} if options.no_peers else peers())}
    with ThreadPoolExecutor(2) as pool:
        for title, workload in WORKLOADS.items():
            counts = [pool.submit(measure, workload, args, options.quick) for args in plugins.values()]
            print(title)
            for name, count in zip(plugins, counts, strict=True):
                print(
                    f"  {name:24} {count.result() / 1e9:7.3f} G  {count.result() / counts[0].result():.3f}", flush=True
                )


if __name__ == "__main__":
    main()
