"""Read from the user's warning filters whether they expect a failure that Python or pytest warns of."""

import re
import sys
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


def filter_for(
    filters: Sequence[Any], item: Any, category: Sequence[str], text: str, module: str, line: int = 0
) -> Filter:
    """Return the filter that `warnings` would apply in the test `item`, past a wide `ignore` of the whole project."""
    is_silenced = False
    for action, text_pattern, cls, module_pattern, its_line in filters:
        is_here = _matches(module_pattern, module) and its_line in (0, line)
        if cls.__name__ in category and is_here and _matches(text_pattern, text):
            is_aimed = bool(getattr(text_pattern, "pattern", text_pattern)) or cls.__name__ == category[0]
            if action == "ignore" and not is_aimed and _is_project_wide(cls.__name__, item):
                is_silenced = True
            elif not (is_silenced and action == "error"):
                return Filter(action, is_aimed)
    return Filter("default", False)


def _is_project_wide(category: str, item: Any) -> bool:
    """A filter that is in no setting was made by a marker or by the test's code."""
    if not hasattr(item, "iter_markers"):
        return True
    marked = [each for marker in item.iter_markers("filterwarnings") for each in marker.args]
    options = item.config.getoption("pythonwarnings", None) or ()
    settings = [*item.config.getini("filterwarnings"), *options, *sys.warnoptions]
    return _ignores_all(category, settings) and not _ignores_all(category, marked)


def _ignores_all(category: str, settings: Sequence[str]) -> bool:
    for setting in settings:
        action, text, name, *_ = map(str.strip, f"{setting}::".split(":"))
        if action.startswith("i") and not text and (name.rpartition(".")[2] or "Warning") == category:
            return True
    return False


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    """The interpreter's own filters hold plain strings."""
    if pattern is None or isinstance(pattern, str):
        return pattern in (None, text)
    return pattern.match(text) is not None
