"""What `watch` and `explore_schedules` cost, and how surely exploring finds and replays the example bugs.

python benchmarks/checks.py [cost] [seeds] [replay] [clean]
"""

import json
import re
import sys
from pathlib import Path

from common import GUARDED, run_pytest, suite

EXAMPLES = Path(__file__).parent.parent / "examples" / "schedules"
PRELUDE = f"import sys\nsys.path.insert(0, {str(EXAMPLES)!r})\nimport pytest, test_topology, topology, topology_async\n"
CHECKS = {
    "threads": "test_topology.check_threads(topology.{}Manager())",
    "asyncio": "test_topology.check_asyncio(topology_async.{}Manager())",
}
ACCESSES = """
import threading, time

class Box:
    def __init__(self):
        self.value, self.table, self.items = 0, {}, [0]

def attribute(box, table, items): box.value = 1
def key(box, table, items): table["key"] = 1
def index(box, table, items): items[0]
def append(box, table, items): items.append(0)
def nothing(box, table, items): pass

def microseconds(access, box, between):
    table, items = box.table, box.items
    began = time.perf_counter()
    for _ in range(500):
        with between:
            access(box, table, items)
    return (time.perf_counter() - began) / 500 * 1e6

def test_cost(threadguard):
    import contextlib
    box, accesses = threadguard.watch(Box()), (nothing, attribute, key, index, append)
    for name, between in (("repeated", contextlib.nullcontext()), ("each under a lock", threading.Lock())):
        # In turns, since the machine's speed drifts.
        rounds = [[microseconds(access, box, between) for access in accesses] for _ in range(100)]
        base, *best = map(min, zip(*rounds))
        for access, took in zip(accesses[1:], best):
            print(f"> watch, {access.__name__}, {name}: {took - base:.1f} us an access")
    print(f"> taking and releasing a lock while watching: {base:.1f} us")
"""
LOCKS = """
import threading, timeit

def test_cost():
    outer, inner = threading.Lock(), threading.Lock()
    def nested():
        with outer, inner:
            pass
    print(f"> {min(timeit.repeat(nested, number=200, repeat=100)) / 200 * 1e6:.1f} us")
"""


def marked(name, check, fixed, **arguments):
    marker = f"@pytest.mark.explore_schedules(reorder_tasks=True, severity='warn', time_limit=600, **{arguments})"
    return f"{marker}\ndef test_{name}():\n    {CHECKS[check].format('Fixed' if fixed else '')}\n"


def findings(folder, *args):
    run_pytest(folder, [*GUARDED, "--threadguard-json=report.json", *args])
    return json.loads((folder / "report.json").read_text())["findings"]


def cost():
    with suite(ACCESSES) as folder:
        print(*re.findall(r"> (.*)", run_pytest(folder, [*GUARDED, "-s"]).stdout), sep="\n")
    with suite(LOCKS) as folder:
        for name, args in (("without", []), ("with", ["--threadguard-enable=lock-order"])):
            took = re.search(r"> (.*)", run_pytest(folder, [*GUARDED, "-s", *args]).stdout)[1]
            print(f"two nested locks, {name} lock-order: {took}")
    with suite(PRELUDE + marked("clean", "threads", True)) as folder:
        seconds = re.search(r"([\d.]+)s teardown", run_pytest(folder, [*GUARDED, "--durations=1"]).stdout)[1]
        print(f"100 clean schedules of the lost update: {seconds} s")


def seeds():
    for check in CHECKS:
        with suite(PRELUDE + "".join(marked(seed, check, False, count=50, seed=seed) for seed in range(20))) as folder:
            found = [int(re.search(r"schedule (\d+)", each["message"])[1]) for each in findings(folder)]
            print(f"{check}: found for {len(found)} of 20 seeds, by schedule {max(found)} at worst")


def replay():
    for check in CHECKS:
        with suite(PRELUDE + marked("broken", check, False)) as folder:
            option = findings(folder)[0]["notes"][-1]["lines"][0].split()[-1]
            print(f"{check}: replayed in {sum(len(findings(folder, option)) for _ in range(20))} of 20 new processes")


def clean():
    for check in CHECKS:
        with suite(PRELUDE + marked("fixed", check, True, count=2000)) as folder:
            print(check, re.search(r"(explored|unchecked|warn): .*", run_pytest(folder, [*GUARDED, "-vv"]).stdout)[0])


if __name__ == "__main__":
    for measure in (cost, seeds, replay, clean):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
