"""Hide what is plainly a password or token, since findings end up in CI logs and baselines in the repository."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

from .findings import Finding, Frame, Note

_WORD = (
    r"(?:passw(?:or)?d|passphrase|requirepass|masterauth|secret|token(?!s|iz)|credential"
    r"|(?:api|access|private|license)[-_]?key|(?<![a-z])(?:pass|pwd|pw|auth)(?![a-z]))"
)
_NAME = rf"[\w.-]*{_WORD}[\w.-]*"
_VALUE = r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?P<bare>[^\s"'&;]+))"""
_OPTION = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"-{{0,2}}{_NAME}=(?P<bare>.+)", re.IGNORECASE | re.DOTALL)
_QUOTED = r"""(?:"(?P<double>[^"{]+)"|'(?P<single>[^'{]+)')"""
_TOKEN_PREFIX = r"(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|pypi-|hf_)"


def _compiled(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


# In a source line, `token=token` names a variable and hides nothing.
_ANYWHERE = _compiled(
    rf"""(?<![\w.-]){_NAME}["']?\s*[=:]\s*{_QUOTED}""",
    rf"""["']--?{_NAME}["'],\s*(?!["']-){_QUOTED}""",
    r"://[^\s/:@]*:(?P<bare>[^\s/{]+)@",
    rf"\b(?P<bare>{_TOKEN_PREFIX}(?=[\w-]*\d)[\w-]{{16,}})",
    r"\b(?P<bare>(?-i:AKIA[0-9A-Z]{16})|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
)
_IN_A_NAME = _ANYWHERE + _compiled(
    rf"(?<![\w.-]){_NAME}={_VALUE}",
    rf"(?<!\S)--?{_NAME}\s+(?!-){_VALUE}",
    rf"\b(?:bearer|authorization:\s*\w+)\s+{_VALUE}",
)
_IN_A_COMMAND = _IN_A_NAME + _compiled(
    rf"""(?<![\w.-]){_NAME}["']?\s*[=:]\s*{_VALUE}""",
    r"://[^\s/:@]*:(?P<bare>[^\s/]+)@",
    r"(?<!\S)(?:-u|--user)[\s=]+[^\s:]+:(?P<bare>\S+)",
    r"\b(?:mysql|mariadb)\w*\b.*?\s-p(?P<bare>\S+)",
    r"\bsshpass\s+-p\s*(?P<bare>\S+)",
    rf"\b(?P<bare>{_TOKEN_PREFIX}[\w-]{{16,}})",
)
_LONGEST_ARGUMENT = 2000
MASK = "***"


def secrets_in(command: Sequence[str]) -> list[str]:
    """Longest first, so that masking one leaves no part of another."""
    command = [argument[:_LONGEST_ARGUMENT] for argument in command]
    found = set()
    for previous, argument in zip(["", *command], command, strict=False):
        if _OPTION.fullmatch(previous) and not argument.startswith("--"):
            found.add(argument)
        elif assignment := _ASSIGNMENT.fullmatch(argument):
            found.add(assignment["bare"])
    found.update(_found(" ".join(command), _IN_A_COMMAND))
    return sorted(filter(None, found), key=len, reverse=True)


def masked(command: Sequence[str]) -> str:
    secrets = secrets_in(command)
    return " ".join(_quoted(without(argument[:_LONGEST_ARGUMENT], secrets)) for argument in command)


@functools.lru_cache(maxsize=1024)
def masked_name(name: str) -> str:
    """For a name, a target or a log message."""
    return without(name, _found(name, _IN_A_NAME))


def masked_finding(finding: Finding, known: Sequence[str]) -> Finding:
    """What is secret in its name or target, or is `known` to be, is masked in its other texts too."""
    secrets = [*known, *_found(finding.name, _IN_A_NAME), *_found(finding.target, _IN_A_NAME)]

    def text(value: str) -> str:
        return without(masked_text(value), secrets)

    def frame(value: Frame) -> Frame:
        return value._replace(source=text(value.source))

    holder = finding.object
    notes = (Note(each.label, tuple(map(text, each.lines)), tuple(map(frame, each.frames))) for each in finding.notes)
    return dataclasses.replace(
        finding,
        name=text(finding.name),
        target=masked_name(finding.target),
        message=text(finding.message),
        origin=finding.origin and frame(finding.origin),
        created=tuple(map(frame, finding.created)),
        stack=tuple(map(frame, finding.stack)),
        notes=tuple(notes),
        object=holder and holder._replace(origin=holder.origin and frame(holder.origin)),
    )


def without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?:(?<!\w)|(?<=-p)){re.escape(secret)}(?!\w)", MASK, text) if secret in text else text
    return text


@functools.lru_cache(maxsize=1024)
def masked_text(text: str) -> str:
    """For a sentence or a source line. A value is masked only where it stands: it may also be a plain word."""
    text = re.sub(r"'[^']*'", lambda quoted: masked_name(quoted[0]), text)  # such as the name of a thread
    for pattern in _ANYWHERE:
        text = pattern.sub(_masked_match, text[:_LONGEST_ARGUMENT]) + text[_LONGEST_ARGUMENT:]
    return text


def _masked_match(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]


def _found(text: str, patterns: Sequence[re.Pattern[str]]) -> list[str]:
    matches = (match for pattern in patterns for match in pattern.finditer(text[: 10 * _LONGEST_ARGUMENT]))
    return [value for match in matches for value in match.groupdict().values() if value and value != MASK]


def _quoted(argument: str) -> str:
    """For the eye, not for a shell."""
    quote = '"' if "'" in argument else "'"
    return f"{quote}{argument}{quote}" if re.search(r"\s|^$", argument) else argument
