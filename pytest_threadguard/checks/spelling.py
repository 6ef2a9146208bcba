"""These are all the rules of the checks that go by how the user's source is spelt. Each says why no fact serves.

Add none: such a rule is wrong as soon as somebody chooses another name.
"""

import keyword
import re
from collections.abc import Iterable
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
_ITERATES = re.compile(r"\bfor .+ in ")
_RUNS_THREADS = re.compile(r"\.(join|submit|map|result|shutdown)\(|Executor\(")
_CLOCKS = frozenset({"monotonic", "perf_counter", "time", "monotonic_ns", "perf_counter_ns", "time_ns", "now"})
_NO_DATA = frozenset({"self", "cls", *keyword.kwlist})


class LineData(NamedTuple):
    uses: frozenset[str] = frozenset()
    """The line mentions these attributes, globals and arguments."""
    writes: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()
    """This is the union of the two."""


def data_of(code: CodeType, source: str) -> LineData:
    """Guess what a line reads and writes. Tracing does not show which objects it touches.

    This decides only which schedules are tried first, and how a finding is worded.
    """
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


def iterates(source: str) -> bool:
    """A comprehension is other code than its line up to Python 3.11. This only orders the search."""
    return bool(_ITERATES.search(source))


def runs_threads(source: str) -> bool:
    """The locks of a line that only starts or awaits work are the library's own. This only orders the search."""
    return bool(_RUNS_THREADS.search(source))


def names_a_timeout(function: str) -> bool:
    """A loop's timer does not show that its callback will cancel a task, but libraries all name it so."""
    return "timeout" in function.lower()


def last_await_is_a_sleep(lines_backwards: Iterable[str]) -> bool:
    """A schedule records the lines that ran, and not what they awaited."""
    return "sleep(" in next((line for line in lines_backwards if "await " in line), "")


def may_enter_a_lock(with_line: str) -> bool:
    """The thread is running, so its locals are not safe to read. A wrong yes can hide a race, but never blames.

    A lock is shared, so it is named. Most other context managers are made on the spot.
    """
    return "(" not in with_line or "lock" in with_line.lower()


def names_a_clock(function: object) -> bool:
    """We judge a spin from samples after its frame is gone, so the function that it called cannot be looked up."""
    return function in _CLOCKS


def may_get_from_a_queue(code: CodeType) -> bool:
    """A get keeps no stack, to stay cheap. A function that gets an item may be putting the same one back."""
    return not {"get", "get_nowait"}.isdisjoint(code.co_names)
