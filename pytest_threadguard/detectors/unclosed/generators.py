"""Async generators that were begun and not closed, so that their cleanup is cut short or runs in a later test.

- One that has no `finally` or `with` around a `yield` has nothing to close.
- asyncio closes a dropped generator in a task of its own. That is fine if the task ends in time.
"""

import ast
import functools
import weakref
from collections.abc import Callable, Sequence
from inspect import CO_ASYNC_GENERATOR
from types import CodeType, ModuleType
from typing import Any

from ...introspection.source import source_of
from ...model.detector import Call, Detector, Monitor, Resource, ResourceState
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.known_code import LOOP_CLASSES
from ...runtime.real import Real
from .detector import is_the_users

_COLLECTED_KEPT = 256
"""Weak references die just before the finalizer runs, but one collection may free many generators at once."""
_AWAITS = (ast.Await, ast.AsyncWith, ast.AsyncFor)


class _Generator:
    """The monitor tracks this in the place of the generator, which may be collected unfinished."""

    is_dropped = is_lost = False
    outer: "_Generator | None" = None
    """That generator iterates over this one."""

    def __init__(self, generator: Any, loop: object) -> None:
        self.code: CodeType = generator.ag_code
        self.module = generator.ag_frame.f_globals.get("__name__")
        self.ref: Callable[[], Any] = weakref.ref(generator)
        self.loop: Callable[[], Any] = weakref.ref(loop)
        self.thread = Real.get_ident()

    def is_open(self) -> bool:
        generator = self.ref()
        return generator is not None and generator.ag_frame is not None


class AsyncGenerators(Detector):
    kind = "unclosed"
    fix = "iterate over it in `async with contextlib.aclosing(...)`, or await its aclose()"
    tracks_handles = True

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._begun: IdentityMap[_Generator] = IdentityMap(self._on_collected)
        self._collected: dict[int, _Generator] = {}
        self._lost: list[_Generator] = []
        for dotted in LOOP_CLASSES:
            monitor.when_imported(dotted.partition(":")[0], functools.partial(self._observe_loops, dotted))
        monitor.observe(f"asyncio.runners:{cpython.CANCEL_ALL_TASKS}", self._on_cancel)

    def stop_monitoring(self) -> None:
        self._begun.stop_calling_back()

    def describe(self, obj: _Generator) -> Resource | None:
        if not (obj.is_lost or obj.is_open()) or not _cleanup_of(obj.code):
            return None
        state: ResourceState
        if obj.is_lost:
            state, detail = "lost", "its loop ended before its cleanup had run to the end"
        else:
            loop = obj.loop()
            state = "running" if loop is not None and loop.is_running() and obj.thread != Real.get_ident() else "idle"
            detail = "dropped, and its cleanup has yet to run" if obj.is_dropped else "it still waits at a yield"
        return Resource(
            key=id(obj),
            name=obj.code.co_name,
            target=f"{obj.module}.{obj.code.co_qualname}",
            title=f"async generator '{obj.code.co_name}'",
            details=[detail],
            state=state,
            part_of=obj.outer and id(obj.outer),
        )

    def _observe_loops(self, dotted: str, module: ModuleType) -> None:
        if hasattr(getattr(module, dotted.partition(":")[2], None), cpython.GENERATOR_BEGUN):
            self._monitor.observe(f"{dotted}.{cpython.GENERATOR_BEGUN}", self._on_begun)
            self._monitor.observe(f"{dotted}.{cpython.GENERATOR_DROPPED}", self._on_dropped)
            self._monitor.observe(f"{dotted}.close", self._on_close)

    def _on_begun(self, loop: object, generator: object, /) -> None:
        self._collected.pop(id(generator), None)
        begun = _Generator(generator, loop)
        calls = self._monitor.calls(self._monitor.track(begun, stands_for=begun.ref))
        if _can_be_closed_by_the_user(calls):
            if calls[0].code.co_flags & CO_ASYNC_GENERATOR:
                outer = (each for each in reversed(self._begun.values()) if each.code is calls[0].code)
                begun.outer = next(outer, None)
            self._begun.add(generator, begun)

    def _on_collected(self, key: int, begun: _Generator) -> None:
        if not begun.is_dropped:
            self._collected[key] = begun
            if len(self._collected) > _COLLECTED_KEPT:
                self._collected.pop(next(iter(self._collected)), None)

    def _on_dropped(self, loop: Any, generator: object, /) -> None:
        if (begun := self._collected.pop(id(generator), None)) is not None:
            begun.is_dropped, begun.ref = True, weakref.ref(generator)
            self._begun.add(generator, begun)
            if loop.is_closed():
                self._lose(begun)

    def _on_cancel(self, loop: object, /) -> None:
        """The runner cancels the task that closes a dropped generator, which only cleanup with no await survives."""
        for begun in self._open_on(loop):
            if begun.is_dropped and _cleanup_awaits(begun.code):
                self._lose(begun)

    def _on_close(self, loop: Any, /) -> None:
        if not loop.is_running():
            for begun in self._open_on(loop):
                self._lose(begun)

    def _open_on(self, loop: object) -> list[_Generator]:
        return [each for each in self._begun.values() if each.loop() is loop and each.is_open()]

    def _lose(self, begun: _Generator) -> None:
        if not begun.is_lost:
            begun.is_lost = True
            self._lost.append(begun)


def _can_be_closed_by_the_user(calls: Sequence[Call]) -> bool:
    """What a library iterates over by itself is out of the user's reach."""
    iterating = next((call for call in calls if call.module != "contextlib"), None)
    return iterating is not None and iterating.is_users and is_the_users(calls)


def _cleanup_awaits(code: CodeType) -> bool:
    for cleanup in _cleanup_of(code):
        parts = [cleanup] if isinstance(cleanup, ast.With | ast.AsyncWith) else ast.walk(cleanup)
        if any(isinstance(part, _AWAITS) for part in parts):
            return True
    return False


@functools.lru_cache(maxsize=256)
def _cleanup_of(code: CodeType) -> list[ast.AST]:
    """Return what runs when the generator is closed at a yield. Without its source, that is nothing."""
    cleanup: list[ast.AST] = []
    for node in ast.walk(source_of(code).function_of(code) or ast.Pass()):
        if isinstance(node, ast.With | ast.AsyncWith) and _yields(node):
            cleanup.append(node)
        elif isinstance(node, ast.Try) and _yields(node):
            cleanup += [*node.finalbody, *filter(_catches_closing, node.handlers)]
    return cleanup


def _yields(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield) for each in ast.walk(node))


def _catches_closing(handler: ast.ExceptHandler) -> bool:
    if handler.type is None:
        return True
    return any(getattr(each, "id", "") in ("GeneratorExit", "BaseException") for each in ast.walk(handler.type))
