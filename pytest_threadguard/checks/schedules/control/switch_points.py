"""Name the places where a schedule can differ, so that another process finds them again."""

import dis
import enum
import zlib
from collections.abc import Sequence
from types import CodeType, FrameType, ModuleType

from ....introspection.stacks import Stacks
from ....model.findings import Frame
from ....recorder.code_info import CodeInfo
from ...spelling import LineData, data_of, iterates
from ...sync.callers import Use, use_in

_STANDARD_DATA_MODULES = frozenset(
    {"copy", "collections", "collections.abc", "weakref", "_weakrefset", "dataclasses", "heapq", "json.encoder"}
    | {"json", "pprint", "reprlib", "configparser", "shelve", "sched", "statistics", "http.cookiejar", "http.cookies"}
)
"""Their Python code works on the data that it is given, so it is explored when explored code calls it."""
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_SUBSCR")
_LOADS = ("LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", "CONTAINS_OP", "LOAD_GLOBAL", "LOAD_DEREF", "CALL", "CALL_KW")
_STORE_CODES, _LOAD_CODES = ({dis.opmap[name] for name in names if name in dis.opmap} for names in (_STORES, _LOADS))
_SEARCH_DEPTH = 25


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
    __slots__ = ("changes_state", "code", "data", "frame", "is_loop", "is_standard", "key", "kind")

    def __init__(self, kind: PointType, name: str, frame: Frame | None, code: CodeType | None) -> None:
        self.kind = kind
        self.key = checksum(f"{kind.name} {name}")
        self.frame = frame
        """This is the line in the explored code, or None if a library got here by itself."""
        self.code = code
        self.is_standard = False
        """The point is in the standard library, where the data goes by other names than in the caller."""
        is_code = kind in (PointType.LINE, PointType.LOAD, PointType.STORE, PointType.SYNC)
        self.data = data_of(code, frame.source) if is_code and code and frame else LineData()
        self.changes_state = kind is PointType.STORE or (kind is PointType.LINE and bool(self.data.writes))
        self.is_loop = bool(kind is PointType.LINE and frame and iterates(frame.source))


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
        self._known: dict[tuple[object, ...], SwitchPoint] = {}

    def _classify(self, frame: FrameType) -> tuple[CodeInfo, bool, bool]:
        info = self.stacks.of(frame)
        wanted = info.user or (f"{info.module}.".startswith(self._packages) and not info.hidden)
        # An import runs once, under a lock of its own.
        wanted = wanted and info.code.co_name != "<module>" and use_in(frame) is not Use.BOOKKEEPING
        entry = self._code[id(frame.f_code)] = (info, wanted, not wanted and info.module in _STANDARD_DATA_MODULES)
        if not (entry[1] or entry[2]):
            self.never_traced.add(id(frame.f_code))
        return entry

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
        return code.co_filename == getattr(self.test, "co_filename", None)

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
        point.is_standard = frame is not None and kind is PointType.LINE and not self.is_explored(frame)
        return point


def _name(code: CodeType, line: int | None) -> str:
    """The name stays the same when other functions of the file are edited."""
    return f"{code.co_qualname}+{(line or code.co_firstlineno) - code.co_firstlineno}"
