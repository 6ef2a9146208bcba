"""Write the JSON report, and read it back."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..model.findings import Finding, Frame
from ..model.json_values import parse_document, plain, reader
from ..model.parsing import BadValue
from ..model.report import Report
from .publishing import published

FORMAT = 1
_MOST_MEGABYTES = 1000
"""A report is read into memory whole, so a larger file is refused."""


def render(report: Report) -> str:
    """Each item of a list gets a line of its own."""
    report = published(report)
    fields = {
        "format": json.dumps(FORMAT),
        "complete": json.dumps(report.complete),
        "findings": _lines(map(plain, report.findings)),
        "unchecked": _lines(plain(report.unchecked)),
        "stale": _lines(report.stale),
        "settings": json.dumps(plain(report.settings)),
        "checked": json.dumps(plain(report.checked)),
        "timeline": _lines(lane._asdict() | {"spans": plain(lane.spans)} for lane in report.timeline),
    }
    return "{\n" + ",\n".join(f' "{name}": {text}' for name, text in fields.items()) + "\n}\n"


def _lines(items: Iterable[object]) -> str:
    lines = ",\n  ".join(map(json.dumps, items))
    return f"[\n  {lines}\n ]" if lines else "[]"


def load(path: Path) -> Report:
    try:
        if path.stat().st_size > _MOST_MEGABYTES * 10**6 or path.is_char_device():
            raise BadValue(f"is not a file of at most {_MOST_MEGABYTES:,} MB, the limit for a report.")
        return _report(parse_document(path.read_bytes(), "a report", FORMAT, _built_at_once))
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}.") from None
    except BadValue as error:
        raise BadValue(f"{path} {error}") from None


def _built_at_once(fields: dict[str, Any]) -> object:
    """Build each finding and frame as it is parsed, so that a large report never exists as dictionaries."""
    try:
        if "line" in fields:
            return _shared_frame(**fields)
        return reader(Finding)(fields) if "severity" in fields else fields
    except (ValueError, TypeError):  # It fails again later, where its place in the file is known.
        return fields


@functools.lru_cache(maxsize=4096, typed=True)
def _shared_frame(**fields: object) -> object:
    return reader(Frame)(fields)


def _report(document: dict[str, Any]) -> Report:
    if "findings" not in document:
        kind = "is a baseline, not a report" if "entries" in document else "is not a report"
        raise BadValue(f'{kind} of --threadguard-json: it has no "findings" list.')
    if type(document.get("complete", True)) is not bool:
        raise BadValue('is corrupt: "complete" must be true or false.')
    try:
        report: Report = reader(Report)({"complete": None} | document)
    except ValueError as error:
        raise BadValue(f"is corrupt: {error!s:.300}.") from None
    for lane in report.timeline:
        spans_fit = all(0 <= span.first <= span.last < len(lane.tests) for span in lane.spans)
        if len(lane.outcomes) != len(lane.tests) or not spans_fit:
            raise BadValue('is corrupt: in "timeline", the outcomes or spans of a process do not fit its tests.')
    return report
