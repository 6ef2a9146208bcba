"""The file of known findings."""

import json
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .findings import Finding, Frame, OwnerName
from .json_values import parse_document
from .kinds import KINDS
from .parsing import BadValue, nearest, not_one_of
from .test_ids import without_parameters

FORMAT = 1
_MOST_MEGABYTES = 32
_LONGEST_TEXT = 10_000
_HIGHEST_COUNT = 1_000_000
_OWNER_TYPES = ("test", "fixture", "session")
_CONFLICT_MARKER = r"(?m)^(<{7}|={7}|>{7})( |$)"


class Entry(NamedTuple):
    """Nothing here changes when lines move, tests are reordered or the checkout is elsewhere."""

    owner: str
    owner_type: str
    kind: str
    file: str
    function: str
    target: str
    defined_as: str = ""
    """The qualified name of a fixture's function. Without it, an entry covers the file's fixtures of that name."""

    @classmethod
    def of(cls, kind: str, owner: OwnerName, created: Sequence[Frame], target: str) -> "Entry":
        # A file outside the rootdir, such as one under tmp_path, may be elsewhere in the next run.
        inside = (frame for frame in created if frame.user and not re.match(r"\.\./|/|\w:/", frame.file))
        origin = next(inside, None)
        file, function = (origin.file, origin.function) if origin else ("", "")
        return cls(owner_key(owner), owner.type, kind, file, function, target, owner.defined_as or "")

    @classmethod
    def of_finding(cls, finding: Finding) -> "Entry":
        return cls.of(finding.kind, finding.owner, finding.created, finding.target)

    @property
    def cause(self) -> tuple[str, ...]:
        return self.kind, self.file, self.function, self.target

    @property
    def definition(self) -> tuple[str, str]:
        return self.owner, self.defined_as

    @property
    def unqualified(self) -> "Entry":
        return self._replace(defined_as="")

    @property
    def owner_text(self) -> str:
        is_evident = self.defined_as in ("", self.owner.rpartition("::")[2])
        return self.owner if is_evident else f"{self.owner} ({self.defined_as})"

    @property
    def stale_line(self) -> str:
        return f"baseline entry {self}"

    def __str__(self) -> str:
        started = f" from {self.file} in {self.function}" if self.file else ""
        return f"{self.owner_text}: {self.kind} {self.target}".rstrip() + started


Baseline = Mapping[Entry, int | None]
"""For each entry, the most findings that one run of its owner left. None covers any number."""


class Leak(NamedTuple):
    """A problem that is not a finding yet, with what the baseline needs to know of it."""

    entry: Entry
    owner_run: str | None


class Update(NamedTuple):
    """What a run changes. It is applied to the file as it is by then, since another run may have written it."""

    found: Baseline
    judged: Collection[Entry]
    """Their owners have run in full, so their counts may fall."""
    dropped: Collection[Entry]

    def applied_to(self, baseline: Baseline) -> Baseline:
        entries = {entry: count for entry, count in baseline.items() if entry not in self.dropped}
        for entry, count in self.found.items():
            known = entry if entry in baseline else entry.unqualified
            entries[entry] = count if known in self.judged else larger(count, baseline.get(known, 0))
        return entries


def larger(count: int | None, other: int | None) -> int | None:
    return None if count is None or other is None else max(count, other)


def owner_key(owner: OwnerName) -> str:
    if owner.type == "fixture":
        return f"{owner.defined_in}::{owner.name}"
    return without_parameters(owner.name)


def render(baseline: Baseline) -> str:
    """Return jSON with one entry a line, so that a diff shows exactly what changed."""
    lines = ",\n".join(f"    {json.dumps(_row(entry, baseline[entry]))}" for entry in sorted(baseline))
    return f'{{\n  "format": {FORMAT},\n  "entries": [\n{lines}{chr(10) if lines else ""}  ]\n}}\n'


def _row(entry: Entry, count: int | None) -> dict[str, object]:
    fields = entry._asdict() | {"count": count}
    return {name: value for name, value in fields.items() if value or name not in ("defined_as", "count")}


def load(path: Path) -> Baseline:
    try:
        with path.open("rb") as file:
            return parse(file.read(_MOST_MEGABYTES * 10**6 + 1))
    except FileNotFoundError:
        raise BadValue(f"{path} does not exist. Create it with --threadguard-write-baseline.") from None
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}.") from None
    except BadValue as error:
        raise BadValue(f"{path} {error}") from None


def parse(data: bytes) -> Baseline:
    if len(data) > _MOST_MEGABYTES * 10**6:
        raise BadValue(f"is over {_MOST_MEGABYTES} MB, the limit for a baseline. Is it the right file?")
    try:
        # Windows editors and shells add a BOM, and may save UTF-16.
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise BadValue(f"is corrupt: it is not UTF-8 text (byte {error.start}).") from None
    if conflict := re.search(_CONFLICT_MARKER, text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise BadValue(f"has an unresolved merge conflict at line {line}. Keep the entries of both sides.")
    if not text.strip():
        raise BadValue("is empty. Restore it, or delete it and run with --threadguard-write-baseline.")
    # Deleting the last entry by hand leaves a comma behind.
    document = parse_document(re.sub(r"(?<=\}),(?=[ \t]*\n\s*\])", "", text), "a baseline", FORMAT)
    if not isinstance(document.get("entries"), list):
        raise BadValue('is corrupt or not a baseline: it has no "entries" list.')
    baseline: dict[Entry, int | None] = {}
    for number, fields in enumerate(document["entries"], 1):
        entry, count = _entry(fields, number), fields.get("count")
        if count is not None and not (type(count) is int and 1 <= count <= _HIGHEST_COUNT):
            allowed = f"a whole number from 1 to {_HIGHEST_COUNT:,}, or none for any number"
            raise BadValue(f"is corrupt: entry {number} has the count {count!r:.20}. Allowed: {allowed}.")
        baseline[entry] = larger(count, baseline.get(entry, 0))  # twice, if a merge kept both sides
    return baseline


def _entry(fields: Any, number: int) -> Entry:
    fields = Entry._field_defaults | (fields if isinstance(fields, dict) else {})
    for name in Entry._fields:
        if not isinstance(fields.get(name), str):
            raise BadValue(f"is corrupt: entry {number} has no text for {name!r}.")
        if len(fields[name]) > _LONGEST_TEXT:
            raise BadValue(f"is corrupt: the {name} of entry {number} is over {_LONGEST_TEXT:,} characters.")
    entry = Entry(*(fields[name] for name in Entry._fields))
    if entry.owner_type not in _OWNER_TYPES:
        raise BadValue(f"is corrupt: entry {number} has an {not_one_of('owner_type', entry.owner_type, _OWNER_TYPES)}")
    kind = entry.kind.strip()
    if not kind:
        raise BadValue(f"is corrupt: entry {number} has an empty kind.")
    if kind not in KINDS and (near := nearest(unicodedata.normalize("NFKC", kind).rstrip("."), KINDS, likeness=1)):
        kind = near  # any other may be the kind of a plugin
    path, separator, name = entry.owner.partition("::")
    return entry._replace(
        kind=kind, owner=path.replace("\\", "/") + separator + name, file=entry.file.replace("\\", "/")
    )
