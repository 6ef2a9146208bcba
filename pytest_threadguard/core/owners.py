"""Owners, and the record of how a resource was born."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from .findings import Finding, Severity
from .policy import Policy
from .stacks import RawStack

if TYPE_CHECKING:
    from .tracking import Tracked


class Lifetime:
    """What is judged together: a test with its function-scoped fixtures, a wider fixture, or the session."""

    __slots__ = ("ended_at", "findings", "on_settled", "policy", "resources", "settled", "test")

    def __init__(self, policy: Policy, test: str | None = None) -> None:
        self.policy = policy
        self.test = test
        self.resources: dict[Tracked, None] = {}
        self.findings: list[Finding] = []
        """Problems that were pushed to us, waiting for the end."""
        self.ended_at: float | None = None
        self.settled = False
        """True once everything that it left has gone or has a verdict."""
        self.on_settled: list[Callable[[], object]] = []


class Owner:
    """One run of a test, one instance of a fixture, or the session."""

    __slots__ = ("body", "finished", "lifetime", "name", "scope", "type")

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
        """The fixture's function, or the test's item, which has its own as `function`."""
        self.scope = scope
        self.finished = False
        """True after its own teardown, which for a function-scoped fixture is before the lifetime ends."""

    @property
    def is_wide_fixture(self) -> bool:
        return self.type == "fixture" and self.lifetime.test is None


class Verdict(NamedTuple):
    severity: Severity
    baselined: bool = False
    ignored: bool = False


class Birth:
    """Who made something, where and when. What a thread, task or callback starts inherits from its birth."""

    __slots__ = ("during", "maker", "owner", "parent", "pool", "serial", "stack", "stands_in", "verdict")

    def __init__(self, owner: Owner, stack: RawStack, during: str | None, serial: int) -> None:
        self.owner = owner
        self.stack = stack
        self.during = during
        self.serial = serial
        self.parent = 0
        """The serial of the background resource that started it."""
        self.maker: Tracked | None = None
        """The tracked instance in whose method it was started."""
        self.pool: Tracked | None = None
        """For a pool's own threads: the pool, which also takes in what they start."""
        self.stands_in = False
        """True for what runs other owners' code, such as a test runner's task. It is not background."""
        self.verdict: Verdict | None = None
