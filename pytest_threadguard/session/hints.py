"""Tell a failing test which earlier leaks may have caused its failure.

Once something has leaked, each test begins with a look at the leaks. A second look, if it fails, tells those that ended
or ran meanwhile from those that stayed idle.
"""

import itertools
from collections.abc import Container

import pytest

from ..introspection.stacks import Stacks
from ..judging.inventory import Inventory
from ..judging.leak_checker import LeakChecker
from ..model.severity import Severity
from ..ownership.records import Record, State
from ..recorder.owners import Lifetime
from ..reports.text import counted, printable
from ..runtime.real import Real
from .commands import as_argument, command_line

_TITLE = "threadguard: earlier leaks were still running"
_CAUSES_SHOWN = 5
_LOOKS_A_TURN = 12
"""Older leaks take turns, so that a run with thousands of them does not slow each test."""
_SECONDS_BETWEEN_TURNS = 0.005


class Hints:
    def __init__(self, inventory: Inventory, checker: LeakChecker, stacks: Stacks) -> None:
        self._inventory = inventory
        self._checker = checker
        self._stacks = stacks
        self._new: dict[Lifetime, None] = {}
        self._progress: dict[Record, object] = {}
        """At the latest look at each, the oldest look first."""
        self._seen_at_start: Container[Record] = ()
        self._next_turn = 0.0

    def add(self, leak: Record) -> None:
        self._new[leak.creation.owner.lifetime] = None

    def test_begins(self) -> None:
        records: list[Record] = []
        if len(self._progress) <= _LOOKS_A_TURN or Real.monotonic() >= self._next_turn:
            records += itertools.islice(self._progress, _LOOKS_A_TURN)
            self._next_turn = Real.monotonic() + _SECONDS_BETWEEN_TURNS
        records += [record for lifetime in self._new for record in lifetime.resources.copy()]
        self._new.clear()
        for record in records:
            self._progress.pop(record, None)
        self._seen_at_start = seen = self._look([each for each in records if self._is_leak(each)])
        self._progress.update(seen)

    def _is_leak(self, record: Record) -> bool:
        rating = record.creation.rating
        return rating.severity is not Severity.OFF if rating else self._checker.is_in_grace(record.creation.owner)

    def _look(self, records: list[Record]) -> dict[Record, object]:
        """The progress of those that can still act."""
        if not records:
            return {}
        from ..detectors.activity import progress_of

        self._inventory.new_look()
        with self._stacks.one_look_at_threads():
            alive = (each for each in records if self._inventory.state_of(each) is not State.GONE)
            return {each: progress_of(each, self._stacks) for each in alive if each.can_interfere()}

    def for_failure(self, item: pytest.Item, report: pytest.TestReport) -> tuple[str, str] | None:
        """The title and text of a section for the report, if there is something to say."""
        before = self._progress
        unwatched = [
            each
            for each in self._inventory.records()
            if each not in before and self._is_earlier(each, item, report) and self._is_leak(each)
        ]
        now = self._look([*before, *unwatched])
        changed = [each for each in before if each not in now or now[each] != before[each]]
        changed.sort(key=lambda each: (each not in self._seen_at_start, each in now, -each.creation.serial))
        active = {each: self._what_it_did(each, each in now) for each in changed}
        started_by_a_leak = (each for each in unwatched if each in now and each.creation.during == item.nodeid)
        active |= dict.fromkeys(started_by_a_leak, "ran during this test")
        idle = [each for each in now if each not in active]

        causes: dict[object, list[Record]] = {}
        for record in active:
            causes.setdefault(self._cause(record), []).append(record)
        lines = [self._line(active[group[0]], group) for group in causes.values()]
        if len(lines) > _CAUSES_SHOWN:
            lines[_CAUSES_SHOWN:] = [f"... and {counted(len(lines) - _CAUSES_SHOWN, 'more cause')}"]
        if idle:
            lines.append(self._line("idle", idle))
        # An idle leak can hold a lock or a port, but among several we cannot choose.
        if suspects := [*active] or (idle if len(set(map(self._cause, idle))) == 1 else []):
            creation = suspects[0].creation
            lines += running_together(creation.owner.lifetime.test or creation.during, item)
        return (_TITLE, "\n".join(map(printable, lines))) if lines else None

    def _what_it_did(self, record: Record, is_alive: bool) -> str:
        when = "during this test" if record in self._seen_at_start else "during this test or shortly before"
        return f"{'ran' if is_alive else 'ended'} {when}"

    def _is_earlier(self, record: Record, item: pytest.Item, report: pytest.TestReport) -> bool:
        lifetime = record.creation.owner.lifetime
        is_this_tests = report.when == "teardown" and item.nodeid in (lifetime.test, record.creation.during)
        return lifetime.ended_at is not None and not is_this_tests

    def _cause(self, record: Record) -> object:
        return record.kind, record.target, self._stacks.origin(record.creation.stack)

    def _line(self, label: str, records: list[Record]) -> str:
        first = records[0]
        origin = self._stacks.origin(first.creation.stack)
        started = f", started at {origin.file}:{origin.line}" if origin else ""
        more = f", and {len(records) - 1} more" if len(records) > 1 else ""
        return f"{label}: {first.kind} '{first.name}' left by {first.creation.owner}{started}{more}"


def running_together(culprit: str | None, victim: pytest.Item) -> list[str]:
    """Return a line with the command that runs the two in order, if they are two."""
    config = victim.config
    if culprit is None or culprit == victim.nodeid:
        return []
    tests = [as_argument(config, each) for each in (culprit, victim.nodeid)]
    if config.getoption("loadgroup", False):  # pytest-xdist then appends "@group"
        tests = [each.rpartition("@")[0] if each.rfind("@") > each.rfind("]") else each for each in tests]
    in_order = ["-p", "no:randomly"] if config.pluginmanager.has_plugin("randomly") else []
    in_order += ["-n0"] if hasattr(config, "workerinput") else []
    return [f"to run the two together: {command_line(['pytest', *in_order, *tests])}"]
