"""One page with the causes and a timeline. It has no script and loads nothing."""

import html
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ..model.findings import Finding
from ..model.report import Report
from . import summary
from .html_timeline import Extent, Timeline, escaped, swatch
from .offered_rules import offered_setting
from .publishing import published
from .text import by_cause, cause_headline, counted, first_few, rows

_BYTES_FOR_CAUSES = 1_650_000
"""This keeps the page under 2 MB. With very many causes, the last ones are brief or only counted."""
_BYTES_FOR_A_BRIEF_CAUSE = 900
_BYTES_FOR_RULES = 120_000
_CAUSES_OPEN = 12
_TESTS_NAMED = 5
_MOST_LINES_A_ROW = 40
# Read now, since the page may be written while a test fakes the file system.
_STYLE = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>threadguard report</title>"""
_LEVELS = {"error": "error", "warn": "warning", "info": "info or baselined"}


def render(report: Report) -> str:
    return "\n".join([f"{_HEAD}<style>{_STYLE}</style></head><body>", *_body(published(report)), "</body></html>\n"])


def _body(report: Report) -> Iterator[str]:
    causes, timeline = by_cause(report.findings), Timeline(report)
    # The same counts as in the terminal, which leaves out what needs no action.
    listed = [group for group in causes if summary.needing_action([group[:1]])] or causes
    yield "<h1>threadguard report</h1>"
    if report.checked.why_nothing:
        yield f'<p class="alert">This report says nothing of the suite: {escaped(report.checked.why_nothing)}.</p>'
    elif report.complete is False:
        yield '<p class="alert">The run was cut short or partly unchecked, so this report is incomplete.</p>'
    opening = summary.opening(listed) if causes else [f"{summary.without_findings(report).capitalize()}."]
    yield f'<p class="opening">{"<br>".join(map(escaped, opening))}</p>'
    counts = [summary.tally(report.findings)] if causes else []
    if timeline.is_recorded:
        counts.append(f"{counted(len(timeline.tests), 'test')}, {len(timeline.failures)} failed")
    yield f'<p class="quiet">{" &middot; ".join(counts)}</p>'
    if causes:
        yield from _causes(causes, timeline)
    sentence, setting = offered_setting(summary.needing_action(causes), report.settings)
    if setting:
        text = html.escape("\n".join(setting), quote=False)
        if len(text.encode()) > _BYTES_FOR_RULES:
            text = "There are too many for this page. The terminal and `threadguard show` print them."
        yield f"<h2>Offered rules</h2><p>{escaped(sentence)}</p><pre>{text}</pre>"
    remarks = [line for line, _ in summary.unchecked_lines(report.unchecked, verbose=False)]
    if remarks := [*remarks[:_MOST_LINES_A_ROW], *first_few([f"stale: {each}" for each in report.stale], False)]:
        yield f"<h2>Unchecked and stale</h2><ul>{''.join(f'<li>{escaped(line)}' for line in remarks)}</ul>"


def _causes(causes: Sequence[Sequence[Finding]], timeline: Timeline) -> Iterator[str]:
    """The page has a limit, so the last causes may be brief or left out."""
    bars, cards, left = [], [], _BYTES_FOR_CAUSES
    for number, group in enumerate(causes, 1):
        extent = timeline.extent(group)
        bar, card = _bar(number, group, timeline.row(extent)), _card(number, group, timeline, extent)
        kept_for_others = min((len(causes) - number) * _BYTES_FOR_A_BRIEF_CAUSE, _BYTES_FOR_CAUSES * 2 // 3)
        if len((bar + card).encode()) > left - kept_for_others:
            card = _card(number, group, timeline, extent, is_brief=True)
        left -= len((bar + card).encode())
        if left < 0:
            break
        bars.append(bar)
        cards.append(card)
    yield "<h2>Timeline</h2>"
    if not timeline.is_recorded:
        yield "<p>This report has no record of its tests, so only those with findings are shown.</p>"
    yield f'{_legend(causes)}<div class="timeline"><div class="axis"><span>Tests, in the order of the run</span>'
    yield f"<div>{timeline.axis()}</div></div>"
    yield from (*bars, "</div><h2>Causes</h2>", *cards)
    if len(cards) < len(causes):
        yield f"<p>{counted(len(causes) - len(cards), 'more cause')} did not fit. The JSON report has them all.</p>"


def _legend(causes: Sequence[Sequence[Finding]]) -> str:
    """Its marks are drawn like the chart's and have their classes, so the colours cannot differ."""
    levels = dict.fromkeys(_level(group[0]) for group in causes)

    def marks(name: str, top: int, height: int) -> str:
        return "".join(swatch(level, name, top, height) for level in levels)

    items = [
        f"{marks('began', 3, 14)}a finding began ({', '.join(_LEVELS[level] for level in levels)})",
        f"{marks('alive', 7, 6)}still alive during later tests",
        f"{swatch('', 'failed', 0, 20)}test failed",
        f"{swatch('', 'teardown', 0, 20)}error in teardown, such as a leak",
    ]
    return f'<p class="legend">{"".join(f"<span>{item}</span>" for item in items)}</p>'


def _level(finding: Finding) -> str:
    return "info" if finding.baselined else finding.severity.value


def _bar(number: int, group: Sequence[Finding], picture: str) -> str:
    label = escaped(f"{number}. {group[0].kind} '{group[0].name}'"[:70])
    return f'<a class="{_level(group[0])}" href="#c{number}"><span>{label}</span><b>{len(group)}</b>{picture}</a>'


def _card(number: int, group: Sequence[Finding], timeline: Timeline, extent: Extent, is_brief: bool = False) -> str:
    shown = [(label, lines) for label, lines in rows(group) if lines and label != "also in"]
    if is_brief:
        shown = [(label, [lines[0][:160]]) for label, lines in shown if label in (shown[0][0], "started", "fix")]
    shown += _timeline_rows(timeline, extent, 1 if is_brief else _TESTS_NAMED)
    cells = "".join(
        f"<dt>{escaped(label)}<dd>{chr(10).join(map(escaped, lines[:_MOST_LINES_A_ROW]))}" for label, lines in shown
    )
    headline = escaped(cause_headline(group)[: 200 if is_brief else None])
    opening = f'<details class="{_level(group[0])}"{" open" if number <= _CAUSES_OPEN else ""}>'
    return f'{opening}<summary>{number}. {headline}</summary><dl id="c{number}">{cells}</dl></details>'


def _timeline_rows(timeline: Timeline, extent: Extent, most: int) -> Iterator[tuple[str, Sequence[str]]]:
    def named(positions: Sequence[int], total: int) -> list[str]:
        more = [f"and {counted(total - most, 'more test')}"] if total > most else []
        return [*(timeline.tests[position] for position in positions[:most]), *more]

    if extent.starts:
        yield "began in", named(extent.starts, len(extent.starts))
    if extent.later:
        later = list(islice((each for first, last in extent.later for each in range(first, last + 1)), most))
        count = extent.overlapped
        yield "overlapped", named(later, count) if count <= most and most > 1 else [counted(count, "later test")]
    if failures := timeline.failures_during(extent):
        yield "of which failed", named(failures, len(failures))
