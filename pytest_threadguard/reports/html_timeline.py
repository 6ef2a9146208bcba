"""Where each cause lies among the tests, and its picture. The lanes of all processes share one axis, end to end."""

import bisect
import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..model.findings import Finding
from ..model.report import FAILED, FAILED_IN_TEARDOWN, PASSED, SKIPPED, UNFINISHED, Lane, Report, cause_name
from .text import printable

_COLUMNS = 1000
_MOST_TESTS_LABELLED = 300
_MOST_MARKS = 250
_OUTCOMES = {FAILED: "failed", FAILED_IN_TEARDOWN: "teardown", SKIPPED: "skipped", UNFINISHED: "unfinished"}

Range = tuple[int, int]
"""The positions of a first and a last test."""


def escaped(text: str) -> str:
    return html.escape(printable(text), quote=False)


class Extent(NamedTuple):
    starts: list[int]
    """The tests in which its findings began."""
    later: list[Range]
    """The tests that ran while something of it was left over."""

    @property
    def overlapped(self) -> int:
        return sum(last - first + 1 for first, last in self.later)


class Timeline:
    def __init__(self, report: Report) -> None:
        self.lanes = [lane for lane in report.timeline if lane.tests]
        self.is_recorded = bool(self.lanes)
        if not self.is_recorded:
            tests = list(dict.fromkeys(filter(None, (each.test or each.during for each in report.findings))))
            self.lanes = [Lane("", tests, PASSED * len(tests), ())]
        self.tests: list[str] = []
        self._later: dict[str, list[Range]] = defaultdict(list)
        for lane in self.lanes:
            start = len(self.tests)
            for span in lane.spans:
                if span.last > span.first:
                    self._later[span.cause].append((start + span.first + 1, start + span.last))
            self.tests += lane.tests
        self._outcomes = "".join(lane.outcomes for lane in self.lanes)
        self._positions = {test: position for position, test in enumerate(self.tests)}
        self.failures = [position for position, outcome in enumerate(self._outcomes) if outcome == FAILED]

    def extent(self, group: Sequence[Finding]) -> Extent:
        began = {self._positions.get(each.during or each.test or "") for each in group}
        starts = sorted(position for position in began if position is not None)
        return Extent(starts, _joined(self._later.get(cause_name(group[0]), ())))

    def failures_during(self, extent: Extent) -> list[int]:
        cuts = ((bisect.bisect_left(self.failures, a), bisect.bisect_right(self.failures, b)) for a, b in extent.later)
        return [position for start, end in cuts for position in self.failures[start:end]]

    def axis(self) -> str:
        """Return the lanes' names over a strip of all tests. Each row repeats the marks of failures defined here."""
        names = "".join(
            f'<span style="flex:{len(lane.tests)}">{escaped(lane.process) or "first test"}</span>'
            for lane in self.lanes
        )
        positions = range(len(self.tests)) if len(self.tests) <= _MOST_TESTS_LABELLED else self.failures
        cells = "".join(map(self._cell, positions[:_MOST_TESTS_LABELLED]))
        errors = ((position, position) for position, each in enumerate(self._outcomes) if each == FAILED_IN_TEARDOWN)
        failures = self._path(((each, each) for each in self.failures), 0, 20)
        strip = f'<path class="passed" d="M0 0h{_COLUMNS}v20H0z"/>'
        strip += f'<path class="teardown" d="{self._path(errors, 0, 20)}"/>'
        strip += f'<g class="failed"><path id="failures" d="{failures}"/></g>'
        return f'<div class="lanes">{names}</div>{_svg(strip + cells, "All tests in order")}'

    def row(self, extent: Extent) -> str:
        marks = '<use href="#failures"/>' if self.failures else ""
        if extent.later:
            marks += f'<path class="alive" d="{self._path(extent.later, 7, 6)}"/>'
        return _svg(f'{marks}<path d="{self._path(((each, each) for each in extent.starts), 3, 14)}"/>')

    def _cell(self, position: int) -> str:
        outcome = _OUTCOMES.get(self._outcomes[position], "passed")
        title = f"<title>{escaped(self.tests[position][-200:])}: {outcome.replace('teardown', 'error')}</title>"
        return f'<path class="cell {outcome}" d="{self._path([(position, position)], 0, 20)}">{title}</path>'

    def _path(self, ranges: Iterable[Range], top: int, height: int) -> str:
        """Marks that would touch are one, and none is too thin to see."""
        narrowest = _COLUMNS // _MOST_MARKS

        def columns() -> Iterator[Range]:
            for first, last in ranges:
                left = min(first * _COLUMNS // len(self.tests), _COLUMNS - narrowest)
                yield left, max((last + 1) * _COLUMNS // len(self.tests), left + narrowest) - 1

        return "".join(f"M{left} {top}H{right + 1}v{height}H{left}z" for left, right in _joined(columns()))


def _joined(ranges: Iterable[Range]) -> list[Range]:
    joined: list[Range] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return joined


def swatch(level: str, mark: str, top: int, height: int) -> str:
    """Return one mark of the chart, for the legend."""
    return _svg(f'<g class="{level}"><path class="{mark}" d="M0 {top}H{_COLUMNS}v{height}H0z"/></g>')


def _svg(content: str, label: str = "") -> str:
    role = f' role="img" aria-label="{label}"' if label else ""
    return f'<svg viewBox="0 0 {_COLUMNS} 20" preserveAspectRatio="none"{role}>{content}</svg>'
