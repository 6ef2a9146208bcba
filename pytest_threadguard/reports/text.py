"""Findings as lines of text, one entry a cause."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..model.findings import Finding, Frame, HoldingObject
from ..model.masking import masked_line

Line = tuple[str, Mapping[str, bool]]
"""A line is its text and pytest's markup."""

RED = {"red": True, "bold": True}
YELLOW = {"yellow": True, "bold": True}
PLAIN: Mapping[str, bool] = {}
UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
_LONGEST_LINE = 600
_LABEL_WIDTH = 10
_FEW = 10
_USER_FRAMES_SHOWN = 4
_WHOLE_STACK_KINDS = ("task",)
_FIRST_LABELS = {"starvation": "put at", "blocked-loop": "running", "timing": "relies on"}


def printable(text: str) -> str:
    """Escape what could start a new line, move the cursor, break an encoder or forge a CI command.

    Every line that we print passes through here, so this is also where its secrets are masked.
    """
    text = masked_line(text)
    text = re.sub(UNPRINTABLE, lambda match: match[0].encode("unicode_escape").decode(), text)
    text = text.replace("##[", "##\\[").replace("##vso[", "##vso\\[")
    return text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "..."


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group by cause. The gravest come first, then a hang, then the smallest margin, then the largest group."""
    groups: dict[object, list[Finding]] = {}
    for finding in sorted(findings, key=_margin):
        groups.setdefault((finding.severity, finding.baselined, finding.cause), []).append(finding)
    return sorted(
        groups.values(),
        key=lambda group: (group[0].severity, group[0].kind == "hang", -_margin(group[0]), len(group)),
        reverse=True,
    )


def _margin(finding: Finding) -> float:
    """Return the seconds of delay that a `timing` finding's test cannot bear, and zero for any other kind."""
    lines = [
        line for note in finding.notes if finding.kind == "timing" and note.label == "margin" for line in note.lines
    ]
    match = re.match(r"\d+(\.\d+)?", "".join(lines))
    return float(match[0]) if match else 0


def headline(finding: Finding) -> str:
    return printable(f"{'baselined' if finding.baselined else finding.severity}: {finding.message}")


def cause_headline(group: Sequence[Finding]) -> str:
    """Return the headline of a cause in a whole run, which has its size in place of one test's name."""
    first = group[0]
    if len(group) == 1:
        return headline(first)
    tests = _tests_outlived(group)
    if not tests:
        return f"{headline(first)} ({len(group)} findings)"
    is_one_fixture = first.owner.type == "fixture" and all(each.owner == first.owner for each in group)
    message = f"{first.kind} '{first.name}' outlived {tests} tests"
    message += f", through fixture {first.owner.name!r}" if is_one_fixture else ""
    return headline(replace(first, message=message + (f" ({len(group)} findings)" if len(group) > tests else "")))


def _tests_outlived(group: Sequence[Finding]) -> int:
    """Count the tests that a resource outlived. Return zero for any other cause, or for a single test."""
    first, tests = group[0], {each.test for each in group}
    is_left_over = first.message.startswith(f"{first.kind} '{first.name}' outlived ")
    return len(tests) if is_left_over and len(tests) > 1 and None not in tests else 0


def details(group: Sequence[Finding], verbose: bool = False, names_first_test: bool = False) -> list[str]:
    """Return the lines under an entry's headline. `names_first_test` goes with `cause_headline`."""
    return [
        f"  {(label if number == 0 else '').ljust(_LABEL_WIDTH - 1)} {_not_a_command(printable(line))}"
        for label, lines in rows(group, verbose, names_first_test)
        for number, line in enumerate(lines)
    ]


def rows(
    group: Sequence[Finding], verbose: bool = False, names_first_test: bool = False
) -> list[tuple[str, Sequence[str]]]:
    first = group[0]
    rows: list[tuple[str, Sequence[str]]] = [
        ("object", [_holding_object(first.object)] if first.object else []),
        (
            _FIRST_LABELS.get(first.kind, "started"),
            frame_lines(first.created, verbose) or ([] if first.notes else ["(not seen)"]),
        ),
        ("now at", frame_lines(first.stack, verbose or first.kind in _WHOLE_STACK_KINDS)),
    ]
    rows += [(note.label, [*note.lines, *frame_lines(note.frames, verbose)]) for note in first.notes]
    if first.held_by:
        rows.append(("held by", [f"{''.join(link.step for link in first.held_by)}  ({first.held_by[-1].type})"]))
    if first.during and first.during != first.test:
        rows.append(("during", [first.during]))
    rows.append(("fix", [first.fix] if first.fix else []))
    if first.allow and not first.baselined:
        rows.append(("allow", [first.allow]))
    if names_first_test and _tests_outlived(group):
        rows.append(("first in", [first.test or ""]))
    return [*rows, *_other_findings(group, verbose)]


def render(findings: Iterable[Finding], verbose: bool = False) -> str:
    return "\n".join(line for group in by_cause(findings) for line in (headline(group[0]), *details(group, verbose)))


def frame_lines(frames: Sequence[Frame], everything: bool = False) -> list[str]:
    """Return a line for each frame. Library frames show only on request, or where the user has none."""
    shown = list(frames)
    users = [frame for frame in frames if frame.user]
    if not everything:
        # Without a frame of the user's, threading's own are the least telling.
        telling = [frame for frame in frames if frame.file != "threading.py"] or shown
        users[_USER_FRAMES_SHOWN - 1 : -1] = []  # the outermost one is in the test itself
        shown = users or telling[:2]
    places = [f"{frame.file}:{frame.line} in {frame.function}" for frame in shown]
    width = max(map(len, places), default=0)
    return [f"{place.ljust(width)}    {frame.source}".rstrip() for place, frame in zip(places, shown, strict=True)]


def first_few(lines: Sequence[str], verbose: bool) -> Sequence[str]:
    if verbose or len(lines) <= _FEW:
        return lines
    return [*lines[:_FEW], f"... and {len(lines) - _FEW} more (-v lists them)"]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _holding_object(held_by: HoldingObject) -> str:
    made = held_by.origin
    return f"{held_by.type}, made at {made.file}:{made.line}    {made.source}".rstrip() if made else held_by.type


def _not_a_command(line: str) -> str:
    # GitHub's runner trims a line before it looks for a leading "::".
    return re.sub(r"^(\s*)::", r"\1\\::", line)


def _other_findings(group: Sequence[Finding], verbose: bool) -> Iterator[tuple[str, Sequence[str]]]:
    first = group[0]
    siblings = [each.name for each in group[1:] if (each.owner, each.test) == (first.owner, first.test)]
    if siblings:
        names = ", ".join(f"'{name}'" for name in siblings[:3]) + (", ..." if len(siblings) > 3 else "")
        yield "also", [f"{len(siblings)} more of the same owner: {names}"]
    others = {each.test or str(each.owner): each for each in group}
    del others[first.test or str(first.owner)]
    noun = "more test" if all(each.test for each in others.values()) else "more owner"
    if others:
        yield "also in", list(others) if verbose else [f"{counted(len(others), noun)} (-v lists them)"]
