"""Copy into a note what the judge will need of the starting stack, whose frames are gone by then."""

from __future__ import annotations

import sys
import weakref
from inspect import CO_VARARGS
from itertools import compress
from operator import attrgetter
from types import FrameType
from typing import Any

from ..runtime import cpython
from ..runtime.known_code import STARTS_FOR_OTHERS
from ..runtime.names import code_of
from ..runtime.project import INSTALLED
from ..runtime.references import attribute_values
from .code_info import MAX_DEPTH, CodeInfo, CodeTable, RawFrame
from .fixture_values import FixtureValues
from .notes import Receiver, StartNote

_HANDLES_READ = 2
"""The user calls a library's handle, such as a connection, which holds the engine or has a helper that does."""
_has_weak_references = attrgetter("__weakrefoffset__")


def read_stack(code: CodeTable, frame: Any) -> list[RawFrame]:
    """Return the stack out to whatever runs the test, thread, task or callback."""
    stack: list[RawFrame] = []
    known = code.known
    while frame is not None:
        try:  # The inner loop is the hottest code that we have, so all that is rare is an exception to it.
            while not (info := known[id(frame.f_code)]).runs_body:
                stack.append((info, frame.f_lasti))
                frame = frame.f_back
            break
        except KeyError:
            code.learn(frame)
        except AttributeError:
            break  # There is no further frame.
    return stack[:MAX_DEPTH] if len(stack) > MAX_DEPTH else stack


def read_receivers(note: StartNote, frame: Any, fixtures: FixtureValues) -> None:
    """Note through which objects it was started. Reading a frame's variables is slow, so only some are read."""
    receivers: dict[int, Receiver] = {}
    handles: list[tuple[int, object]] = []
    for position, (info, _) in enumerate(note.stack):
        receiver = None
        if id(info.code) in fixtures.functions:
            receiver = cpython.first_argument(frame)
            note.variables = {**note.variables, position: _ids_of_variables(frame)}
        elif info.receiver_name and (fixtures.adopters or not _is_generic(info)):
            name = info.receiver_name
            receiver = cpython.first_argument(frame) if name == "*" else cpython.local_of(frame, name)
        if receiver is not None:
            cls = type(receiver)
            receivers[position] = (cls, id(receiver), weakref.ref(receiver) if cls.__weakrefoffset__ else None, ())
            if INSTALLED[0] in info.code.co_filename or INSTALLED[1] in info.code.co_filename:
                handles.append((position, receiver))
        frame = frame.f_back
    for number, (position, handle) in enumerate(reversed(handles)):
        if (note.may_be_held and number < _HANDLES_READ) or note.stack[position][0].package in fixtures.packages:
            held = attribute_values(handle)
            references = list(map(weakref.ref, compress(held, map(_has_weak_references, map(type, held)))))
            receivers[position] = (*receivers[position][:3], references)
    note.receivers = receivers


def _is_generic(info: CodeInfo) -> bool:
    return info.package in sys.stdlib_module_names and info.module.startswith(STARTS_FOR_OTHERS)


def _ids_of_variables(frame: FrameType) -> dict[str, int]:
    code = frame.f_code
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    return dict(zip(names, map(id, cpython.frame_values(frame, names)), strict=True))


def positions_given(coroutine: object, note: StartNote, frame: Any) -> list[int]:
    """Return the positions of the frames whose arguments have the coroutine, or its function."""
    positions = []
    coroutine_code = getattr(coroutine, "cr_code", coroutine)
    for position, (info, _) in enumerate(note.stack):
        code = info.code
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
        arguments: list[Any] = [] if info.hidden else cpython.frame_values(frame, code.co_varnames[:count])
        arguments += [item for argument in arguments if type(argument) is tuple for item in argument]
        if any(argument is coroutine or code_of(argument) is coroutine_code for argument in arguments):
            positions.append(position)
        frame = frame.f_back
    return positions
