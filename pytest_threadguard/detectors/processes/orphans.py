"""Trace orphans to their launch where a process cannot be given a mark, from what it has inherited anyway.

An orphan is a process whose parent has ended. It descends from a launch that began before it, if either is true:
1. Windows still gives that launch's id as its parent, and the id could not have been reused when it was born.
2. It has the launch's values of pytest's own environment variables, which name the test and the phase. Another run of
   the same test would give it those too, so it must also be more like this process than like any other pytest.
"""

import math
import re
import weakref
from collections.abc import Callable, Iterator

from ...recorder.processes import CURRENT_TEST, Launch, variables_of
from ...runtime.process_table import ProcessInfo, PsutilTable
from ...runtime.real import Real

_RUNS_PYTEST = r"(?i)(^|[/\\]|-m)py\.?test(\.exe|-script\.py|[/\\]__main__\.py)?$"
_FIRST_PROCESS = 1
_Identity = tuple[int, float]


class Orphans:
    def __init__(self, table: PsutilTable, cannot_check: Callable[[str], None]) -> None:
        self._table = table
        self._cannot_check = cannot_check
        self._launches: list[weakref.ref[Launch]] = []
        self._judged: set[_Identity] = set()

    def add(self, launch: Launch) -> None:
        self._launches.append(weakref.ref(launch))

    def scan(self) -> dict[object, list[int]]:
        """Return, for each launch, its orphans and what descends from them."""
        known = self._launches.copy()
        launches = [launch for ref in known if (launch := ref()) is not None]
        self._launches[: len(known)] = map(weakref.ref, launches)
        young = self._table.born_since(min((launch.started for launch in launches), default=math.inf))
        children: dict[int, list[int]] = {}
        roots = set()
        for pid, info in young.items():
            if self._is_orphan(info):
                roots.add((pid, info.started))
            else:
                children.setdefault(info.parent, []).append(pid)
        for pid, started in roots - self._judged:
            if (launch := self._launch_of(pid, young[pid], launches)) is not None:
                launch.orphans.add((pid, started))
        self._judged = roots
        found: dict[object, list[int]] = {}
        for launch in launches:
            if family := sorted(pid for pid, _ in launch.orphans & roots):
                for ancestor in family:
                    family += children.pop(ancestor, ())
                found[launch] = family
        return found

    def _is_orphan(self, info: ProcessInfo) -> bool:
        if self._table.keeps_dead_parents:
            return (self._table.started(info.parent) or math.inf) > info.started or not self._table.info(info.parent)
        # It is handed to the first process, or to a subreaper.
        return info.parent == _FIRST_PROCESS != Real.getpid() or info.parent in self._ancestors()

    def _launch_of(self, pid: int, info: ProcessInfo, launches: list[Launch]) -> Launch | None:
        earlier = [each for each in launches if each.started <= info.started and each.pid != pid]
        if self._table.keeps_dead_parents:
            for launch in earlier:
                if launch.pid == info.parent and launch.reserves_pid and info.started <= launch.released:
                    return launch
        else:
            # Start times may be counted in ticks. Outside Windows ids ascend, so they give the order within one.
            earlier = [each for each in earlier if (each.started, each.pid) < (info.started, pid)]
        variables = variables_of(self._table.environment(pid))
        alike = [each for each in earlier if each.variables == variables and CURRENT_TEST in variables]
        if not alike or not self._is_from_this_run(pid):
            return None
        # Of one phase's launches, one that may have been running. In doubt, the one whose owner lives longer.
        held = [each for each in alike if info.started <= each.released]
        return max(reversed(held), key=lambda each: each.is_wide) if held else alike[-1]

    def _is_from_this_run(self, pid: int) -> bool:
        traits = self._traits(pid)
        own = len(traits & self._traits(Real.getpid()))
        closest = max((len(traits & self._traits(other)) for other in self._other_runs(pid)), default=-1)
        if closest == own:
            self._cannot_check("an orphaned process may be this run's, or that of another pytest that looks the same")
        return closest < own

    def _other_runs(self, orphan: int) -> Iterator[int]:
        ours = {orphan, Real.getpid(), *self._ancestors()}
        for pid in self._table.pids():
            is_pytest = any(re.search(_RUNS_PYTEST, word) for word in self._table.command(pid))
            if is_pytest and pid not in ours and {orphan, Real.getpid()}.isdisjoint(self._ancestors(pid)):
                yield pid

    def _traits(self, pid: int) -> set[tuple[str, str]]:
        return {each for each in self._table.environment(pid).items() if each[0] != CURRENT_TEST} | {
            ("", self._table.folder(pid))
        }

    def _ancestors(self, pid: int | None = None) -> list[int]:
        found: list[int] = []
        info = self._table.info(pid or Real.getpid())
        while info is not None and info.parent not in found:
            found.append(info.parent)
            info = self._table.info(info.parent)
        return found
