"""Give what an owner left behind time to end by itself, then have it rated.

- Resources that one fix would remove are one group and one finding, such as a pool with its jobs.
- The run sleeps only for a group that could fail or crash it, and stops as soon as that ends. Other groups are looked
  at again between later tests.
- A group that cannot end by itself is rated at once, unless something that still runs might end it.
- A timer that nobody cancelled is not winding down. One that fires late in its grace period is a warning.
- A loaded machine gets a few looks, however late it is.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..model.findings import Finding
from ..model.severity import Severity
from ..ownership.records import Creation, Rating, Record, State
from ..recorder.owners import Lifetime
from ..runtime.real import Real, pause
from .holders import Holders
from .parts import Parts

Waiting = Callable[[], AbstractContextManager[object]]
_FEWEST_LOOKS = 3
"""A loaded machine may pause us for the whole grace period, and what we wait for as well."""
_SECONDS_BETWEEN_SWEEPS = 0.1
_SECONDS_FOR_A_TIMER = 0.1
"""Tests often end a moment before a short timer that they have set, and no later test gets far in this time."""


class Clock(NamedTuple):
    now: Callable[[], float]
    pause: Callable[[float], object]


REAL_CLOCK = Clock(Real.monotonic, pause)


class LeakGroup(NamedTuple):
    """A live resource with the others that its finding would cover."""

    root: Record
    parts: list[Record]
    states: set[State]

    @property
    def is_excused(self) -> bool:
        return self.states == {State.EXCUSED}

    def mark_rated(self, rating: Rating) -> None:
        for record in (self.root, *self.parts):
            record.creation.rating = rating
        lifetime = self.root.creation.owner.lifetime
        if lifetime.rating is None or rating.severity > lifetime.rating.severity:
            lifetime.rating = rating


class GracePeriod:
    """Resources that share one grace period."""

    def __init__(
        self, waiter: "GraceWaiter", candidates: Callable[[], Iterable[Record]], grace: float, has_ended: bool = True
    ) -> None:
        """`has_ended` is false for a check in the middle of a test, when a holder may yet let go."""
        self.grace = grace
        self.deadline = waiter.clock.now() + grace
        self.ratings: dict[Record, Rating] = {}
        """These ratings are provisional, from the first look at each group."""
        self.baselined_in_grace: list[Record] = []
        self._inventory, self._rater = waiter.parts.inventory, waiter.parts.rater
        self._holders, self._clock = waiter.holders, waiter.clock
        self._candidates = candidates
        self._ignored: dict[Record, bool] = {}
        self._has_ended = has_ended
        self._searched: set[Record] = set()
        self._kept: set[Creation] = set()

    def pauses(self) -> Iterator[float]:
        """Yield how long to sleep before each further look."""
        seconds, looks = 0.0005, 0
        while (left := self.deadline - self._clock.now()) > 0 or 0 < looks < _FEWEST_LOOKS:
            self._inventory.grace_pauses += 1
            yield min(seconds, left) if left > 0 else seconds
            seconds, looks = min(seconds * 2, 0.02), looks + 1

    def look(self) -> list[LeakGroup]:
        self._inventory.new_look()
        states: dict[Record, State] = {}
        # What ends while we look may first have started a successor, so go on until nothing is new.
        for _ in range(100):
            fresh = [each for each in self._candidates() if each not in states and each.creation.rating is None]
            states.update((each, self._inventory.state_of(each)) for each in fresh)
            if not fresh or all(states[each] is not State.GONE for each in fresh):
                break
        alive = {each.creation.serial: each for each, state in states.items() if state is not State.GONE}
        if alive:
            alive = self._without_kept(alive)
        groups: dict[Record, LeakGroup] = {}
        for record in alive.values():
            root = self._root(record, alive)
            if states.get(root) is State.EXCUSED and root is not record:
                continue
            group = groups.setdefault(root, LeakGroup(root, [], set()))
            group.states.add(states[record])
            if root is not record and states[record] is not State.EXCUSED:
                group.parts.append(record)
        return list(groups.values())

    def _without_kept(self, alive: dict[int, Record]) -> dict[int, Record]:
        kept = self._holders.kept_by_older(each for each in alive.values() if each not in self._searched)
        self._searched.update(alive.values())
        self._kept.update(each.creation for each in kept)
        if kept and self._has_ended:
            self._holders.give_to_session(kept, alive.values())
        return {
            key: each
            for key, each in alive.items()
            if self._kept.isdisjoint((each.creation, *each.creation.starters()))
        }

    def _root(self, record: Record, alive: dict[int, Record]) -> Record:
        while True:
            whole = record.part_of(alive) or self._maker(record, alive)
            if whole is None:
                return record
            if whole.creation.serial not in alive:
                return whole  # it was stopped, and missed this
            record = whole

    def _maker(self, record: Record, alive: dict[int, Record]) -> Record | None:
        maker = record.creation.maker
        if maker is None or maker.home is None or maker.creation.owner.lifetime is not record.creation.owner.lifetime:
            return None
        if maker.creation.serial not in alive and self._inventory.state_of(maker) is not State.GONE:
            return None  # still running, and not part of this period
        if record not in self._ignored:
            self._ignored[record] = record.is_harmless() or self._rater.is_ignored(record)
        return None if self._ignored[record] else maker

    def finding(self, group: LeakGroup, rating: Rating, outlived: str = "") -> Finding:
        waited = State.RUNNING in group.states and self.grace and group.root.creation.owner.type != "session"
        description = self._holders.explain(group.root, self._inventory.describe(group.root, group.parts))
        late = f" by over {self.grace:.1f} s" if self.grace == round(self.grace, 1) else f" by over {self.grace:g} s"
        return self._rater.finding(group.root, rating, description, late if waited else "", outlived)


def need_grace(groups: Sequence[LeakGroup]) -> list[LeakGroup]:
    """Return the groups that waiting could clear. With nothing running, there are none."""
    if not any(State.RUNNING in group.states for group in groups):
        return []
    return [group for group in groups if group.states & {State.RUNNING, State.WAITING}]


class GraceWaiter:
    def __init__(self, parts: Parts, holders: Holders, clock: Clock) -> None:
        self.parts, self.holders, self.clock = parts, holders, clock
        self.deferred: dict[Lifetime, GracePeriod] = {}
        _, self._queue, self._inventory, self._rater, self._stacks = parts
        self._watched_closely: set[Lifetime] = set()
        self._last_sweep = 0.0

    def open(self, lifetimes: Sequence[Lifetime], waiting: Waiting) -> None:
        """Judge owners that have just ended. The run blocks only for a group that could fail it."""
        for lifetime in lifetimes:
            resources = functools.partial(self._inventory.resources_of, lifetime)
            self.deferred[lifetime] = GracePeriod(self, resources, lifetime.policy.grace)
        for lifetime in lifetimes:
            period = self.deferred[lifetime]
            groups = self._look(period)
            if self._must_block(period, groups):
                with waiting():
                    groups = self._wait_while(self._must_block, period, groups)
            else:
                groups = self._wait_briefly_for_known(period, groups, waiting)
                running = [group.root for group in groups if State.RUNNING in group.states]
                for record in running:
                    record.before_deferring(running)
            self._conclude(lifetime, period, groups)

    def _wait_while(
        self, is_needed: Callable[[GracePeriod, list[LeakGroup]], object], period: GracePeriod, groups: list[LeakGroup]
    ) -> list[LeakGroup]:
        """Return the groups of the last look. The caller has seen that `groups` need a wait."""
        for seconds in period.pauses():
            self.clock.pause(seconds)
            groups = self._look(period)
            if not is_needed(period, groups):
                break
        return groups

    def _wait_briefly_for_known(
        self, period: GracePeriod, groups: list[LeakGroup], waiting: Waiting
    ) -> list[LeakGroup]:
        known = self._rater.known
        if known is None or not (pending := self._known_in_need(period, groups)):
            return groups
        end = self.clock.now() + max(known.seconds_to_wait(self._rater.leak(record)) for record in pending)
        with waiting():
            groups = self._wait_while(
                lambda period, groups: self._known_in_need(period, groups) and self.clock.now() < end, period, groups
            )
        for record in self._known_in_need(period, groups):
            known.outlasted_the_wait(self._rater.leak(record))
        return groups

    def look_again(self) -> None:
        """Look at the open periods between tests. Most are swept only now and then, so many leaks slow no test."""
        now = self.clock.now()
        sweep = now - self._last_sweep > _SECONDS_BETWEEN_SWEEPS
        if sweep:
            self._last_sweep = now
        for lifetime in list(self.deferred if sweep else self._watched_closely):
            period = self.deferred[lifetime]
            # Before the deadline, only the staleness of baseline entries depends on a look.
            if now >= period.deadline or period.baselined_in_grace or lifetime in self._watched_closely:
                self._conclude(lifetime, period, self._look(period))

    def finish(self) -> None:
        """Conclude every open period, after one last wait that they share."""
        for period in self.deferred.values():
            if period.baselined_in_grace:
                self._note_known_that_ended(period, self._look(period))
        try:
            for lifetime, period in list(self.deferred.items()):
                groups = self._look(period)
                if self._in_need(period, groups):
                    groups = self._wait_while(self._in_need, period, groups)
                period.baselined_in_grace = []  # no test ran meanwhile, so what ended did so by itself
                self._conclude(lifetime, period, groups, last=True)
        finally:  # Ctrl-C may leave some unjudged
            for period in self.deferred.values():
                self._note_known_that_ended(period, [])

    def _look(self, period: GracePeriod) -> list[LeakGroup]:
        """Return the groups that matter. The rest get their rating at once and cost no wait."""
        groups = []
        for group in period.look():
            is_new = group.root not in period.ratings
            if is_new:
                period.ratings[group.root] = self._rater.rate(group.root)
                if group.states == {State.RUNNING} and group.root.is_harmless():
                    group = group._replace(states={State.STUCK})  # a child that exited while it was rated
            if period.ratings[group.root].severity is Severity.OFF:
                group.mark_rated(period.ratings[group.root])
                continue
            groups.append(group)
            if is_new:
                self._inventory.notify("leaked", group.root)
                for record in (group.root, *group.parts):
                    self._inventory.mark_leaked(record)
        return groups

    def _in_need(self, period: GracePeriod, groups: list[LeakGroup]) -> list[Record]:
        """Return the roots that are worth a wait. The session's are expected to stay, unless they hold up the exit."""
        roots = (group.root for group in need_grace(groups))
        return [each for each in roots if each.creation.owner.type != "session" or self._rater.holds_up_exit(each)]

    def _known_in_need(self, period: GracePeriod, groups: list[LeakGroup]) -> list[Record]:
        return [root for root in self._in_need(period, groups) if period.ratings[root].baselined]

    def _must_block(self, period: GracePeriod, groups: list[LeakGroup]) -> bool:
        return any(
            period.ratings[root].severity >= (Severity.WARN if root.is_urgent() else Severity.ERROR)
            for root in self._in_need(period, groups)
        )

    def _report(self, period: GracePeriod, group: LeakGroup) -> None:
        # Rated again, since it may have changed: a child process may have become a zombie.
        rating = self._rater.rate(group.root)
        if rating.severity is not Severity.OFF:
            self._queue.add(period.finding(group, rating), group.root)
            if self._rater.known:
                self._rater.known.keep(map(self._rater.leak, group.parts))
        group.mark_rated(rating)

    def _report_late_timers(self, lifetime: Lifetime, period: GracePeriod) -> None:
        """Without our wait, such a timer would have fired in a later test."""
        # A timer that rearms itself is one leak, which its last link may have been reported for.
        reported = {record.target for record in period.ratings if record.creation.rating}
        for record, provisional in period.ratings.items():
            fired_at = record.fired_at()
            if fired_at is None or lifetime.ended_at is None or record.creation.owner.type == "session":
                continue
            delay = fired_at - lifetime.ended_at
            if delay > _SECONDS_FOR_A_TIMER and record.target not in reported:
                reported.add(record.target)
                level = min(provisional.severity_if_new or provisional.severity, Severity.WARN)
                description = self._inventory.describe(record)._replace(
                    stack=(), problem=f"was never cancelled, and fired {delay:.1f} s after the end of"
                )
                self._queue.add(self._rater.finding(record, self._rater.rate(record, level), description))

    def _note_known_that_ended(self, period: GracePeriod, groups: list[LeakGroup]) -> None:
        """Tests ran since the last look. One of them may have ended a leak, or it may have ended after its grace."""
        known, alive = self._rater.known, {group.root for group in groups}
        if known:
            known.lose_sight_of(self._rater.leak(each) for each in period.baselined_in_grace if each not in alive)
        period.baselined_in_grace = [each for each in period.baselined_in_grace if each in alive]

    def _conclude(self, lifetime: Lifetime, period: GracePeriod, groups: list[LeakGroup], last: bool = False) -> None:
        in_grace = not last and self.clock.now() < period.deadline
        waiting = {group.root for group in need_grace(groups)} if in_grace else set()
        excused = {group.root for group in groups if group.is_excused}
        with self._stacks.one_look_at_threads():
            for group in groups:
                if group.root not in waiting and group.root not in excused:
                    self._report(period, group)
        self._note_known_that_ended(period, groups)
        period.baselined_in_grace = [record for record in waiting if period.ratings[record].baselined]
        (self._watched_closely.add if excused and not last else self._watched_closely.discard)(lifetime)
        if last or not (waiting or excused):
            self._report_late_timers(lifetime, period)
            del self.deferred[lifetime]
            self._inventory.settle(lifetime)
