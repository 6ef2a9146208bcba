"""Instructions for a clean run against plain pytest, counted by valgrind's cachegrind.

python benchmarks/instructions.py [--no-peers] [WORKLOAD...]
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import GUARDED, PLAIN, entry_point, run_pytest, suite, trivial_tests

TESTS = 3000
CACHEGRIND = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
FIVE_FIXTURES = "import pytest\n" + "".join(f"@pytest.fixture\ndef {name}():\n    yield\n" for name in "abcde")
WORKLOADS = {
    "web": Path(__file__).with_name("web_suite.py").read_text(),
    "trivial": trivial_tests(TESTS),
    "fixtures": FIVE_FIXTURES + trivial_tests(TESTS, "a, b, c, d, e"),
    "one": trivial_tests(1),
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    with ThreadPoolExecutor(2) as pool:
        for title in options.workloads or WORKLOADS:
            others = {} if options.no_peers else peers()
            plugins = {"plain pytest": PLAIN, "pytest-threadguard": GUARDED, **others}
            counts = [pool.submit(instructions, WORKLOADS[title], args) for args in plugins.values()]
            print(title)
            for name, count in zip(plugins, counts, strict=True):
                ratio = count.result() / counts[0].result()
                print(f"  {name:24} {count.result() / 1e9:7.3f} G  {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
