"""Search for a schedule that fails, make sure that the schedule is to blame, and cut it down."""

import functools
import gc
from collections.abc import Collection
from dataclasses import dataclass, replace

from ...model.findings import Severity
from ...runtime.interrupter import Interrupter
from ...runtime.patching import Patcher
from ...runtime.real import Real
from .interception import intercept
from .loops import Loops
from .other_threads import OtherThreads
from .plans import Chooser, Plan, Token
from .scheduler import Scheduler
from .strategy import Strategy
from .supervisor import Setting, Supervisor
from .switch_points import SwitchPoints
from .trials import Failure, Subject, Trial, run_trial

_SHORTEST_LIMIT = 5.0
_SLOWDOWN = 100
"""Tracing makes a tight loop up to this many times slower."""
_FROZEN_AT_START = 1000
"""3.12 starts with a few hundred. More, and the user has frozen objects, which we must not thaw."""
_WITNESS_SEARCH = 30
_UNREPEATABLE = "the test cannot be repeated"


@dataclass(frozen=True, kw_only=True)
class Options:
    count: int = 100
    seed: int = 0
    include: tuple[str, ...] = ()
    reorder_tasks: bool = False
    granularity: str = "line"
    time_limit: float = 20.0
    severity: Severity = Severity.ERROR


@dataclass(frozen=True)
class Result:
    schedules: int
    failed: Trial | None = None
    doubt: str | None = None


class Inconclusive(Exception):
    """The message says why."""


class Explorer:
    def __init__(
        self,
        subject: Subject,
        options: Options,
        setting: Setting,
        interrupter: Interrupter,
        normal_seconds: float,
        expected: Collection[str],
    ) -> None:
        self.points = SwitchPoints(setting.stacks, options.include, options.granularity == "opcode")
        self._options = options
        self._setting = setting
        self._other_threads = OtherThreads(setting.stacks)
        self._deadline = Real.monotonic() + options.time_limit
        seconds = min(max(_SHORTEST_LIMIT, normal_seconds * _SLOWDOWN), options.time_limit / 2)
        self._trial = functools.partial(run_trial, subject, interrupter=interrupter, seconds=seconds, expected=expected)
        self._paced = False
        self._schedules = 0
        self._witness: Plan | None = None
        """A schedule that passes, which shows that the scheduler alone does not break the test."""

    def explore(self, token: Token | None = None) -> Result:
        patcher = Patcher()
        # A test that collects garbage would go through pytest's whole heap in every schedule.
        freezes = gc.get_freeze_count() <= _FROZEN_AT_START
        try:
            if freezes:
                gc.freeze()
            intercept(patcher)
            Loops(patcher, self._options.reorder_tasks)
            failed = self._search() if token is None else self._replay(token)
            return Result(self._schedules, failed)
        except Inconclusive as doubt:
            return Result(self._schedules, doubt=str(doubt))
        finally:
            patcher.undo()
            if freezes:
                gc.unfreeze()

    def _run(self, chooser: Chooser) -> Trial:
        chooser.plan = replace(chooser.plan, paced=self._paced)
        trial = self._trial(lambda: Scheduler(self._setting, self.points, chooser, self._other_threads))
        if self._other_threads.involved is not None:
            raise Inconclusive(f"the test works with thread '{self._other_threads.involved}', which it did not start")
        return trial

    def _replay(self, token: Token) -> Trial:
        self._paced, self._schedules = token.plan.paced, 1
        trial = self._run(Chooser(token.plan))
        if trial.doubt is not None:
            raise Inconclusive(trial.doubt)
        if trial.plan != token.plan or (trial.failure is None and trial.code != token.code):
            raise Inconclusive("the replay token no longer fits the code; run without it to explore again")
        if trial.failure is None:
            raise Inconclusive("the replayed schedule passed, so the token no longer fits the code or its inputs")
        return trial

    def _search(self) -> Trial | None:
        strategy = Strategy(self._options.seed)
        group: Trial | None = None
        began = Real.monotonic()
        while (self._schedules < self._options.count or group) and (chooser := strategy.next()) is not None:
            now = Real.monotonic()
            if now + (now - began) / max(self._schedules, 1) > self._deadline:
                limit, count = self._options.time_limit, self._options.count
                raise Inconclusive(
                    f"its time limit of {limit:g} s ended it after {self._schedules} of {count} schedules"
                )
            trial = self._run(chooser)
            self._schedules += 1
            strategy.learn(chooser, trial.started_threads)
            if trial.failure is not None and group is None:
                trial = self._on_a_clock_we_trust(trial)
                group = trial if trial.failure else None
            if trial.doubt is not None:
                raise Inconclusive(trial.doubt)
            if trial.passed and self._witness is None:
                self._witness = trial.plan
            if group is not None and self._witness is not None:
                return self._convict(group, self._witness)
            if group is not None and self._schedules >= _WITNESS_SEARCH:
                break
        if group is not None and group.failure is not None:
            return self._search_in_real_time(group.failure)
        if self._witness is None:
            raise Inconclusive(f"{_UNREPEATABLE}: it is skipped when it runs again")
        self._check_alone()
        if not strategy.has_choices:
            hint = (
                ""
                if self._options.reorder_tasks
                else "; for tasks that only yield to each other, try reorder_tasks=True"
            )
            raise Inconclusive(f"no schedule had a choice, since nothing ran side by side{hint}")
        return None

    def _check_alone(self) -> None:
        if other := self._other_threads.restless({}, running_user_code=True):
            raise Inconclusive(f"thread '{other}', which it did not start, ran beside every schedule")

    def _search_in_real_time(self, failure: Failure) -> Trial | None:
        """Every schedule failed. Either the test cannot run twice, or it cannot bear our clock, or us."""
        self._check_repeatable()
        self._check_alone()
        if not self._paced:
            self._paced = True
            if self._run(Chooser(Plan())).passed:
                self._schedules = 0
                return self._search()
        raise Inconclusive(f"it passes normally, but under every schedule {failure.summary}")

    def _on_a_clock_we_trust(self, failed: Trial) -> Trial:
        """Virtual time runs ahead of whatever we do not control. If that explains the failure, give it up."""
        if self._paced or failed.trusts_its_clock:
            return failed
        self._paced = True
        paced = self._run(Chooser(failed.plan))
        if paced.failure is None:
            self._check_alone()
            return paced
        self._paced = False
        return failed

    def _check_repeatable(self) -> None:
        plain = self._trial(lambda: Supervisor(self._setting))
        if plain.failure is not None and plain.failure.kind != "deadlock":
            plain = self._trial(lambda: Supervisor(self._setting))  # or was it the bug, met by chance?
            if plain.failure is not None:
                raise Inconclusive(f"{_UNREPEATABLE}: on a second run {plain.failure.summary}")

    def _convict(self, failed: Trial, witness: Plan) -> Trial:
        assert failed.failure is not None
        summary = failed.failure.summary
        failed = self._shrink(failed)
        # No regular pattern, so that a test that fails every second or third time does not fit it by chance.
        for must_fail in (False, True, True, False, False, True, False, True):
            if must_fail and not any(self._stack_cache(failed.plan, failed) for _ in range(self._attempts(failed))):
                raise Inconclusive(f"once {summary}, but the same schedule did not do that again")
            if not must_fail and not self._run(Chooser(witness)).passed:
                raise Inconclusive(f"{_UNREPEATABLE}: after some runs {summary}, whatever the schedule")
        return failed

    @staticmethod
    def _attempts(failed: Trial) -> int:
        """Real I/O makes a schedule less than exact."""
        return 1 if failed.trusts_its_clock else 3

    def _stack_cache(self, plan: Plan, failed: Trial) -> Trial | None:
        trial = self._run(Chooser(plan))
        is_same = trial.failure and failed.failure and trial.failure.what == failed.failure.what
        return trial if is_same else None

    def _shrink(self, failed: Trial) -> Trial:
        for step in reversed(list(failed.plan.deviations)):
            if step in failed.plan.deviations and Real.monotonic() < self._deadline:
                fewer = {other: choice for other, choice in failed.plan.deviations.items() if other != step}
                smaller = self._stack_cache(replace(failed.plan, deviations=fewer), failed)
                if smaller is not None and (smaller.trusts_its_clock or not failed.trusts_its_clock):
                    failed = smaller
        return failed
