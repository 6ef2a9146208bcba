"""Give the examples of a doctest their lines in its file, whichever plugin runs them."""

import linecache
from typing import Any, NamedTuple

import pytest

from ..recorder.recorder import Watcher


class Excerpt(NamedTuple):
    """Code that was compiled from part of a file."""

    file: str
    first_line: str
    near: int
    """Runners count lines in their own ways, so this only chooses among the lines that have that text."""

    def lines_before(self) -> int:
        alike = (number for number, line in enumerate(linecache.getlines(self.file)) if self.first_line in line)
        return min(alike, key=lambda number: abs(number - self.near), default=self.near)


class DoctestWatcher(Watcher):
    kind = "doctest"

    def start(self) -> None:
        self.observer.observe("doctest:DocTestRunner.run", self._on_run)

    def _on_run(self, runner: object, /, test: Any, *args: object, **kwargs: object) -> None:
        item = self.recorder.test and self.recorder.test.body
        if not isinstance(item, pytest.Item) or isinstance(item, pytest.Function):
            return  # A test function that runs a doctest does not have it in its own file.
        for number, example in enumerate(test.examples):
            near = (test.lineno or 0) + example.lineno if test.filename else item.location[1] or 0
            excerpt = Excerpt(str(item.path), example.source.partition("\n")[0], near)
            self.code.users_code.aliases[f"<doctest {test.name}[{number}]>"] = excerpt
