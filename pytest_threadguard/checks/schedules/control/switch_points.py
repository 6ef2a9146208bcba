"""Name the places where a schedule can differ, so that another process finds them again."""

import dis
import enum
import zlib
from collections.abc import Sequence
from os.path import basename
from types import CodeType, FrameType, FunctionType, ModuleType

from ....introspection.stacks import Stacks
from ....model.findings import Frame
from ....recorder.code_info import CodeInfo
from ...sync.callers import Use, use_in
from .accesses import Access, CodeAccesses, Mode

_STANDARD_DATA_MODULES = frozenset(
    {"copy", "collections", "collections.abc", "weakref", "_weakrefset", "dataclasses", "heapq", "json.encoder"}
    | {"json", "pprint", "reprlib", "configparser", "shelve", "sched", "statistics", "http.cookiejar", "http.cookies"}
)
"""Their Python code works on the data that it is given, so it is explored when explored code calls it."""
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_SUBSCR")
_LOADS = ("LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", "CONTAINS_OP", "LOAD_GLOBAL", "LOAD_DEREF", "CALL", "CALL_KW")
_STORE_CODES, _LOAD_CODES = ({dis.opmap[name] for name in names if name in dis.opmap} for names in (_STORES, _LOADS))
_SEARCH_DEPTH = 25
_LOOKS = 12
"""To follow a line's data costs more than to schedule it, and most lines touch nothing that is shared."""


class PointType(enum.Enum):
    LINE = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    SYNC = enum.auto()
    TASK = enum.auto()
    MOCK = enum.auto()
    TIMER = enum.auto()
    IO = enum.auto()
    TURN = enum.auto()


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class SwitchPoint:
    def __init__(self, kind: PointType, name: str, frame: Frame | None, code: CodeType | None) -> None:
        self.kind = kind
        self.key = checksum(f"{kind.name} {name}")
        self.frame = frame
        """This is the line in the explored code, or None if a library got here by itself."""
        self.code = code
        self.is_standard = False
        """The point is in the standard library's code for data."""
        self.accesses: Sequence[Access] = ()
        """The code makes these before it comes to the next point."""
        self.changes_state = kind is PointType.STORE
        self.looks_left: float = _LOOKS
        """We follow its accesses this many more times. Once it has shown a conflict, we always do."""
        self.has_inner = False
        """There are more points within this line."""
        self.is_loop = False
        self.really_sleeps = False
        """The line has called a `time.sleep` that we could not replace."""
        self.runs_threads = False
        """The operation only starts or awaits work, so its locks are the standard library's own."""


class SwitchPoints:
    def __init__(self, stacks: Stacks, include: Sequence[str], by_opcode: bool, test: object) -> None:
        self.by_opcode = by_opcode
        self.stacks = stacks
        self.test = test
        """This is the test function's code."""
        self.never_traced: set[int] = set()
        """These are ids of code objects. The set spares most calls of a schedule a call of ours."""
        self._packages = tuple(f"{name}." for name in include)
        self._code: dict[int, tuple[CodeInfo, bool, bool]] = {}
        self._accesses: dict[int, CodeAccesses] = {}
        self._known: dict[tuple[object, ...], SwitchPoint] = {}

    def _classify(self, frame: FrameType) -> tuple[CodeInfo, bool, bool]:
        info = self.stacks.of(frame)
        wanted = info.user or self.is_included(info)
        # An import runs once, under a lock of its own.
        wanted = wanted and info.code.co_name != "<module>" and use_in(frame) is not Use.BOOKKEEPING
        entry = self._code[id(frame.f_code)] = (info, wanted, not wanted and info.module in _STANDARD_DATA_MODULES)
        if not (entry[1] or entry[2]):
            self.never_traced.add(id(frame.f_code))
        return entry

    def is_included(self, info: CodeInfo) -> bool:
        return f"{info.module}.".startswith(self._packages) and not info.hidden

    def is_explored_function(self, function: FunctionType) -> bool:
        return f"{function.__module__}.".startswith(self._packages) or self.stacks.is_users(
            function.__code__.co_filename
        )

    def accesses_of(self, code: CodeType) -> CodeAccesses:
        return self._accesses.get(id(code)) or self._accesses.setdefault(id(code), CodeAccesses(code))

    def is_explored(self, frame: FrameType) -> bool:
        return (self._code.get(id(frame.f_code)) or self._classify(frame))[1]

    def is_traced(self, frame: FrameType) -> bool:
        _, is_explored, works_on_data = self._code.get(id(frame.f_code)) or self._classify(frame)
        return is_explored or (works_on_data and self._is_called_by_explored(frame))

    def _is_called_by_explored(self, frame: FrameType | None) -> bool:
        while frame is not None and (self._code.get(id(frame.f_code)) or self._classify(frame))[2]:
            frame = frame.f_back
        return frame is not None and self.is_explored(frame)

    def is_explored_module(self, name: str, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        return f"{name}.".startswith(self._packages) or (type(file) is str and self.stacks.is_users(file))

    def is_in_test_file(self, code: CodeType) -> bool:
        file = code.co_filename
        return file == getattr(self.test, "co_filename", None) or basename(file) == "conftest.py"

    def is_called_by_test(self, frame: FrameType | None) -> bool:
        """Return whether only the standard library lies between `frame` and the test's file."""
        while frame is not None and not self.is_in_test_file(frame.f_code):
            info = self.stacks.of(frame)
            if not info.hidden and not info.standard:
                return False
            frame = frame.f_back
        return frame is not None

    def info_of(self, code: object) -> CodeInfo | None:
        entry = self._code.get(id(code))
        return entry[0] if entry else None

    def line(self, frame: FrameType) -> SwitchPoint:
        key = (id(frame.f_code), frame.f_lineno)
        return self._known.get(key) or self._learn(key, PointType.LINE, frame, "")

    def after_call(self, frame: FrameType) -> SwitchPoint:
        key = (id(frame.f_code), PointType.LOAD, frame.f_lasti)
        return self._known.get(key) or self._learn(key, PointType.LOAD, frame, str(frame.f_lasti))

    def opcode(self, frame: FrameType) -> SwitchPoint | None:
        """Return None for an instruction that touches nothing shared."""
        code, offset = frame.f_code, frame.f_lasti
        operation = code.co_code[offset]
        if operation not in _STORE_CODES and operation not in _LOAD_CODES:
            return None
        key = (id(code), PointType.LOAD, offset)
        kind = PointType.STORE if operation in _STORE_CODES else PointType.LOAD
        return self._known.get(key) or self._learn(key, kind, frame, str(offset))

    def call(self, kind: PointType, frame: FrameType) -> SwitchPoint:
        """Return the point for something that `frame` does on behalf of the nearest explored code."""
        outer: FrameType | None = frame
        for _ in range(_SEARCH_DEPTH):
            if outer is None or (id(outer.f_code) not in self.never_traced and self.is_explored(outer)):
                break
            outer = outer.f_back
        else:
            outer = None
        key = (id(frame.f_code), frame.f_lineno, id(kind), outer and (id(outer.f_code), outer.f_lineno))
        if (point := self._known.get(key)) is None:
            point = self._learn(key, kind, outer, "" if frame is outer else _name(frame.f_code, frame.f_lineno))
            point.runs_threads = _is_in_executor(frame, outer)
        return point

    def fixed(self, kind: PointType) -> SwitchPoint:
        return self._known.get((kind,)) or self._learn((kind,), kind, None, "")

    def turn(self, timer: int, awaiting: FrameType | None) -> SwitchPoint:
        """Return the point for a loop's turn before that timer ends, with its task at `awaiting`."""
        if awaiting is not None:
            self.is_explored(awaiting)  # keeps its code, and so its id, alive
        key = (PointType.TURN, timer, awaiting and (id(awaiting.f_code), awaiting.f_lineno))
        return self._known.get(key) or self._learn(key, PointType.TURN, awaiting, str(timer))

    def _learn(self, key: tuple[object, ...], kind: PointType, frame: FrameType | None, detail: str) -> SwitchPoint:
        shown = code = None
        if frame is not None:
            code, line = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
            shown = self.stacks.frame_at(code, line)
            detail += f" {_name(code, line)} {shown.source}"
        point = self._known[key] = SwitchPoint(kind, detail, shown, code)
        if frame is not None and kind in (PointType.LINE, PointType.LOAD, PointType.STORE):
            self._describe(point, frame)
        return point

    def _describe(self, point: SwitchPoint, frame: FrameType) -> None:
        accesses, line = self.accesses_of(frame.f_code), frame.f_lineno
        point.is_standard = not self.is_explored(frame)
        if point.kind is PointType.LINE:
            point.accesses, point.is_loop = accesses.before_calls(line), accesses.iterates(line)
            point.has_inner = line in accesses.first_calls
        elif point.kind is PointType.STORE:
            point.accesses = [each for each in accesses.of_line(line) if each.mode is Mode.WRITE]
        else:
            point.accesses = accesses.after_calls.get(frame.f_lasti, ())
        point.changes_state |= any(each.mode is Mode.WRITE for each in point.accesses)


def _is_in_executor(frame: FrameType | None, caller: FrameType | None) -> bool:
    while frame is not None and frame is not caller:
        if str(frame.f_globals.get("__name__")).startswith("concurrent.futures."):
            return True
        frame = frame.f_back
    return False


def _name(code: CodeType, line: int | None) -> str:
    """The name stays the same when other functions of the file are edited."""
    return f"{code.co_qualname}+{(line or code.co_firstlineno) - code.co_firstlineno}"
