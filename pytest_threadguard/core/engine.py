"""Ties detectors, ownership and policy together for one run."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType, TracebackType

from .assessor import Assessor, Event
from .baseline import Entry
from .detector import Detector
from .findings import Finding, Link, Note, Severity, Unchecked
from .judge import Judge
from .names import describe_error
from .owners import Lifetime, Owner
from .ownership import Ownership
from .patching import Patcher
from .policy import Policy
from .real import Real
from .stacks import Sites
from .tracking import EVENTS, Description, Scanner, State, Tracked, Tracker


class Shield:
    """`with shield:` keeps a fault in one detector from reaching the user's code or pytest."""

    def __init__(self, engine: "Engine", name: str) -> None:
        self.broken = False
        self._engine = engine
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        # Code that runs close to the recursion limit is no fault of the detector's.
        if not self.broken and not isinstance(error, RecursionError):
            self.broken = True
            frame, line = list(traceback.walk_tb(trace))[-1]
            where = f"{self._engine.sites.display_path(frame.f_code.co_filename)}:{line}"
            reason = f"{self._name} crashed with {describe_error(error)} at {where}"
            self._engine.unchecked.append(Unchecked(None, reason, crash=True))
        return True


class Engine:
    def __init__(
        self,
        policy: Policy,
        root: str,
        baseline: frozenset[Entry] = frozenset(),
        writing_baseline: bool = False,
    ) -> None:
        self.sites = Sites(root)
        self.patcher = Patcher()
        self.ownership = Ownership(policy, self.sites)
        self.assessor = Assessor(self.sites, baseline, writing_baseline)
        self.judge = Judge(self)
        self.trackers: list[Tracker] = []
        self.findings: list[Finding] = []
        self.unchecked: list[Unchecked] = []
        """Both are drained by whoever reports."""
        self.find_holders: Callable[[Finding, Tracked], tuple[tuple[Link, ...], str]] | None = None
        self.on_leak: Callable[[], object] = lambda: None
        """Called in the foreground whenever an owner has left something behind."""
        self.started = False
        self.looks = 0
        """Goes up before each look, so that detectors can share one scan within it."""
        self._shields: dict[str, Shield] = {}
        self.listeners: dict[str, list[tuple[Shield, Callable[..., None]]]] = {event: [] for event in EVENTS}
        self._awake: set[Tracker] = set()
        self._ended: list[Lifetime] = []

    def add_detector(self, detector: Detector) -> None:
        tracker = detector if isinstance(detector, Tracker) else Scanner(detector)
        tracker.engine = self
        self.trackers.append(tracker)
        named = "" if tracker is detector else f" ({type(detector).__name__})"
        self._shields.setdefault(tracker.kind, Shield(self, f"the {tracker.kind} detector{named}"))
        if self.started:
            self._install(tracker)

    def start(self) -> None:
        """Begin to watch. Until then nothing is patched."""
        if not self.started:
            self.started = True
            for tracker in list(self.trackers):
                self._install(tracker)

    def wake(self, tracker: Tracker) -> None:
        """From now on, tell `tracker` of each event that it has a method for."""
        if tracker not in self._awake:
            self._awake.add(tracker)
            for event in EVENTS:
                if getattr(type(tracker), event) is not getattr(Tracker, event):
                    listener = (self.shield(tracker.kind), getattr(tracker, event))
                    self.listeners[event] = [*self.listeners[event], listener]

    def _install(self, tracker: Tracker) -> None:
        shield = self.shield(tracker.kind)
        if not tracker.wakes_itself:
            self.wake(tracker)
        with shield:
            tracker.install()
        if type(tracker).sweep is not Tracker.sweep:
            # What is there already belongs to the session.
            self.ownership.foreground.append(self.ownership.session)
            with shield:
                tracker.sweep()
            self.ownership.foreground.pop()

    def stop(self) -> None:
        self.notify("release")
        self.patcher.undo()
        self.started = False
        self.listeners = {event: [] for event in EVENTS}

    def shield(self, name: str) -> Shield:
        """For a kind's detector, or for any other part that is named in full."""
        return self._shields.get(name) or self._shields.setdefault(name, Shield(self, name))

    def when_imported(self, kind: str, module_name: str, patch: Callable[[ModuleType], object]) -> None:
        def shielded(module: ModuleType) -> None:
            with self.shield(kind):
                patch(module)

        self.patcher.when_imported(module_name, shielded)

    def notify(self, event: str, *arguments: object) -> None:
        for shield, listener in self.listeners[event]:
            try:  # cheaper than `with`, and this runs for every test
                if not shield.broken or event == "release":
                    listener(*arguments)
            except Exception as error:
                shield.__exit__(None, error, error.__traceback__)

    def track(self, tracked: Tracked) -> None:
        if tracked.birth.pool is not None:
            tracked.birth.pool.admit(tracked)
            return
        lifetime = tracked.birth.owner.lifetime
        tracked.home = lifetime.resources
        tracked.home[tracked] = None
        self.ownership.holders[lifetime] = None
        if lifetime.ended_at is not None:
            if lifetime.settled:
                lifetime.pass_verdict_to(tracked.birth)
            self.mark_leaked(tracked)

    def report(self, event: Event, description: Description) -> None:
        """Record a problem of a check that a test asked for. Safe from any thread."""
        verdict = self.assessor.verdict(event)
        if verdict.severity is not Severity.OFF:
            finding = self.assessor.finding(event, verdict, description)
            lifetime = event.birth.owner.lifetime
            (lifetime.findings if lifetime.ended_at is None else self.findings).append(finding)

    def emit(self, finding: Finding, tracked: Tracked) -> None:
        if self.find_holders is not None:
            with self.shield("the search for referrers"):
                chain, why_not = self.find_holders(finding, tracked)
                notes = finding.notes if chain else (*finding.notes, Note("held by", (why_not,)))
                finding = replace(finding, held_by=chain, notes=notes)
        self.findings.append(finding)

    def cannot_check(self, reason: str, test: str | None = None) -> None:
        running = self.ownership.test
        self.unchecked.append(Unchecked(test or (running.name if running else None), reason))

    def state_of(self, tracked: Tracked) -> State:
        with self.shield(tracked.kind):
            return tracked.state()
        return State.GONE

    def description_of(self, tracked: Tracked, parts: Sequence[Tracked] = ()) -> Description:
        with self.shield(tracked.kind):
            return tracked.describe(parts)
        return Description()

    def mark_leaked(self, tracked: Tracked) -> None:
        owner = tracked.birth.owner
        if owner.type != "session":
            with self.shield(tracked.kind):
                tracked.leaked(f"threadguard: this {tracked.kind} was left running by {self.assessor.whose(owner)}")

    def everything_tracked(self) -> Iterator[Tracked]:
        for lifetime in self.ownership.holders.copy():
            yield from lifetime.resources.copy()

    def begin_test(self, name: str, policy: Policy, body: object) -> None:
        ownership = self.ownership
        if ownership.test is not None:
            self.abandon_test()
        self.notify("sweep_between_tests")
        ownership.test = Owner("test", name, Lifetime(policy, name), body)
        ownership.foreground.append(ownership.test)
        ownership.adoption.forget_strangers()
        if policy.must_stop:
            self.notify("begin", ownership.test.lifetime)

    def end_test(self, waiting: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """Judge the test, and the wider fixtures that ended during it."""
        if self.listeners["after_teardown"]:
            self.notify("after_teardown")
        self.notify("sweep")
        self._close_test()
        self._judge_ended(waiting)
        if self.judge.deferred:
            self.judge.look_again()
        if self.listeners["flush"]:
            self.notify("flush", False)

    def abandon_test(self) -> None:
        """End a test without blame, because it had no chance to clean up."""
        if (test := self.ownership.test) is not None:
            self._close_test()
            self._ended.remove(test.lifetime)
            self.settle(test.lifetime)

    def _close_test(self) -> None:
        ownership = self.ownership
        if (test := ownership.test) is not None:
            del ownership.foreground[1:]
            ownership.test = None
            self.end(test)

    def end(self, owner: Owner) -> None:
        """It is judged at the next boundary, when all that is torn down with it has had its turn."""
        owner.finished = True
        owner.lifetime.ended_at = Real.monotonic()
        self._ended.append(owner.lifetime)

    def _judge_ended(self, waiting: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        suspicious = []
        for lifetime in self._ended:
            if lifetime.findings:
                self.findings += lifetime.findings
                lifetime.findings.clear()
            if lifetime.resources:
                self.notify("before_judging", lifetime)
                suspicious.append(lifetime)
            else:
                self.settle(lifetime)
        self._ended.clear()
        if suspicious:
            self.judge.open(suspicious, waiting)

    def settle(self, lifetime: Lifetime) -> None:
        """Keep only the records of what was found leaked."""
        lifetime.settled = True
        if lifetime.resources:
            for tracked in lifetime.resources.copy():
                if lifetime.verdict and not tracked.birth.verdict and self.state_of(tracked) is not State.GONE:
                    lifetime.pass_verdict_to(tracked.birth)
                if tracked.birth.verdict is None:
                    tracked.forget()
        if not lifetime.resources:
            self.ownership.holders.pop(lifetime, None)
        while lifetime.on_settled:
            lifetime.on_settled.pop()()

    def finish(self) -> None:
        """Judge what is left, the session's own resources last."""
        if self.ownership.test is not None:
            if self.started:
                self.cannot_check("the run stopped before the test's teardown")
            self.abandon_test()
        self.notify("sweep")
        # A pool may start its first worker after its maker was found clean.
        self._ended += [lifetime for lifetime in self.ownership.holders.copy() if lifetime.settled]
        self.end(self.ownership.session)
        self._judge_ended(contextlib.nullcontext)
        self.judge.finish()
        self.notify("flush", True)
