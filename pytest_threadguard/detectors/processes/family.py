"""Which running processes descend from which launch."""

import functools
import re
from collections.abc import Callable
from typing import Any

from ...judging.inventory import Inventory
from ...runtime.known_code import HELPER_COMMANDS
from ...runtime.real import Real
from .orphans import Launch, Orphans
from .table import PsutilTable, Tags, open_tags

_SUPPORT_COMMAND = "|".join(HELPER_COMMANDS)
_CLOCK_TICKS = 0.05


class Family:
    def __init__(self, table: PsutilTable, inventory: Inventory, cannot_check: Callable[[str], None]) -> None:
        self.table = table
        self._inventory = inventory
        self._cannot_check = cannot_check
        self._pid = Real.getpid()
        self._scan: tuple[int, dict[Any, list[int]]] = (-1, {})
        self._newest_tag_at_scan = 0
        self._children: tuple[int, dict[int, list[int]]] = (-1, {})

    @functools.cached_property
    def tags(self) -> Tags | None:
        return open_tags(self.table)

    @functools.cached_property
    def _orphans(self) -> Orphans:
        return Orphans(self.table, self._cannot_check)

    def follow(self, launch: Launch, pid: int | None) -> None:
        self._orphans.add(launch, pid)
        self._scan = (-1, {})

    def is_active_here(self) -> bool:
        """False in a forked child, whose launches keep the tag of the fork."""
        return Real.getpid() == self._pid

    def carrying(self, tag: int | Launch | None) -> list[int]:
        """The running processes that descend from a launch. One scan serves a whole look."""
        is_old = self._scan[0] != self._inventory.look
        if tag is None:
            return []
        if isinstance(tag, Launch):
            if is_old:
                self._scan = (self._inventory.look, self._orphans.scan())
        elif self.tags is not None and (is_old or tag > self._newest_tag_at_scan):
            self._newest_tag_at_scan = self.tags.next()
            self._scan = (self._inventory.look, self.tags.scan())
        running = (pid for pid in self._scan[1].get(tag, ()) if (info := self.table.info(pid)) and not info.is_zombie)
        return [pid for pid in running if pid != self._pid and not self.is_support(pid)]

    def descendants(self, pid: int) -> list[int]:
        """One scan serves a whole look."""
        if self._children[0] != self._inventory.look:
            children: dict[int, list[int]] = {}
            for child, parent in self.table.parents().items():
                children.setdefault(parent, []).append(child)
            self._children = (self._inventory.look, children)
        found, unseen = [pid], self._children[1].copy()
        for ancestor in found:
            found += unseen.pop(ancestor, ())
        return [each for each in found if each != pid]

    def is_adopted(self, pid: int, seconds: float) -> bool:
        """Whether a new child is an orphan that the kernel gave us, as it does to process 1 or a subreaper.

        It then carries the tag of a launch, or is older than the `seconds` since we last listed our children.
        """
        return (self.tags is not None and self.tags.is_on(pid)) or self.table.age(pid) > seconds + _CLOCK_TICKS

    def continue_in_fork(self) -> None:
        self._pid = Real.getpid()

    def is_support(self, pid: int) -> bool:
        """A library's helper, which lives on by design. What it starts is not excused with it."""
        match = re.search(_SUPPORT_COMMAND, " ".join(self.table.command(pid)))
        if match is None or "forkserver" not in match[0]:
            return match is not None
        info = self.table.info(pid)  # the server's children share its command line
        return info is not None and info.parent == self._pid
