"""Look at every thread and task at one moment, and find which of them holds or uses a given object.

Nothing is recorded while tests run. All of this is read from frames, once something is stuck.
"""

import functools
import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import AsyncGeneratorType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from ...introspection.tracebacks import LiveFrame, outwards_from, position_of
from ...ownership.records import Creation
from ...recorder.aio import coroutines
from ...recorder.code_info import CodeInfo
from ...run import Run
from ...runtime import cpython, cpython_sync, cpython_waits
from ...runtime.attributes import own_attributes
from ...runtime.known_code import TOOLS
from ...runtime.real import Real
from .source import FrameSource, may_hold_a_lock, value_of

_DEEPEST_STACK = 200
_LOCK_STAND_INS = "pytest_threadguard.checks.sync.primitives"


@dataclass(eq=False)
class Actor:
    """An actor can wait or be waited for. It is a thread, a task, a paused generator or a process."""

    kind: str
    name: str
    places: Sequence[LiveFrame] = ()
    """The innermost frame comes first."""
    subject: Any = None
    ident: int | None = None
    creation: Creation | None = None
    secrets: Sequence[str] = ()
    label: str = ""
    """The stuck actor is shown by this label, in place of its kind and name."""

    @property
    def is_leak(self) -> bool:
        creation = self.creation
        return creation is not None and not creation.stands_in and creation.seconds_since_owner_ended is not None

    def __str__(self) -> str:
        return self.label or f"{self.kind} '{self.name}'"


def places_from(frame: FrameType | None) -> list[LiveFrame]:
    """Our stand-ins for the methods of locks are left out, so that a wait looks the same with and without them."""
    frames = outwards_from(frame)[:_DEEPEST_STACK]
    return [position_of(each) for each in frames if each.f_globals.get("__name__") != _LOCK_STAND_INS]


def lock_of(obj: object) -> Any:
    """Return the lock that `with obj:` takes, if it is a lock or a condition of threading's or asyncio's."""
    if issubclass(type(obj), (cpython_sync.Lock, cpython_sync.RLock)):
        return obj
    for cls in type(obj).__mro__:
        if cls.__module__ in ("threading", "asyncio.locks"):
            if cls.__name__ == "Condition":
                return cpython_waits.lock_behind(obj)
            if cls.__name__ in ("Lock", "Semaphore"):
                return obj
    return None


class Actors:
    def __init__(self, stuck: Actor, run: Run) -> None:
        self.source = FrameSource()
        self._inventory = run.inventory
        self._stacks = run.stacks
        self.foreign: list[Actor] = []
        """These are the tasks of a runtime other than asyncio."""
        self.threads = {stuck.ident: stuck}
        running = cpython.running_threads().copy()
        for ident, frame in cpython.current_frames().items():
            if ident not in (stuck.ident, Real.get_ident()):
                thread, places = running.get(ident), places_from(frame)
                name = str(ident) if thread is None else cpython.thread_name(thread)
                creation = run.ownership.acting_in(ident) or run.ownership.running_thread(ident)
                actor = Actor("thread", name, places, thread, ident, creation)
                if not self._is_a_tools(actor):
                    self.threads[ident] = actor

    def info(self, place: LiveFrame) -> CodeInfo:
        return self._stacks.of(place.frame)

    def is_standard(self, place: LiveFrame) -> bool:
        """Return whether the frame belongs to the standard library, to pytest or to us."""
        info = self.info(place)
        return info.hidden or info.standard

    def _is_a_tools(self, thread: Actor) -> bool:
        infos = [self.info(place) for place in thread.places]
        return not any(info.user for info in infos) and (
            infos[-1].hidden or any(info.module.startswith(tuple(TOOLS)) for info in infos)
        )

    @functools.cached_property
    def _objects(self) -> dict[type, list[Any]]:
        """Tasks and generators are listed nowhere that is safe to read from another thread."""
        asyncio = sys.modules.get("asyncio")
        wanted = (GeneratorType, AsyncGeneratorType, Real.Thread, *([asyncio.Task] if asyncio else []))
        found = defaultdict(list)
        for each in gc.get_objects():
            if issubclass(type(each), wanted):
                found[next(cls for cls in wanted if issubclass(type(each), cls))].append(each)
        return found

    @functools.cached_property
    def tasks(self) -> dict[int, Actor]:
        """These are the pending tasks of all open loops, by id."""
        asyncio = sys.modules.get("asyncio")
        records = {id(record.subject()): record for record in self._inventory.records() if record.kind == "task"}
        tasks = {}
        for task in self._objects[asyncio.Task] if asyncio else ():
            if cpython_waits.is_pending(task) and task.get_coro() is not None and not task.get_loop().is_closed():
                places = [position_of(frame) for _, frame in coroutines.await_chain(task)][::-1]
                record = records.get(id(task))
                name = record.name if record else task.get_name()
                tasks[id(task)] = Actor("task", name, places, task, None, record.creation if record else None)
        return tasks

    def all(self) -> list[Actor]:
        return [*self.threads.values(), *self.tasks.values(), *self.foreign]

    def of_thread(self, thread: threading.Thread) -> Actor | None:
        return self.threads.get(cpython.thread_ident(thread)) if cpython.is_running(thread) else None

    def name_of_ended_thread(self, ident: int) -> str | None:
        """Return None unless we know of exactly one thread that had this ident."""
        ended = [
            each
            for each in self._objects[Real.Thread]
            if cpython.thread_ident(each) == ident and not cpython.is_running(each)
        ]
        return cpython.thread_name(ended[0]) if len(ended) == 1 else None

    def future_with(self, condition: object) -> object:
        futures = (each for each in gc.get_objects() if type(each).__name__ == "Future")
        return next(
            (each for each in futures if cpython_waits.condition_of_future(each) is condition is not None), None
        )

    def frames_in(self, dotted: str) -> Iterator[tuple[Actor, FrameType]]:
        for thread in self.threads.values():
            yield from ((thread, place.frame) for place in thread.places if self.info(place).dotted == dotted)

    def holders(self, lock: object) -> list[tuple[Actor, LiveFrame, int]]:
        """Find who is inside `with lock:`, or else between its acquire() and release(), and the line that took it."""
        return self._holdings[0].get(id(lock)) or self._holdings[1].get(id(lock), [])

    @functools.cached_property
    def _holdings(self) -> tuple[dict[int, list[tuple[Actor, LiveFrame, int]]], ...]:
        by_block: dict[int, list[tuple[Actor, LiveFrame, int]]] = defaultdict(list)
        by_call = by_block.copy()
        for actor in (*self.all(), *self._paused_generators()):
            places = [
                each for each in actor.places if may_hold_a_lock(each.frame.f_code) and not self.info(each).hidden
            ]
            released = {id(self._released_by_waiting(actor))} if places else set()
            for place in places:
                for manager, line in self.source.entered(place):
                    if (lock := lock_of(manager)) is not None and id(lock) not in released:
                        by_block[id(lock)].append((actor, place, line))
                if not self.is_standard(place):
                    for key, line in self._acquired_by_call(place).items():
                        by_call[key] += [] if key in released else [(actor, place, line)]
        return by_block, by_call

    def _released_by_waiting(self, actor: Actor) -> object:
        if actor.places and actor.places[0].frame.f_code.co_qualname == "Condition.wait":
            return lock_of(cpython.first_argument(actor.places[0].frame))
        return None

    def _acquired_by_call(self, place: LiveFrame) -> dict[int, int]:
        held = {}
        for call in self.source.method_calls(place.frame.f_code):
            is_past = call.method in ("acquire", "release") and call.line < self.source.line(place)
            if is_past and (lock := lock_of(value_of(call.receiver, place.frame))) is not None:
                held[id(lock)] = call.line if call.method == "acquire" else 0
        return {key: line for key, line in held.items() if line}

    def _paused_generators(self) -> Iterator[Actor]:
        """A fixture or a context manager may hold a lock across its yield."""
        frames = [each.gi_frame for each in self._objects[GeneratorType] if each.gi_suspended]
        frames += [each.ag_frame for each in self._objects[AsyncGeneratorType] if not each.ag_running]
        for frame in filter(None, frames):
            if not self.is_standard(place := position_of(frame)):
                yield Actor("generator", frame.f_code.co_name, [place])

    def callers(self, obj: object, methods: Collection[str]) -> Iterator[tuple[Actor, LiveFrame, int]]:
        """Find who is in a function that calls one of these methods of `obj`, with the line of the call."""
        for code, places in self._places_by_code.items():
            for call in self.source.method_calls(code):
                for actor, place in places if call.method in methods else ():
                    if value_of(call.receiver, place.frame) is obj:
                        yield actor, place, call.line

    def referrers(self, obj: object) -> list[Actor]:
        """Find who has `obj` in a variable, or in an attribute of a variable."""
        by_variable, parents = self._references
        return list(dict.fromkeys(actor for key in (id(obj), *parents[id(obj)]) for actor in by_variable[key]))

    @functools.cached_property
    def _places_by_code(self) -> dict[Any, list[tuple[Actor, LiveFrame]]]:
        found = defaultdict(list)
        for actor in self.all():
            for place in actor.places:
                if not self.is_standard(place):
                    found[place.frame.f_code].append((actor, place))
        return found

    @functools.cached_property
    def _references(self) -> tuple[dict[int, list[Actor]], dict[int, list[int]]]:
        by_variable: dict[int, list[Actor]] = defaultdict(list)
        parents = defaultdict(list)
        for code, places in self._places_by_code.items():
            names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            for actor, (frame, _) in places:
                for value in (*cpython.frame_values(frame, names), *map(frame.f_globals.get, code.co_names)):
                    if value is None or issubclass(type(value), (ModuleType, FunctionType, type, int, str)):
                        continue
                    if id(value) not in by_variable:
                        for _name, attribute in own_attributes(value):
                            parents[id(attribute)].append(id(value))
                    by_variable[id(value)].append(actor)
        return by_variable, parents
