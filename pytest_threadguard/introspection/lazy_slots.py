"""Read from bytecode which globals and attributes decided that a line would run, as in `if _client is None:`."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_GLOBAL", "STORE_ATTR")
Steps = Sequence[dis.Instruction]


class Slot(NamedTuple):
    is_global: bool
    """Otherwise the names start from the function's first argument."""
    names: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def steps_of(code: CodeType) -> Steps:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOT_TAKEN")]


def line_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def locals_in(step: dis.Instruction, action: str) -> tuple[str, ...]:
    """Those that it would LOAD or STORE. From 3.13 one instruction may name two."""
    if f"{action}_FAST" not in step.opname and step.opname != f"{action}_DEREF":
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def tested_before(code: CodeType, offset: int) -> list[Slot]:
    """Those in a condition around the instruction at `offset`, or in one that would have returned before it."""
    steps = steps_of(code)
    slots: list[Slot] = []
    earlier = [step for step in steps if step.offset < offset]
    for number, step in enumerate(earlier):
        if _is_branch(step) and _can_skip(steps, step, offset):
            is_except = earlier[number - 1].opname == "CHECK_EXC_MATCH"
            condition = [each for each in earlier[:number] if is_except or line_of(each) == line_of(step)]
            slots += _slots_in(code, [*condition, *_sources_of_locals(earlier[:number], condition)])
    return list(dict.fromkeys(slots))


def assigns(code: CodeType, name: str) -> list[int]:
    """The offsets at which it sets a global or an attribute of that name."""
    steps = steps_of(code) if name in code.co_names else ()
    return [step.offset for step in steps if step.opname in _STORES and step.argval == name]


def fills_on_first_use(code: CodeType, name: str) -> bool:
    """Whether it, or a function that it defines, tests that slot and then sets it or one of its keys."""
    if name in code.co_names:
        stores = assigns(code, name) + [step.offset for step in steps_of(code) if step.opname == "STORE_SUBSCR"]
        if any(name in slot.names for offset in stores for slot in tested_before(code, offset)):
            return True
    return any(fills_on_first_use(inner, name) for inner in code.co_consts if type(inner) is CodeType)


def _is_branch(step: dis.Instruction) -> bool:
    return "JUMP" in step.opname and "_IF_" in step.opname


def _can_skip(steps: Steps, branch: dis.Instruction, offset: int) -> bool:
    if branch.argval > offset:
        return True
    # Otherwise the way on which it does not jump must lead past the offset. One that raises is a check, not a choice.
    last = next((step for step in reversed(steps) if branch.offset < step.offset < branch.argval), None)
    if last is None:
        return False
    return last.opname.startswith(("RETURN_", "JUMP_BACKWARD")) or ("JUMP" in last.opname and last.argval > offset)


def _sources_of_locals(earlier: Steps, condition: Steps) -> Steps:
    """For `client = _clients.get(key)` and then `if client is None`."""
    tested = {name for step in condition for name in locals_in(step, "LOAD")}
    lines = {line_of(step) for step in earlier if tested.intersection(locals_in(step, "STORE"))}
    return [step for step in earlier if line_of(step) in lines]


def _slots_in(code: CodeType, steps: Steps) -> Iterator[Slot]:
    first_argument = code.co_varnames[:1] if code.co_argcount else ("",)
    slot = None
    for step in steps:
        is_name = step.opname == "LOAD_CONST" and type(step.argval) is str  # as given to hasattr
        if slot is not None and (step.opname in _ATTRIBUTES or is_name):
            slot = slot if step.argval == "__class__" else slot._replace(names=(*slot.names, step.argval))
            continue
        if slot is not None and slot.names:
            yield slot
        slot = None
        if step.opname == "LOAD_GLOBAL":
            slot = Slot(True, (step.argval,))
        elif locals_in(step, "LOAD")[-1:] == first_argument:
            slot = Slot(False, ())
    if slot is not None and slot.names:
        yield slot
