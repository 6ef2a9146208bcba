"""Try one stall after another, and blame a test only if it fails with a stall and passes without, again and again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .stalls import Stall

_HALVINGS = 4
_PLAIN_TRIES = 4
"""A fragile test may fail by itself on a busy machine, so it gets this many runs to pass twice in a row.

Once would not do, since a test may pass every other time.
"""
_FAILURES_NEEDED = 3
"""So many in a row are rare in a test that fails by chance. Twice as many are asked of one that was seen to do so."""


class Tried(Protocol):
    @property
    def failure(self) -> str | None: ...
    @property
    def has_hung(self) -> bool: ...
    @property
    def was_stalled(self) -> bool: ...


class Verdict(NamedTuple):
    stall: Stall | None = None
    """The test fails under this stall."""
    margin: float = 0
    """This is the shortest such stall that was seen."""
    doubt: str | None = None


def search(stalls: Sequence[Stall], run: Callable[[Stall | None], Tried]) -> Verdict:
    doubt = None
    for stall in stalls:
        if (first := run(stall)).failure is None:
            continue
        if (plain_runs := _runs_until(2, lambda: run(None).failure is None, _PLAIN_TRIES)) is None:
            return Verdict(doubt=f"it fails when it is run again, also with no stall: {first.failure}")
        needed = _FAILURES_NEEDED if plain_runs == 2 else 2 * _FAILURES_NEEDED
        margin = _margin(stall, run, needed, first.has_hung) if first.was_stalled else None
        # A test that has a limited number of passes in it would have used them up by now.
        if margin is not None and any(run(None).failure is None for _ in range(2)):
            return Verdict(stall, margin)
        doubt = f"it failed in an extra run, but not each time with the same stall: {first.failure}"
    return Verdict(doubt=doubt)


def _runs_until(in_a_row: int, succeeds: Callable[[], bool], tries: int) -> int | None:
    """Return how many runs it took to get so many successes in a row, or None once that is out of reach."""
    streak = 0
    for count in range(1, tries + 1):
        streak = streak + 1 if succeeds() else 0
        if streak == in_a_row:
            return count
        if streak + tries - count < in_a_row:
            break
    return None


def _margin(stall: Stall, run: Callable[[Stall | None], Tried], needed: int, hangs: bool) -> float | None:
    """Return None unless the stall makes it fail every time. A hang is too slow to be measured."""

    def fails(seconds: float) -> bool:
        outcome = run(stall._replace(seconds=seconds))
        return outcome.failure is not None and outcome.was_stalled

    if _runs_until(needed, lambda: fails(stall.seconds), needed + 1) is None:
        return None
    passing, failing = 0.0, stall.seconds
    for _ in range(0 if hangs else _HALVINGS):
        middle = (passing + failing) / 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return failing
