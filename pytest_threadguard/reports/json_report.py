"""The JSON report, written and read back."""

import json
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..model.baseline import Entry
from ..model.findings import Finding, Frame, OwnerName, Unchecked
from ..model.parsing import BadValue
from ..model.report import Checked, Lane, LeftOut, Report, SettingsFile, Span
from .publishing import published

T = TypeVar("T")
FORMAT = 1
_MOST_MEGABYTES = 1000
"""A report is read into memory whole, so a larger file is refused."""
_FRAME_FIELDS = operator.itemgetter(*Frame._fields)
_FRAME_TYPES = (str, int, str, str, bool)
_OWN_FIELDS = dict.fromkeys(("name", "message", "test", "during", "created", "owner"))
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def render(report: Report) -> str:
    """One item of a list a line."""
    report = published(report)
    checked = report.checked._asdict()
    checked["entries_in_use"] = [each._asdict() for each in report.checked.entries_in_use]
    checked["left_out"] = report.checked.left_out and [each._asdict() for each in report.checked.left_out]
    lanes = (lane._asdict() | {"spans": [span._asdict() for span in lane.spans]} for lane in report.timeline)
    fields = {
        "format": json.dumps(FORMAT),
        "complete": json.dumps(report.complete),
        "findings": _lines(finding.to_json() for finding in report.findings),
        "unchecked": _lines(each._asdict() for each in report.unchecked),
        "stale": _lines(report.stale),
        "settings": json.dumps(report.settings._asdict()),
        "checked": json.dumps(checked),
        "timeline": _lines(lanes),
    }
    return "{\n" + ",\n".join(f' "{name}": {text}' for name, text in fields.items()) + "\n}\n"


def _lines(items: Iterable[object]) -> str:
    lines = ",\n  ".join(map(json.dumps, items))
    return f"[\n  {lines}\n ]" if lines else "[]"


def load(path: Path) -> Report:
    try:
        return _report(_document(path))
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}.") from None
    except BadValue as error:
        raise BadValue(f"{path} {error}") from None


class _Builder:
    """Builds findings as they are read, so that a large report never exists as dictionaries."""

    def __init__(self) -> None:
        self._frames: dict[tuple[object, ...], Frame] = {}
        self._last: dict[object, tuple[dict[str, Any], Finding]] = {}

    def build(self, fields: dict[str, Any]) -> object:
        """What fails here is left as it is, and fails again where its place in the file is known."""
        try:
            if "line" in fields:
                key = _FRAME_FIELDS(fields)
                return self._frames.get(key) or self._frames.setdefault(key, _typed(Frame, key, _FRAME_TYPES))
            return self._finding(fields) if "severity" in fields else fields
        except _MALFORMED:
            return fields

    def _finding(self, fields: dict[str, Any]) -> Finding:
        """Most differ from the last of their cause in a few fields. Sharing the rest saves time and memory."""
        rest, cause = fields | _OWN_FIELDS, (fields["origin"], fields["target"])
        last_rest, last = self._last.get(cause, (None, None))
        if last is None or rest != last_rest:
            self._last[cause] = rest, _finding(fields)
            return self._last[cause][1]
        found = object.__new__(Finding)
        own = vars(found)
        own.update(vars(last), name=fields["name"], message=fields["message"], test=fields["test"])
        own.update(during=fields["during"], created=tuple(fields["created"]))
        own["owner"] = OwnerName._make(map(fields["owner"].get, OwnerName._fields))
        return _with_own_fields_checked(found) if set(map(type, found.created)) <= {Frame} else _finding(fields)


def _document(path: Path) -> Any:
    if path.stat().st_size > _MOST_MEGABYTES * 10**6 or path.is_char_device():
        raise BadValue(f"is not a file of at most {_MOST_MEGABYTES:,} MB, the limit for a report.")
    try:
        return json.loads(path.read_bytes(), object_hook=_Builder().build)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at line {error.lineno} ({error.msg})" if error.doc.strip() else "empty"
    except UnicodeDecodeError as error:
        problem = f"not UTF-8 text (byte {error.start})"
    except (ValueError, RecursionError):
        problem = "JSON with a number or a nesting beyond all measure"
    raise BadValue(f"is broken or not a report: it is {problem}.")


def _report(document: Any) -> Report:
    if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
        raise BadValue('is not a report of --threadguard-json: it has no "format" number, such as 1.')
    if document["format"] > FORMAT:
        raise BadValue(f"has a newer format than this release reads ({FORMAT}). Upgrade pytest-threadguard.")
    if "findings" not in document:
        kind = "is a baseline, not a report" if "entries" in document else "is not a report"
        raise BadValue(f'{kind} of --threadguard-json: it has no "findings" list.')
    if type(document.get("complete", True)) is not bool:
        raise BadValue('is corrupt: "complete" must be true or false.')

    def part(name: str, read: Callable[[Any], T], default: object = None) -> T:
        try:
            return read(document.get(name, default))
        except _MALFORMED as error:
            raise BadValue(f'is corrupt: in "{name}", {_problem(error)}.') from None

    return Report(
        part(
            "findings",
            lambda items: _each(items, lambda each: each if type(each) is Finding else _finding(each)),
        ),
        part("unchecked", lambda items: _each(items, _unchecked), []),
        part("stale", _texts, []),
        document.get("complete"),
        part("timeline", lambda items: _each(items, _lane), []),
        part("checked", _checked) if "checked" in document else Checked(),
        part("settings", _settings) if "settings" in document else SettingsFile(),
    )


def _problem(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]


def _each(items: object, read: Callable[[Any], T]) -> list[T]:
    if not isinstance(items, list):
        raise TypeError("a list is expected")
    done: list[T] = []
    try:
        for item in items:
            done.append(read(item))
    except _MALFORMED as error:
        raise ValueError(f"item {len(done) + 1}: {_problem(error)}") from None
    return done


def _typed(cls: Callable[..., T], values: Any, types: tuple[Any, ...]) -> T:
    if not all(map(isinstance, values, types)):
        wrong = next(value for value, kind in zip(values, types, strict=True) if not isinstance(value, kind))
        raise TypeError(f"{wrong!r:.40} has the wrong type")
    return cls(*values)


def _texts(items: object) -> list[str]:
    return _each(items, lambda item: _typed(str, (item,), (str,)))


def _finding(fields: dict[str, Any]) -> Finding:
    for name in ("kind", "name", "message"):
        _typed(str, (fields[name],), (str,))
    found = Finding.from_json(fields)
    texts = [found.kind, found.target, found.fix, found.allow, found.object.type if found.object else ""]
    texts += [text for note in found.notes for text in (note.label, *note.lines)]
    texts += [text for link in found.held_by for text in link]
    if set(map(type, texts)) != {str} or type(found.baselined) is not bool:
        raise TypeError("a field has the wrong type")
    frames = [*found.created, *found.stack, *(frame for note in found.notes for frame in note.frames)]
    for frame in filter(None, (*frames, found.origin, found.object and found.object.origin)):
        if tuple(map(type, frame)) != _FRAME_TYPES:
            raise TypeError("a frame has a field of the wrong type")
    return _with_own_fields_checked(found)


def _with_own_fields_checked(found: Finding) -> Finding:
    kind, name, *optional = found.owner
    texts = (found.name, found.message, name, *(each or "" for each in (found.test, found.during, *optional)))
    if set(map(type, texts)) != {str}:
        raise TypeError("a field has the wrong type")
    if kind not in ("test", "fixture", "session"):
        raise ValueError(f"{kind!r:.40} is no type of owner")
    return found


def _unchecked(fields: dict[str, Any]) -> Unchecked:
    return _typed(Unchecked, (fields["test"], fields["reason"], fields["crash"]), (str | None, str, bool))


def _lane(fields: dict[str, Any]) -> Lane:
    spans = _each(fields["spans"], lambda span: _typed(Span, tuple(map(span.get, Span._fields)), (str, int, int)))
    lane = _typed(Lane, (fields["process"], _texts(fields["tests"]), fields["outcomes"], spans), (str, list, str, list))
    if len(lane.outcomes) != len(lane.tests) or not all(
        0 <= each.first <= each.last < len(lane.tests) for each in spans
    ):
        raise ValueError("its outcomes or spans do not fit its tests")
    return lane


def _entry(fields: dict[str, Any]) -> Entry:
    fields = Entry._field_defaults | fields
    return Entry(*_texts([fields[name] for name in Entry._fields]))


def _checked(fields: dict[str, Any]) -> Checked:
    entries = _each(fields["entries_in_use"], _entry)
    definitions = [(owner, defined_as) for owner, defined_as in _each(fields.get("definitions", []), _texts)]
    left_out = fields.get("left_out")
    if left_out is not None:
        left_out = _each(left_out, lambda each: LeftOut(_texts(each["tests"]), _texts(each["fixtures"])))
    why_nothing = _typed(str, (fields.get("why_nothing", ""),), (str,))
    return Checked(_texts(fields["kinds"]), _texts(fields["fixtures"]), entries, definitions, left_out, why_nothing)


def _settings(fields: dict[str, Any]) -> SettingsFile:
    return _typed(SettingsFile, (fields["name"], _texts(fields["rules"])), (str, list))
