"""The file of known findings."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .findings import Finding, Frame, OwnerName, without_parameters
from .parsing import BadValue, not_one_of

FORMAT = 1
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

    @classmethod
    def of(cls, kind: str, owner: OwnerName, created: Sequence[Frame], target: str) -> "Entry":
        # A file outside the rootdir, such as one under tmp_path, may be elsewhere in the next run.
        inside = (frame for frame in created if frame.user and not re.match(r"\.\./|/|\w:/", frame.file))
        origin = next(inside, None)
        file, function = (origin.file, origin.function) if origin else ("", "")
        return cls(owner_key(owner), owner.type, kind, file, function, target)

    @classmethod
    def of_finding(cls, finding: Finding) -> "Entry":
        return cls.of(finding.kind, finding.owner, finding.created, finding.target)

    @property
    def cause(self) -> tuple[str, ...]:
        return self.kind, self.file, self.function, self.target

    def __str__(self) -> str:
        started = f" from {self.file} in {self.function}" if self.file else ""
        return f"{self.owner}: {self.kind} {self.target}".rstrip() + started


def owner_key(owner: OwnerName) -> str:
    if owner.type == "fixture":
        return f"{owner.defined_in}::{owner.name}"
    return without_parameters(owner.name)


def render(entries: Iterable[Entry]) -> str:
    """JSON with one entry a line, so that a diff shows exactly what changed."""
    lines = ",\n".join(f"    {json.dumps(entry._asdict())}" for entry in sorted(set(entries)))
    return f'{{\n  "format": {FORMAT},\n  "entries": [\n{lines}{chr(10) if lines else ""}  ]\n}}\n'


def load(path: Path) -> frozenset[Entry]:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        raise BadValue(f"{path} does not exist. Create it with --threadguard-write-baseline.") from None
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}.") from None
    except BadValue as error:
        raise BadValue(f"{path} {error}") from None


def parse(data: bytes) -> frozenset[Entry]:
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
    try:
        # Deleting the last entry by hand leaves a comma behind.
        document = json.loads(re.sub(r"(?<=\}),(?=[ \t]*\n\s*\])", "", text))
    except json.JSONDecodeError as error:
        raise BadValue(f"is corrupt: not valid JSON at line {error.lineno} ({error.msg}).") from None
    except RecursionError:
        raise BadValue("is corrupt: its JSON is nested too deeply.") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise BadValue('is corrupt or not a baseline: it has no "format" number.')
    if version > FORMAT:
        raise BadValue(f"has format {version}, newer than this release reads ({FORMAT}). Upgrade pytest-threadguard.")
    if not isinstance(document.get("entries"), list):
        raise BadValue('is corrupt or not a baseline: it has no "entries" list.')
    return frozenset(_entry(fields, number) for number, fields in enumerate(document["entries"], 1))


def _entry(fields: Any, number: int) -> Entry:
    for name in Entry._fields:
        if not isinstance(fields, dict) or not isinstance(fields.get(name), str):
            raise BadValue(f"is corrupt: entry {number} has no text for {name!r}.")
    entry = Entry(*(fields[name] for name in Entry._fields))
    if entry.owner_type not in _OWNER_TYPES:
        raise BadValue(f"is corrupt: entry {number} has an {not_one_of('owner_type', entry.owner_type, _OWNER_TYPES)}")
    path, separator, name = entry.owner.partition("::")
    return entry._replace(owner=path.replace("\\", "/") + separator + name, file=entry.file.replace("\\", "/"))
