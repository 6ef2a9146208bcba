"""Choose which schedule to try next.

Most bugs need one thread held at one place while the others run on. So the places are swept one by one, the
likeliest first, with deeper and random schedules in between.
"""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import spelling
from ..control.plans import Chooser, Offer, Plan, Stall, Start, Step, Visit
from ..control.switch_points import PointType, SwitchPoint
from ..control.trials import Trial

_SWEEP, _PAIRS, _RANDOM = range(3)
_TURNS = (_SWEEP, _SWEEP, _SWEEP, _PAIRS, _SWEEP, _SWEEP, _PAIRS, _RANDOM)
_RUNS_REMEMBERED = 200
_SECOND_LOOK = 1.0
"""A place goes this far back in the sweep when it is tried as the second of two switches."""
_MOST_LOOKS = 40
_CHANCES_OF_A_TIMER = 4
_LOOP_KINDS = (PointType.TASK, PointType.MOCK, PointType.TIMER, PointType.IO)


class Conflicts:
    def __init__(self) -> None:
        self._seen: set[tuple[int, SwitchPoint, bool]] = set()
        self._users: defaultdict[str, set[int]] = defaultdict(set)
        self._writers: defaultdict[str, set[int]] = defaultdict(set)
        self._unlocked: set[str] = set()
        self._contested: set[str] = set()

    def learn(self, visits: Iterable[Visit]) -> bool:
        """Return whether a new conflict came to light. There is none on data that is only ever touched under a lock."""
        fresh = {(actor, point, locks > 0) for actor, _, point, _, locks in visits} - self._seen
        self._seen |= fresh
        names: set[str] = set()
        for actor, point, is_locked in fresh:
            for found, actors in ((point.data.uses, self._users), (point.data.writes, self._writers)):
                names |= found
                self._unlocked.update(() if is_locked else found)
                for name in found:
                    actors[name].add(actor)
        contested = {name for name in (names & self._unlocked) - self._contested if self._is_contested(name)}
        self._contested |= contested
        return bool(contested)

    def _is_contested(self, name: str) -> bool:
        users, writers = self._users[name], self._writers[name]
        return bool(users and writers) and len(users | writers) > 1

    def involve(self, point: SwitchPoint) -> bool:
        return not self._contested.isdisjoint(point.data.names)

    def after_changes(self, visits: Iterable[Visit]) -> set[Step]:
        """Return the steps that come straight after a change to contested data, which others can then see."""
        steps = set()
        has_changed: dict[int, bool] = {}
        for actor, step, point, _, _ in visits:
            if point.kind is PointType.LINE:
                if has_changed.get(actor):
                    steps.add(step)
                has_changed[actor] = not self._contested.isdisjoint(point.data.writes)
        return steps

    def with_held(self, visits: Sequence[Visit], hold: int) -> set[Step]:
        """Return the steps that others took while a thread was held, on data that it touched once it went on."""
        held = visits[hold][1][0]
        later = {point for _, step, point, _, _ in visits[hold:] if step[0] == held}
        writes = {name for point in later for name in point.data.writes} & self._contested
        uses = {name for point in later for name in point.data.uses} & self._contested
        steps = set()
        for _, step, point, _, _ in visits[hold + 1 :]:
            if step[0] == held:
                break
            if point.data.uses & writes or point.data.writes & uses:
                steps.add(step)
        return steps


def overtaken_steps(visits: Sequence[Visit]) -> set[Step]:
    """Return the steps whose data another thread or job touched later in this run.

    A hold there changes who is first.
    """
    steps = set()
    later: dict[str, int | None] = {}  # by name: the one actor that touches it later, or None for several
    for actor, step, point, _, _ in reversed(visits):
        for name in point.data.names:
            if later.setdefault(name, actor) != actor:
                later[name] = None
                steps.add(step)
    return steps


class _Prospect(NamedTuple):
    score: float
    serial: int
    handicap: float
    """This part of the score does not change as conflicts come to light."""
    plan: Plan
    offer: Offer
    choice: int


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
        self._conflicts = Conflicts()
        self._times_queued: Counter[tuple[object, ...]] = Counter()
        self._times_paired: Counter[Step] = Counter()
        self._after_changes: set[int] = set()
        self._excuses: Counter[int | None] = Counter()
        self._explored: list[tuple[Plan, list[Offer]]] = []
        self._serial = itertools.count()
        self._turns = itertools.cycle(_TURNS)

    def next(self) -> Chooser | None:
        """Return None if the test has but one schedule."""
        if self._starts:
            return Chooser(self._starts.pop())
        if not self.has_choices:
            return None
        turn = next(self._turns)
        while turn != _RANDOM and (queue := self._pairs if turn == _PAIRS and self._pairs else self._sweep):
            candidate = heapq.heappop(queue)
            if self._is_open(candidate.offer):
                return Chooser(_extended(candidate.plan, candidate.offer, candidate.choice))
        if self._explored and self._dice.random() < 0.6:
            plan, offers = self._dice.choice(self._explored)
            if self._is_open(offer := self._dice.choice(offers)):
                return Chooser(_extended(plan, offer, self._dice.choice((1, self._dice.randint(1, offer.options)))))
        return Chooser(Plan(self._dice.choice(self._starts_used)), random.Random(self._dice.random()))

    def excuse(self, plan: Plan) -> None:
        """The test failed only for the time that it lost. After a few such stalls a timer is left alone."""
        if plan.stall is not None:
            self._excuses[plan.stall.timer] += 1

    def _is_open(self, offer: Offer) -> bool:
        return self._excuses[offer.timer] < _CHANCES_OF_A_TIMER

    def learn(self, chooser: Chooser, trial: Trial) -> None:
        plan, offers = chooser.followed, chooser.offers
        depth = len(plan.deviations) + (plan.stall is not None)
        self.has_choices = self.has_choices or bool(offers)
        if trial.started_threads and len(self._starts_used) == 1:
            self._starts.append(Plan(Start.LAST_JOB_FIRST))
            self._starts_used = list(Start)
        if offers and depth < 4 and len(self._explored) < _RUNS_REMEMBERED:
            self._explored.append((plan, offers))
        if self._conflicts.learn(trial.visits):
            self._sweep = [each._replace(score=each.handicap + self._unlikeliness(each.offer)) for each in self._sweep]
            heapq.heapify(self._sweep)
        paired = self._conflicts.with_held(trial.visits, trial.holds[-1]) if trial.holds and depth == 1 else set()
        self._queue_pairs(plan, [offer for offer in offers if offer.step in paired])
        self._queue(plan, [offer for offer in offers if offer.step not in paired], depth, trial)

    def _queue_pairs(self, plan: Plan, offers: list[Offer]) -> None:
        for offer in offers:
            self._times_paired[offer.step] += 1
            score = 0.1 * self._times_paired[offer.step] - _has_open_iterator(offer) + self._dice.random()
            heapq.heappush(self._pairs, _Prospect(score, next(self._serial), score, plan, offer, 1))

    def _queue(self, plan: Plan, offers: list[Offer], depth: int, trial: Trial) -> None:
        if depth > 1:  # only a place that is new is worth so deep a look
            offers = [each for each in offers if (*each.step[:2], each.timer, False) not in self._times_queued]
        if not offers:
            return
        overtaken, after_changes = overtaken_steps(trial.visits), self._conflicts.after_changes(trial.visits)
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
            return 1.5 if point.frame is None or spelling.runs_threads(point.frame.source) else 0.1
        if point.kind is PointType.LOAD:
            return 0.7 if self._conflicts.involve(point) else 1.8
        if point.is_standard:
            return 0.2 if _has_open_iterator(offer) else 0.8 if point.changes_state else 1.7
        if self._conflicts.involve(point):
            return 0 if point.changes_state or _has_open_iterator(offer) else 0.3
        return 0.5 if point.changes_state or _has_open_iterator(offer) else 1.2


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
    return replace(plan, deviations=others, stall=Stall(offer.step, offer.timer))
