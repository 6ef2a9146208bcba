"""Give the examples of a doctest their lines in its file, whichever plugin runs them."""

from typing import Any

import pytest

from ..introspection.stacks import Excerpt, Stacks
from ..ownership.ownership import Ownership
from ..recorder.observing import Observer


def follow_doctests(observer: Observer, ownership: Ownership, stacks: Stacks) -> None:
    def on_run(runner: object, /, test: Any, *args: object, **kwargs: object) -> None:
        item = ownership.test and ownership.test.body
        if not isinstance(item, pytest.Item) or isinstance(item, pytest.Function):
            return  # A test function that runs a doctest does not have it in its own file.
        for number, example in enumerate(test.examples):
            near = (test.lineno or 0) + example.lineno if test.filename else item.location[1] or 0
            excerpt = Excerpt(str(item.path), example.source.partition("\n")[0], near)
            stacks.aliases[f"<doctest {test.name}[{number}]>"] = excerpt

    observer.observe("doctest:DocTestRunner.run", on_run)
