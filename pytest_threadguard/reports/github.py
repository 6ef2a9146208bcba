"""Annotations and a job summary for GitHub Actions."""

import re
from collections.abc import Callable, Iterator, Sequence

from ..model.findings import Finding
from ..model.severity import Severity
from .text import by_cause, details, printable

_ANNOTATIONS_PER_LEVEL = 10
"""GitHub shows no more than this for a step."""
_LONGEST_MESSAGE = 4000
_MOST_ROWS = 100
"""GitHub rejects a summary over 1 MiB."""
_COMMANDS = {Severity.ERROR: "error", Severity.WARN: "warning"}


def annotations(findings: Sequence[Finding], in_workspace: Callable[[str], str]) -> Iterator[str]:
    """`in_workspace` turns a path from the rootdir into one from the repository's root."""
    groups = by_cause(findings)
    for severity, command in _COMMANDS.items():
        for group in [each for each in groups if each[0].severity is severity][:_ANNOTATIONS_PER_LEVEL]:
            first = group[0]
            place = {"file": in_workspace(first.origin.file), "line": str(first.origin.line)} if first.origin else {}
            fields = {**place, "title": f"threadguard: {first.kind}"}
            properties = ",".join(f"{key}={_property(value)}" for key, value in fields.items())
            message = "\n".join([printable(first.message), *details(group)])[:_LONGEST_MESSAGE]
            yield f"::{command} {properties}::{_data(message)}"


def job_summary(findings: Sequence[Finding]) -> str:
    groups = by_cause(finding for finding in findings if finding.severity in _COMMANDS)
    if not groups:
        return ""
    lines = ["\n### threadguard\n", "| Level | Kind | Origin | Finding | Count |", "|---|---|---|---|---|"]
    for group in groups[:_MOST_ROWS]:
        first = group[0]
        origin = f"{first.origin.file}:{first.origin.line}" if first.origin else ""
        cells = (first.severity.value, first.kind, origin, first.message, str(len(group)))
        lines.append(f"| {' | '.join(map(_cell, cells))} |")
    if len(groups) > _MOST_ROWS:
        lines += ["", f"The log has {len(groups) - _MOST_ROWS} more causes."]
    return "\n".join(lines) + "\n\n"


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(printable(text)).replace(":", "%3A").replace(",", "%2C")


def _cell(text: str) -> str:
    """Character references are plain text to Markdown, to HTML and to the table."""
    special = r"[&<>|`*~\[\]\\$@!]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", printable(text))
