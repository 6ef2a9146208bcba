"""Work whose owner has ended acts on a later test's mocks, tmp_path, working directory or environment.

- Nothing is observed unless a leak that can still run exists. shutdown/leaked_exit.py deals with `os._exit`.
- Only a mock that the running test or its function-scoped fixtures made counts, so a leak may go on calling its own.
- Files, the directory and the environment are seen by an audit hook, which no `from os import chdir` escapes.
- What runs here may find any function mocked, so findings are written at the next test boundary.
"""

import os
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from ..judging.finding_queue import drain
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..model.findings import Note
from ..model.severity import Severity
from ..ownership.records import Creation, Description, Event, Record, State
from ..recorder.code_info import RawStack
from ..recorder.observing import Observer
from ..recorder.owners import Lifetime
from ..runtime import cpython
from ..runtime.identity import IdentityMap
from ..runtime.known_code import MOCK_MODULES
from ..runtime.patching import Patcher

_RUN_IN_THIS_PROCESS = ("thread", "job", "task", "loop-timer")
_WRITING = os.O_WRONLY | os.O_RDWR
# For each audit event that changes a file: the positions of its paths, each with that of its dir_fd.
_CHANGED_PATHS: dict[str, dict[int, int | None]] = {
    "open": {0: None},
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rmdir": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.link": {1: 3},
    "os.symlink": {1: 2},
    "os.truncate": {0: None},
    "shutil.rmtree": {0: 1},
}
_EVENTS = frozenset({*_CHANGED_PATHS, "os.chdir", "os.putenv", "os.unsetenv"})
_auditors: list[Callable[[str, tuple[Any, ...]], None]] = []
_is_hooked = False


class _Unmocked:
    getcwd, join, normpath, fsdecode, environ = os.getcwd, os.path.join, os.path.normpath, os.fsdecode, os.environ


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        for auditor in _auditors:
            auditor(event, arguments)


class Act(NamedTuple):
    creation: Creation
    name: str
    deed: str
    victim: Lifetime
    stack: RawStack


class Interference(BuiltInDetector):
    kind = "interference"

    def __init__(self) -> None:
        self._acts: list[Act] = []
        self._leaking: dict[Lifetime, None] = {}
        self._mocks: IdentityMap[Lifetime] = IdentityMap()
        self._seen: set[object] = set()
        self._reported: set[object] = set()
        self._patches: Patcher | None = None

    def start_monitoring(self, monitor: Monitor) -> None:
        self.listen("leaked", self._on_leak)
        self.listen("release", self._stop_observing)
        self.listen("flush", self._flush)
        for record in self.inventory.records():  # we are loaded by the first leak
            self._on_leak(record)

    def _on_leak(self, record: Record) -> None:
        lifetime = record.creation.owner.lifetime
        has_ended = record.creation.seconds_since_owner_ended is not None
        if has_ended and lifetime.policy.severity(self.kind) is not Severity.OFF:
            self._leaking[lifetime] = None

    def _start_observing(self) -> None:
        global _is_hooked
        self._patches = Patcher()
        observer = Observer(self._patches, self.guard)
        for module in MOCK_MODULES:
            observer.observe(f"{module}:NonCallableMock.__init__", self._on_new_mock)
            observer.observe(f"{module}:CallableMixin.{cpython.COUNT_MOCK_CALL}", self._on_mock_call)
        _auditors.append(self._on_audit)
        if not _is_hooked:  # it cannot be removed, so every run in this process shares one
            _is_hooked = True
            sys.addaudithook(_audit)

    def _stop_observing(self) -> None:
        if self._patches is not None:
            self._patches.undo()
            self._patches = None
            _auditors.remove(self._on_audit)

    def _leaked_actor(self) -> Creation | None:
        """Return the leak that is running, if a later test is too."""
        actor = self.ownership.running() if self.ownership.test else None
        if actor is None or (lifetime := actor.owner.lifetime) not in self._leaking:
            return None
        rating = actor.rating or (lifetime.rating if actor.parent else None)
        # An ignored thread works for others, as does a callback of an owner that was found clean.
        return None if (rating.severity is Severity.OFF if rating else lifetime.settled) else actor

    def _on_new_mock(self, mock: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield
        test, actor = self.ownership.test, self.ownership.running()
        maker = actor.owner if actor else self.ownership.current
        if test is not None and maker.lifetime is test.lifetime and cpython.mock_parent(mock) is None:
            self._mocks.add(mock, test.lifetime)

    def _on_mock_call(self, mock: object, /, *args: object, **kwargs: object) -> None:
        if (actor := self._leaked_actor()) is not None and (test := self.ownership.test) is not None:
            family = [mock]
            while (parent := cpython.mock_parent(family[-1])) is not None and len(family) < 50:
                family.append(parent)
            if any(self._mocks.get(each) is test.lifetime for each in family):
                name = ".".join(filter(None, map(cpython.mock_name, reversed(family))))
                self._notice(actor, "mock", f"called the mock '{name}' of" if name else "called a mock of")

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if self.guard.broken or (event == "open" and not arguments[2] & _WRITING):
                return
            if (actor := self._leaked_actor()) is None:
                return
            if event in _CHANGED_PATHS:
                self._on_file_change(actor, event, arguments)
            elif event == "os.chdir":
                if type(arguments[0]) is int or _absolute(arguments[0]) != _absolute("."):
                    self._notice(actor, "cwd", "changed the working directory during")
            else:
                name, *value = map(_Unmocked.fsdecode, arguments)
                if _Unmocked.environ.get(name) != (value[0] if value else None):
                    self._notice(actor, "environment", f"changed the environment variable {name} during")
        except Exception as error:  # it would be raised in the user's call
            self.guard.caught(error)

    def _on_file_change(self, actor: Creation, event: str, arguments: tuple[Any, ...]) -> None:
        fixtures = getattr(self.ownership.test and self.ownership.test.body, "funcargs", None) or {}
        if not isinstance(fixtures.get("tmp_path"), os.PathLike):
            return
        folder = _absolute(fixtures["tmp_path"]) + os.sep
        for position, dir_fd in _CHANGED_PATHS[event].items():
            path = arguments[position]
            if isinstance(path, str | bytes | os.PathLike) and (dir_fd is None or arguments[dir_fd] in (None, -1)):
                # makedirs(exist_ok=True) of the folder itself changes nothing.
                path = _absolute(path) + ("" if event == "os.mkdir" else os.sep)
                if path.startswith(folder):
                    inside = path[len(folder) :].rstrip(os.sep) or "."
                    self._notice(actor, "tmp_path", f"changed '{inside}' in the tmp_path of")

    def _notice(self, actor: Creation, name: str, deed: str) -> None:
        test = self.ownership.test
        if test is None or (actor.serial, name) in self._seen:
            return
        stack = self.stacks.capture(cpython.get_frame())
        if not any(info.code is test.code for info, _ in stack):  # else the leak only runs the test's own body
            self._seen.add((actor.serial, name))
            stack = [raw for raw in stack if not raw[0].hidden and raw[0].module not in MOCK_MODULES]
            self._acts.append(Act(actor, name, deed, test.lifetime, stack))

    def _flush(self, last: bool) -> None:
        self._seen.clear()
        for act in drain(self._acts):
            self._report(act)
        if not last and self._anything_can_act():
            if self._patches is None:
                self._start_observing()
        else:
            self._stop_observing()

    def _anything_can_act(self) -> bool:
        while self._leaking:
            lifetime = next(iter(self._leaking))
            if any(map(self._can_act, lifetime.resources.copy())):
                return True
            del self._leaking[lifetime]
        return False

    def _can_act(self, record: Record) -> bool:
        rating = record.creation.rating
        if record.kind not in _RUN_IN_THIS_PROCESS or (rating and rating.severity is Severity.OFF):
            return False
        return record.can_interfere() and self.inventory.state_of(record) is not State.GONE

    def _report(self, act: Act) -> None:
        owner = act.creation.owner
        place = next((raw for raw in act.stack if raw[0].user), act.stack[0] if act.stack else None)
        target = place[0].dotted if place else ""
        if owner.lifetime.ended_at is None or (owner, act.name, target) in self._reported:
            return
        self._reported.add((owner, act.name, target))
        description = Description(
            message=f"interference: work left by {owner} {act.deed} {act.victim.test}",
            notes=[Note("acted", frames=self.stacks.resolve(act.stack))],
            fix="stop it before its owner ends",
        )
        self.queue.report(Event(self.kind, act.name, act.creation, target), description)


def _absolute(path: Any) -> str:
    try:
        folder = _Unmocked.getcwd()
    except OSError:  # it was deleted
        folder = os.sep
    return _Unmocked.normpath(_Unmocked.join(folder, _Unmocked.fsdecode(path)))
