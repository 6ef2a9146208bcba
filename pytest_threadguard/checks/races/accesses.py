"""Record accesses, and find the pairs that nothing orders."""

import ast
import enum
import functools
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import NamedTuple

from ...introspection.source import source_of
from ...introspection.stacks import Stacks, is_at
from ...recorder.code_info import RawFrame
from ...runtime.cpython import get_frame
from ..sync.held_locks import Holding
from .clocks import NO_SLOT, Clock, Strand
from .ordering import Ordering

READ, WRITE, ATOMIC = range(3)
"""ATOMIC is a change that CPython makes in one step, such as append: it is safe against its own kind."""
_CONFLICTS = ((WRITE, ATOMIC), (READ, WRITE, ATOMIC), (READ, WRITE))
_SETS_FLAG, _SETS_ONCE = "sets", "initialises"
_FRAMES_KEPT = 4
_SAFE_BY_DESIGN = ("threading", "queue", "concurrent.futures._base", "concurrent.futures.thread", "asyncio.base_events")

Path = tuple[Hashable, ...]
"""A path leads from the watched object: an attribute's name, then keys and indexes."""
Stack = list[RawFrame] | None
Access = tuple[int, Strand, str, list[RawFrame], tuple[Holding[Strand], ...]]
"""An access has the epoch, the strand, the verb, the stack and the locks held. It is a plain tuple, for speed."""
Cell = tuple[dict[int, Access], dict[int, Access], dict[int, Access]]
"""A cell is one location. For each kind of access, it has the last one of each slot."""


class Whole:
    """Stands for a key when an access is to the container itself."""


SIZE, POSITIONS = Whole(), Whole()


class Race(NamedTuple):
    path: Path
    earlier: Access
    later: Access
    poll: "_Poll | None"


class _Poll(NamedTuple):
    """A read is harmless if its function only tests the value, in the condition of one of these statements."""

    code: CodeType
    name: str
    statements: tuple[type[ast.While | ast.If], ...]


class AccessLog:
    """Collects the races on one watched object. Any thread adds to it, so readers work on copies."""

    def __init__(self, ordering: Ordering, stacks: Stacks) -> None:
        self.ordering = ordering
        self.stacks = stacks
        self.is_active = True
        self.races: dict[Hashable, dict[object, Race]] = {}
        """The races are grouped by attribute, and there is one for each pair of places."""
        self.skipped: dict[Path, str] = {}
        """This says why each of these containers is not watched."""
        self.follow: Callable[[object], object] = id
        """We call this with each value that is stored in an attribute."""

    def races_by_attribute(self) -> dict[Hashable, list[Race]]:
        """Polls are left out only now, because it is not safe to parse source in the middle of the user's threads."""
        found: dict[Hashable, list[Race]] = {}
        only_tests = functools.cache(_only_tests)
        for attribute, pairs in self.races.copy().items():
            for race in pairs.copy().values():
                if race.poll is None or not only_tests(*race.poll):  # type: ignore[arg-type]
                    found.setdefault(attribute, []).append(race)
        return found


class Locations:
    """Records accesses to the attributes of one object, or to the keys of one container, from any thread."""

    __slots__ = (
        "_cells",
        "_current",
        "_known",
        "_last_stack",
        "_rechecked",
        "_scalars",
        "hand_overs",
        "log",
        "path",
    )

    def __init__(self, log: AccessLog, path: Path) -> None:
        self.log = log
        self.path = path
        self.hand_overs: dict[Hashable, Clock] = {}
        self._cells: dict[Hashable, Cell] = {}
        self._current = log.ordering.current
        self._known = log.stacks.known
        self._last_stack: list[RawFrame] = []
        self._rechecked: dict[str, Strand] = {}
        """This says who last found an attribute unset while holding a lock."""
        self._scalars: dict[Hashable, bool] = {}
        """This says whether an attribute was last set to a number or a string, as a state or a level is."""

    def record_write(self, name: str, old: object, new: object) -> None:
        """Record a write to an attribute or a global.

        Setting a flag hands over what came before, as setting an Event does.
        """
        verb, ordering = "writes", self.log.ordering
        if self._rechecked.pop(name, None) is (strand := ordering.strand()) and strand.held:
            verb = _SETS_ONCE
        elif is_flag(new) and (old is None or is_flag(old)):
            verb = _SETS_FLAG
        self._scalars[name] = type(new) in (int, float, str)
        self.record(name, WRITE, verb, 3)
        if verb != "writes" and self.log.is_active:
            ordering.publish(self.hand_overs.setdefault(name, {}))

    def has_read(self, name: str, value: object) -> None:
        if name in self.hand_overs:
            self.log.ordering.learn(self.hand_overs[name])
        if (value is None or value is False) and (strand := self._current.strand) is not None and strand.held:
            self._rechecked[name] = strand

    def record(self, key: Hashable, kind: int, verb: str, depth: int = 2, stack: Stack = None) -> Stack:
        """`depth` is how many frames up the user's code is. Pass the result on within one operation."""
        log = self.log
        if not log.is_active:
            return None
        strand = self._current.strand or log.ordering.strand()
        if strand.unsure:
            log.ordering.trust_held_locks(strand)
        if strand.slot == NO_SLOT:
            log.ordering.slots.assign(strand)
        slot, epoch = strand.slot, strand.epoch
        cell = self._cells.get(key) or self._cells.setdefault(key, ({}, {}, {}))
        previous = cell[kind].get(slot)
        if previous is not None and previous[0] == epoch:
            return stack  # whatever races with this one also races with that one
        strand.last_access = epoch
        stack = stack or self._stack(depth + 1)
        # Stored before looking, so of two accesses at the same instant at least one sees the other.
        access = cell[kind][slot] = (epoch, strand, verb, stack, tuple(strand.held))
        clock = strand.clock
        for other_kind in _CONFLICTS[kind]:
            if (others := cell[other_kind]) and (len(others) > 1 or slot not in others):
                for other_slot, other in others.copy().items():
                    if other[0] > clock.get(other_slot, 0):
                        self._found(key, other, access)
                    elif kind == WRITE and other_slot != slot and others.get(other_slot) is other:
                        others.pop(other_slot, None)
        return stack

    def _stack(self, depth: int) -> list[RawFrame]:
        try:
            innermost = get_frame(depth)
        except ValueError:
            innermost = get_frame()
        stack = self._last_stack  # most accesses come from a loop
        if len(stack) == _FRAMES_KEPT and is_at(innermost, stack):
            return stack
        frame: FrameType | None = innermost
        stack = []
        while frame is not None and len(stack) < _FRAMES_KEPT:
            stack.append((self._known.get(id(frame.f_code)) or self.log.stacks.learn(frame), frame.f_lasti))
            frame = frame.f_back
        self._last_stack = stack
        return stack

    def _found(self, key: Hashable, earlier: Access, later: Access) -> None:
        path = (*self.path, key)
        places = (earlier[3][0], later[3][0])
        if any(info.module in _SAFE_BY_DESIGN for info, _ in places if _is_own_state(path)):
            return
        if earlier[1].ident == later[1].ident and any(_names_thread(part, later[1]) for part in path):
            return  # jobs that keep their data by worker thread
        poll = None
        read, write = (earlier, later) if earlier[2] == "reads" else (later, earlier)
        if not self.path and read[2] == "reads" and write[2] in ("writes", _SETS_FLAG, _SETS_ONCE):
            # In one function, both may find it unset, and both set it.
            is_set_elsewhere = places[0][0].code is not places[1][0].code
            if write[2] == _SETS_ONCE or (write[2] == _SETS_FLAG and is_set_elsewhere):
                return
            if is_set_elsewhere:
                poll = _Poll(
                    read[3][0][0].code, str(key), (ast.While, ast.If) if self._scalars.get(key) else (ast.While,)
                )
        pairs = self.log.races.setdefault(path[0], {})
        pairs.setdefault((frozenset(places), poll and poll.statements), Race(path, earlier, later, poll))


def _only_tests(code: CodeType, name: str, statements: tuple[type[ast.While | ast.If], ...]) -> bool:
    parents, lines = source_of(code).parents, {line for _, _, line in code.co_lines()}

    def is_tested(node: ast.AST) -> bool:
        while not isinstance(parent := parents[node], ast.stmt):
            node = parent
        return isinstance(parent, statements) and node is parent.test

    uses = [node for node in parents if getattr(node, "lineno", 0) in lines and _name_in(node) == name]
    return bool(uses) and all(map(is_tested, uses))


def _name_in(node: ast.AST) -> object:
    """Return the variable, attribute or key that a node names."""
    return str(node.value) if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", None))


def is_flag(value: object) -> bool:
    return type(value) is bool or issubclass(type(value), enum.Enum)


def _is_own_state(path: Path) -> bool:
    """Return whether this is a private field, such as those that a subclass of Thread inherits."""
    return isinstance(path[0], str) and path[0].startswith("_")


def _names_thread(key: Hashable, strand: Strand) -> bool:
    if isinstance(key, threading.Thread):
        return f"thread {id(key)}" in strand.ident
    return type(key) in (int, str) and key in strand.ident
