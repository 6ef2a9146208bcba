"""Cheap stack capture: keep code objects and offsets, never frames, and format only to report."""

import contextlib
import enum
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from ..model.findings import Frame
from ..runtime import cpython, known_code
from ..runtime.project import Project
from . import singletons

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_IGNORES_CASE = os.name == "nt"
_TEST_RUNNING_MODULES = frozenset(
    f"_pytest.{name}" for name in ("runner", "python", "fixtures", "unittest", "doctest", "main", "config")
)
_RUNNING_FRAMES = cpython.RUNNING_FRAMES | known_code.RUNNING_FRAMES.keys()
_WAITING_FRAMES = frozenset({"asyncio.base_events.BaseEventLoop.run_until_complete", "asyncio.runners.Runner.run"})
LOOP_WRAPPER = "run_loop"
MAX_DEPTH = 150
_MOST_CODE_KNOWN = 5000


class Role(enum.IntEnum):
    PLAIN = 0
    RUNS_BODY = 1
    """Runs a test, thread, task or callback: the stack of the call ends here."""
    SINGLETON = 2
    """An import or a cached function."""
    AWAITS_TASK = 3
    """Makes a task only to run the loop until it ends."""


class CodeInfo:
    """What we know about one code object."""

    __slots__ = (
        "cached_callees",
        "class_name",
        "code",
        "dotted",
        "hidden",
        "in_project",
        "is_ours",
        "is_wrapper",
        "module",
        "receiver_name",
        "role",
        "standard",
        "user",
    )

    def __init__(self, frame: FrameType, user: bool) -> None:
        self.code = code = frame.f_code
        module = frame.f_globals.get("__name__")
        self.module = module if type(module) is str else ""
        self.dotted = f"{self.module}.{code.co_qualname}"
        self.hidden = self.module.partition(".")[0] in known_code.TESTING_PACKAGES
        self.user = self.in_project = user and not self.hidden
        self.standard = not user and self.module.partition(".")[0] in sys.stdlib_module_names
        self.is_ours = self.module.startswith("pytest_threadguard.")
        self.is_wrapper = False
        holder = code.co_qualname.rpartition(".")[0]
        self.class_name = "" if holder.endswith(">") or not code.co_argcount else holder.rpartition(".")[2]
        self.receiver_name = code.co_varnames[0] if self.class_name and cpython.can_read_locals(code) else ""
        self.cached_callees = frozenset() if self.hidden else singletons.cached_callees(code, frame.f_globals)
        self.role = self._role(frame)

    @property
    def runs_body(self) -> bool:
        return self.role is Role.RUNS_BODY

    def hide_as_wrapper(self) -> None:
        """It is instrumentation, which every caller passes through."""
        self.is_wrapper, self.hidden, self.user = True, True, False

    def _role(self, frame: FrameType) -> Role:
        if self.module in _TEST_RUNNING_MODULES or self.dotted in _RUNNING_FRAMES:
            return Role.RUNS_BODY
        if self.hidden and self.code.co_name == LOOP_WRAPPER:
            return Role.RUNS_BODY  # uvloop has no Python frame of its own around a callback
        if self.module in cpython.IMPORT_MODULES or singletons.is_decorated_with_cache(self.code, frame.f_globals):
            return Role.SINGLETON
        return Role.AWAITS_TASK if self.dotted in _WAITING_FRAMES else Role.PLAIN


RawFrame = tuple[CodeInfo, int]
RawStack = Sequence[RawFrame]
"""Innermost first. The number is a bytecode offset, which is cheaper to get than a line."""


def _fold(path: str) -> str:
    """On Windows one file has many spellings: an editor starts pytest in c:, where a shell says C:."""
    return path.lower().replace("/", "\\") if _IGNORES_CASE else path


def _is_in(file: str, folder: str) -> bool:
    return _fold(file[: len(folder)]) == _fold(folder)


def portable_path(path: str) -> str:
    """With forward slashes and a capital drive letter, as rules and reports have it."""
    return (path[0].upper() + path[1:] if path[1:2] == ":" else path).replace(os.sep, "/")


def is_at(frame: FrameType | None, stack: RawStack) -> bool:
    """Whether `frame` and its callers are where `stack` says. Comparing frames is cheaper than recording them."""
    for info, offset in stack:
        if frame is None or frame.f_lasti != offset or frame.f_code is not info.code:
            return False
        frame = frame.f_back
    return True


class Excerpt(NamedTuple):
    """Code that was compiled from part of a file, such as one example of a doctest."""

    file: str
    first_line: str
    near: int
    """Runners count lines in their own ways, so this only chooses among the lines that have that text."""

    def lines_before(self) -> int:
        alike = (number for number, line in enumerate(linecache.getlines(self.file)) if self.first_line in line)
        return min(alike, key=lambda number: abs(number - self.near), default=self.near)


class Stacks:
    """Classifies code as the user's or not, and turns raw stacks into frames."""

    def __init__(self, root: str) -> None:
        self.known: dict[int, CodeInfo] = {}
        """By id, since hashing a code object reads all of it. Each CodeInfo keeps its code alive."""
        self.aliases: dict[str, Excerpt] = {}
        """By the file name that the code was compiled under. A runner may use one name for each example in turn."""
        self._excerpts: dict[int, tuple[CodeType, Excerpt]] = {}
        self._root = root.rstrip(os.sep) + os.sep
        self._project = Project(root)
        self._thread_frames: dict[int, FrameType] | None = None
        self._resolved: dict[RawFrame, Frame] = {}

    def of(self, frame: FrameType) -> CodeInfo:
        return self.known.get(id(frame.f_code)) or self.learn(frame)

    def first_shown(self, frame: FrameType) -> FrameType:
        """Past our own wrappers and those of instrumentation."""
        while frame.f_back is not None and ((info := self.of(frame)).is_wrapper or info.is_ours):
            frame = frame.f_back
        return frame

    def learn(self, frame: FrameType) -> CodeInfo:
        if len(self.known) > _MOST_CODE_KNOWN:
            self.known = {key: each for key, each in self.known.copy().items() if each.is_wrapper}
        if excerpt := self.aliases.get(frame.f_code.co_filename):
            self._excerpts.setdefault(id(frame.f_code), (frame.f_code, excerpt))
        info = self.known[id(frame.f_code)] = CodeInfo(frame, self.is_users(frame.f_code.co_filename))
        return info

    def is_users(self, file: str) -> bool:
        if file.startswith("<"):
            return file in self.aliases
        if _is_in(file, _PACKAGE):
            return False
        if self._inside_install(file) is not None:
            return self._source_of(file) is not None
        if self._is_in_checkout(file):
            return True
        return not _is_in(file, _STANDARD_LIBRARY) or _fold(self._root) == _fold(_STANDARD_LIBRARY)

    def _is_in_checkout(self, file: str) -> bool:
        return _is_in(file, self._root) and not _is_in(_STANDARD_LIBRARY, self._root)

    def _inside_install(self, file: str) -> str | None:
        """Its path from site-packages. A rootdir may itself be in there."""
        if self._is_in_checkout(file):
            file = file[len(self._root) - 1 :]
        return next((file.rpartition(folder)[2] for folder in _INSTALLED if folder in file), None)

    def _source_of(self, file: str) -> str | None:
        """For an installed file of the project under test: its place in the checkout."""
        inside = self._inside_install(file)
        if inside is None or inside.partition(os.sep)[0] in known_code.TESTING_PACKAGES:
            return None
        return self._project.source_of(file, inside)

    def capture(self, frame: FrameType | None, limit: int = 40) -> list[RawFrame]:
        """The stack from `frame` out to whatever runs it."""
        stack: list[RawFrame] = []
        while frame is not None and len(stack) < limit:
            info = self.of(frame)
            if info.role is Role.RUNS_BODY and info.code.co_name != LOOP_WRAPPER:
                break
            stack.append((info, frame.f_lasti))
            frame = frame.f_back
        return stack

    def stack_of_thread(self, ident: int | None) -> RawStack:
        frames = self._thread_frames
        if not frames:
            frames = cpython.current_frames()
            if self._thread_frames is not None:
                self._thread_frames = frames
        return self.capture(frames.get(ident or 0))

    @contextlib.contextmanager
    def one_look_at_threads(self) -> Iterator[None]:
        """Asking for one thread's frame visits them all, so share the answer when describing many."""
        self._thread_frames = {}
        try:
            yield
        finally:
            self._thread_frames = None

    def resolve(self, stack: Iterable[RawFrame]) -> tuple[Frame, ...]:
        """Frames for a report, without pytest's, pluggy's or ours."""
        return tuple(self._frame(raw) for raw in stack if not raw[0].hidden)

    def origin(self, stack: RawStack) -> Frame | None:
        return next((self._frame(raw) for raw in stack if raw[0].user), None)

    def starters(self, stack: RawStack) -> list[str]:
        """What `started_by` may match: each frame from the start call out to the user's first."""
        names = []
        for info, _ in stack:
            if info.hidden and not info.is_wrapper:
                continue
            file = info.code.co_filename
            names += [info.module, info.dotted, self.display_path(file), portable_path(file)]
            # Stored rules may name a wrapper, or look past an installed project as they would past a library.
            if self._source_of(file):
                names.append(str(self._inside_install(file)).replace(os.sep, "/"))
            elif info.user:
                break
        return names

    def display_path(self, file: str) -> str:
        """Relative to the rootdir for the user's files, and to the install folder for others."""
        if file.startswith("<"):
            return self.display_path(self.aliases[file].file) if file in self.aliases else file
        file = self._source_of(file) or file
        if not self.is_users(file):
            for folder in _INSTALLED:
                file = file.rpartition(folder)[2]
            file = file[len(_STANDARD_LIBRARY) :] if _is_in(file, _STANDARD_LIBRARY) else file
        elif _is_in(file, self._root):
            file = os.path.normpath(file[len(self._root) :])
        elif os.path.isabs(file) and _fold(os.path.splitdrive(file)[0]) == _fold(os.path.splitdrive(self._root)[0]):
            file = os.path.relpath(file, self._root)
        return portable_path(file)

    def frame_at(self, code: CodeType, line: int) -> Frame:
        file = code.co_filename
        if excerpt := self._excerpts.get(id(code), (code, self.aliases.get(file)))[1]:
            file, line = excerpt.file, line + excerpt.lines_before()
        source = linecache.getline(file, line).strip()
        return Frame(self.display_path(file), line, code.co_name, source, self.is_users(code.co_filename))

    def _frame(self, raw: RawFrame) -> Frame:
        if raw not in self._resolved:
            info, offset = raw
            lines = (line for start, end, line in info.code.co_lines() if start <= offset < end and line)
            self._resolved[raw] = self.frame_at(info.code, next(lines, info.code.co_firstlineno))
        return self._resolved[raw]
