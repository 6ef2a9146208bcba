"""What a line of source reads and writes, by name.

A guess: it decides only which schedules are tried first, and how a finding is worded.
"""

import keyword
import re
from types import CodeType
from typing import NamedTuple

_TEXT = re.compile(r"""#.*|"[^"]*"|'[^']*'""")
_NAME = re.compile(r"(\.?)\b([^\W\d]\w*)\b(?!\(|=[^=])")
_ASSIGNED = re.compile(r"(?:[\w.]+(?:\(.*\))?\.)??(\.?\w+)(\[.*\])?\s*(?::[^=]+)?\s([-+*/|&]?)=\s")
_CHANGED = re.compile(
    r"^del\s.*?(\w+)(?:\[.*\])?$"
    r"|(\w+)(?:\[[^]]*\])?\.(?:append\w*|extend|insert|add|discard|remove|pop\w*|clear|update|setdefault|put\w*|set"
    r"|get_nowait|move_to_end|sort|write|notify\w*|close)\("
)
_NO_DATA = frozenset({"self", "cls", *keyword.kwlist})


class LineData(NamedTuple):
    uses: frozenset[str] = frozenset()
    """The attributes, globals and arguments that it mentions."""
    writes: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()
    """Both together."""


def data_of(code: CodeType, source: str) -> LineData:
    source = _TEXT.sub("''", source).removesuffix("''").strip()
    variables = {*code.co_varnames, *code.co_cellvars}
    private = variables - set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    uses = {name for dot, name in _NAME.findall(source) if dot or name not in private}
    writes = {deleted or changed for deleted, changed in _CHANGED.findall(source)}
    if (assigned := _ASSIGNED.match(source)) and (assigned[2] or assigned.start(1) or assigned[1] not in variables):
        writes.add(assigned[1])
    if code.co_name == "__init__" and source.startswith("self."):  # no other thread has the object yet
        uses, writes = uses - writes, set()
    return LineData(frozenset(uses - _NO_DATA), frozenset(writes - _NO_DATA), frozenset((uses | writes) - _NO_DATA))
