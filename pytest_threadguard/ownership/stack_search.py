"""Search the stack of a creation for the frames to record, and for one that decides its owner.

- The stack is recorded out to the user's innermost frame and five more, and then the test's own line.
- An import or a `functools.cache` function gives the session, and a wider fixture's object gives that fixture. The
  outermost import or cache wins, and otherwise the innermost fixture.
- Frames that can decide nothing are remembered as paths, since comparing a frame is much cheaper than recording it.
"""

from inspect import CO_VARARGS
from types import FrameType
from typing import Any

from ..introspection.stacks import MAX_DEPTH, RawFrame, RawStack, Role, Stacks
from ..runtime import cpython
from ..runtime.names import code_of
from .fixture_objects import FixtureObjects
from .records import Owner

_FRAMES_FROM_ORIGIN = 6
_MOST_PATHS = 2000
_RUNS_BODY = Role.RUNS_BODY


class _Path:
    """How far a search has come."""

    __slots__ = ("callers", "code", "depth", "is_whole", "last", "room", "stack")

    def __init__(self, stack: RawStack, room: int, depth: int, last: RawFrame | None, code: object) -> None:
        self.stack, self.depth, self.last, self.code = stack, depth, last, code
        self.room = room
        """Frames left to record. Below zero, it counts those that were only searched."""
        self.is_whole = False
        self.callers: dict[int, _Path] = {}
        """The paths that are one frame longer, by that frame's offset. The latest wins."""


class StackSearch:
    def __init__(self, stacks: Stacks, fixture_objects: FixtureObjects, session: Owner) -> None:
        self._stacks = stacks
        self._fixture_objects = fixture_objects
        self._session = session
        fixture_objects.on_new_code = self._forget_paths
        self._forget_paths()

    def _forget_paths(self) -> None:
        self._start, self._path_count = _Path((), _FRAMES_FROM_ORIGIN, 0, None, None), 0

    def search(self, frame: Any, subject: object, reach: int) -> tuple[RawStack, Owner | None, bool]:
        """The frames, the owner that they decide if any, and whether one is the user's."""
        path = self._start
        while (longer := path.callers.get(frame.f_lasti)) is not None and longer.code is frame.f_code:
            path = longer
            if (frame := frame.f_back) is None:
                break
        if path.is_whole:
            return path.stack, None, path.room < _FRAMES_FROM_ORIGIN
        return self._go_on(path, frame, subject, reach)

    def _go_on(self, path: _Path, frame: Any, subject: object, reach: int) -> tuple[RawStack, Owner | None, bool]:
        unrelated = self._fixture_objects.unrelated_code.get
        stack, room, last = [*path.stack], path.room, path.last
        owner, is_plain = None, True
        for depth in range(path.depth + 1, MAX_DEPTH + 1):
            if frame is None or room < -reach:
                break
            info: Any = unrelated(id(frame.f_code))
            if info is None:
                info = self._stacks.of(frame)
                if info.role is _RUNS_BODY:
                    if room < 0 and last is not None and last[0].user:
                        stack.append(last)  # the test's own line, however deep the call
                    if is_plain:
                        self._remember(path, frame, _Path(tuple(stack), room, depth, last, info.code)).is_whole = True
                    break
                is_plain = False
                if info.role is Role.SINGLETON:
                    owner = self._session
                elif owner is None and (owner := self._fixture_objects.claim(frame, info)):
                    owner = None if _only_runs(frame, subject, stack) else owner
            if info.cached_callees and last is not None and id(last[0].code) in info.cached_callees:
                owner, is_plain = self._session, False
            last = (info, frame.f_lasti)
            if room > 0:
                stack.append(last)
            if info.user or room < _FRAMES_FROM_ORIGIN:
                room -= 1
            if is_plain := is_plain and not info.code.co_name.startswith("test"):  # its lines seldom come twice
                path = self._remember(path, frame, _Path(tuple(stack), room, depth, last, info.code))
            frame = frame.f_back
        return stack, owner, room < _FRAMES_FROM_ORIGIN

    def _remember(self, path: _Path, frame: FrameType, longer: _Path) -> _Path:
        self._path_count += 1
        if self._path_count > _MOST_PATHS:
            self._forget_paths()
        path.callers[frame.f_lasti] = longer
        return longer


def _only_runs(frame: FrameType, coroutine: object, inner: RawStack) -> bool:
    """A fixture that only runs its caller's coroutine to the end adopts nothing."""
    if not any(info.role is Role.AWAITS_TASK for info, _ in inner):
        return False
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    arguments: list[Any] = cpython.frame_values(frame, code.co_varnames[:count])
    arguments += [item for argument in arguments if type(argument) is tuple for item in argument]
    coroutine_code = getattr(coroutine, "cr_code", coroutine)
    return any(argument is coroutine or code_of(argument) is coroutine_code for argument in arguments)
