"""Read values as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator

from .severity import Severity

_DURATION = r"(?P<number>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)\s*(?P<unit>[a-z]*)"
_SECONDS = {"": 1, "s": 1, "sec": 1, "second": 1, "seconds": 1, "ms": 0.001, "m": 60, "min": 60}
_LEVEL_SPELLINGS = {"warning": "warn", "warnings": "warn", "errors": "error"}
_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


class BadValue(ValueError):
    """Says what is wrong with a value. The caller adds which setting it is and where it came from."""


def nearest(given: str, allowed: Collection[str], likeness: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(given.lower(), list(allowed), n=1, cutoff=likeness)), None)


def not_one_of(what: str, given: object, allowed: Collection[str]) -> BadValue:
    near = nearest(str(given), allowed)
    hint = f" Did you mean {near!r}?" if near else ""
    return BadValue(f"unknown {what} {given!r}.{hint} Allowed: {', '.join(allowed) or 'none'}.")


def unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def without_comment(line: str) -> str:
    """Drop a trailing `# ...`, which pytest's ini reader leaves in the value."""
    for token in re.finditer(r"""(?<![^\s=])("[^"]*"|'[^']*')|(?:^|\s)(?P<comment>[#;])(?=\s|$)|^\s*[#;]""", line):
        if token[1] is None:
            return line[: token.start()].strip()
    return line.strip()


def meaningful_lines(lines: Iterable[str]) -> Iterator[str]:
    return filter(None, (without_comment(line) for text in lines for line in text.splitlines()))


def _word(value: object) -> str:
    return unquote(str(value)).lower()


def parse_severity(value: object) -> Severity:
    word = _word(value)
    try:
        return Severity(_LEVEL_SPELLINGS.get(word, word))
    except ValueError:
        raise not_one_of("level", value, [level.value for level in Severity]) from None


def parse_kind(value: object, kinds: Collection[str]) -> str:
    word = "-".join(_word(value).replace("_", " ").split())
    for kind in kinds:
        if word in (kind, f"{kind}s", f"{kind}es"):
            return kind
    raise not_one_of("kind", value, kinds)


def parse_duration(value: object) -> float:
    match = None if isinstance(value, bool) else re.fullmatch(_DURATION, _word(value))
    if match and match["unit"] in _SECONDS:
        seconds = float(match["number"]) * _SECONDS[match["unit"]]
        if seconds >= 0 and math.isfinite(seconds):
            return seconds
    raise BadValue(f"{value!r} is not a duration. Allowed: seconds, zero or more, such as 2, 0.5, 2s or 500ms.")


def is_stall_token(token: object) -> bool:
    """Tell whether a value of `--threadguard-replay` is the timing check's. The token of a schedule has no hyphen."""
    return _word(token).startswith("stall-")


def parse_boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise not_one_of("value", value, ["true", "false"])
    return _BOOLEANS[_word(value)]
