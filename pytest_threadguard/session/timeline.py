"""Record this process's tests in order, and how long each cause could act. Only for a JSON or HTML report."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest

from ..judging.inventory import Inventory
from ..model.findings import Finding
from ..model.policy import Policy
from ..model.report import FAILED, FAILED_IN_TEARDOWN, PASSED, SKIPPED, UNFINISHED, Checked, Lane, Span, cause_name
from ..model.severity import Severity
from ..ownership.records import Record, State
from ..runtime.real import Real
from .extent_of_run import with_extent

_SHARE_OF_TIME = 0.02
"""With many causes, a look is slow, and some test boundaries go without one."""
_FREE_SECONDS = 0.5


class TimelineRecorder:
    def __init__(self, config: pytest.Config, inventory: Inventory, policy: Policy, kinds: Sequence[str]) -> None:
        self._checked_kinds = [kind for kind in kinds if policy.severity(kind) > Severity.INFO]
        self._process: str = getattr(config, "workerinput", {}).get("workerid", "")
        self._inventory = inventory
        self._tests: list[str] = []
        self._outcomes: list[str] = []
        self._set_up_at: list[float] = []
        self._positions: dict[str, int] = {}
        self._spans: list[Span] = []
        self._alive: dict[str, list[Record]] = defaultdict(list)
        self._since: dict[str, int] = {}
        """For each cause that is alive, the test that first left it over."""
        self._began = Real.monotonic()
        self._seconds_looking = 0.0
        self._items: list[pytest.Item] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = session.items

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "node"):
            return  # an xdist worker's, which has a lane of its own
        if report.when == "setup" or not self._tests:
            self._positions[report.nodeid] = len(self._tests)
            self._tests.append(report.nodeid)
            self._set_up_at.append(Real.monotonic())
            self._outcomes.append(UNFINISHED)
        if report.failed and self._outcomes[-1] != FAILED:
            self._outcomes[-1] = FAILED_IN_TEARDOWN if report.when == "teardown" else FAILED
        elif self._outcomes[-1] == UNFINISHED and (report.when == "call" or report.skipped):
            self._outcomes[-1] = PASSED if report.passed else SKIPPED
        if self._alive and report.when == "teardown":
            self._look()

    def follow(self, finding: Finding, record: Record) -> None:
        """A resource has been reported, which may be some tests after its owner ended."""
        if self._tests:
            cause, now = cause_name(finding), len(self._tests) - 1
            ended_at = record.creation.owner.lifetime.ended_at
            left_by = now if ended_at is None else max(bisect.bisect_left(self._set_up_at, ended_at) - 1, 0)
            if record.can_interfere():
                self._since[cause] = min(left_by, self._since.get(cause, now))
                self._alive[cause].append(record)
            else:
                self._spans.append(Span(cause, left_by, left_by))

    def _look(self) -> None:
        began = Real.monotonic()
        if self._seconds_looking > _FREE_SECONDS + (began - self._began) * _SHARE_OF_TIME:
            return
        self._inventory.new_look()
        for cause, records in list(self._alive.items()):
            while records and not self._can_act(records[-1]):
                records.pop()
            if not records:
                self._spans.append(Span(cause, self._since.pop(cause), len(self._tests) - 1))
                del self._alive[cause]
        self._seconds_looking += Real.monotonic() - began

    def _can_act(self, record: Record) -> bool:
        return self._inventory.state_of(record) is not State.GONE and record.can_interfere()

    def _lane(self) -> Lane:
        """Return the lane so far. Any thread may ask."""
        outcomes = "".join(self._outcomes)
        last = len(outcomes) - 1
        spans = [*self._spans, *(Span(cause, first, last) for cause, first in list(self._since.items()))]
        return Lane(self._process, self._tests[: last + 1], outcomes, [s for s in spans if s.first <= s.last <= last])

    def process_summary(self) -> dict[str, Any]:
        """Return this process's part, as JSON values."""
        fixtures: dict[str, set[str]] = defaultdict(set)
        for item in self._items:
            if (position := self._positions.get(item.nodeid)) is not None:
                fixtures[self._outcomes[position]].update(getattr(item, "fixturenames", ()))
        return {
            "lane": self._lane(),
            "fixtures_run": sorted(fixtures[PASSED] | fixtures[FAILED_IN_TEARDOWN]),
            "fixtures_cut_short": sorted(fixtures[FAILED] | fixtures[UNFINISHED]),
        }

    def of_all(self, summaries: Sequence[dict[str, Any]]) -> tuple[list[Lane], Checked]:
        """Return the lanes of the processes that have finished or, until one has, this one's so far."""
        parts = [summary["timeline"] for summary in summaries] or [self.process_summary()]
        lanes = [Lane._make(part["lane"]) for part in parts]
        lanes = [lane._replace(spans=list(map(Span._make, lane.spans))) for lane in lanes]
        run, cut_short = (
            {name for part in parts for name in part[key]} for key in ("fixtures_run", "fixtures_cut_short")
        )
        lanes.sort(key=lambda lane: (len(lane.process), lane.process))
        checked = Checked(self._checked_kinds, sorted(run - cut_short))
        extents = [{**summary["extent"], "was_on": summary["was_on"]} for summary in summaries]
        return [lane for lane in lanes if lane.tests], with_extent(checked, extents)
