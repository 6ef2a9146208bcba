"""Which schedule to try next.

Most bugs need one thread held at one place while the others run on. So the places are swept one by one, the
likeliest first, with deeper and random schedules in between.
"""

import heapq
import itertools
import random
import re
from collections import Counter

from .plans import Chooser, Offer, Plan, Start
from .switch_points import PointType

_RANDOM_EVERY = 4
_RUNS_REMEMBERED = 200
_SECOND_LOOK = 1.0
"""How far back in the sweep a place goes when it is tried as the second of two switches."""
_ITERATES_ATTRIBUTE = re.compile(r"\bfor .+ in .*\w\.\w")
_RUNS_THREADS = re.compile(r"\.(join|submit|map|result|shutdown)\(|Executor\(")
_LOOP_KINDS = (PointType.TASK, PointType.MOCK, PointType.TIMER, PointType.IO)


class Strategy:
    def __init__(self, seed: int) -> None:
        self.has_choices = False
        self._dice = random.Random(seed)
        self._starts = [Start.CHILD_FIRST]
        self._starts_used = [Start.CHILD_FIRST]
        self._sweep: list[tuple[float, int, Plan]] = []
        self._times_queued: Counter[int] = Counter()
        self._explored: list[tuple[Plan, list[Offer]]] = []
        self._serial = itertools.count()
        self._turn = 0

    def next(self) -> Chooser | None:
        """None if the test has but one schedule."""
        if self._starts:
            return Chooser(Plan(self._starts.pop()))
        if not self.has_choices:
            return None
        self._turn += 1
        if self._sweep and self._turn % _RANDOM_EVERY:
            return Chooser(heapq.heappop(self._sweep)[2])
        if self._explored and self._dice.random() < 0.6:
            plan, offers = self._dice.choice(self._explored)
            offer = self._dice.choice(offers)
            return Chooser(_extended(plan, offer, self._dice.choice((1, self._dice.randint(1, offer.options)))))
        return Chooser(Plan(self._dice.choice(self._starts_used)), random.Random(self._dice.random()))

    def learn(self, chooser: Chooser, started_threads: bool) -> None:
        plan, offers = chooser.followed, chooser.offers
        self.has_choices = self.has_choices or bool(offers)
        if started_threads and len(self._starts_used) == 1:
            self._starts, self._starts_used = [Start.NEWEST_FIRST], list(Start)
        if offers and len(plan.deviations) < 4 and len(self._explored) < _RUNS_REMEMBERED:
            self._explored.append((plan, offers))
        known = set(self._times_queued) if plan.deviations else set()
        stack_cache: Counter[int] = Counter()
        for offer in offers:
            key = offer.point.key
            if key in known and len(plan.deviations) > 1:
                continue
            rank = _unlikeliness(offer, stack_cache[key]) + 0.3 * (self._times_queued[key] > stack_cache[key])
            rank += _SECOND_LOOK if key in known else 0
            stack_cache[key] += 1
            self._times_queued[key] += 1
            for choice in range(1, offer.options + 1 if offer.point.kind in _LOOP_KINDS else 2):
                score = rank + 0.5 * (choice - 1 + len(plan.deviations)) + self._dice.random()
                heapq.heappush(self._sweep, (score, next(self._serial), _extended(plan, offer, choice)))


def _unlikeliness(offer: Offer, earlier_offers: int) -> float:
    """Only the order of the sweep depends on these guesses."""
    point = offer.point
    source = point.frame.source if point.frame else ""
    if point.kind is PointType.LINE and offer.step[2] == 2 and _ITERATES_ATTRIBUTE.search(source):
        return max(earlier_offers - 1, 0)  # the iterator is open
    if point.kind in _LOOP_KINDS or point.changes_state:
        return earlier_offers
    if point.kind is PointType.SYNC:
        return earlier_offers + (1.5 if point.frame is None or _RUNS_THREADS.search(source) else 0)
    return earlier_offers + (0.6 if point.kind is PointType.LINE else 1.2)


def _extended(plan: Plan, offer: Offer, choice: int) -> Plan:
    return Plan(plan.start, {**plan.deviations, offer.step: choice})
