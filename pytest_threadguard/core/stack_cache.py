"""Spare a test that starts very many things from one place a search of the stack for each.

Once a test has made 20 things, and 20 more searches of one stack found nothing that decides an owner, later calls only
compare their innermost frames with it.
The cache is emptied for each test and each new fixture, and is given up once any frame decides an owner.
"""

from collections.abc import Container
from types import FrameType

from ..runtime.stacks import MAX_DEPTH, RawFrame, RawStack, Role, Stacks, is_at

CREATIONS_FIRST = _SEARCHES_FIRST = 20
_MOST_KNOWN = 4
_MOST_COUNTED = 1000


class StackCache:
    """Stacks that were searched often in this test, and held nothing that could decide an owner."""

    def __init__(self, stacks: Stacks) -> None:
        self.known: list[tuple[RawStack, RawStack]] = []
        """The frames by which to recognise each, and what to record for it."""
        self._stacks = stacks
        self._searches: dict[RawStack, int] = {}
        self._is_trusted = True

    def reset(self) -> None:
        if self._searches or not self._is_trusted:
            self.known, self._searches, self._is_trusted = [], {}, True

    def distrust(self) -> None:
        """A frame has decided an owner, so it may do so again from beyond the frames that we compare."""
        self.known, self._is_trusted = [], False

    def recognise(self, innermost: FrameType) -> RawStack | None:
        for frames, stack in self.known:
            if is_at(innermost, frames):
                return stack
        return None

    def count(self, innermost: FrameType, stack: RawStack, reach: int, unrelated_code: Container[int]) -> None:
        """After a search that went `reach` frames beyond the recorded ones, and decided nothing."""
        if self._is_trusted and len(self.known) < _MOST_KNOWN and len(self._searches) < _MOST_COUNTED:
            key = tuple(stack)
            searches = self._searches[key] = self._searches.get(key, 0) + 1
            if searches == _SEARCHES_FIRST:
                self._learn(innermost, stack, min(len(stack) + reach, MAX_DEPTH), unrelated_code)

    def _learn(self, innermost: FrameType, stack: RawStack, depth: int, unrelated_code: Container[int]) -> None:
        frames: list[RawFrame] = []
        frame: FrameType | None = innermost
        while frame is not None and len(frames) < depth:
            info = self._stacks.of(frame)
            frames.append((info, frame.f_lasti))
            if info.role is Role.RUNS_BODY:
                break
            if id(frame.f_code) not in unrelated_code or info.cached_callees:
                return
            frame = frame.f_back
        # One frame more than is recorded, which tells a stack that ends there from one that goes on.
        # The test's own line, recorded from further out, is left off since it cannot be compared.
        pairs = zip(stack, frames, strict=False)
        compared = [raw for raw, (info, at) in pairs if raw[0].code is info.code and raw[1] == at]
        self.known = [(frames[: len(compared) + 1], tuple(compared)), *self.known]
