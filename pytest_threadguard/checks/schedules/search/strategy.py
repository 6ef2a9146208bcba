"""Choose which schedule to try next.

Most bugs need one thread held at one place while the others run on. So the places are swept one by one, the
likeliest first, with deeper and random schedules in between.
"""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..control.explanation import during_hold
from ..control.plans import Chooser, Offer, Plan, Stall, Start, Step, Visit
from ..control.switch_points import PointType
from ..control.touches import Touched
from ..control.trials import Trial

_SWEEP, _PAIRS, _RANDOM = range(3)
_TURNS = (_SWEEP, _SWEEP, _SWEEP, _PAIRS, _SWEEP, _SWEEP, _PAIRS, _RANDOM)
_RUNS_REMEMBERED = 200
_SECOND_LOOK = 1.0
"""A place goes this far back in the sweep when it is tried as the second of two switches."""
_MOST_LOOKS = 40
_CHANCES_OF_A_TIMER = 4
_PAIRS_ON_A_GUESS = 1
"""A call on an object that we do not see inside, such as a queue, only may conflict, so it gets this many pairs."""
_LOOP_KINDS = (PointType.TASK, PointType.MOCK, PointType.TIMER, PointType.IO)


class Conflicts:
    """Knows the places at which a thread touched data that another changed, or changed what another touched."""

    def __init__(self) -> None:
        self.shared: set[int] = set()
        self.unlocked: set[int] = set()
        """Here at least one of the two held no lock."""
        self.changes: set[int] = set()
        """Here the data of such a conflict is changed."""

    def learn(self, trial: Trial) -> bool:
        """Return whether a new conflict came to light."""
        known, touched = len(self.shared) + len(self.unlocked) + len(self.changes), Touched(trial.touches)
        named = Touched(touch for touch in trial.touches if touch.name)
        for touch in filter(touched.conflicts, trial.touches):
            point = trial.visits[touch.visit][2]
            self.shared.add(point.key)
            point.looks_left = math.inf
            if touch.name and named.conflicts(touch, unless_locked=True):
                self.unlocked.add(point.key)
                if touch.writes:
                    self.changes.add(point.key)
        return len(self.shared) + len(self.unlocked) + len(self.changes) > known

    def after_changes(self, visits: Sequence[Visit]) -> set[Step]:
        """Return the steps that come straight after a change to contested data, which others can then see."""
        return _steps_after(visits, {index for index, visit in enumerate(visits) if visit[2].key in self.changes})


def with_held(trial: Trial, times_paired: Counter[Step]) -> set[Step]:
    """Return the steps that others took while a thread was held, on data that it touched once it went on.

    The step after a change counts too, since the held thread may then see the work half done.
    """
    hold, visits = trial.holds[-1], trial.visits
    later = Touched(
        each for each in trial.touches if each.visit >= hold and visits[each.visit][1][0] == visits[hold][1][0]
    )
    meanwhile = during_hold(visits, trial.touches, hold)
    meanwhile = [each for each in meanwhile if each.name or times_paired[visits[each.visit][1]] < _PAIRS_ON_A_GUESS]
    contested = [each for each in meanwhile if later.conflicts(each, unless_locked=True)]
    changes = {each.visit for each in contested if each.writes and each.name}
    return {visits[each.visit][1] for each in contested} | _steps_after(visits, changes)


def _steps_after(visits: Sequence[Visit], changes: Container[int]) -> set[Step]:
    """Return the first step at a line that follows each of these visits in its own thread."""
    steps = set()
    has_changed: dict[int, bool] = {}
    for index, (actor, step, point, _, _) in enumerate(visits):
        if point.kind is PointType.LINE and has_changed.pop(actor, False):
            steps.add(step)
        if index in changes:
            has_changed[actor] = True
    return steps


def overtaken_steps(trial: Trial) -> set[Step]:
    """Return the steps that conflict with a later one of this run. A hold there changes who is first."""
    steps, later = set(), Touched()
    for touch in reversed(trial.touches):
        if later.conflicts(touch):
            steps.add(trial.visits[touch.visit][1])
        later.add(touch)
    return steps


class _Prospect(NamedTuple):
    score: float
    serial: int
    handicap: float
    """This part of the score does not change as conflicts come to light."""
    plan: Plan
    offer: Offer
    choice: int
    is_pair: bool = False


class Strategy:
    def __init__(self, seed: int, first_use: bool) -> None:
        """With `first_use`, some schedules begin with what the normal run set up undone."""
        self.has_choices = False
        self._dice = random.Random(seed)
        self._starts = [Plan(first_use=True), Plan()] if first_use else [Plan()]
        self._starts_used = [Start.CHILD_FIRST]
        self._sweep: list[_Prospect] = []
        self._pairs: list[_Prospect] = []
        """These are second switches, back to a held thread, at data that both use."""
        self._set_aside: list[_Prospect] = []
        """These showed no conflict when their turn came. They return to the sweep once a new one is known."""
        self._conflicts = Conflicts()
        self._times_queued: Counter[tuple[object, ...]] = Counter()
        self._times_paired: Counter[Step] = Counter()
        self._after_changes: set[int] = set()
        self._tried: set[tuple[tuple[int, ...], int | None]] = set()
        self._latest_timer: int | None = None
        self._lost_to: Counter[int | None] = Counter()
        self._explored: list[tuple[Plan, list[Offer]]] = []
        self._serial = itertools.count()
        self._turns = itertools.cycle(_TURNS)

    def next(self, conflicts_only: bool) -> Chooser | None:
        """Return None if the test has but one schedule."""
        self._latest_timer = None
        if self._starts:
            return Chooser(self._starts.pop())
        if not self.has_choices:
            return None
        turn = next(self._turns)
        while turn != _RANDOM and (queue := self._pairs if turn == _PAIRS and self._pairs else self._sweep):
            candidate = heapq.heappop(queue)
            if conflicts_only and not self._is_conflict(candidate):
                self._set_aside.append(candidate)
            elif self._is_open(candidate.offer):
                return self._take(candidate.plan, candidate.offer, candidate.choice)
        if self._explored and self._dice.random() < 0.6:
            plan, offers = self._dice.choice(self._explored)
            if self._is_open(offer := self._dice.choice(offers)):
                return self._take(plan, offer, self._dice.choice((1, self._dice.randint(1, offer.options))))
        return Chooser(Plan(self._dice.choice(self._starts_used)), random.Random(self._dice.random()))

    def _take(self, plan: Plan, offer: Offer, choice: int) -> Chooser:
        self._tried.add((offer.step[:2], offer.timer))
        self._latest_timer = offer.timer
        return Chooser(_extended(plan, offer, choice))

    def has_untried_conflict(self) -> bool:
        waiting = (each for each in (*self._pairs, *self._sweep) if self._is_open(each.offer))
        return bool(self._starts) or any(map(self._is_conflict, waiting))

    def _is_conflict(self, prospect: _Prospect) -> bool:
        """A second switch counts only at data that no lock guards, or at a place where none was tried yet."""
        plan, (step, point, _, timer) = prospect.plan, prospect.offer
        if point.runs_threads and (plan.deviations or (step[:2], timer) in self._tried):
            return False
        is_unlocked = point.key in self._conflicts.unlocked or prospect.is_pair
        if (plan.deviations or plan.stall) and (step[:2], timer) in self._tried:
            return is_unlocked and len(plan.deviations) < (2 if timer is None else 1)
        is_code = point.kind in (PointType.LINE, PointType.LOAD, PointType.STORE)
        return not is_code or point.key in self._conflicts.shared or point.key in self._after_changes

    def give_up_on(self) -> None:
        """The stall only lost time, or woke a poll for nothing. After a few such stalls a timer is left alone."""
        if self._latest_timer is not None:
            self._lost_to[self._latest_timer] += 1

    def _is_open(self, offer: Offer) -> bool:
        return self._lost_to[offer.timer] < _CHANCES_OF_A_TIMER

    def learn(self, chooser: Chooser, trial: Trial) -> None:
        plan, offers = chooser.followed, chooser.offers
        depth = len(plan.deviations) + (plan.stall is not None)
        self.has_choices = self.has_choices or bool(offers)
        if trial.started_threads and len(self._starts_used) == 1:
            self._starts.append(Plan(Start.LAST_JOB_FIRST))
            self._starts_used = list(Start)
        if offers and depth < 4 and len(self._explored) < _RUNS_REMEMBERED:
            self._explored.append((plan, offers))
        if self._conflicts.learn(trial):
            waiting, self._set_aside = [*self._sweep, *self._set_aside], []
            self._sweep = [each._replace(score=each.handicap + self._unlikeliness(each.offer)) for each in waiting]
            heapq.heapify(self._sweep)
        paired = with_held(trial, self._times_paired) if trial.holds and depth == 1 else set()
        self._queue_pairs(plan, [offer for offer in offers if offer.step in paired])
        self._queue(plan, [offer for offer in offers if offer.step not in paired], depth, trial)

    def _queue_pairs(self, plan: Plan, offers: list[Offer]) -> None:
        for offer in offers:
            self._times_paired[offer.step] += 1
            score = 0.1 * self._times_paired[offer.step] - _has_open_iterator(offer) + self._dice.random()
            heapq.heappush(self._pairs, _Prospect(score, next(self._serial), score, plan, offer, 1, is_pair=True))

    def _queue(self, plan: Plan, offers: list[Offer], depth: int, trial: Trial) -> None:
        if depth > 1:  # only a place that is new is worth so deep a look
            offers = [each for each in offers if (*each.step[:2], each.timer, False) not in self._times_queued]
        if not offers:
            return
        overtaken, after_changes = overtaken_steps(trial), self._conflicts.after_changes(trial.visits)
        nested = {step for _, step, point, _, locks in trial.visits if locks and point.kind is PointType.SYNC}
        here: Counter[tuple[object, ...]] = Counter()
        threads: defaultdict[int, set[int]] = defaultdict(set)
        for offer in offers:
            # A lock that is taken under another may close a cycle, so that is no repetition of taking it alone.
            key, point = (*offer.step[:2], offer.timer, offer.step in nested), offer.point
            looks = self._times_queued[key] - here[key]
            if looks > (0 if depth > 1 else _MOST_LOOKS):
                continue
            threads[point.key].add(offer.step[0])
            handicap = _repetition(offer, here[key]) + 0.5 * depth + 0.3 * (len(threads[point.key]) - 1)
            if plan.stall is not None and offer.timer is not None:
                handicap += 0.5  # few bugs need two stalls
            if looks > 0:
                handicap += 0.3 + (_SECOND_LOOK if depth or plan.first_use else 0)
            if offer.step in trial.after_wake_ups and point.frame is not None:
                handicap -= 0.5
                self._after_changes.add(point.key)
            elif offer.step in after_changes:
                self._after_changes.add(point.key)
            elif point.kind not in _LOOP_KINDS and offer.timer is None and not point.is_standard:
                handicap += 0 if offer.step in overtaken else 0.5
            here[key] += 1
            self._times_queued[key] += 1
            for choice in range(1, offer.options + 1 if offer.point.kind in _LOOP_KINDS else 2):
                fixed = handicap + 0.5 * (choice - 1) + self._dice.random()
                score = fixed + self._unlikeliness(offer)
                heapq.heappush(self._sweep, _Prospect(score, next(self._serial), fixed, plan, offer, choice))

    def _unlikeliness(self, offer: Offer) -> float:
        """Only the order of the sweep depends on these guesses."""
        point = offer.point
        if point.kind in _LOOP_KINDS or point.kind is PointType.TURN or point.key in self._after_changes:
            return 0
        if point.kind is PointType.SYNC:
            return 1.5 if point.frame is None or point.runs_threads else 0.1
        is_telling = point.changes_state or point.key in self._conflicts.changes or _has_open_iterator(offer)
        if point.key in self._conflicts.unlocked:
            return 0 if is_telling else 0.3
        if point.kind is PointType.LOAD:
            return 0.7 if point.key in self._conflicts.shared else 1.8
        if point.is_standard:
            return 0.2 if _has_open_iterator(offer) else 0.8 if point.changes_state else 1.7
        return 0.5 if is_telling or point.key in self._conflicts.shared else 1.2


def _has_open_iterator(offer: Offer) -> bool:
    return offer.step[2] > 1 and offer.point.is_loop


def _repetition(offer: Offer, earlier_offers: int) -> float:
    if offer.point.kind is PointType.TURN:
        return 0.2 * earlier_offers
    return max(earlier_offers - 1, 0) if _has_open_iterator(offer) else earlier_offers


def _extended(plan: Plan, offer: Offer, choice: int) -> Plan:
    if offer.timer is None:
        return replace(plan, deviations={**plan.deviations, offer.step: choice})
    others = {step: choice for step, choice in plan.deviations.items() if step != offer.step}
    if plan.stall is not None:
        if offer.step == plan.stall.step:
            return replace(plan, stall=Stall(offer.step, offer.timer, after=plan.stall.timer))
        if offer.point.kind is PointType.TURN:
            return replace(plan, deviations={**others, offer.step: 1})
        others[plan.stall.step] = 1
    return replace(plan, deviations=others, stall=Stall(offer.step, offer.timer))
