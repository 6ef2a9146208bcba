"""Turn the raw stacks of notes into frames for a report, and read the stacks of other threads."""

import contextlib
import linecache
import os
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from ..model.findings import Frame
from ..recorder.code_info import CodeTable, RawFrame, RawStack
from ..runtime import cpython
from ..runtime.project import portable_path


def is_at(frame: FrameType | None, stack: RawStack) -> bool:
    """Tell whether `frame` and its callers are where `stack` says. That is cheaper than recording them."""
    for info, offset in stack:
        if frame is None or frame.f_lasti != offset or frame.f_code is not info.code:
            return False
        frame = frame.f_back
    return True


class Stacks:
    def __init__(self, code: CodeTable) -> None:
        self.known, self.of, self.learn = code.known, code.of, code.learn
        self.capture, self.first_shown = code.capture, code.first_shown
        self.is_users, self.display_path = code.users_code.is_users, code.users_code.display_path
        self.code = code
        self._thread_frames: dict[int, FrameType] | None = None
        self._resolved: dict[RawFrame, Frame] = {}

    def stack_of_thread(self, ident: int | None) -> RawStack:
        """No variable may hold the frames. This one is among them, and the cycle would keep every thread's locals."""
        if self._thread_frames == {}:
            self._thread_frames = cpython.current_frames()
        return self.capture((self._thread_frames or cpython.current_frames()).get(ident or 0))

    @contextlib.contextmanager
    def one_look_at_threads(self) -> Iterator[None]:
        """Asking for one thread's frame visits them all, so share the answer when describing many."""
        self._thread_frames = {}
        try:
            yield
        finally:
            self._thread_frames = None

    def resolve(self, stack: Iterable[RawFrame]) -> tuple[Frame, ...]:
        """Return frames for a report, without pytest's, pluggy's or ours."""
        return tuple(self._frame(raw) for raw in stack if not raw[0].hidden)

    def origin(self, stack: RawStack) -> Frame | None:
        return next((self._frame(raw) for raw in stack if raw[0].user), None)

    def starters(self, stack: RawStack) -> list[str]:
        """Return what `started_by` may match: each frame from the start call out to the user's first."""
        names = []
        for info, _ in stack:
            if info.hidden and not info.is_wrapper:
                continue
            file = info.code.co_filename
            names += [info.module, info.dotted, self.display_path(file), portable_path(file)]
            # Stored rules may name a wrapper, or look past an installed project as they would past a library.
            if self.code.users_code.source_of(file):
                names.append(str(self.code.users_code.inside_install(file)).replace(os.sep, "/"))
            elif info.user:
                break
        return names

    def frame_at(self, code: CodeType, line: int) -> Frame:
        file = code.co_filename
        if excerpt := self.code.excerpt_of(code):
            file, line = excerpt.file, line + excerpt.lines_before()
        source = linecache.getline(file, line).strip()
        return Frame(self.display_path(file), line, code.co_name, source, self.is_users(code.co_filename))

    def _frame(self, raw: RawFrame) -> Frame:
        if raw not in self._resolved:
            info, offset = raw
            lines = (line for start, end, line in info.code.co_lines() if start <= offset < end and line)
            self._resolved[raw] = self.frame_at(info.code, next(lines, info.code.co_firstlineno))
        return self._resolved[raw]
