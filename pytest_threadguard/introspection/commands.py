"""Show a child's command line. No list of options knows every password, so only what is evidently harmless is shown."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..model.masking import MASK, SECRET_NAME
from ..runtime.real import exists

_SHELL_WORD = r"""[;&|()<>]+|(?:"[^"]*"|'[^']*'|[^\s;&|()<>])+"""
_SHELLS = r"(?i)(?:ba|da|z|k|a)?sh|cmd(?:\.exe)?"
_RUN_THE_NEXT_WORD = ("exec", "env", "nohup", "sudo", "nice", "setsid", "time", "command")
_OPTION = r"--?|--[a-z][a-z0-9-]*|-[a-zA-Z]|-[a-z]{2,3}"
_HARMLESS = (
    r"-?\d{1,5}(?:\.\d{1,3})?[a-zA-Z]{0,2}",  # a port, a count or a duration
    r"(?:localhost|\d{1,3}(?:\.\d{1,3}){3}|\[::1?\])?(?::\d{1,5})?",  # an address, or nothing
    r"[\w./\\:-]+\.(?:py|sh|js|rb|pl|jar|conf|cfg|ini|toml|ya?ml|json|log|txt|sock)",
)
_LONGEST_ARGUMENT = 2000


class ShownCommand(NamedTuple):
    text: str
    secrets: Sequence[str]
    """The hidden words that look like a password, to be masked in the source line too."""


def shown_command(command: Sequence[str], is_line: bool = False) -> ShownCommand:
    """With `is_line`, the first word is a whole line for a shell."""
    secrets: list[str] = []
    words = [each[:_LONGEST_ARGUMENT] for each in command]
    if is_line and words:
        words[:1] = _words_of(words[0])
    return ShownCommand(" ".join(_shown_words(words, secrets)), secrets)


def program_of(command: Sequence[str], is_line: bool) -> str:
    """Return its program without folder or version, which is the same on every machine."""
    words = _words_of(command[0]) if is_line and command else command[:1]
    program = next((word for word in words if not is_line or "=" not in word), "")
    return re.sub(r"(?<=python)[\d.]*t?$", "", file_name(program).removesuffix(".exe"))


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _words_of(line: str) -> list[str]:
    return [re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in re.findall(_SHELL_WORD, line)]


def _shown_words(words: Sequence[str], secrets: list[str]) -> list[str]:
    shown: list[str] = []
    program = ""
    for previous, word in zip(["", *words], words, strict=False):
        if re.fullmatch(r"[;&|()<>]+", word):
            program = program if "<" in word or ">" in word else ""
            shown.append(word)
        elif not program and not re.match(r"-|\w+=", word):
            program = "" if word in _RUN_THE_NEXT_WORD else file_name(word)
            shown.append(word if exists(word) or " " not in word else _title(word, secrets))
        elif re.fullmatch(_SHELLS, program) and re.fullmatch(r"-\w*c|/[cC]", previous):
            shown.append(f"'{' '.join(_shown_words(_words_of(word), secrets))}'")
        elif program.startswith("python") and previous == "-m":
            shown.append(word)
        else:
            shown.append(_argument(word, previous if re.fullmatch(r"-[\w-]+", previous) else "", secrets))
    return shown


def _title(title: str, secrets: list[str]) -> str:
    """A process may put its whole command, or any text, in the place of its program."""
    return " ".join(_shown_words(title.split(), secrets))


def _argument(word: str, option: str, secrets: list[str]) -> str:
    if re.fullmatch(_OPTION, word) and not (_is_secret_name(option) and not word.startswith("--")):
        return word
    name = ""
    if not _is_secret_name(option) and (attached := re.match(r"-{0,2}[a-zA-Z_][\w.-]*=|-[a-zA-Z]", word)):
        option = name = attached[0]
    value = word[len(name) :]
    if not _is_secret_name(option) and _is_harmless(value):
        return word
    if _is_secret_name(option) or re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])\S{6,}", value):
        secrets += filter(None, [value])
    return name + MASK


def _is_secret_name(option: str) -> bool:
    return bool(re.search(SECRET_NAME, option, re.IGNORECASE))


def _is_harmless(value: str) -> bool:
    is_path = bool({"/", os.sep} & set(value)) and "\0" not in value and exists(value)
    return is_path or any(re.fullmatch(pattern, value) for pattern in _HARMLESS)
