"""Hide passwords and tokens, since findings end up in CI logs and baselines in the repository.

Text leaves the process in a finding or as a printed line, so `masked_finding` and `masked_line` cover all of it. Both
hide what has the shape of a secret, and the values of environment variables that are named like one.
"""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote, quote_plus, unquote

from .environment import VARIABLES
from .findings import Finding, Frame, Note

MASK = "***"
SECRET_NAME = (
    r"(?:passw(?:or)?d|passphrase|requirepass|masterauth|secret|token(?!s|iz)|credential"
    r"|(?:api|access|private|license|signing|encryption)[-_]?key"
    r"|(?:(?<!by)(?<!com)(?<!ask)(?<!low)(?<!high)(?<!band)pass|pwd|(?<![a-z])(?:pw|auth))(?![a-z]))"
)

_NAME = rf"(?<![\w.-])(?=[\w.-]{{0,100}}?{SECRET_NAME})[\w.-]++"
_VALUE = r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?P<bare>[^\s"'&;]+))"""
_LITERAL = r"""[bf]?(?:"(?P<double>[^"{]+)"|'(?P<single>[^'{]+)')"""
_TOKEN_PREFIX = r"(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|pypi-|hf_)"
# A password may hold a slash or an at sign, but a number before a slash is a port.
_URL_PASSWORD = r"""://[^\s/:@\[]*:(?!\d{1,5}/)(?P<bare>[^\s{@]{1,500}+(?:@[^\s/{@"']*+(?=@))*)@"""
_HOW_IT_FAILED = "(?:returned non-zero|timed out after|died with)"
# The errors of subprocess quote the child's whole command, of which only the program is kept.
_FAILED_COMMAND = (
    rf"""(?s)\bCommand ['"]?+(?:[^\s=]++ )?+(?!{_HOW_IT_FAILED})(?P<bare>.+?)[\])]?['"]? {_HOW_IT_FAILED}"""
)
_PRIVATE_KEY = r"PRIVATE KEY-----\s*(?P<bare>[^-]+)"
# In a source line, `token=token` names a variable and hides nothing. So only a literal counts there.
_IN_ANY_LINE = (
    rf"""{_NAME}["']?\s*[=:]\s*{_LITERAL}""",
    rf"""["'](?=-){_NAME}["'],\s*(?!["']-){_LITERAL}""",
    _URL_PASSWORD,
    _FAILED_COMMAND,
    rf"\b(?P<bare>{_TOKEN_PREFIX}(?=[\w-]*\d)[\w-]{{16,}})",
    r"\b(?P<bare>(?-i:AKIA[0-9A-Z]{16})|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
)
_IN_PROSE = (
    *_IN_ANY_LINE,
    _PRIVATE_KEY,
    rf"""\b(?:authorization["']?:\s*["']?[a-z]+|bearer)\s+{_VALUE}""",
    r"""\bcookie["']?:\s*b?["']?(?P<bare>[^\s=]+=[^\n']+)""",
    rf"{_NAME}={_VALUE}",
    rf"[?&](?:key|sig|[\w-]*signature)={_VALUE}",
    # A class such as InvalidToken begins the text of its error, and a file such as auth.py comes before its line.
    rf"(?!(?-i:[A-Z][a-z]+[A-Z])){_NAME}(?<!\.py): +{_VALUE}",
    rf"(?<!\S)(?=-){_NAME}\s+(?!-){_VALUE}",
    r"""(?<![^\s"'])(?:-u|--user)[\s="',]+[^\s:]+:(?P<bare>[^\s"']+)""",
    r"\b(?:mysql|mariadb)\w*\b[^\n]{0,200}?[\s'\"]-p(?P<bare>[^\s\"']+)",
    r"""\b(?:sshpass\b[\s"',]+-p|redis-cli\b[^\n]{0,200}?[\s'"]-a)[\s"',]*(?P<bare>[^\s"']+)""",
)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_SECRET_VARIABLE = rf"(?i){SECRET_NAME}|key$|pw$|passcode|(?<![a-z])(?:dsn|pat|salt|creds)$"
_SWITCH = r"(?i)true|false|yes|no|on|off|none|null|\d{0,5}"
"""These are the values of variables such as AUTH_ENABLED."""
_PATH_VARIABLE = r"(?i)^(?:old)?pwd$|(?:file|path|dir|home|sock|socket)$"
_SHORTEST_SECRET = 4
_LONGEST_TEXT = 20_000
"""What lies beyond is dropped, so that searching stays quick."""


def masked_prose(text: str, known: Sequence[str] = ()) -> str:
    """Mask a name, the text of an error or a log message."""
    return _without(_masked(text, _IN_PROSE), [*known, *_secret_values(len(VARIABLES))])


def masked_line(text: str, known: Sequence[str] = ()) -> str:
    """Mask a sentence or a source line, whose paths and ids must stay readable. What is quoted in it is prose."""
    text = re.sub(_QUOTED, lambda quoted: masked_prose(quoted[0]), _masked(text, _IN_ANY_LINE))
    return _without(text, [*known, *filter(_is_unmistakable, _secret_values(len(VARIABLES)))])


def masked_test_id(test: str) -> str:
    """Mask its parameters only, since baselines know a test by the rest."""
    function, bracket, parameters = test.partition("[")
    return function + bracket + masked_line(parameters) if bracket else test


def masked_finding(finding: Finding, known: Sequence[str]) -> Finding:
    """What is `known` to be secret, such as a word of a child's command, is also masked in its source lines."""

    def frame(value: Frame) -> Frame:
        return value._replace(source=masked_line(value.source, known))

    def note(value: Note) -> Note:
        mask = masked_line if value.label == "replay" else masked_prose  # A command must still run.
        lines = _masked_across(value.lines)
        return Note(value.label, tuple(mask(line, known) for line in lines), tuple(map(frame, value.frames)))

    holder, name = finding.object, masked_prose(finding.name, known)
    return dataclasses.replace(
        finding,
        name=name,
        target=masked_line(finding.target),
        message=masked_line(finding.message.replace(f"'{finding.name}'", f"'{name}'"), known),
        origin=finding.origin and frame(finding.origin),
        created=tuple(map(frame, finding.created)),
        stack=tuple(map(frame, finding.stack)),
        notes=tuple(map(note, finding.notes)),
        object=holder and holder._replace(origin=holder.origin and frame(holder.origin)),
    )


def _masked_across(lines: Sequence[str]) -> Sequence[str]:
    """Mask the secrets that span lines, which no single line gives away."""
    whole = text = "\n".join(line[:_LONGEST_TEXT] for line in lines)
    for pattern in _PRIVATE_KEY, _FAILED_COMMAND:
        text = re.sub(pattern, _masked_match, text)
    return lines if text == whole else text.split("\n")


@functools.lru_cache(maxsize=1)
def _secret_values(variable_count: int) -> list[str]:
    values = set()
    for name, value in (map(os.fsdecode, variable) for variable in VARIABLES.copy()):
        if re.search(_SECRET_VARIABLE, name) and not re.fullmatch(_SWITCH, value) and not _is_path(name, value):
            values.update([value, *value.splitlines()])  # A key has many lines, and an error is shown line by line.
        for password in re.findall(_URL_PASSWORD.replace("{@", "@"), value):
            values.update([password, unquote(password)])
    return list({each for value in values if len(value) >= _SHORTEST_SECRET for each in _spellings(value)})


def _is_path(name: str, value: str) -> bool:
    """A key in base64 may begin with a slash too, so that alone does not tell."""
    if not re.match(r"[/~]|[a-zA-Z]:\\", value):
        return False
    return bool(re.search(_PATH_VARIABLE, name)) or os.path.exists(os.path.expanduser(value))


def _spellings(secret: str) -> set[str]:
    """Return it as it is, and as it reads in a repr, in JSON, in a test's id and in a URL."""
    raw = secret.encode(errors="replace")
    escaped = {repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1], secret.encode("unicode_escape").decode()}
    escaped.add(repr(f'"{secret}')[2:-1])  # Beside a double quote, its single quotes are escaped.
    twice = {repr(each)[1:-1] for each in escaped}
    return {secret, *escaped, *twice, quote(raw), quote(raw, safe=""), quote_plus(raw)}


def _is_unmistakable(secret: str) -> bool:
    """A password such as "postgres" is also the name of a program or a folder."""
    return len(secret) >= 12 or not re.fullmatch(r"[a-z_]+", secret)


def _without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((each for each in secrets if each in text), key=len, reverse=True):
        if _is_unmistakable(secret) and len(secret) >= 8:
            text = text.replace(secret, MASK)
        else:
            text = re.sub(rf"(?:(?<![\w/\\.-])|(?<=-\w)){re.escape(secret)}(?![\w/\\-]|\.\w)", MASK, text)
    return text


@functools.lru_cache(maxsize=4096)
def _masked(text: str, patterns: tuple[str, ...]) -> str:
    text = text[:_LONGEST_TEXT]
    for pattern in patterns:
        text = re.sub(pattern, _masked_match, text, flags=re.IGNORECASE)
    return text


def _masked_match(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]
