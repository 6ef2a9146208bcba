"""Serve `explore_schedules` and `--threadguard-explore`: supervise a normal run, then repeat it under the scheduler."""

import contextlib
import math
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ...model.findings import Note
from ...model.parsing import BadValue, is_stall_token
from ...model.severity import Severity
from ...ownership.records import Description, Event
from ...recorder.code_info import RawStack
from ...recorder.owners import Owner
from ...reports.text import counted, printable
from ...run import RUN
from ...runtime.cpython import get_frame
from ...runtime.cpython_sync import CHECK_LOOP_OPEN, why_untested
from ...runtime.known_code import DEBUGGERS
from ...runtime.names import code_of
from ...runtime.patching import Function, Patcher
from ...runtime.real import Real, uses_green_threads
from .. import progress
from ..repeating import Repeater, cancel_timeout, key_of, replay_command, split_teardown, target_of
from ..sync.hooks import Hooks
from ..sync.primitives import Instrumentation
from .control.interception import StableHashes
from .control.plans import Token
from .control.supervisor import Setting, Supervisor
from .control.switch_points import SwitchPoints
from .control.trials import TrialFailure, deadlock_of, thread_failures
from .options import Options, defaults_of, options_of, options_of_flag
from .search.explorer import NO_CHOICE, Explorer, NormalRun, Result
from .search.first_use import FirstUse

_CHECK_NAME = "the schedule check"
_TIMING_ADVICE = "it relies on timing, and --threadguard-timing says where"
_FIXES = {
    "interleaving": "make the steps that were split one step, under one lock, or make one side wait for the other",
    "cancelled": "a task can be cancelled at any await: undo what it has begun in a finally that covers them all",
    "deadlock": "take locks in one order everywhere, and wait in a loop on a condition that the other side sets",
}


class Interrupted(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """This is pytest's own kind of failure, so `except Exception` lets it pass and fixtures are still torn down."""


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Exploring(config), "threadguard-schedules-hooks")


def _why_unexplorable(item: pytest.Item) -> str:
    if not isinstance(item, pytest.Function):
        return "only test functions and methods can be repeated"
    if uses_green_threads():
        return "gevent or eventlet has replaced threads"
    if Hooks.controller is not None:
        return "it runs inside another test that is being explored"
    return why_untested()


class Exploring:
    def __init__(self, config: pytest.Config) -> None:
        self._ownership = config.stash[RUN].ownership
        self._queue = config.stash[RUN].queue
        self._results = config.stash[RUN].results
        self._test: ExploredTest | None = None
        self._token: Token | None = None
        self._problem: str | None = None
        self._defaults = defaults_of(config)
        for_all = options_of_flag(config, self._defaults)
        self._for_all = None if config.stash[RUN].policies.is_dry_run else for_all
        self._progress = progress.Progress(config)
        if self._for_all is not None:
            config.pluginmanager.register(self._progress, "threadguard-schedules-progress")
        StableHashes(config.stash[RUN].patcher)
        if (text := config.getoption("threadguard_replay")) and not is_stall_token(text):
            try:
                self._token = Token.parse(text)
            except BadValue as error:
                self._problem = f"--threadguard-replay: {error}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._problem is not None:
            if not self._results.is_worker:
                raise pytest.UsageError(self._problem)
            self._results.usage_error = self._problem
        elif self._token is not None and all(key_of(item) != self._token.test for item in session.items):
            self._queue.cannot_check("inconclusive: the replay token fits none of the selected tests")
        return (yield)

    # Registered late, so it runs after the test has begun and before its fixtures are set up.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._close()
        marked = options_of(item, self._for_all or self._defaults)
        # A token is enough to replay what the flag found.
        options, owner = marked or self._for_all or (self._defaults if self._token else None), self._ownership.test
        if options is None or options.severity is Severity.OFF or owner is None or self._problem:
            return
        if self._token is not None and self._token.test != key_of(item):
            return
        if marked is None and not isinstance(item, pytest.Function):
            return
        if reason := _why_unexplorable(item):
            self._queue.cannot_check(f"inconclusive: {reason}")
            self._progress.tell(progress.INCONCLUSIVE, f"inconclusive: {reason}")
        elif isinstance(item, pytest.Function):
            with self._queue.guard(_CHECK_NAME):
                self._test = ExploredTest(item, owner, options, self._token, self._progress.tell)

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
        split_teardown(item, patcher, self._test.end_and_explore)
        try:
            return (yield)
        finally:
            patcher.undo()
            self._close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.getoption("verbose") <= 0:  # or the summary has every remark
            for remark in self._results.remarks:
                if _TIMING_ADVICE in remark:
                    terminalreporter.write_line(f"threadguard: {printable(remark)}")

    def _close(self) -> None:
        test, self._test = self._test, None
        if test is not None:
            with self._queue.guard(_CHECK_NAME):
                test.close()


class ExploredTest:
    """Supervises the normal run of one test, and explores it in the middle of its teardown."""

    def __init__(
        self,
        item: pytest.Function,
        owner: Owner,
        options: Options,
        token: Token | None,
        tell: Callable[[str, str], None],
    ) -> None:
        self.is_worth_exploring = True
        self._run = run = item.config.stash[RUN]
        self._guard = run.queue.guard(_CHECK_NAME)
        self._tell = tell
        self._is_marked = item.get_closest_marker("explore_schedules") is not None
        self._item, self._owner, self._options, self._token = item, owner, options, token
        self._is_debugged = any(name in sys.modules for name in DEBUGGERS)
        self._is_in_phase = False
        self._began = Real.monotonic()
        self._whole, self._normal_run = contextlib.ExitStack(), contextlib.ExitStack()
        self._whole.callback(Instrumentation().close)
        self._points = SwitchPoints(
            run.stacks, options.include, options.granularity == "opcode", code_of(item.function)
        )
        self._setting = Setting(run, self._points, self._guard, Interrupted, (AssertionError, pytest.fail.Exception))
        self._whole.callback(self._setting.close)
        self._whole.enter_context(self._normal_run)
        self.normal = Supervisor(self._setting)
        self._raised: list[TrialFailure] = []
        self._first_use: FirstUse | None = None
        self.normal.on_first_start = self._on_first_start
        self._watch_tasks()
        self._normal_run.callback(self._end_normal_run)
        self.normal.open()
        self._start_the_clock()

    def close(self) -> None:
        self._whole.close()

    def _watch_tasks(self) -> None:
        def watch(real: Function) -> Function:
            def check_open(loop: Any, /) -> Any:
                __tracebackhide__ = True
                # A task of a loop that is not running yet is the test itself.
                if self._first_use is None and get_frame(1).f_code.co_name == "create_task" and loop.is_running():
                    self._on_first_start()
                return real(loop)

            return check_open

        patcher = Patcher()
        self._normal_run.callback(patcher.undo)
        patcher.when_imported("asyncio", lambda module: patcher.wrap(module.BaseEventLoop, CHECK_LOOP_OPEN, watch))

    def _on_first_start(self) -> None:
        with self._guard:
            self._first_use = self._first_use or FirstUse(self._points.is_explored_module)

    def _start_the_clock(self) -> None:
        limit = self._options.time_limit if self._is_marked else math.inf  # nobody chose a limit for this test
        self.normal.limit_to(None if self._is_debugged else limit)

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
        self.normal.close()
        if (failure := deadlock_of(self.normal)) is not None:
            is_reported = self._report(failure, "on its normal run", (), ())
            self._tell(*progress.of_failure("deadlock on its normal run", is_reported))

    def end_and_explore(self, tear_down: Callable[[], None], stash: dict[Any, Any]) -> None:
        __tracebackhide__ = True
        try:
            with self._normal_run, self.phase():
                tear_down()
            is_concurrent = self._is_marked or self._first_use is not None or self._token is not None
            if self.is_worth_exploring and is_concurrent and self.normal.stop_reason is None:
                self._explore(stash)
        finally:
            self.close()

    def _explore(self, stash: dict[Any, Any]) -> None:
        __tracebackhide__ = True
        item, seconds = self._item, Real.monotonic() - self._began
        if self._is_debugged and sys.gettrace() is not None:
            self._conclude(Result(0, doubt="a debugger is attached"), [], 0)
            return
        cancel_timeout(item)
        self.normal.await_stragglers(self._owner.lifetime.policy.grace)
        repeater = Repeater(item, stash, self._owner)
        expected = {failure.what for failure in self._raised}
        self._run.inventory.notify("before_repeat")
        try:
            if self._first_use is not None:
                self._first_use.compare()
            normal = NormalRun(seconds, expected, self._first_use)
            explorer = Explorer(repeater, self._options, self._setting, normal)
            with repeater.unreported():
                result = explorer.explore(self._token)
            info = self._points.info_of(self._points.test)
            self._conclude(result, [] if info is None else [(info, 0)], Real.monotonic() - self._began - seconds)
        except pytest.exit.Exception:
            raise
        except Exception as error:
            self._guard.caught(error)

    def _conclude(self, result: Result, stack: RawStack, seconds: float) -> None:
        item, failed = self._item, result.failed
        if result.doubt is not None:
            has_choice = not result.doubt.startswith(NO_CHOICE)
            self._tell(progress.INCONCLUSIVE if has_choice else progress.NO_CHOICE, f"inconclusive: {result.doubt}")
            if has_choice or self._is_marked:
                self._run.queue.cannot_check(f"inconclusive: {result.doubt}")
        elif failed is None or failed.failure is None:
            passed = f"{counted(result.passed, 'schedule')} passed"
            late = f", and {result.late} failed from lost time alone: {_TIMING_ADVICE}" if result.late else ""
            self._tell(progress.PASSED, f"{passed} in {seconds:.1f} s{late}{result.remark}")
            if self._is_marked or late:
                self._run.results.remarks.append(f"explored: {item.nodeid}: {passed}{late}{result.remark}")
        else:
            token = Token(key_of(item), failed.code, failed.plan)
            notes = (Note("schedule", tuple(failed.log)), Note("replay", (replay_command(item, token),)))
            when = "under the replayed schedule" if self._token else f"under schedule {result.schedules}"
            is_cancelled = failed.stall is not None and failed.stall.cancelled is not None
            is_reported = self._report(failed.failure, when, notes, stack, "cancelled" if is_cancelled else "")
            self._tell(*progress.of_failure(f"{failed.failure.kind} under schedule {result.schedules}", is_reported))

    def _report(
        self, failure: TrialFailure, when: str, notes: tuple[Note, ...], stack: RawStack, cause: str = ""
    ) -> bool:
        item = self._item
        creation = self._run.ownership.creation_for(self._owner)
        creation.stack = stack
        target = target_of(item)
        message = f"{failure.kind} in {item.nodeid}, {when}: {failure.summary}"
        description = Description(message=message, notes=(*failure.notes, *notes), fix=_FIXES[cause or failure.kind])
        event = Event(failure.kind, item.name, creation, target, self._options.severity)
        return self._run.queue.report(event, description)
