"""Recognise an __exit__ that does a stop method's work without calling it, as httpx.Client's does."""

import dis
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from ...model.policy import STOP_METHODS
from ...runtime.names import code_of

_EXITS = ("__exit__", "__aexit__")
_READS = ("LOAD_ATTR", "LOAD_METHOD")


class _Work(NamedTuple):
    """What a method does to `self`, also through the object's other methods."""

    methods: set[str]
    assigned: set[str]
    used: set[str]
    """Such as `_thread.join`. All ways to stop a part are spelt `_part.stop`."""


def exits_that_stop(cls: type, stop_methods: Sequence[str]) -> list[str]:
    exits = {name: _work_of(cls, name, until=stop_methods) for name in _EXITS if any(_definitions(cls, name))}
    # Where it can reach a stop method, we see whether it really does.
    return [
        name
        for name, work in exits.items()
        if work.methods.isdisjoint(stop_methods) and any(_covers(work, _work_of(cls, stop)) for stop in stop_methods)
    ]


def _covers(work: _Work, stop: _Work) -> bool:
    return stop.assigned <= work.assigned if stop.assigned else bool(stop.used) and stop.used <= work.used


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """Those of its bases too, which super() may reach."""
    for base in cls.__mro__:
        if isinstance(code := code_of(vars(base).get(name)), CodeType) and code.co_argcount:
            yield code


def _work_of(cls: type, method: str, until: Sequence[str] = ()) -> _Work:
    work = _Work({method}, set(), set())
    unread = list(_definitions(cls, method))
    while unread and work.methods.isdisjoint(until):
        for step, following in _accesses_to_self(unread.pop()):
            name = step.argval
            if step.opname not in _READS:
                work.assigned.add(name)
            elif not any(_definitions(cls, name)):
                called = following.argval if following.opname in _READS else ""
                work.used.add(f"{name}.{'stop' if called in (*_EXITS, *STOP_METHODS) else called}")
            elif name not in work.methods:
                work.methods.add(name)
                unread += _definitions(cls, name)
    return work


def _accesses_to_self(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each with the instruction after it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for load, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname in (*_READS, "STORE_ATTR") and ("LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF"):
            # From 3.13 one instruction may name two locals.
            variable = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
            if variable == code.co_varnames[0]:
                yield step, following
