"""Findings as lines of text, one entry a cause."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ..model.findings import Finding, Frame, HoldingObject

_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
_LONGEST_LINE = 600
_LABEL_WIDTH = 10
_USER_FRAMES_SHOWN = 4
_WHOLE_STACK_KINDS = ("task",)
_FIRST_LABELS = {"starvation": "put at", "blocked-loop": "running"}


def printable(text: str) -> str:
    """Escape what could start a new line, move the cursor, break an encoder or forge a CI command."""
    text = re.sub(_UNPRINTABLE, lambda match: match[0].encode("unicode_escape").decode(), text)
    text = text.replace("##[", "##\\[").replace("##vso[", "##vso\\[")
    return text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "..."


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """The gravest first, and otherwise as they were found."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.baselined, finding.cause), []).append(finding)
    return sorted(groups.values(), key=lambda group: group[0].severity, reverse=True)


def headline(finding: Finding) -> str:
    return printable(f"{'baselined' if finding.baselined else finding.severity}: {finding.message}")


def details(group: Sequence[Finding], verbose: bool = False) -> list[str]:
    """The rows under an entry's headline."""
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
        rows.append(("allow", [f"threadguard_ignore = {first.allow}"]))
    rows += _other_findings(group, verbose)
    return [
        f"  {(label if number == 0 else '').ljust(_LABEL_WIDTH - 1)} {_not_a_command(printable(line))}"
        for label, lines in rows
        for number, line in enumerate(lines)
    ]


def render(findings: Iterable[Finding], verbose: bool = False) -> str:
    return "\n".join(line for group in by_cause(findings) for line in (headline(group[0]), *details(group, verbose)))


def frame_lines(frames: Sequence[Frame], everything: bool = False) -> list[str]:
    """Innermost first. Library frames show only on request, or where the user has none."""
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
