"""The core's objects without pytest, on a clock that moves only when they sleep or the test says so."""

import math
import sys
from pathlib import Path

from pytest_threadguard.introspection.stacks import Stacks
from pytest_threadguard.judging.finding_queue import FindingQueue
from pytest_threadguard.judging.grace import Clock
from pytest_threadguard.judging.holders import Holders
from pytest_threadguard.judging.inventory import Inventory
from pytest_threadguard.judging.leak_checker import LeakChecker
from pytest_threadguard.judging.parts import Parts
from pytest_threadguard.judging.rating import Rater
from pytest_threadguard.model.kinds import KINDS
from pytest_threadguard.model.policy import Policy
from pytest_threadguard.model.rules import Rule
from pytest_threadguard.model.severity import Severity
from pytest_threadguard.ownership.ownership import Ownership
from pytest_threadguard.ownership.records import Description, Record, State
from pytest_threadguard.recorder.owners import Lifetime, Owner
from pytest_threadguard.recorder.recorder import Recorder


class FakeRecord(Record):
    kind, target = "thread", "app.work"

    def __init__(
        self, run, creation, name, lasts=math.inf, state=State.RUNNING, whole=None, harmless=False, holds_exit=False
    ):
        super().__init__(creation)
        self.name = name
        self._run, self._ends_at, self._state = run, run.time + lasts, state
        self._whole, self._harmless, self._holds_exit = whole, harmless, holds_exit

    def state(self):
        return self._state if self._run.time < self._ends_at else State.GONE

    def describe(self, parts):
        return Description(fix=f"stop it and {len(parts)} more")

    def part_of(self, alive):
        return self._whole and alive.get(self._whole.creation.serial)

    def is_harmless(self):
        return self._harmless

    def blocks_exit(self):
        return self._holds_exit and self.state() is not State.GONE


class FakeRun:
    def __init__(self, level=Severity.ERROR, rules=(), known=None, **policy):
        self.time = 0.0
        self.policy = Policy(level=level, **policy)
        self.recorder = Recorder(self.policy, str(Path(__file__).parent), lambda: self.time)
        self.stacks = Stacks(self.recorder.code)
        self.rater = Rater(self.stacks, [Rule.parse(rule, KINDS) for rule in rules], known)
        self.ownership = Ownership(self.recorder)
        self.queue = FindingQueue(self.ownership, self.rater, self.stacks)
        self.inventory = Inventory(self.ownership, self.queue)
        self.parts = Parts(self.ownership, self.queue, self.inventory, self.rater, self.stacks)
        self.checker = LeakChecker(self.parts, Holders(self.parts), Clock(lambda: self.time, self.advance))

    def advance(self, seconds):
        self.time += seconds

    def begin(self, name="test_a", **policy):
        self.recorder.begin_test(name, self.policy._replace(**policy), None)
        return self.ownership.test

    def end_test(self):
        self.recorder.end_test()
        self.checker.judge()

    def wide_fixture(self, name="client", returns=None):
        owner = Owner("fixture", name, Lifetime(self.policy), scope="module")
        self.recorder.fixture_values.offer(owner, [returns], self.recorder.next_serial())
        return owner

    def start(self, name="worker", **traits):
        """A resource that the calling line creates."""
        creation = self.ownership.creation(sys._getframe(1))
        record = FakeRecord(self, creation, name, **traits)
        self.inventory.add(record)
        return record

    def found(self):
        """(severity, resource, owner) of each finding since the last call."""
        return [(each.severity, each.name, each.owner.name) for each in self.queue.drain()[0]]
