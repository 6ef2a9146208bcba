"""Find the tests whose bodies a plugin runs outside their call phase, as runners of concurrent tests do."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...recorder.aio import coroutines
from ...recorder.code_info import LOOP_WRAPPER
from ...runtime import cpython
from ...runtime.names import code_of
from ...settings.markers import Policies, markers_of


class Body(NamedTuple):
    item: Any
    limit: float
    key: tuple[int, int]
    """It holds the ids of the frame and of the item, which tell one run of a body from the next."""


class Bodies:
    def __init__(self, policies: Policies) -> None:
        self.items: Sequence[Any] = ()
        self._policies = policies
        self._by_code: dict[int, list[Any]] | None = None
        self._first_seen: dict[tuple[int, int], float] = {}

    def forget(self) -> None:
        self._first_seen = {}

    def overdue(self, frames: Sequence[FrameType], clock: float) -> Body | None:
        """Note which bodies are running, and return one that has been for its whole limit."""
        bodies = self.running(frames)
        self._first_seen = {body.key: self._first_seen.get(body.key, clock) for body in bodies}
        return next((body for body in bodies if 0 < body.limit <= clock - self._first_seen[body.key]), None)

    def running(self, frames: Sequence[FrameType]) -> list[Body]:
        """`frames` are those of pytest's thread. The bodies on them come first, since they hold up the rest."""
        bodies = []
        for frame in (*frames, *_frames_of_tasks(frames)):
            if items := self._items_of(frame.f_code):
                item = max(items, key=lambda each: _parameters_in_common(each, frame))
                limit = self._policies.policy_of(markers_of(item))[0].timeout
                bodies.append(Body(item, limit, (id(frame), id(item))))
        return bodies

    def _items_of(self, code: CodeType) -> Sequence[Any]:
        if not code.co_name.isidentifier() or not self.items:
            return ()
        if self._by_code is None:
            self._by_code = defaultdict(list)
            for item in self.items:
                self._by_code[id(code_of(getattr(item, "function", None)))].append(item)
        return self._by_code.get(id(code), ())


def _parameters_in_common(item: Any, frame: FrameType) -> int:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    values = cpython.frame_values(frame, tuple(parameters)) if parameters else ()
    return sum(value is parameter for value, parameter in zip(values, parameters.values(), strict=True))


def _frames_of_tasks(frames: Sequence[FrameType]) -> Iterator[FrameType]:
    for frame in frames:
        if frame.f_code.co_name == LOOP_WRAPPER and (loop := cpython.first_argument(frame)) is not None:
            with contextlib.suppress(RuntimeError):  # the loop's thread keeps changing the set of tasks
                for task in sys.modules["asyncio"].all_tasks(loop):
                    yield from (each for _, each in coroutines.await_chain(task))
