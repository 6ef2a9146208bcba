"""See two threads or tasks undo patches of one thing out of order. The last then puts back the other's mock."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from ..runtime import cpython
from ..runtime.cpython_mock import MOCK_PATCHES, PatchChange
from ..runtime.known_code import MOCK_MODULES
from ..runtime.patching import Function
from ..runtime.real import Real, current_ident
from .notes import StartNote
from .recorder import Watcher

_ENTRIES = ""
"""This stands in the place of an attribute's name for `patch.dict`, which puts back the whole mapping."""


def _token(value: object) -> object:
    """Identify a value without running its code. os.environ makes a new string for each reading."""
    return value if type(value) is str else id(value)


class CrossedPatchNote(StartNote):
    """Its `ref` leads to the patched object, and its stack is that of the patch which overlapped another."""

    kind = "interference"
    is_entry = False
    key = ""
    mock: object = None
    """This is the token of the value that stayed under that attribute or key."""

    def value_in(self, target: Any, key: str) -> object:
        return _token(target.get(key, self) if self.is_entry else inspect.getattr_static(target, key, self))

    def is_over(self) -> bool:
        target = self.ref()
        return target is None or self.value_in(target, self.key) != self.mock


class _Overlap:
    """These patches of one thing were in force with no gap between them. It is dropped when the last is undone."""

    note: CrossedPatchNote | None = None

    def __init__(self, first: PatchChange, actor: object) -> None:
        self.first, self.first_actor = first, actor
        self.in_force: list[None] = []
        self.mocks: dict[tuple[str, object], object] = {}
        """They go by name and token, and are kept so that no other object gets their ids."""


class PatchWatcher(Watcher):
    kind = "interference"

    def start(self) -> None:
        self._by_place: dict[tuple[int, str], _Overlap] = {}
        self._by_patch: dict[int, list[_Overlap]] = {}
        """A decorator has one patch for all calls of its function, so it may be entered twice."""
        for module in MOCK_MODULES:
            self.observer.when_imported(module, self._patch)

    def _patch(self, module: Any) -> None:
        for name, enter, leave, read in MOCK_PATCHES:
            self.patcher.wrap(getattr(module, name), enter, functools.partial(self._watch_enter, read))
            self.patcher.wrap(getattr(module, name), leave, self._watch_exit)

    def _watch_enter(self, read: Callable[[object, Any], PatchChange | None], original: Function) -> Function:
        def enter(patch: Any, /) -> Any:
            __tracebackhide__ = True
            result = original(patch)
            try:
                if not self.guard.broken and (change := read(patch, result)) is not None:
                    self._entered(patch, change)
            except Exception as error:
                self.guard.caught(error)
            return result

        return enter

    def _watch_exit(self, original: Function) -> Function:
        def leave(patch: Any, /, *exc_info: object) -> Any:
            __tracebackhide__ = True
            try:
                return original(patch, *exc_info)
            finally:
                del exc_info  # A traceback may reach this frame, and would close a cycle.
                with self.guard:
                    self._left(patch)

        return leave

    def _entered(self, patch: object, change: PatchChange) -> None:
        if change.attribute == _ENTRIES and type(change.target) is not dict and change.target is not Real.environ:
            return  # Reading any other mapping would run the user's code.
        running = self.recorder.running()
        actor = (current_ident(), running)
        overlap = self._by_place.setdefault((id(change.target), change.attribute), _Overlap(change, actor))
        overlap.in_force.append(None)
        overlap.mocks.update({(key, _token(mock)): mock for key, mock in change.new.items() if type(key) is str})
        self._by_patch.setdefault(id(patch), []).append(overlap)
        if actor != overlap.first_actor and overlap.note is None:
            overlap.note = self.recorder.fill(CrossedPatchNote(), cpython.get_frame(2), None, running)

    def _left(self, patch: object) -> None:
        if not (entered := self._by_patch.get(id(patch))):
            return
        overlap = entered.pop()
        if not entered:
            self._by_patch.pop(id(patch), None)
        overlap.in_force.pop()
        if not overlap.in_force:
            self._by_place.pop((id(overlap.first.target), overlap.first.attribute), None)
            if overlap.note is not None:
                self._keep_if_a_mock_stayed(overlap, overlap.note)

    def _keep_if_a_mock_stayed(self, overlap: _Overlap, note: CrossedPatchNote) -> None:
        target, attribute, saved, _ = overlap.first
        note.is_entry = attribute == _ENTRIES
        for key, mock in overlap.mocks.copy():
            if note.value_in(target, key) == mock != _token(saved.get(key, note)):
                note.key, note.mock = key, mock
                vars(note)["ref"] = weakref.ref(target) if type(target).__weakrefoffset__ else lambda: target
                self.recorder.keep(note)
                return
