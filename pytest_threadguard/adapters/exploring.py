"""`@pytest.mark.explore_schedules`: supervise a test's normal run, then repeat it under the scheduler."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..checks.schedules.explorer import Explorer, Options, Result
from ..checks.schedules.hashing import StableHashes
from ..checks.schedules.places import checksum
from ..checks.schedules.plans import Token
from ..checks.schedules.supervisor import Setting, Supervisor
from ..checks.schedules.trials import Failure, deadlock_of, thread_failures
from ..checks.schedules.watchdog import Watchdog
from ..checks.sync.hooks import Hooks, uses_green_threads
from ..checks.sync.primitives import Instrumentation
from ..core.assessor import Event
from ..core.findings import Note, Severity, without_parameters
from ..core.names import code_of
from ..core.owners import Owner
from ..core.parsing import BadValue
from ..core.patching import Patcher
from ..core.real import Real
from ..core.stacks import RawStack
from ..core.tracking import Description
from ..reports.text import counted, frame_lines
from . import markers, pytest_private
from .exploring_options import options_of
from .repeating import Repeater, end_other_checks

if TYPE_CHECKING:
    from .run import Run

_SHIELD = "the schedule check"
_DEBUGGERS = ("pydevd", "debugpy")
_FIXES = {
    "interleaving": "make the steps that were split one step, under one lock, or make one side wait for the other",
    "deadlock": "take locks in one order everywhere, and wait in a loop on a condition that the other side sets",
}


class Interrupted(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """pytest's own kind of failure: `except Exception` lets it pass, and fixtures are still torn down."""


def register(run: "Run") -> None:
    run.config.pluginmanager.register(Exploring(run), "threadguard-exploring")


def _test_key(item: pytest.Item) -> int:
    # pytest-xdist appends "@group" under --dist=loadgroup.
    return checksum(f"{without_parameters(item.nodeid)} {item.name}")


class Exploring:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._test: MarkedTest | None = None
        self._token: Token | None = None
        self._problem: str | None = None
        StableHashes(run.engine.patcher)
        if text := run.config.getoption("threadguard_replay"):
            try:
                self._token = Token.parse(text)
            except BadValue as error:
                self._problem = f"--threadguard-replay: {error}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._problem is not None:
            if not self._run.results.is_worker:
                raise pytest.UsageError(self._problem)
            self._run.usage_error = self._problem
        elif self._token is not None and all(_test_key(item) != self._token.test for item in session.items):
            self._run.engine.cannot_check("inconclusive: the replay token fits none of the selected tests")
        return (yield)

    # Registered late, so it runs after the test has begun and before its fixtures are set up.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._close()
        try:
            options = options_of(item)
        except markers.MarkerError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        engine = self._run.engine
        owner = engine.ownership.test
        if options is None or options.severity is Severity.OFF or owner is None or self._problem:
            return
        if self._token is not None and self._token.test != _test_key(item):
            return
        if not isinstance(item, pytest.Function):
            engine.cannot_check("inconclusive: only test functions and methods can be repeated")
        elif uses_green_threads():
            engine.cannot_check("inconclusive: gevent or eventlet has replaced threads")
        elif Hooks.controller is not None:
            engine.cannot_check("inconclusive: it runs inside another test that is being explored")
        else:
            with engine.shield(_SHIELD):
                self._test = MarkedTest(self._run, item, owner, options, self._token)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if self._test is None:
            return (yield)
        with self._test.phase():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if self._test is not None and self._test.is_between_phases():
            self._test.normal.limit_to(None)
        report = yield
        if self._test is not None and (report.failed or (report.skipped and not hasattr(report, "context"))):
            self._test.is_worth_exploring = False
        return report

    def pytest_enter_pdb(self) -> None:
        if self._test is not None:
            self._test.leave_to_debugger()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._test is None:
            return (yield)
        patcher = Patcher()
        patcher.wrap(
            pytest_private.setup_state(item), "teardown_exact", functools.partial(self._test.around_teardown, patcher)
        )
        try:
            return (yield)
        finally:
            patcher.undo()
            self._close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()

    def _close(self) -> None:
        test, self._test = self._test, None
        if test is not None:
            with self._run.engine.shield(_SHIELD):
                test.close()


class MarkedTest:
    def __init__(self, run: "Run", item: pytest.Function, owner: Owner, options: Options, token: Token | None) -> None:
        self.is_worth_exploring = True
        self._run, self._engine = run, run.engine
        self._item, self._owner, self._options, self._token = item, owner, options, token
        self._is_debugged = any(name in sys.modules for name in _DEBUGGERS)
        self._is_in_phase = False
        self._began = Real.monotonic()
        self._whole, self._normal_run = contextlib.ExitStack(), contextlib.ExitStack()
        self._whole.callback(Instrumentation().close)
        self._watchdog = Watchdog(self._guard, Interrupted)
        self._whole.callback(self._watchdog.close)
        self._whole.enter_context(self._normal_run)
        self._setting = Setting(run.engine, self._interruption, self._watchdog.interrupt)
        self.normal = Supervisor(self._setting)
        self._raised: list[Failure] = []
        self._normal_run.callback(self._end_normal_run)
        self.normal.open()
        self._watchdog.watch(self.normal)
        self._start_the_clock()

    def close(self) -> None:
        self._whole.close()

    def _guard(self, step: Callable[[], None]) -> None:
        with self._engine.shield(_SHIELD):
            step()

    def _interruption(self, reason: str) -> BaseException:
        lines = [f"threadguard: {reason}"]
        for note in self.normal.last_seen:
            lines += [*note.lines, *(f"    {line}" for line in frame_lines(note.frames))]
        error: BaseException = Interrupted("\n".join(lines), pytrace=False)
        return error

    def _start_the_clock(self) -> None:
        self.normal.limit_to(None if self._is_debugged else self._options.time_limit)

    def leave_to_debugger(self) -> None:
        self._is_debugged = True
        self.normal.limit_to(None)

    def is_between_phases(self) -> bool:
        return not self._is_in_phase

    @contextlib.contextmanager
    def phase(self) -> Generator[None]:
        __tracebackhide__ = True
        self._is_in_phase = True
        self._start_the_clock()
        with thread_failures(self.normal, passing_on=True) as raised:
            try:
                yield
            finally:
                self.normal.limit_to(None)
                self._is_in_phase = False
                self._raised += raised

    def _end_normal_run(self) -> None:
        self._watchdog.watch(None)
        self.normal.close()
        if (failure := deadlock_of(self.normal)) is not None:
            self._report(failure, "on its normal run", (), ())

    def around_teardown(self, patcher: Patcher, teardown: Callable[[Any], None]) -> Callable[[Any], None]:
        """Between the test's own fixtures and the wider ones is the only moment at which it can run again."""

        def teardown_exact(next_item: Any) -> None:
            __tracebackhide__ = True
            patcher.undo()
            stash = pytest_private.stash_contents(self._item).copy()
            try:
                with self._normal_run, self.phase():
                    teardown(self._item.parent)
                if self.is_worth_exploring and self.normal.stop_reason is None:
                    self._explore(stash)
            finally:
                self.close()
                teardown(next_item)

        return teardown_exact

    def _explore(self, stash: dict[Any, Any]) -> None:
        __tracebackhide__ = True
        item, seconds = self._item, Real.monotonic() - self._began
        if self._is_debugged and sys.gettrace() is not None:
            self._engine.cannot_check("inconclusive: a debugger is attached")
            return
        if cancel_timeout := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
            cancel_timeout(item=item)  # it was meant for one run, and we have limits of our own
        self.normal.await_stragglers(self._owner.lifetime.policy.grace)
        repeater = Repeater(self._run, item, stash, self._owner)
        expected = {failure.what for failure in self._raised}
        explorer = Explorer(repeater, self._options, self._setting, self._watchdog, seconds, expected)
        end_other_checks(item.config)
        try:
            with repeater.unreported():
                result = explorer.explore(self._token)
            site = explorer.places.site_of(code_of(item.function))
            self._conclude(result, [] if site is None else [(site, 0)])
        except pytest.exit.Exception:
            raise
        except Exception as error:
            self._engine.shield(_SHIELD).__exit__(None, error, error.__traceback__)

    def _conclude(self, result: Result, stack: RawStack) -> None:
        item, failed = self._item, result.failed
        if result.doubt is not None:
            self._engine.cannot_check(f"inconclusive: {result.doubt}")
        elif failed is None or failed.failure is None:
            self._run.results.remarks.append(f"explored: {item.nodeid}: {counted(result.schedules, 'schedule')} passed")
        else:
            token = Token(_test_key(item), failed.code, failed.plan)
            nodeid = item.nodeid if item.nodeid.endswith(item.name) else item.nodeid.rpartition("@")[0] or item.nodeid
            relative: Callable[[Any], Any] = item.config.cwd_relative_nodeid
            command = f"pytest {shlex.quote(str(relative(nodeid)))} --threadguard-replay={token}"
            notes = (Note("schedule", tuple(failed.story)), Note("replay", (command,)))
            when = "under the replayed schedule" if self._token else f"under schedule {result.schedules}"
            self._report(failed.failure, when, notes, stack)

    def _report(self, failure: Failure, when: str, notes: tuple[Note, ...], stack: RawStack) -> None:
        item = self._item
        birth = self._engine.ownership.birth_for(self._owner)
        birth.stack = stack
        target = f"{item.module.__name__}.{'.'.join(without_parameters(item.nodeid).split('::')[1:])}"
        message = f"{failure.kind} in {item.nodeid}, {when}: {failure.summary}"
        description = Description(message=message, notes=(*failure.notes, *notes), fix=_FIXES[failure.kind])
        self._engine.report(Event(failure.kind, item.name, birth, target, self._options.severity), description)
