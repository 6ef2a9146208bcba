"""Hide what is plainly a password or token in a command line, which will end up in CI logs."""

import re
from collections.abc import Sequence

_WORD = (
    r"(?:passw(?:or)?d|passphrase|requirepass|masterauth|secret|token(?!s|iz)|credential"
    r"|(?:api|access|private|license)[-_]?key|(?<![a-z])(?:pass|pwd|pw|auth)(?![a-z]))"
)
_NAME = rf"[\w.-]*{_WORD}[\w.-]*"
_VALUE = r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?P<bare>[^\s"'&;]+))"""
_OPTION = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"-{{0,2}}{_NAME}=(?P<bare>.+)", re.IGNORECASE | re.DOTALL)
_INSIDE_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""(?<![\w.-]){_NAME}["']?\s*[=:]\s*{_VALUE}""",
        rf"(?<!\S)--?{_NAME}\s+(?!-){_VALUE}",
        rf"\b(?:bearer|authorization:\s*\w+)\s+{_VALUE}",
        r"://[^\s/:@]*:(?P<bare>[^\s/]+)@",
        r"(?<!\S)(?:-u|--user)[\s=]+[^\s:]+:(?P<bare>\S+)",
        r"\b(?:mysql|mariadb)\w*\b.*?\s-p(?P<bare>\S+)",
        r"\bsshpass\s+-p\s*(?P<bare>\S+)",
        r"\b(?P<bare>(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|pypi-|hf_)[\w-]{16,})",
        r"\b(?P<bare>(?-i:AKIA[0-9A-Z]{16})|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
    )
]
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
    for pattern in _INSIDE_TEXT:
        for match in pattern.finditer(" ".join(command)):
            found.update(match.groupdict(default="").values())
    return sorted(filter(None, found), key=len, reverse=True)


def masked(command: Sequence[str]) -> str:
    secrets = secrets_in(command)
    arguments = []
    for argument in command:
        argument = argument[:_LONGEST_ARGUMENT]
        for secret in secrets:
            argument = re.sub(rf"(?:(?<!\w)|(?<=-p)){re.escape(secret)}(?!\w)", MASK, argument)
        arguments.append(_quoted(argument))
    return " ".join(arguments)


def _quoted(argument: str) -> str:
    """For the eye, not for a shell."""
    quote = '"' if "'" in argument else "'"
    return f"{quote}{argument}{quote}" if re.search(r"\s|^$", argument) else argument
