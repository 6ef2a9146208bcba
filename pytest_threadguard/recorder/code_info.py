"""What we know about each code object. A note keeps these and offsets, and never a frame."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from inspect import CO_VARARGS
from types import CodeType, FrameType
from typing import Any

from ..runtime import cpython, known_code
from ..runtime.project import UsersCode

LOOP_WRAPPER = "run_loop"
MAX_DEPTH = 150
"""Only a recursion goes deeper than this between a test and the start of a resource."""
_MOST_CODE_KNOWN = 5000
"""Beyond this the table starts anew, so that code which tests compile by themselves is not kept for ever."""
_TEST_RUNNING_MODULES = frozenset(
    f"_pytest.{name}" for name in ("runner", "python", "fixtures", "unittest", "doctest", "main", "config")
)
_RUNNING_FRAMES = cpython.RUNNING_FRAMES | known_code.RUNNING_FRAMES.keys()
_WAITING_FRAMES = ("asyncio.base_events.BaseEventLoop.run_until_complete", "asyncio.runners.Runner.run")


class CodeInfo:
    is_wrapper = False
    """It is instrumentation, which every caller passes through."""
    caches: Any = None
    """The judge keeps here what it has learnt of `functools.cache` and this code."""
    _in_project: bool | None = None

    def __init__(self, frame: FrameType, users_code: UsersCode) -> None:
        self.code = code = frame.f_code
        module = frame.f_globals.get("__name__")
        self.module = module = module if type(module) is str else ""
        self.package = module.partition(".")[0]
        self.dotted = f"{module}.{code.co_qualname}"
        self.hidden = self.package in known_code.TESTING_PACKAGES
        self.is_ours = self.package == "pytest_threadguard"
        # uvloop has no Python frame of its own around a callback, so there our wrapper of the loop is the end.
        is_loop_wrapper = self.is_ours and code.co_name == LOOP_WRAPPER
        self.runs_body = is_loop_wrapper or module in _TEST_RUNNING_MODULES or self.dotted in _RUNNING_FRAMES
        """It runs a test, thread, task or callback, so the stack of a call ends here."""
        self.class_name = self.receiver_name = ""
        """The receiver is the `self` of a method. Its name is "*" if it comes among `*args`."""
        holder = code.co_qualname.rpartition(".")[0]
        if holder and (code.co_argcount or code.co_flags & CO_VARARGS) and not holder.endswith(">"):
            self.class_name = holder.rpartition(".")[2]
            if not self.hidden and module not in known_code.PASSING_ON and cpython.can_read_locals(code):
                self.receiver_name = code.co_varnames[0] if code.co_argcount else "*"
        self._users_code = users_code
        # Cython gives its frames the path that their source had on the machine that built them.
        binary = frame.f_globals.get("__file__")
        self._file = binary if type(binary) is str and binary.endswith((".so", ".pyd")) else code.co_filename

    @property
    def in_project(self) -> bool:
        """This may have to read the checkout, so it waits until somebody asks."""
        if self._in_project is None:
            is_testing = self.package in known_code.TESTING_PACKAGES
            self._in_project = not is_testing and self._users_code.is_users(self._file)
        return self._in_project

    @property
    def user(self) -> bool:
        return not self.hidden and self.in_project

    @property
    def standard(self) -> bool:
        return self.package in sys.stdlib_module_names and not self.in_project

    @property
    def awaits_task(self) -> bool:
        """It makes a task only to run the loop until that ends."""
        return self.dotted in _WAITING_FRAMES


RawFrame = tuple[CodeInfo, int]
RawStack = Sequence[RawFrame]
"""Innermost first. The number is a bytecode offset, which is cheaper to get than a line."""


class CodeTable:
    def __init__(self, root: str) -> None:
        self.known: dict[int, CodeInfo] = {}
        """It goes by id, since hashing a code object reads all of it. Each CodeInfo keeps its code alive."""
        self.users_code = UsersCode(root)
        self.has_wrappers = False
        self._excerpts: dict[int, tuple[CodeType, Any]] = {}

    def of(self, frame: FrameType) -> CodeInfo:
        return self.known.get(id(frame.f_code)) or self.learn(frame)

    def learn(self, frame: FrameType) -> CodeInfo:
        known, code = self.known, frame.f_code
        if len(known) > _MOST_CODE_KNOWN:
            for key, info in known.copy().items():
                if not info.is_wrapper:
                    known.pop(key, None)
        if excerpt := self.users_code.aliases.get(code.co_filename):
            self._excerpts.setdefault(id(code), (code, excerpt))
        info = known[id(code)] = CodeInfo(frame, self.users_code)
        return info

    def hide_as_wrapper(self, info: CodeInfo) -> None:
        self.has_wrappers = info.is_wrapper = info.hidden = True

    def excerpt_of(self, code: CodeType) -> Any:
        """Return the part of a file that it was compiled from, if it is a doctest's."""
        return self._excerpts.get(id(code), (code, self.users_code.aliases.get(code.co_filename)))[1]

    def first_shown(self, frame: FrameType) -> FrameType:
        """Go outwards past our own wrappers and those of instrumentation."""
        while frame.f_back is not None and ((info := self.of(frame)).is_wrapper or info.is_ours):
            frame = frame.f_back
        return frame

    def capture(self, frame: FrameType | None, limit: int = 40) -> list[RawFrame]:
        """Return the stack from `frame` out to whatever runs it."""
        stack: list[RawFrame] = []
        known = self.known
        while frame is not None and len(stack) < limit:
            info = known.get(id(frame.f_code)) or self.learn(frame)
            if info.runs_body and not info.is_ours:
                break
            stack.append((info, frame.f_lasti))
            frame = frame.f_back
        return stack
