"""Try one stall after another, and blame a test only if it fails with a stall and passes without, again and again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .stalls import Stall

_HALVINGS = 4
_PLAIN_TRIES = 4
"""A fragile test may fail by itself on a busy machine, so it gets this many runs to pass twice in a row."""
_FAILURES_NEEDED = 3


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
        if not _passes_twice_in_a_row(run):
            return Verdict(doubt=f"it fails when it is run again, also with no stall: {first.failure}")
        margin = _margin(stall, run, first.has_hung) if first.was_stalled else None
        # A test that has a limited number of passes in it would have used them up by now.
        if margin is not None and any(run(None).failure is None for _ in range(2)):
            return Verdict(stall, margin)
        doubt = f"it failed in an extra run, but not each time with the same stall: {first.failure}"
    return Verdict(doubt=doubt)


def _passes_twice_in_a_row(run: Callable[[Stall | None], Tried]) -> bool:
    """A test that passes every other time would pass once."""
    passes = 0
    for _ in range(_PLAIN_TRIES):
        passes = passes + 1 if run(None).failure is None else 0
        if passes == 2:
            return True
    return False


def _margin(stall: Stall, run: Callable[[Stall | None], Tried], hangs: bool) -> float | None:
    """Return None unless the stall makes it fail every time. A hang is too slow to be measured."""

    def fails(seconds: float) -> bool:
        outcome = run(stall._replace(seconds=seconds))
        return outcome.failure is not None and outcome.was_stalled

    # Two failures in a row are what a test that fails every third time cannot show.
    if not all(fails(stall.seconds) for _ in range(_FAILURES_NEEDED - 1)):
        return None
    passing, failing = 0.0, stall.seconds
    for _ in range(0 if hangs else _HALVINGS):
        middle = (passing + failing) / 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return failing
