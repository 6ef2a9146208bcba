"""Search for a schedule that fails, make sure that the schedule is to blame, and cut it down."""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....runtime.patching import Patcher
from ....runtime.real import Real
from ..control.interception import intercept
from ..control.loops import ControlledLoops
from ..control.other_threads import OtherThreads
from ..control.plans import Chooser, Plan, Stall, Token
from ..control.scheduler import Scheduler
from ..control.stalls import Outcome, fails_from_lost_time_alone
from ..control.supervisor import Setting, Supervisor
from ..control.trials import CYCLE, ENDLESS, Subject, Trial, TrialFailure, run_trial
from ..control.trio_loops import ControlledTrio
from ..options import Options
from .first_use import FirstUse
from .strategy import Strategy

_SHORTEST_LIMIT = 5.0
_SLOWDOWN = 100
"""Tracing makes a tight loop up to this many times slower."""
_FROZEN_AT_START = 1000
"""3.12 starts with a few hundred. More, and the user has frozen objects, which we must not thaw."""
_FAILURES_IN_A_ROW = 3
"""If this many schedules fail before any has passed, we ask whether the test can run twice at all."""
_FEWEST_SCHEDULES = 24
"""No search ends early before this many, since a conflict may show only in a branch that a random schedule takes."""
_ATTEMPTS_WITH_IO = 5
"""Real I/O makes a schedule less than exact, so a failure gets this many runs in which to come again."""
_UNPROVEN_AT_MOST = 3
_SLOW_SHARE = 5
_FEWEST_STEPS_ALLOWED, _STEPS_FACTOR = 20_000, 30
"""A schedule may take this many steps, or this many times those of the longest that passed."""
NO_CHOICE = "no schedule had a choice, since nothing ran side by side"
_UNREPEATABLE = "the test cannot be repeated"


@dataclass(frozen=True)
class Result:
    schedules: int
    failed: Trial | None = None
    doubt: str | None = None
    remark: str = ""
    passed: int = 0
    late: int = 0
    """This many schedules failed from the lost time alone."""


class NormalRun(NamedTuple):
    seconds: float
    thread_failures: Collection[str]
    first_use: FirstUse | None


class Inconclusive(Exception):
    """The message says why."""


class Explorer:
    def __init__(self, subject: Subject, options: Options, setting: Setting, normal: NormalRun) -> None:
        normal_seconds, expected, first_use = normal
        self._points = setting.points
        self._first_use = first_use if first_use and first_use.changes else None
        self._always_first_use = False
        self._most_steps = math.inf
        self._options = options
        self._setting = setting
        self._other_threads = OtherThreads(setting.stacks)
        self._deadline = Real.monotonic() + options.time_limit
        seconds = min(max(_SHORTEST_LIMIT, normal_seconds * _SLOWDOWN), options.time_limit / 2)
        self._trial = functools.partial(run_trial, subject, seconds=seconds, expected=expected)
        self._seconds = seconds
        self._is_slow = False
        """A schedule that passed came near the time limit, so one that reaches it may only be slower."""
        self._paced = self._has_waited = False
        self._schedules = self._passed = self._late = 0
        self._unproven: list[str] = []
        """These failures did not come again under the same schedule."""
        self._witnesses: dict[bool, Plan] = {}
        """A witness is a schedule that passes, which shows that the scheduler alone does not break the test.

        We keep one with first use undone, and one without.
        """
        self._remark = ""

    def explore(self, token: Token | None = None) -> Result:
        patcher = Patcher()
        # A test that collects garbage would go through pytest's whole heap in every schedule.
        freezes = gc.get_freeze_count() <= _FROZEN_AT_START
        try:
            if freezes:
                gc.freeze()
            intercept(patcher)
            ControlledLoops(patcher, self._options.reorder_tasks)
            ControlledTrio(patcher)
            failed = self._search() if token is None else self._replay(token)
            return Result(self._schedules, failed, None, self._remark, self._passed, self._late)
        except Inconclusive as doubt:
            return Result(self._schedules, doubt=str(doubt))
        finally:
            patcher.undo()
            if freezes:
                gc.unfreeze()

    def _run(self, chooser: Chooser, is_confirming: bool = False) -> Trial:
        plan = chooser.plan
        if plan.paced != self._paced or self._always_first_use:
            chooser.plan = plan = replace(plan, paced=self._paced, first_use=plan.first_use or self._always_first_use)
        arguments = (self._setting, chooser, self._other_threads, self._most_steps, is_confirming)
        began = Real.monotonic()
        with self._first_use.undone() if self._first_use and plan.first_use else contextlib.nullcontext():
            trial = self._trial(lambda: Scheduler(*arguments))
        if _is_endless(trial) and trial.steps <= self._most_steps and self._is_slow:
            trial.failure, trial.doubt = None, f"a schedule reached its time limit of {self._seconds:.3g} s"
        if trial.passed:
            self._is_slow = self._is_slow or Real.monotonic() - began > self._seconds / _SLOW_SHARE
            allowed = max(_FEWEST_STEPS_ALLOWED, trial.steps * _STEPS_FACTOR)
            self._most_steps = allowed if self._most_steps == math.inf else max(self._most_steps, allowed)
        if self._other_threads.involved is not None:
            raise Inconclusive(f"the test works with thread '{self._other_threads.involved}', which it did not start")
        return trial

    def _replay(self, token: Token) -> Trial:
        self._paced, self._schedules = token.plan.paced, 1
        trial = self._run(Chooser(token.plan), is_confirming=True)
        if trial.doubt is not None:
            raise Inconclusive(trial.doubt)
        if trial.plan != token.plan or (trial.failure is None and trial.code != token.code):
            raise Inconclusive("the replay token no longer fits the code; run without it to explore again")
        if trial.failure is None:
            raise Inconclusive("the replayed schedule passed, so the token no longer fits the code or its inputs")
        return self._explained(trial)

    def _explained(self, failed: Trial) -> Trial:
        """Only a run that frees no container tells them all apart. It may change the test, so it must fail alike."""
        if failed.failure is not None and failed.failure.what not in (CYCLE, ENDLESS):
            exact = self._fail_again(replace(failed.plan, keeps_containers=True), failed, is_confirming=True)
            if exact and exact.failure and _places(exact.failure) == _places(failed.failure):
                return exact
        return failed

    def _search(self) -> Trial | None:
        strategy = Strategy(self._options.seed, self._first_use is not None and not self._always_first_use)
        suspect: Trial | None = None
        began, count = Real.monotonic(), self._options.count
        self._schedules = self._passed = self._late = 0
        while self._schedules < (max(count, _FEWEST_SCHEDULES) if suspect else count):
            conflicts_only = self._schedules >= _FEWEST_SCHEDULES and not suspect
            if conflicts_only and not strategy.has_untried_conflict():
                self._remark += "; no untried conflict is left"
                break
            if (chooser := strategy.next(conflicts_only)) is None:
                break
            if self._is_out_of_time(began, has_done_enough=not suspect and self._passed >= max(count / 2, 2)):
                break
            if (trial := self._try(chooser, strategy, is_first_failure=suspect is None)) is None:
                continue
            suspect = suspect or (trial if trial.failure else None)
            if suspect is None:
                continue
            if witness := self._witnesses.get(suspect.plan.first_use):
                if convicted := self._convict(suspect, witness):
                    return convicted
                suspect = None
            elif self._is_hopeless(trial):
                break
        if suspect is not None and suspect.failure is not None:
            return self._search_again(suspect.failure)
        self._check_conclusive(strategy)
        return None

    def _try(self, chooser: Chooser, strategy: Strategy, is_first_failure: bool) -> Trial | None:
        """Run one schedule and count it. Return None if it neither passed nor says anything of a race."""
        trial = self._run(chooser)
        self._schedules += 1
        first_use = trial.plan.first_use
        if first_use and first_use not in self._witnesses and not trial.passed and not self._always_first_use:
            self._remark = "; what the normal run set up on first use could not be set up again"
            return None
        if not trial.passed and self._is_only_late(trial):
            self._late += trial.failure is not None
            strategy.give_up_on()
            return None
        if trial.stall is not None and trial.stall.woke_for_nothing:
            strategy.give_up_on()
        strategy.learn(chooser, trial)
        if trial.failure is not None and is_first_failure:
            trial = self._on_a_clock_we_trust(trial)
        if trial.doubt is not None:
            raise Inconclusive(trial.doubt)
        if trial.passed:
            self._passed += 1
            self._witnesses.setdefault(first_use, trial.plan)
            self._has_waited = self._has_waited or not trial.trusts_its_clock
        return trial

    def _is_hopeless(self, trial: Trial) -> bool:
        """No schedule has passed so far. A bug that most of them hit is still a bug, so we look on if we can."""
        if _is_endless(trial):
            return self._schedules >= 2
        if self._schedules == _FAILURES_IN_A_ROW and True not in self._witnesses:
            self._check_repeatable()
            return not self._paced and self._passes_in_real_time()
        return True in self._witnesses and not self._always_first_use and self._schedules >= _FEWEST_SCHEDULES

    def _passes_in_real_time(self) -> bool:
        self._paced = True
        try:
            return self._run(Chooser(Plan())).passed
        finally:
            self._paced = False

    def _check_conclusive(self, strategy: Strategy) -> None:
        if self._unproven:
            raise Inconclusive(self._unproven[0])
        if not self._witnesses:
            raise Inconclusive(f"{_UNREPEATABLE}: it is skipped when it runs again")
        if self._has_waited:  # and perhaps for the other thread, through no lock or queue
            self._check_alone()
        if not strategy.has_choices:
            if "trio" in sys.modules and sys.platform != "linux":
                raise Inconclusive("no schedule had a choice; trio's tasks are varied on Linux only")
            hint = "; for asyncio tasks that only yield to each other, try reorder_tasks=True"
            raise Inconclusive(NO_CHOICE + ("" if self._options.reorder_tasks else hint))

    def _is_out_of_time(self, began: float, has_done_enough: bool) -> bool:
        """The likeliest schedules come first, so a search that has done half of them has a verdict."""
        now, limit, count = Real.monotonic(), self._options.time_limit, self._options.count
        if now + (now - began) / max(self._schedules, 1) <= self._deadline:
            return False
        ended = f"its time limit of {limit:g} s ended it after {self._schedules} of {count} schedules"
        if not has_done_enough:
            raise Inconclusive("; ".join([ended, *self._unproven[:1]]))
        self._remark += f"; {ended}"
        return True

    def _is_only_late(self, trial: Trial) -> bool:
        """Return whether it went wrong from the lost time alone."""
        plan, failure, record = trial.plan, trial.failure, trial.stall

        def run_with(stall: Stall) -> Outcome:
            control = self._run(Chooser(replace(plan, stall=stall)))
            # A run that got round the loop's stall does not show that the test bears it.
            has_lost_less = (
                record and record.loop_stalled_too and not (control.stall and control.stall.loop_stalled_too)
            )
            return Outcome(control.passed and not has_lost_less, control.stall)

        if record is not None and (plan.stall is not None or record.has_lost_time):
            return failure is None or (
                failure.what != CYCLE and fails_from_lost_time_alone(record, failure.is_a_check, run_with)
            )
        looked_too_soon = failure is not None and failure.is_a_check and trial.ends_after_a_pause
        return looked_too_soon and bool(plan.deviations) and self._run(Chooser(replace(plan, long_pauses=True))).passed

    def _check_alone(self) -> None:
        """An earlier test's leak is no part of this one, unless they share a lock or queue, which we see elsewhere."""
        creations = {ident: self._setting.ownership.running_thread(ident) for ident, _ in self._other_threads.alive({})}
        leaked = {ident for ident, creation in creations.items() if creation and creation.owner.lifetime.test}
        if other := self._other_threads.restless(leaked, running_user_code=True):
            raise Inconclusive(f"thread '{other}', which it did not start, ran beside every schedule")

    def _search_again(self, failure: TrialFailure) -> Trial | None:
        """Every schedule failed. The test needs first use, or cannot run twice, or cannot bear our clock, or us."""
        if True in self._witnesses and not self._always_first_use:
            self._always_first_use = True
            return self._search()
        if failure.what == ENDLESS:
            raise Inconclusive("it passes normally, but no schedule ended within its time limit")
        self._check_repeatable()
        self._check_alone()
        if not self._paced:
            self._paced = True
            if self._run(Chooser(Plan())).passed:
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

    def _convict(self, failed: Trial, witness: Plan) -> Trial | None:
        """Return None if the failure did not come again. Another schedule may still show it more reliably."""
        assert failed.failure is not None
        summary = failed.failure.summary
        failed = self._shrink(failed)
        attempts = range(1 if failed.trusts_its_clock else _ATTEMPTS_WITH_IO)
        # No regular pattern, so that a test that fails every second or third time does not fit it by chance.
        for must_fail in (False, True, True, False, False, True, False):
            if must_fail and not any(self._fail_again(failed.plan, failed) for _ in attempts):
                break
            if not must_fail and not self._run(Chooser(witness)).passed:
                raise Inconclusive(f"{_UNREPEATABLE}: after some runs {summary}, whatever the schedule")
        else:
            for _ in attempts:
                if (confirmed := self._fail_again(failed.plan, failed, is_confirming=True)) is not None:
                    return self._explained(confirmed)
        self._unproven.append(f"once {summary}, but the same schedule did not do that again")
        if failed.trusts_its_clock or len(self._unproven) == _UNPROVEN_AT_MOST:
            raise Inconclusive(self._unproven[0])
        return None

    def _fail_again(self, plan: Plan, failed: Trial, is_confirming: bool = False) -> Trial | None:
        trial = self._run(Chooser(plan), is_confirming)
        is_same = trial.failure and failed.failure and trial.failure.what == failed.failure.what
        return trial if is_same else None

    def _shrink(self, failed: Trial) -> Trial:
        for step in reversed(list(failed.plan.deviations)):
            if step in failed.plan.deviations and Real.monotonic() < self._deadline:
                fewer = {other: choice for other, choice in failed.plan.deviations.items() if other != step}
                smaller = self._fail_again(replace(failed.plan, deviations=fewer), failed)
                if smaller is not None and (smaller.trusts_its_clock or not failed.trusts_its_clock):
                    failed = smaller
        return failed


def _is_endless(trial: Trial) -> bool:
    return trial.failure is not None and trial.failure.what == ENDLESS


def _places(failure: TrialFailure) -> list[object]:
    return [note.frames for note in failure.notes]
