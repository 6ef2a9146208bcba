"""Bugs found in equal time by `explore_schedules`, a stress loop and frontrun, on the project's examples.

python benchmarks/search.py [--seconds 5]

Each tool gets a new process and the same time for each bug, and again for its fix. The stress loop and we run the
example's own check. frontrun needs its own form, so it gets the same calls as workers and an invariant.
"""

import argparse
import json
import re
from pathlib import Path
from typing import NamedTuple

from common import GUARDED, entry_point, run_pytest, suite

EXAMPLES = Path(__file__).parent.parent / "examples" / "schedules"
PRELUDE = f"""
import os, sys, threading, time
sys.path.insert(0, {str(EXAMPLES)!r})
import pytest, shop, test_shop, test_topology, topology, topology_async

def timed(seconds, search):
    "A search that is stuck when its time is up has met a deadlock."
    def say(found):
        print(f"> {{found}} {{time.perf_counter() - began}}", flush=True)
        os._exit(0)
    began = time.perf_counter()
    watchdog = threading.Timer(seconds * 2 + 5, say, [True])
    watchdog.start()
    try:
        say(search())
    except Exception:  # the check failed, or one of frontrun's workers raised
        say(True)
"""
STRESS = """
def test_it():
    def search():
        sys.setswitchinterval(1e-6)
        end = time.perf_counter() + {seconds}
        while time.perf_counter() < end:
            {bug.check}({subject})
        return False
    timed({seconds}, search)
"""
FRONTRUN = """
import asyncio, inspect, frontrun

async def set_a(manager):
    await manager.set_option("node", "a", 1)

async def set_b(manager):
    await manager.set_option("node", "b", 1)

def set_up():
    subject = {subject}
    if isinstance(subject, type):
        subject.table = None
    return subject

def test_it():
    def search():
        result = frontrun.explore(setup=set_up, {bug.form}, total_timeout={seconds}, reproduce_on_failure=0)
        return not (asyncio.run(result) if inspect.iscoroutine(result) else result).property_holds
    timed({seconds}, search)
"""
OURS = """
@pytest.mark.explore_schedules(count=10**6, time_limit={seconds}, severity="warn", reorder_tasks={bug.only_yields})
def test_it():
    {bug.check}({subject})
"""


class Bug(NamedTuple):
    check: str
    broken: str
    fixed: str
    form: str
    """frontrun's arguments."""
    only_yields: bool = False


BUGS = {
    "lost update, threads": Bug(
        "test_topology.check_threads",
        "topology.Manager()",
        "topology.FixedManager()",
        "workers=[lambda m: m.set_option('node', 'a', 1), lambda m: m.set_option('node', 'b', 1)], "
        "invariant=lambda m: len(m._options['node']) == 2",
    ),
    "lost update, asyncio": Bug(
        "test_topology.check_asyncio",
        "topology_async.Manager()",
        "topology_async.FixedManager()",
        "workers=[set_a, set_b], invariant=lambda m: len(m.options['node']) == 2",
        only_yields=True,
    ),
    "timer between check and read": Bug(
        "test_shop.check_expiry",
        "shop.Sessions()",
        "shop.FixedSessions()",
        "workers=[lambda s: s.token_of('ann'), lambda s: s.expire()], invariant=lambda s: True",
    ),
    "cancelled before the try": Bug(
        "test_shop.check_deadline",
        "shop.Pool()",
        "shop.FixedPool()",
        "workers=[test_shop.query_with_deadline], invariant=lambda p: len(p.idle) == 1, clock='explored'",
    ),
    "first use": Bug(
        "test_shop.check_first_use",
        "shop.Prices",
        "shop.FixedPrices",
        "workers=[lambda p: p.of('tea')] * 2, invariant=lambda p: True",
    ),
    "locks in opposite orders": Bug(
        "test_shop.check_locks",
        "shop.Till()",
        "shop.FixedTill()",
        "workers=[lambda t: t.sell(), lambda t: t.refund()], invariant=lambda t: True",
    ),
}


def ours(source):
    with suite(source) as folder:
        output = run_pytest(folder, [*GUARDED, "--threadguard-json=report.json", "--durations=0", "-vv"]).stdout
        found = bool(json.loads((folder / "report.json").read_text())["findings"])
    return found, sum(map(float, re.findall(r"([\d.]+)s (?:call|teardown)", output)))


def other(source, *args):
    with suite(source) as folder:
        found, seconds = re.search(r"> (\w+) (\S+)", run_pytest(folder, ["-s", *args]).stdout).groups()
    return found == "True", float(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    seconds = parser.parse_args().seconds
    tools = {
        "explore_schedules": (OURS, ours),
        "stress loop": (STRESS, other),
        "frontrun": (FRONTRUN, lambda source: other(source, "-p", entry_point("frontrun"), "--frontrun-patch-locks")),
    }
    for tool, (template, run) in tools.items():
        found = alarms = 0
        for name, bug in BUGS.items():
            (hit, took), (alarm, _) = (
                run(PRELUDE + template.format(bug=bug, subject=subject, seconds=seconds))
                for subject in (bug.broken, bug.fixed)
            )
            found, alarms = found + hit, alarms + alarm
            print(
                f"{tool}, {name}: {'found' if hit else 'missed'} after {took:.2f} s", "FALSE ALARM" * alarm, flush=True
            )
        print(f"{tool}: {found} of {len(BUGS)} found in {seconds:g} s each, {alarms} false alarms\n")


if __name__ == "__main__":
    main()
