"""Turn the markers on a node into its policy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import pytest

from ..model.kinds import BUILT_IN, OPTIONAL
from ..model.parsing import BadValue, not_one_of, parse_duration, parse_severity
from ..model.policy import Policy
from ..model.severity import Severity
from ..runtime.patching import Patcher

if TYPE_CHECKING:
    from ..model.rules import Allowance

DESCRIPTIONS = (
    "threadguard(severity='error', grace=None, timeout=None): check this test for leaks, whatever the run's level. "
    "With timeout alone, only limit its time.",
    "allow_leak(kind=, name=, target=, started_by=, test=, fixture=, reason=): allow the leaks that match, or any.",
    "must_stop([Class, ...], stop=None, start=None, severity='error'): every instance must be stopped.",
    "no_starvation(overtakes=20, max_wait=None, include=(), severity='error'): no queue item may starve.",
    "no_loop_blocking(threshold=0.1, severity='error'): no callback may hold the event loop.",
    "explore_schedules(count=100, seed=0, include=(), reorder_tasks=False, granularity='line', time_limit=20, "
    "severity='error'): run the test under many interleavings.",
)
NAMES = frozenset(line.partition("(")[0] for line in DESCRIPTIONS)
ASKING = NAMES - {"allow_leak"}
CHECKS = {
    "must_stop": "lifecycles",
    "no_starvation": "starvation",
    "no_loop_blocking": "blocked_loop",
    "explore_schedules": "schedules",
}
"""The folder of checks/ that reads each marker."""

Marked = list[tuple[Any, pytest.Mark]]
"""Our markers with the nodes that carry them, nearest first."""


class MarkerError(Exception):
    """A marker's arguments are wrong. The message says which marker, where, and what is allowed."""


def markers_of(node: Any) -> Marked:
    """Faster than iter_markers, and this runs for every test."""
    found = []
    while node is not None:
        for mark in node.own_markers:
            if mark.name in NAMES:
                found.append((node, mark))
        node = node.parent
    return found


def marked_among(items: Iterable[pytest.Item]) -> Iterator[tuple[pytest.Item, Marked]]:
    for parent, siblings in groupby(items, attrgetter("parent")):
        inherits = bool(markers_of(parent))
        for item in siblings:
            if (inherits or item.own_markers) and (marked := markers_of(item)):
                yield item, marked


@contextmanager
def blaming(node: Any, mark: pytest.Mark) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise MarkerError(f"@pytest.mark.{mark.name} on {node.nodeid or 'the session'}: {error}") from None


def arguments(mark: pytest.Mark, parsers: Mapping[str, Callable[[Any], Any]], positional: int = 0) -> dict[str, Any]:
    """The given arguments, each through its parser. The first `positional` may also come by position."""
    names = list(parsers)
    if len(mark.args) > positional:
        raise BadValue(f"give {mark.args[positional]!r} by keyword. Allowed: {', '.join(names)}.")
    parsed = {}
    for name, value in (*zip(names, mark.args, strict=False), *mark.kwargs.items()):
        if name not in parsers:
            raise not_one_of("argument", name, names)
        if name in parsed:
            raise BadValue(f"{name} is given twice.")
        try:
            parsed[name] = parsers[name](value)
        except BadValue as error:
            raise BadValue(f"{name}: {error}") from None
    return parsed


def text(value: object) -> str:
    if not isinstance(value, str):
        raise BadValue(f"{value!r} is not text. Give a string.")
    return value


def optional(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else parse(value)


def allowance(node: Any, mark: pytest.Mark, kinds: Collection[str]) -> Allowance:
    from ..model.rules import FIELDS, Allowance, Rule

    given = arguments(mark, dict.fromkeys([*FIELDS, "reason"], text))
    given.pop("reason", None)
    return Allowance(Rule.of(given.items(), kinds), node.nodeid)


class Policies:
    """The run's policy, and what markers make of it."""

    def __init__(
        self, base: Policy, kinds: Iterable[str], is_dry_run: bool, not_asked_for: Collection[str] = ()
    ) -> None:
        self._not_asked_for = not_asked_for
        """The options that look for these kinds were not given."""
        self.is_dry_run = is_dry_run
        """No test body runs, so nothing has its chance to clean up."""
        self._disabled = {kind for kind in OPTIONAL if kind in base.disabled}
        base = base._replace(disabled=self._disabled)
        self.base = base._replace(level=Severity.OFF, kind_levels={}) if is_dry_run else base
        self.kinds = tuple(kinds)
        self._readers: dict[str, Callable[[pytest.Mark, Policy], Policy]] = {"threadguard": _read_threadguard}

    def add_kind(self, kind: str) -> None:
        self.kinds += (kind,) if kind not in self.kinds else ()
        self._disabled.discard(kind)  # Another plugin's kind is on, even if one of ours has its name.

    def add_reader(self, marker: str, read: Callable[[pytest.Mark, Policy], Policy]) -> None:
        self._readers[marker] = read

    def policy_of(self, marked: Marked) -> tuple[Policy, str | None]:
        """With bad arguments: the run's policy, and what is wrong."""
        policy = self.base
        try:
            for node, mark in reversed(marked):
                with blaming(node, mark):
                    if mark.name == "allow_leak":
                        policy = policy._replace(allowances=(*policy.allowances, allowance(node, mark, self.kinds)))
                    elif mark.name in self._readers:
                        policy = self._readers[mark.name](mark, policy)
        except MarkerError as error:
            return self.base, str(error)
        return (self.base if self.is_dry_run else policy), None

    def looks_for(self, kind: str, marked: Marked) -> bool:
        """Tell whether a test with these markers could have a finding of that kind in this run."""
        if any(each.name == kind and each.marker == mark.name for _, mark in marked for each in BUILT_IN):
            return True
        return kind not in self._not_asked_for and self.policy_of(marked)[0].severity(kind) is not Severity.OFF


def _read_threadguard(mark: pytest.Mark, policy: Policy) -> Policy:
    duration = optional(parse_duration)
    given = arguments(mark, {"severity": parse_severity, "grace": duration, "timeout": duration})
    if given.get("timeout") is not None:
        policy = policy._replace(timeout=given["timeout"])
    if list(given) == ["timeout"]:
        return policy  # a time limit says nothing about leaks
    grace = policy.grace if given.get("grace") is None else given["grace"]
    return policy._replace(marker_level=given.get("severity", Severity.ERROR), grace=grace)


def guard_must_stop(config: pytest.Config) -> None:
    patcher = Patcher()
    patcher.replace(pytest.mark, "must_stop", MustStopDecorator(pytest.mark.must_stop))
    config.add_cleanup(patcher.undo)


class MustStopDecorator:
    """Stands for pytest.mark.must_stop. Given a lone class, pytest would mark that class and drop the test."""

    def __init__(self, decorator: pytest.MarkDecorator) -> None:
        self._decorator = decorator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]) and not _looks_like_tests(args[0]):
            return self._decorator.with_args(*args, **kwargs)  # which the test's setup then explains
        return self._decorator(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decorator, name)


def _looks_like_tests(obj: Any) -> bool:
    """What the bare marker decorates, as opposed to a lone argument."""
    names = dir(obj) if isinstance(obj, type) else [getattr(obj, "__name__", "")]
    return any(name.startswith("test") for name in names)
