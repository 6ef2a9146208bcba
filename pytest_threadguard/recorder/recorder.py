"""Know who is running, and keep the notes until a boundary shows which of them matter."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from ..model.policy import Policy
from ..model.severity import Severity
from ..runtime.collector import Collector
from ..runtime.patching import Patcher
from ..runtime.real import Real, current_ident
from .boundaries import Boundaries, Boundary
from .code_info import CodeTable
from .fixture_values import FixtureValues
from .guard import Crash, CrashGuard
from .notes import FIRST_PRUNING, N, StartNote
from .object_ages import ObjectAges
from .observing import Observer
from .owners import Lifetime, Owner
from .stack_reading import read_receivers, read_stack

W = TypeVar("W", bound="Watcher")

_MOST_GENERATIONS = 16
"""A chain of tasks may be endless. Beyond this, each new note takes the place of its grandparent's."""
_MOST_ROUNDS = 100
_FRAMES_TRACED = 10
"""This gets from a loop's close, through asyncio.run and a helper or two, to the user's line."""
_NOT_ASKED: Any = object()


class Recorder:
    def __init__(self, policy: Policy, root: str, now: Callable[[], float] = Real.monotonic) -> None:
        self.code = CodeTable(root)
        self.patcher = Patcher()
        self.exit_patcher = Patcher()
        """This has the patch of `os._exit`, which may have to outlast the run."""
        self.boundaries = Boundaries()
        self.collector = Collector()
        self.next_serial = itertools.count(1).__next__
        self.ages = ObjectAges(self.next_serial)
        self.fixture_values = FixtureValues()
        self.is_watching = False
        self.judge: Any = None
        """Once there has been something to judge, this is the run's record of the objects that do that."""
        self.load_judge: Callable[[], Any] = lambda: self.judge

        self.session = Owner("session", "session", Lifetime(policy))
        self.test: Owner | None = None
        self.foreground = [self.session]
        """This has the session, the running test, and then the fixtures that are being set up or torn down."""
        self.find_fixture: Callable[[], Owner | None] | None = None
        """During teardown we find the running fixture from the stack, which is cheaper than two finalizers for each."""
        self.is_tearing_down = False
        self.ended: list[Lifetime] = []
        """These are judged at the next boundary, when all that is torn down with them has had its turn."""

        self.acting: dict[int, StartNote] = {}
        """By thread, this has the job or loop callback that it is running. Only that thread changes its entry."""
        self.running_thread: Callable[[int], StartNote | None] = lambda ident: None
        self.sources: list[Callable[[int], StartNote | None]] = [self.acting.get]
        """Given this thread's ident, each says what it is running. The first that knows is the innermost."""
        self.pools_at_work: dict[int, StartNote] = {}
        """By thread, this has the pool that may be starting its workers there."""
        self.find_maker: Callable[[FrameType, object], Any] | None = None

        self.unjudged: dict[StartNote, None] = {}
        self.failures: list[Any] = []
        self.crashes: list[Crash] = []
        """Any thread may add to these three."""
        self.code_outside_tests: dict[int, object] = {}
        """By id, this has the code that started something while no test was running."""

        self._now = now
        self._next_pruning = FIRST_PRUNING
        self._guards: dict[str, CrashGuard] = {}
        self._watchers: dict[type, Any] = {}
        self._main_thread = (Real.getpid(), Real.native_ident())
        self.foreign = StartNote()
        """It stands for a thread that we did not see start, and for whatever else is older than the run."""
        self.foreign.foreground = self.session

    def watcher(self, cls: type[W]) -> W:
        """Return the run's instance of a watcher, which is started if it was not."""
        if cls not in self._watchers:
            watcher = self._watchers[cls] = cls(self)
            with watcher.guard:
                watcher.start()
        found: W = self._watchers[cls]
        return found

    def guard(self, name: str, shown_as: str = "") -> CrashGuard:
        """Return the one guard of a kind, or of any other part that is named in full."""
        return self._guards.get(name) or self._guards.setdefault(
            name, CrashGuard(shown_as or name, self.crashes.append)
        )

    def retire(self, kind: str) -> None:
        """Silence whatever runs inside that kind's guard so far. The next to ask gets a new one."""
        if kind in self._guards:
            self._guards.pop(kind).broken = True

    def stop(self) -> None:
        self.boundaries.release()
        self.collector.stop_watching()
        self.patcher.undo()

    def continue_in_fork(self) -> None:
        """This process is a forked child that runs tests itself. What the parent had is still the parent's to judge."""
        self._main_thread = (Real.getpid(), Real.native_ident())
        self.unjudged.clear()
        self.failures.clear()

    def begin_test(self, name: str, policy: Policy, body: object) -> None:
        self.boundaries.notify("sweep_between_tests")
        if len(sys.modules) != self.ages.module_count and policy.strictest is not Severity.OFF:
            with self.guard("the list of older objects"):
                self.ages.list_new_modules()
        self.test = test = Owner("test", name, Lifetime(policy, name), body)
        self.foreground[1:] = (test,)
        if policy.must_stop:
            self.boundaries.notify("begin", test.lifetime)

    def end_test(self, lives_on: bool = False) -> None:
        """With `lives_on`, the caller ends the test's lifetime later."""
        self.find_fixture, self.is_tearing_down = None, False
        if self.boundaries.listeners["after_teardown"]:
            self.boundaries.notify("after_teardown")
        self.boundaries.notify("sweep")
        if (test := self.test) is not None:
            self.test = None
            del self.foreground[1:]
            if not lives_on:
                self.end(test)

    def set_test(self, test: Owner | None) -> None:
        """Either way, no fixture is left in the foreground."""
        self.test, self.find_fixture = test, None
        self.foreground[1:] = () if test is None else (test,)

    def leave(self, owner: Owner) -> None:
        while owner in self.foreground:
            self.foreground.remove(owner)

    def end(self, owner: Owner) -> None:
        owner.finished = True
        owner.lifetime.ended_at, owner.lifetime.ended_before = self._now(), self.next_serial()
        self.ended.append(owner.lifetime)

    def settle(self, lifetime: Lifetime) -> None:
        if not lifetime.settled:
            lifetime.settled, lifetime.settled_before = True, self.next_serial()
        while lifetime.on_settled:
            lifetime.on_settled.pop()()

    def current(self) -> Owner:
        """Return the owner in the foreground."""
        owner = self.foreground[-1]
        return (self.find_fixture() or owner) if self.find_fixture is not None and owner is self.test else owner

    def running(self) -> StartNote | None:
        """Return the note of the task, callback, job or thread that is running, or None in the foreground."""
        ident = current_ident()
        for source in self.sources:
            if (note := source(ident)) is not None:
                return note
        pid, native_ident = self._main_thread
        return None if Real.native_ident() == native_ident or Real.getpid() != pid else self.foreign

    def act_as(self, note: StartNote | None) -> StartNote | None:
        """Make this thread act for `note`. Pass the result back in afterwards."""
        ident = current_ident()
        previous = self.acting.pop(ident, None)
        if note is not None:
            self.acting[ident] = note
        return previous

    def fill(self, note: N, frame: FrameType | None, subject: object = None, parent: Any = _NOT_ASKED) -> N:
        """Write into a note who is running, and the stack from `frame`. `parent` is `running()`, if that is known."""
        note.serial, note.test = self.next_serial(), self.test
        if parent is _NOT_ASKED:
            parent = self.running()
        note.foreground = self.current() if parent is None or parent.may_stand_in else self.foreground[-1]
        if parent is not None:
            if parent.generation >= _MOST_GENERATIONS:
                parent.parent, parent.generation = parent.parent.parent, _MOST_GENERATIONS - 1
            note.parent, note.generation = parent, parent.generation + 1
        if frame is None:
            return note
        if self.collector.latest.args[0] == "start" and self.collector.runs_in_this_thread():  # The first is cheaper.
            note.in_collection = True
        note.stack = read_stack(self.code, frame)
        if note.may_be_held or self.fixture_values.adopters:
            read_receivers(note, frame, self.fixture_values)
        if self.find_maker is not None:
            note.maker = self.find_maker(frame, subject)
        if self.test is None:
            self.code_outside_tests.update((id(info.code), info.code) for info, _ in note.stack)
        return note

    def fill_unseen(self, note: N, owner: Owner | None = None) -> N:
        """We did not see it start, so it is the given owner's, or else that of the one in the foreground."""
        note.serial, note.test, note.foreground = self.next_serial(), self.test, owner or self.current()
        return note

    def trace(self, frame: FrameType, depth: int = _FRAMES_TRACED) -> StartNote:
        """Return a light note of a call that starts nothing, for a hint to name."""
        note = self.fill_unseen(StartNote(), self.foreground[-1])
        note.stack = self.code.capture(frame, depth)
        return note

    def is_main_thread(self) -> bool:
        return Real.native_ident() == self._main_thread[1]

    def fill_for_worker(self, note: N, frame: FrameType, subject: object) -> N:
        """Do as `fill` does, for a thread or process, which may be a pool's worker or helper."""
        pool, parent = self.pools_at_work.get(current_ident()), self.running()
        if pool is None and parent is not None and parent.pool is not None:
            starter = self.code.of(self.code.first_shown(frame))
            pool = parent.pool if starter.package in ("multiprocessing", "concurrent") else None
        if pool is None:
            return self.fill(note, frame, subject, parent)
        note.pool = pool
        return self.fill_unseen(note, self.session)

    def keep(self, note: StartNote) -> None:
        """Have its resource judged, unless that ends first."""
        self.unjudged[note] = None
        if len(self.unjudged) > self._next_pruning:
            self._next_pruning = 2 * len(self.survivors()) + FIRST_PRUNING

    def survivors(self) -> list[StartNote]:
        """Drop the notes whose resources have ended, and return the others."""
        unjudged, alive = self.unjudged, dict[StartNote, None]()
        # What ends while we look may first have started a successor, so we go on until nothing more has ended.
        for _ in range(_MOST_ROUNDS):
            has_any_ended = False
            for note in unjudged.copy():
                if note in alive:
                    continue
                try:
                    is_over = note.is_over()
                except Exception as error:
                    is_over = True  # We never blame on a guess.
                    self.guard(note.kind).caught(error)
                if is_over:
                    has_any_ended = True
                    unjudged.pop(note, None)
                else:
                    alive[note] = None
            if not has_any_ended:
                break
        return list(alive)

    def has_work_for_the_judge(self) -> bool:
        if self.unjudged and self.survivors():
            return True
        for failure in self.failures[:]:
            if failure.is_unread():
                return True
            self.failures.remove(failure)
        return bool(self.crashes)


class Watcher:
    """A watcher patches the calls that start one kind of thing, or by which it fails, and only takes notes of them."""

    kind = ""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.code, self.patcher = recorder, recorder.code, recorder.patcher
        self.guard = recorder.guard(self.kind, f"the {self.kind} detector")
        self.observer = Observer(recorder.patcher, self.guard)

    def start(self) -> None:
        raise NotImplementedError

    def listen(self, event: Boundary, callback: Callable[..., object]) -> None:
        self.recorder.boundaries.listen(event, callback, self.guard)
