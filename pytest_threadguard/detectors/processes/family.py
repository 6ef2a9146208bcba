"""Which running processes descend from which launch."""

import functools
import re
from collections.abc import Callable
from typing import Any

from ...judging.inventory import Inventory
from ...recorder.processes import Launch, ProcessWatcher
from ...runtime.known_code import HELPER_COMMANDS
from ...runtime.process_table import PsutilTable
from ...runtime.real import Real
from .orphans import Orphans

_HELPER_COMMAND = "|".join(HELPER_COMMANDS)


class Family:
    def __init__(self, watcher: ProcessWatcher, inventory: Inventory, cannot_check: Callable[[str], None]) -> None:
        self.table, self.is_active_here = watcher.table, watcher.is_active_here
        self._watcher = watcher
        self._inventory = inventory
        self._cannot_check = cannot_check
        self._scan: tuple[int, dict[Any, list[int]]] = (-1, {})
        self._newest_tag_at_scan = 0
        self._children: tuple[int, dict[int, list[int]]] = (-1, {})

    @functools.cached_property
    def _orphans(self) -> Orphans:
        return Orphans(self.table, self._cannot_check)

    def follow(self, launch: Launch) -> None:
        self._orphans.add(launch)
        self._scan = (-1, {})

    def carrying(self, tag: int | Launch | None) -> list[int]:
        """Return the running processes that descend from a launch. One scan serves a whole look."""
        is_old = self._scan[0] != self._inventory.look
        if tag is None:
            return []
        if isinstance(tag, Launch):
            if is_old:
                self._scan = (self._inventory.look, self._orphans.scan())
        elif self._watcher.tags is not None and (is_old or tag > self._newest_tag_at_scan):
            self._newest_tag_at_scan = self._watcher.tags.next()
            self._scan = (self._inventory.look, self._watcher.tags.scan())
        running = (pid for pid in self._scan[1].get(tag, ()) if (info := self.table.info(pid)) and not info.is_zombie)
        return [pid for pid in running if pid != Real.getpid() and not is_helper(self.table, pid)]

    def descendants(self, pid: int) -> list[int]:
        """One scan serves a whole look."""
        if self._children[0] != self._inventory.look:
            self._children = (self._inventory.look, children_by_parent(self.table))
        return descendants_of(pid, self._children[1])


def children_by_parent(table: PsutilTable) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for child, parent in table.parents().items():
        children.setdefault(parent, []).append(child)
    return children


def descendants_of(pid: int, children: dict[int, list[int]]) -> list[int]:
    found, unseen = [pid], children.copy()
    for ancestor in found:
        found += unseen.pop(ancestor, ())
    return [each for each in found if each != pid]


def is_helper(table: PsutilTable, pid: int) -> bool:
    """Tell whether it is a library's helper, which lives on by design. What it starts is not excused with it."""
    match = re.search(_HELPER_COMMAND, " ".join(table.command(pid)))
    if match is None or "forkserver" not in match[0]:
        return match is not None
    info = table.info(pid)  # The server's children share its command line.
    return info is not None and info.parent == Real.getpid()
