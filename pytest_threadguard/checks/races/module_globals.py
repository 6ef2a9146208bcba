"""Record a module's own uses of its globals. They go straight to its dict, so only a trace function sees them."""

import dis
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...runtime import cpython_sync
from ...runtime.cpython import get_frame
from .accesses import READ, Locations
from .recording import PLAIN
from .swapping import Attributes, adopt

Trace = Callable[..., Any]
_COMPUTED = object()
_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")


class _Use(NamedTuple):
    name: str
    is_write: bool
    value: object
    """This is the value that is stored, if it is a constant."""


def _uses_in(code: CodeType) -> dict[int, _Use]:
    """Return the uses of globals by offset. An instruction with a long argument is reported at its prefix."""
    uses: dict[int, _Use] = {}
    offsets, constant = [], _COMPUTED
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname == "EXTENDED_ARG":
            continue
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            uses |= dict.fromkeys(offsets, _Use(instruction.argval, instruction.opname != "LOAD_GLOBAL", constant))
        offsets, constant = [], instruction.argval if instruction.opname in _LOADS_CONSTANT else _COMPUTED
    return uses


class ModuleGlobals:
    """Traces this thread and those started later, on top of any trace function that they have."""

    def __init__(self) -> None:
        self.modules: dict[int, tuple[ModuleType, Locations]] = {}
        """The key is the id of the module's globals."""
        self.is_open = True
        self._uses: dict[CodeType, dict[int, _Use]] = {}
        self._outer_for_threads = cpython_sync.trace_for_new_threads(self._begin_thread)
        cpython_sync.allow_opcode_tracing()
        sys.settrace(_ThreadTrace(self, sys.gettrace()))

    def add(self, module: ModuleType, watched: Locations) -> None:
        self.modules[id(vars(module))] = (module, watched)
        frame: FrameType | None = get_frame()
        while frame is not None:  # the test may be a function of that module
            if frame.f_globals is vars(module):
                self.trace_of(frame, frame.f_trace)
            frame = frame.f_back

    def close(self) -> None:
        """Each thread's trace function takes itself off at the next call that it sees."""
        self.is_open = False
        self.modules.clear()
        cpython_sync.trace_for_new_threads(self._outer_for_threads)

    def _begin_thread(self, frame: FrameType, event: str, argument: object) -> Any:
        sys.settrace(trace := _ThreadTrace(self, self._outer_for_threads))
        return trace(frame, event, argument)

    def trace_of(self, frame: FrameType, outer: Trace | None) -> Trace | None:
        if (entry := self.modules.get(id(frame.f_globals))) is None:
            return outer
        (module, watched), code = entry, frame.f_code
        if not (uses := self._uses[code] if code in self._uses else self._uses.setdefault(code, _uses_in(code))):
            return outer
        outer_wants_opcodes, just_read = frame.f_trace_opcodes and outer is not None, ""

        def on_step(frame: FrameType, event: str, argument: object) -> Trace:
            __tracebackhide__ = True
            nonlocal outer, just_read
            if just_read:
                watched.has_read(just_read, frame.f_globals.get(just_read))
                just_read = ""
            if outer is not None and (event != "opcode" or outer_wants_opcodes):
                outer = outer(frame, event, argument) or outer
            if event == "return" and not outer_wants_opcodes:  # A generator may be resumed in any thread.
                cpython_sync.stop_opcode_events(frame, with_callers=False)
            if event == "opcode" and (use := uses.get(frame.f_lasti)) is not None:
                kind = type(frame.f_globals.get(use.name))
                if use.is_write:
                    watched.record_write(use.name, frame.f_globals.get(use.name), use.value)
                elif kind is not FunctionType and use.name in frame.f_globals:
                    watched.record(just_read := use.name, READ, "reads")
                    if kind in PLAIN:
                        adopt(watched, Attributes(module), use.name)
            return on_step

        frame.f_trace = on_step  # 3.13 heeds the next line only if this is set
        frame.f_trace_opcodes = True
        return on_step


class _ThreadTrace:
    def __init__(self, watched: ModuleGlobals, outer: Trace | None) -> None:
        self.outer = outer
        self._watched = watched

    def __call__(self, frame: FrameType, event: str, argument: object) -> Trace | None:
        local = None
        if self.outer is not None:
            local = self.outer(frame, event, argument)
            if sys.gettrace() is not self:  # coverage puts itself back whenever it is called
                self.outer = sys.gettrace()
                sys.settrace(self)
        if not self._watched.is_open:
            if self.outer is None:
                cpython_sync.stop_opcode_events(frame)
            sys.settrace(self.outer)
        return self._watched.trace_of(frame, local)
