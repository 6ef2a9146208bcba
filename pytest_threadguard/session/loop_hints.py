"""Tell a failing test which earlier test unset or closed its event loop, or bound its lock or queue to another."""

import gc
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

import pytest

from ..recorder.aio.loop_changes import LoopChangeWatcher
from ..recorder.aio.loops import LoopWatcher
from ..recorder.notes import StartNote
from ..recorder.recorder import Recorder
from ..runtime import cpython

if TYPE_CHECKING:
    from ..introspection.stacks import Stacks

TITLE = "threadguard: an earlier test changed the event loop"
_MOST_ERRORS = 50
"""A group may hold an error for each of thousands of tasks."""
_STEPS_TO_A_LOOP = 4
"""They go from a variable to its dict, a future in that, and the future's loop."""
_MOST_OBJECTS = 10_000
_LEAD_EVERYWHERE = (type, ModuleType, FunctionType, FrameType)


class Change(NamedTuple):
    call: StartNote
    deed: str
    fix: str


def changes_behind(recorder: Recorder, error: BaseException, victim: str) -> list[Change]:
    """Return what others than `victim` did to cause this error, or one that it wraps."""
    found = (_change_behind(recorder, each, victim) for each in _with_causes(error) if type(each) is RuntimeError)
    return list(dict.fromkeys(each for each in found if each and not _is_by(each.call, victim)))


def lines(changes: list[Change], stacks: "Stacks", victim: pytest.Item) -> list[str]:
    from ..model.masking import masked_line
    from ..reports.text import frame_lines, printable
    from .hints import running_together

    result: list[str] = []
    for call, deed, fix in changes:
        during = f" during {call.test.name}" if call.test and not call.foreground.lifetime.test else ""
        frames = stacks.resolve(raw for raw in call.stack if raw[0].user)
        result += map(masked_line, [f"{call.foreground}{during} {deed}", *(f"  {x}" for x in frame_lines(frames))])
        result += [f"fix: {fix}", *running_together(call.test.name if call.test else None, victim)]
    return list(map(printable, result))


def _is_by(call: StartNote, test: str) -> bool:
    return call.test is not None and call.test.name == test


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        inner = [each.__cause__ or each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())]
        errors += [cause for cause in inner if cause is not None][: _MOST_ERRORS - len(errors)]


def _change_behind(recorder: Recorder, error: BaseException, victim: str) -> Change | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not error.args or type(message := error.args[0]) is not str:
        return None
    watcher, raiser = recorder.watcher(LoopChangeWatcher), cpython.first_argument(frames[-1])
    if message.endswith("is bound to a different event loop"):
        call, name = watcher.bindings.get(raiser), type(raiser).__name__
        fix = f"make a new {name} for each loop"
        return Change(call, f"bound this {name} to its own event loop", fix) if call else None
    if message == "Event loop is closed":
        loops = recorder.watcher(LoopWatcher).notes
        loop = loops.get(raiser) or loops.get(watcher.current_loop())  # uvloop raises from no frame of its own.
        fix = "close only a loop that no later test uses, directly or through an object that keeps it"
        return Change(loop.closed_by, "closed this event loop", fix) if loop and loop.closed_by else None
    if message.endswith("attached to a different loop"):
        loops = recorder.watcher(LoopWatcher).notes
        made = (loop for each in _near(frames[-1]) if (loop := loops.get(each)) and not _is_by(loop, victim))
        loop = next((each for each in made if each.foreground.lifetime.test), None)  # A wider one is no test's doing.
        fix = "make the future, task or connection in the loop that awaits it, or let the tests share one loop"
        return Change(loop, "made the event loop to which the awaited object belongs", fix) if loop else None
    if message.startswith("There is no current event loop in thread 'MainThread'"):
        call, last = watcher.unset_by, watcher.last_unset_by
        did_it_itself = last is not None and _is_by(last, victim) and any(info.user for info, _ in last.stack)
        fix = "give this test a loop of its own, as with asyncio.run(), or set the earlier loop again"
        return Change(call, "left no current event loop", fix) if call and not did_it_itself else None
    return None


def _near(frame: FrameType) -> Iterator[object]:
    """The error does not hold the future, so look at what the awaiting function can reach, the nearest first."""
    code = frame.f_code
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    objects = [*cpython.frame_values(frame, names), *map(frame.f_globals.get, code.co_names)]
    for _ in range(_STEPS_TO_A_LOOP):
        objects = [each for each in objects[:_MOST_OBJECTS] if not issubclass(type(each), _LEAD_EVERYWHERE)]
        yield from objects
        objects = gc.get_referents(*objects)
