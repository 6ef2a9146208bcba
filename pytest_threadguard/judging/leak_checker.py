"""Decide when an owner is judged.

- A test is judged after its teardown, together with the wider fixtures that ended during it. So fixtures that are torn
  down together all get their turn first.
- A test that was cut short had no chance to clean up, and is not blamed.
- The session is judged last.
"""

import contextlib
from typing import TYPE_CHECKING

from ..model.severity import Severity
from ..recorder.owners import Owner
from ..runtime.references import collection_paused
from .finding_queue import drain
from .grace import REAL_CLOCK, Clock, GracePeriod, GraceWaiter, Waiting
from .holders import Holders
from .parts import Parts

if TYPE_CHECKING:
    from .snapshots import LeaksSince, Moment


class LeakChecker:
    def __init__(self, parts: Parts, holders: Holders, clock: Clock = REAL_CLOCK) -> None:
        self._ownership, self._queue, self._inventory, self._rater, _ = parts
        self._recorder = parts.ownership.recorder
        self._waiter = GraceWaiter(parts, holders, clock)

    def judge(self, waiting: Waiting = contextlib.nullcontext) -> None:
        """Judge the owners that have ended since the last boundary. Any sleep happens inside `waiting()`."""
        self._judge_ended(waiting)
        if self._waiter.deferred:
            self._waiter.look_again()
        self._inventory.notify("flush", False)

    def end_grace(self) -> None:
        """Wait out every open grace period now."""
        self._waiter.finish()

    def abandon(self, owner: Owner) -> None:
        """End it without blame."""
        if owner is self._ownership.test:
            self._ownership.set_test(None)
        self._recorder.end(owner)
        self._recorder.ended.remove(owner.lifetime)
        self._inventory.settle(owner.lifetime)

    def finish(self) -> None:
        """Judge what is left, the session's own resources last."""
        if (test := self._ownership.test) is not None:
            if test.lifetime.policy.strictest is not Severity.OFF:
                self._queue.cannot_check("the run stopped before the test's teardown")
            self.abandon(test)
        self._inventory.notify("sweep")
        # A pool may start its first worker after its maker was found clean.
        self._recorder.ended += [lifetime for lifetime in self._inventory.lifetimes() if lifetime.settled]
        self._judge_ended(contextlib.nullcontext)
        self._waiter.holders.find_dropped()
        self._recorder.end(self._ownership.session)
        self._judge_ended(contextlib.nullcontext)
        self._waiter.finish()
        self._inventory.notify("flush", True)

    def look_again(self) -> None:
        """Rate the leaks whose grace has run out since the last test boundary."""
        self._waiter.look_again()

    def is_in_grace(self, owner: Owner) -> bool:
        return owner.lifetime in self._waiter.deferred

    def now(self) -> "Moment":
        from .snapshots import Moment  # only for a test that asks

        self._inventory.notify("sweep")
        return Moment(self._ownership.next_serial(), self._waiter.clock.now())

    def since(self, moment: "Moment", grace: float | None, severity: Severity = Severity.ERROR) -> "LeaksSince":
        """Return what the current owner has left since `moment`. Without `grace`, its own applies."""
        from .snapshots import LeaksSince

        self._inventory.notify("sweep")
        caller = self._ownership.current
        seconds = caller.lifetime.policy.grace if grace is None else grace
        period = GracePeriod(
            self._waiter, lambda: moment.later(self._inventory.records(), caller), seconds, has_ended=False
        )
        return LeaksSince(period, self._rater, severity)

    def _judge_ended(self, waiting: Waiting) -> None:
        with_resources = []
        self._inventory.take_notes()
        for lifetime in drain(self._recorder.ended):
            while lifetime.findings:
                self._queue.add(lifetime.findings.pop(0))
            if lifetime.resources:
                self._inventory.notify("before_judging", lifetime)
            if lifetime.resources and not self._inventory.have_all_gone(lifetime):
                with_resources.append(lifetime)
            else:
                self._inventory.settle(lifetime)
        if with_resources:
            with collection_paused():  # The end of the run comes here too, and not through a test's teardown.
                self._waiter.open(with_resources, waiting)
