"""Read from the user's warning filters whether they expect a failure that Python or pytest warns of."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...model.severity import Severity

# A category is the names of its class and of the bases, since only adapters may import pytest.
RUNTIME_WARNING = ("RuntimeWarning", "Warning")
THREAD_WARNING = ("PytestUnhandledThreadExceptionWarning", "PytestWarning", "UserWarning", "Warning")
UNRAISABLE_WARNING = ("PytestUnraisableExceptionWarning", "PytestWarning", "UserWarning", "Warning")


class Filter(NamedTuple):
    action: str
    is_aimed: bool
    """It names the warning's own category or its text, as opposed to catching a whole family."""

    @property
    def ceiling(self) -> Severity:
        """Only an aimed `ignore` says that the failure is expected. A wider or softer filter leaves it in doubt."""
        if self.action == "ignore":
            return Severity.OFF if self.is_aimed else Severity.WARN
        return Severity.WARN if self.is_aimed and self.action != "error" else Severity.ERROR


def filter_for(filters: Sequence[Any], category: Sequence[str], text: str, module: str, line: int = 0) -> Filter:
    """Return the filter that `warnings` would apply."""
    for action, text_pattern, cls, module_pattern, its_line in filters:
        is_here = _matches(module_pattern, module) and its_line in (0, line)
        if cls.__name__ in category and is_here and _matches(text_pattern, text):
            has_text = bool(getattr(text_pattern, "pattern", text_pattern))
            return Filter(action, has_text or cls.__name__ == category[0])
    return Filter("default", False)


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    """The interpreter's own filters hold plain strings."""
    if pattern is None or isinstance(pattern, str):
        return pattern in (None, text)
    return pattern.match(text) is not None
