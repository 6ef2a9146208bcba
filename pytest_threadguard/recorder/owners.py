"""An `Owner` is a test, a fixture or the session. Owners that are judged together share a `Lifetime`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, Literal

from ..model.policy import Policy
from ..runtime.names import code_of


class Lifetime:
    """What is judged together: a test with its function-scoped fixtures, a wider fixture, or the session."""

    ended_at: float | None = None
    settled = False
    """It is true once everything that it left has gone or has a rating."""
    ended_before = settled_before = math.inf
    """A note with one of these serials, or a higher one, was taken after that moment."""
    rating: Any = None
    """The judge keeps here the gravest rating of anything that it left."""
    cut_short_at: Mapping[CodeType, int] = {}
    """For a test that failed or was skipped, this has the line at which the exception left each function."""

    def __init__(self, policy: Policy, test: str | None = None, node: str = "") -> None:
        self.policy = policy
        self.test = test
        self.node = test or node
        """This is the id of the test, or of the class, module or package of a wider fixture."""
        self.fixtures: dict[object, Owner] = {}
        """A test's function-scoped fixtures are here, by their definitions."""
        self.resources: dict[Any, None] = {}
        """The judge files its records here."""
        self.findings: list[Any] = []
        """The findings of what has happened wait here for the end."""
        self.on_settled: list[Callable[[], object]] = []


class Owner:
    """One run of a test, one instance of a fixture or of a collector's set-up, or the session."""

    finished = False
    """It is true after its own teardown, which for a function-scoped fixture is before the lifetime ends."""

    def __init__(
        self,
        type: Literal["test", "fixture", "session"],
        name: str,
        lifetime: Lifetime,
        body: object = None,
        scope: str | None = None,
    ) -> None:
        self.type = type
        self.name = name
        self.lifetime = lifetime
        self.body = body
        """This is the fixture's function, or the test's item, which has its own as `function`."""
        self.scope = scope

    def __str__(self) -> str:
        if self.type != "fixture":
            return self.name if self.type == "test" else "the session"
        test = self.lifetime.test
        return f"fixture {self.name!r} of {test}" if test else f"{self.scope}-scoped fixture {self.name!r}"

    @property
    def code(self) -> Any:
        """Return the code of the test's or fixture's function."""
        return code_of(getattr(self.body, "function", self.body))

    @property
    def is_wide_fixture(self) -> bool:
        return self.type == "fixture" and self.lifetime.test is None
