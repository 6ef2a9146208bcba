"""The places in the code where a schedule can differ, named so that another process finds them again."""

import dis
import enum
import re
import zlib
from collections.abc import Sequence
from types import CodeType, FrameType

from ...model.findings import Frame
from ...runtime.stacks import CodeInfo, Stacks
from ..sync.callers import Use, use_in

_CHANGES_STATE = re.compile(
    r"^[\w.]+(\.\w+|\[.*\])\s*([-+*/|&]?=)(?!=)|^del\s"
    r"|\.(append|extend|insert|add|discard|remove|pop\w*|clear|update|setdefault|put\w*|set|notify\w*|close)\("
)
_ASSIGNS_NAME = re.compile(r"(\w+)\s+[-+*/|&]?=\s")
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


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class SwitchPoint:
    __slots__ = ("changes_state", "frame", "key", "kind")

    def __init__(self, kind: PointType, name: str, frame: Frame | None, changes_state: bool) -> None:
        self.kind = kind
        self.key = checksum(f"{kind.name} {name}")
        self.frame = frame
        """In the code that is explored; None if a library got here by itself."""
        self.changes_state = changes_state


class SwitchPoints:
    def __init__(self, stacks: Stacks, include: Sequence[str], by_opcode: bool) -> None:
        self.by_opcode = by_opcode
        self.stacks = stacks
        self._packages = tuple(f"{name}." for name in include)
        self._code: dict[int, tuple[CodeInfo, bool]] = {}
        self._known: dict[tuple[object, ...], SwitchPoint] = {}

    def is_explored(self, frame: FrameType) -> bool:
        entry = self._code.get(id(frame.f_code))
        if entry is None:
            info = self.stacks.of(frame)
            wanted = info.user or (f"{info.module}.".startswith(self._packages) and not info.hidden)
            # An import runs once, under a lock of its own.
            wanted = wanted and info.code.co_name != "<module>" and use_in(frame) is not Use.BOOKKEEPING
            entry = self._code[id(frame.f_code)] = (info, wanted)
        return entry[1]

    def info_of(self, code: object) -> CodeInfo | None:
        entry = self._code.get(id(code))
        return entry[0] if entry else None

    def line(self, frame: FrameType) -> SwitchPoint:
        key = (id(frame.f_code), frame.f_lineno)
        return self._known.get(key) or self._learn(key, PointType.LINE, frame, "")

    def opcode(self, frame: FrameType) -> SwitchPoint | None:
        """None for one that touches nothing shared."""
        code, offset = frame.f_code, frame.f_lasti
        operation = code.co_code[offset]
        if operation not in _STORE_CODES and operation not in _LOAD_CODES:
            return None
        key = (id(code), PointType.LOAD, offset)
        kind = PointType.STORE if operation in _STORE_CODES else PointType.LOAD
        return self._known.get(key) or self._learn(key, kind, frame, str(offset))

    def call(self, kind: PointType, frame: FrameType) -> SwitchPoint:
        """For something that `frame` does, on behalf of the nearest explored code."""
        outer: FrameType | None = frame
        for _ in range(_SEARCH_DEPTH):
            if outer is None or self.is_explored(outer):
                break
            outer = outer.f_back
        else:
            outer = None
        self.is_explored(frame)  # keeps its code, and so its id, alive
        key = (id(frame.f_code), frame.f_lineno, kind, outer and (id(outer.f_code), outer.f_lineno))
        detail = "" if frame is outer else _name(frame.f_code, frame.f_lineno)
        return self._known.get(key) or self._learn(key, kind, outer, detail)

    def fixed(self, kind: PointType) -> SwitchPoint:
        return self._known.get((kind,)) or self._learn((kind,), kind, None, "")

    def _learn(self, key: tuple[object, ...], kind: PointType, frame: FrameType | None, detail: str) -> SwitchPoint:
        shown, changes_state = None, kind is PointType.STORE
        if frame is not None:
            code, line = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
            shown = self.stacks.frame_at(code, line)
            detail += f" {_name(code, line)} {shown.source}"
            changes_state = changes_state or (kind is PointType.LINE and _changes_state(code, shown.source))
        point = self._known[key] = SwitchPoint(kind, detail, shown, changes_state)
        return point


def _changes_state(code: CodeType, source: str) -> bool:
    """A guess, good enough to try such lines first and to show them in a finding."""
    if (assigned := _ASSIGNS_NAME.match(source)) and assigned[1] not in (*code.co_varnames, *code.co_cellvars):
        return True
    return code.co_name != "__init__" and bool(_CHANGES_STATE.search(source))


def _name(code: CodeType, line: int | None) -> str:
    """Stays the same when other functions of the file are edited."""
    return f"{code.co_qualname}+{(line or code.co_firstlineno) - code.co_firstlineno}"
