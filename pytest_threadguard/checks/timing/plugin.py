"""Serve `--threadguard-timing`: watch the normal run of a test, then run it again with one stall at a time."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from types import CodeType
from typing import Any

import pytest

from ...model.findings import Note
from ...model.severity import Severity
from ...ownership.records import Description, Event, State
from ...recorder.owners import Owner
from ...recorder.processes import ProcessWatcher
from ...reports.text import counted
from ...run import RUN
from ...runtime.known_code import DEBUGGERS
from ...runtime.names import code_of
from ...runtime.patching import Patcher
from ...runtime.real import Real, pause, uses_green_threads
from ...session.outcomes import add_section
from .. import progress
from ..repeating import Repeater, cancel_timeout, key_of, replay_command, split_teardown, target_of
from . import options
from .candidates import Chooser, TimeStamps
from .children import CAN_STOP, Children
from .extra_runs import ExtraRuns, Outcome, stalling
from .origins import relied_on
from .probes import Probes
from .search import Verdict, search
from .stalls import How, Stall, Staller, Token
from .starts import Starts
from .steps import Action, Step, Trace

_PROBES = pytest.StashKey[Probes]()
_CHECK_NAME = "the timing check"
_MOST_STALLS = 30
"""The real flaky tests that we know needed ten at most."""
_REPLAY_RESERVE = 1.5
"""A replay stalls for at least this many margins, so that it fails every time."""
_FIXES = {
    Action.SLEEP: "wait for the work itself: join it, wait on an event, or poll with a generous limit",
    Action.WAIT: "give a wait that must succeed a generous limit, and let an event decide what must come first",
    Action.CLOCK: "give the code a fake clock, or assert the order of events and allow a generous time",
}
_AFTER_EXTRA_RUNS = (
    "What the extra runs of --threadguard-timing wrote to a wider fixture, a global or a database has stayed.\n"
    "If this test passes without the option, that is the likely cause."
)
_FIX_OF_WORK = "keep the work waiting on an event until the test has looked, and not for a set time"


def probes_of(config: pytest.Config) -> Probes:
    """The first call should come before the first conftest.py is loaded."""
    if _PROBES not in config.stash:
        config.stash[_PROBES] = probes = Probes()
        config.add_cleanup(probes.clock_patcher.undo)
    return config.stash[_PROBES]


def pytest_configure(config: pytest.Config) -> None:
    limit, token = options.limit_of(config), options.token_of(config)
    if not config.stash[RUN].policies.is_dry_run:
        config.pluginmanager.register(Timing(config, limit, token), "threadguard-timing-hooks")


class Timing:
    def __init__(self, config: pytest.Config, limit: float | None, token: Token | None) -> None:
        self.run = run = config.stash[RUN]
        self.limit, self.token = limit or options.DEFAULT_LIMIT, token
        self.guard = run.queue.guard(_CHECK_NAME)
        self.probes = probes_of(config)
        self.children = Children(run.ownership.recorder.watcher(ProcessWatcher).table)
        self.stamps = TimeStamps()
        self.has_repeated = False
        self.progress = progress.Progress(config, "stalled", "with nothing to stall")
        self._test: TimedTest | None = None
        if token is None:
            config.pluginmanager.register(self.progress, "threadguard-timing-progress")
        self.probes.install(self.guard)
        config.add_cleanup(Starts(self.probes).remove)
        config.add_cleanup(self.probes.remove)  # Cleanups run backwards, so this comes before the recorder's.

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self.token is not None and all(key_of(item) != self.token.test for item in session.items):
            self.run.queue.cannot_check("inconclusive: the replay token fits none of the selected tests")

    # Registered late, so it runs after the test has begun and before its fixtures are set up.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._close()
        owner = self.run.ownership.test
        if owner is None or _severity(owner) is Severity.OFF or not isinstance(item, pytest.Function):
            return
        if self.token is not None and self.token.test != key_of(item):
            return
        if uses_green_threads():
            self.give_up("gevent or eventlet has replaced threads")
        else:
            self._test = TimedTest(self, item, owner)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and self.has_repeated and call.excinfo is not None and call.when != "teardown":
            add_section(report, "threadguard: earlier tests were run again", _AFTER_EXTRA_RUNS)
        if self._test is not None and (report.failed or (report.skipped and not hasattr(report, "context"))):
            self._test.has_passed = False
        return report

    # This is no wrapper, so that its patch lies over that of the schedule check, whose runs then come before ours.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if self._test is not None:
            split_teardown(item, self._test.patcher, self._test.end_and_stall)

    def pytest_runtest_logfinish(self) -> None:
        self._close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()

    def give_up(self, reason: str) -> None:
        self.run.queue.cannot_check(f"inconclusive: {reason}")
        self.progress.tell(progress.INCONCLUSIVE, f"inconclusive: {reason}")

    def _close(self) -> None:
        test, self._test = self._test, None
        if test is not None:
            test.close()


def _severity(owner: Owner) -> Severity:
    """Whoever gives the option wants to know, so the run's level does not lower it."""
    policy = owner.lifetime.policy
    return policy.marker_level or policy.kind_levels.get("timing", Severity.ERROR)


def _body_of(item: pytest.Function) -> CodeType:
    code: Any = code_of(inspect.unwrap(item.function)) or code_of(item.function)
    return code or type(item).runtest.__code__


class TimedTest:
    """Watches the normal run of one test, and stalls it in the middle of its teardown."""

    def __init__(self, check: Timing, item: pytest.Function, owner: Owner) -> None:
        self.has_passed = True
        self.patcher = Patcher()
        self._check, self._run, self._item, self._owner = check, check.run, item, owner
        self._body = _body_of(item)  # Now, since a plugin may put its own function in the item for the call.
        self._began = check.run.checker.now()
        self._normal = Trace(check.run.ownership.recorder, owner)
        self._short_sites: set[int] | None = None
        self._failures: dict[Stall, Outcome] = {}
        # A replay stalls the normal run, so that the failure is the test's own, with its traceback and --pdb.
        staller = None if check.token is None else Staller(check.token.stall, self._normal, check.children)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(stalling(check.probes, self._normal, staller))

    def close(self) -> None:
        self.patcher.undo()
        self._watching.close()

    def end_and_stall(self, tear_down: Callable[[], None], stash: dict[Any, Any]) -> None:
        __tracebackhide__ = True
        self._normal.begin_teardown()
        with self._watching:
            tear_down()
        try:
            if self.has_passed:
                self._stall(stash)
        except pytest.exit.Exception:
            raise
        except Exception as error:
            self._check.guard.caught(error)

    def _stall(self, stash: dict[Any, Any]) -> None:
        check, began = self._check, Real.monotonic()
        stalls = self._choose() if check.token is None else {check.token.stall: None}
        if not stalls:
            check.progress.tell(progress.NO_CHOICE, "")
            return
        if sys.gettrace() is not None and any(name in sys.modules for name in DEBUGGERS):
            check.give_up("a debugger is attached")
            return
        cancel_timeout(self._item)
        repeater = Repeater(self._item, stash, self._owner)
        runs = ExtraRuns(self._run, repeater, check.probes, check.children, self._normal)
        runs.short_sites = self._short_sites

        def run(stall: Stall | None) -> Outcome:
            outcome = runs.run(stall)
            if stall is not None and outcome.failure is not None:
                self._failures[stall] = outcome
            if stall is not None and (step := stalls.get(stall)) is not None:
                check.stamps.note(step, outcome.failure is not None)
            return outcome

        check.has_repeated = True
        with self._minding_leaks(), runs.unheard():
            verdict = search(list(stalls)[:_MOST_STALLS], run)
        for name in dict.fromkeys(f"{record.kind} '{record.name}'" for record in runs.left):
            self._run.queue.cannot_check(f"an extra run of the timing check left {name}, which could not be ended")
        self._conclude(verdict, len(stalls), f"{counted(runs.count, 'extra run')} in {Real.monotonic() - began:.1f} s")

    @contextlib.contextmanager
    def _minding_leaks(self) -> Iterator[None]:
        """The test is judged only after its extra runs, which would otherwise pass for its grace period."""
        leaks, inventory = self._run.checker.since(self._began, None), self._run.inventory
        for seconds in leaks.pauses():
            pause(seconds)
        outliving = [(group.root, finding) for group, finding in leaks.leaks() if not finding.baselined]
        yield
        inventory.new_look()
        for record, finding in outliving:
            if inventory.state_of(record) is State.GONE:
                self._run.queue.cannot_check(
                    f"{finding.kind} '{finding.name}' outlived the test and ended during its extra runs. "
                    "Run it without --threadguard-timing to check for the leak"
                )

    def _choose(self) -> dict[Stall, Step | None]:
        check, normal, queue = self._check, self._normal, self._run.queue
        for name in sorted(normal.sleeping_fixtures):
            queue.cannot_check(f"timing: fixture {name!r} sleeps in its set-up, which is not run again to be stalled")
        has_children = any(record.kind == "process" for record in self._run.inventory.records())
        parameters = getattr(getattr(self._item, "callspec", None), "params", {}).values()
        has_children |= any(step.starts_child for step in normal.steps)
        chooser = Chooser(normal, self._body, parameters, check.limit, has_children)
        chosen, self._short_sites = chooser.choose(check.stamps), chooser.sites_that_tell_time()
        if chosen and not CAN_STOP and has_children:
            queue.cannot_check("timing: child processes cannot be stalled on this platform")
        return {candidate.stall(check.limit): candidate.step for candidate in chosen}

    def _conclude(self, verdict: Verdict, stalls: int, cost: str) -> None:
        check = self._check
        if verdict.stall is not None:
            text = f"fails under a stall of {verdict.margin:.2g} s ({cost})"
            check.progress.tell(*progress.of_failure(text, self._report(verdict.stall, verdict.margin)))
        elif verdict.doubt is not None:
            check.give_up(verdict.doubt)
        elif check.token is not None:
            check.give_up("it passes under the replayed stall. If it has been changed, run --threadguard-timing again")
        else:
            check.progress.tell(progress.PASSED, f"still passes under a stall of {check.limit:g} s ({cost})")
            if stalls > _MOST_STALLS:
                self._run.queue.cannot_check(f"timing: only the {_MOST_STALLS} likeliest stalls were tried")

    def _report(self, stall: Stall, margin: float) -> bool:
        item, resolve, failed = self._item, self._run.stacks.resolve, self._failures[stall]
        staller: Any = failed.staller
        origin = relied_on(failed.trace, staller, staller.step, self._normal, self._body)
        held = max(staller.held, key=lambda each: any(info.user for info, _ in each.stack))
        place = held.stack or (() if stall.how is How.WAKE else staller.step.stack)
        token = Token(key_of(item), stall._replace(seconds=max(stall.seconds, _REPLAY_RESERVE * margin)))
        notes = [
            Note("stalled", frames=resolve(place) if place != origin.stack else ()),
            Note("margin", (f"{margin:.2g} s",)),
            Note(
                "failure", (failed.failure or "",), tuple(each for each in resolve(failed.failed_at) if each.user)[:1]
            ),
            Note("replay", (replay_command(item, token),)),
        ]
        is_work = origin.action is Action.SLEEP and not origin.is_main
        description = Description(
            message=f"timing: {item.nodeid} fails if {held.subject} is {margin:.2g} s late",
            notes=[note for note in notes if note.lines or note.frames],
            fix=_FIX_OF_WORK if is_work else _FIXES.get(origin.action, _FIXES[Action.SLEEP]),
        )
        creation = self._run.ownership.creation_for(self._owner)
        creation.stack = origin.stack
        return self._run.queue.report(
            Event("timing", item.name, creation, target_of(item), _severity(self._owner)), description
        )
