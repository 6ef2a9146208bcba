"""The rules that findings offer, as one setting in the syntax of the project's own file."""

import json
import re
from collections.abc import Iterable

from ..model.findings import Finding
from ..model.report import SettingsFile
from .text import UNPRINTABLE


def offered_setting(findings: Iterable[Finding], settings: SettingsFile) -> tuple[str, list[str]]:
    """Return a sentence and the lines to paste. A file has the setting only once, so they repeat its present rules."""
    offered = dict.fromkeys(finding.allow for finding in findings if finding.allow)
    if not offered:
        return "", []
    # An escape would no longer match what it stands for, and a wildcard does.
    rules = dict.fromkeys(
        re.sub(rf"{UNPRINTABLE}|(?<=#)#(?=(vso)?\[)", "*", rule) for rule in (*settings.rules, *offered)
    )
    name = settings.name or "pytest.ini"
    table = {"pyproject.toml": "[tool.pytest.ini_options] or [tool.pytest]", "setup.cfg": "[tool:pytest]"}.get(
        name, "[pytest]"
    )
    where = f"in place of the setting in {name}" if settings.rules else f"under {table} in {name}"
    sentence = f"To allow the causes that are by design, paste their lines {where}:"
    if name.endswith(".toml"):
        return sentence, ["threadguard_ignore = [", *(f"    {_toml_string(rule)}," for rule in rules), "]"]
    return sentence, ["threadguard_ignore =", *(f"    {rule}" for rule in rules)]


def _toml_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return f"'{text}'" if "\\" in quoted and "'" not in text else quoted
