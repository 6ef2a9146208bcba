"""See event loops being made, run and closed. A loop is no finding, but tasks, timers and pools build on this."""

import functools
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ...runtime import cpython
from ...runtime.known_code import LOOP_CLASSES
from ...runtime.patching import Function
from ...runtime.real import Real, current_ident
from ..code_info import CodeInfo
from ..notes import LoopWorkNote, NotesByObject, StartNote
from ..recorder import Watcher


class LoopNote(StartNote):
    runs_for_others = True
    closed = False
    closed_by: StartNote | None = None
    runs = 0
    seconds_run = 0.0
    running_in: int | None = None
    has_timers = False
    """Some callback of the user's or of a library's has been scheduled on it."""

    def __init__(self, loop: object) -> None:
        self.ref = weakref.ref(loop)  # type: ignore[method-assign]
        self.generators_closing: list[StartNote] = []
        """These tasks close abandoned async generators."""

    @property
    def is_managed(self) -> bool:
        """Tell whether a test runner or another plugin made it, and will also close it."""
        return not any(info.user for info, _ in self.stack)

    @property
    def will_run_again(self) -> bool:
        owner = self.foreground if self.creation is None else self.creation.owner
        return not self.closed and (self.is_managed or owner.lifetime.ended_at is None)


def message_of(context: object) -> str:
    """Return the message of what is given to a loop's exception handler. Anybody may call that, with anything."""
    message = context.get("message") if type(context) is dict else None
    return message if type(message) is str else ""


class LoopWatcher(Watcher):
    kind = "task"

    def start(self) -> None:
        self.notes: NotesByObject[LoopNote] = NotesByObject()
        self.handing_off: dict[int, LoopNote] = {}
        """By thread, this has the loop whose run_in_executor may be making its default executor."""
        self.on_default_executor: Callable[[object, LoopNote], None] = lambda pool, loop: None
        self.has_pending_work: list[Callable[[Any, LoopNote], bool]] = []
        self.for_each_loop_class(self._patch_loop)

    def for_each_loop_class(self, patch: Callable[[type], None]) -> None:
        def patch_class(name: str, module: ModuleType) -> None:
            cls = getattr(module, name, None)
            if isinstance(cls, type) and hasattr(cls, "run_in_executor"):  # a suite may have stubbed the module
                patch(cls)

        for dotted in LOOP_CLASSES:
            module, _, name = dotted.partition(":")
            self.observer.when_imported(module, functools.partial(patch_class, name))

    def note_of(self, loop: object) -> LoopNote:
        note = self.notes.by_id.get(id(loop))
        if note is None or note.ref() is not loop:
            note = self.recorder.fill_unseen(LoopNote(loop), self.recorder.session)
            self.notes.add(loop, note)
        return note

    def before_end(self, loop: object, closing: FrameType | None) -> bool:
        """Call the judge if the loop has pending work, since its end destroys the evidence. Tell whether it had.

        `closing` is the frame that closes it, or None if its runner is about to cancel its tasks.
        """
        note = self.notes.get(loop)
        if note is None or not any(has_work(loop, note) for has_work in self.has_pending_work):
            return False
        while closing and closing.f_back and _is_loop_code(self.code.of(closing)):
            closing = closing.f_back
        self.recorder.load_judge()
        self.recorder.boundaries.notify("loop_ending", note, closing and self.code.of(closing))
        return True

    def _patch_loop(self, cls: type) -> None:
        wrap = self.patcher.wrap
        wrap(cls, "__init__", self._watch_init)
        wrap(cls, "run_forever", self._watch_run)
        wrap(cls, "close", self._watch_close)
        wrap(cls, "run_in_executor", self._watch_hand_off)
        wrap(cls, "set_default_executor", self._watch_default_executor)

    def _watch_init(self, original: Function) -> Function:
        def make_loop(loop: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            try:
                note, parent = LoopNote(loop), self.recorder.running()
                note.may_be_held = parent is None or not parent.may_be_held  # One that a thread makes goes with it.
                self.notes.add(loop, self.recorder.fill(note, cpython.get_frame(1), None, parent))
            except Exception as error:
                self.guard.caught(error)
            original(loop, *args, **kwargs)

        return make_loop

    def _watch_run(self, original: Function) -> Function:
        recorder = self.recorder

        def run_loop(loop: Any, /) -> Any:
            __tracebackhide__ = True
            work = None
            with self.guard:
                note = self.note_of(loop)
                work = None if note.running_in is not None else recorder.fill(LoopWorkNote(note), None)
            if work is None:
                return original(loop)
            # A callback that we did not see registered must not count against whichever test is running.
            previous = recorder.act_as(work)
            note.running_in, began = current_ident(), Real.monotonic()
            try:
                return original(loop)
            finally:
                note.running_in = None
                note.runs += 1
                note.seconds_run += Real.monotonic() - began
                recorder.act_as(previous)

        return run_loop

    def _watch_close(self, original: Function) -> Function:
        def close(loop: Any, /) -> Any:
            __tracebackhide__ = True
            try:
                note = self.notes.by_id.get(id(loop))  # It may be closed by its finalizer.
                if note is not None and not note.closed and not loop.is_running():
                    self.before_end(loop, cpython.get_frame())
                    note.closed, note.closed_by = True, self.recorder.trace(cpython.get_frame(1))
            except Exception as error:
                self.guard.caught(error)
            return original(loop)

        return close

    def _watch_hand_off(self, original: Function) -> Function:
        def run_in_executor(loop: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident = current_ident()
            with self.guard:
                self.handing_off[ident] = self.note_of(loop)
            try:
                return original(loop, *args, **kwargs)
            finally:
                self.handing_off.pop(ident, None)

        return run_in_executor

    def _watch_default_executor(self, original: Function) -> Function:
        def set_default_executor(loop: object, /, executor: object) -> None:
            __tracebackhide__ = True
            original(loop, executor)
            with self.guard:
                if executor is not None:
                    self.on_default_executor(executor, self.note_of(loop))

        return set_default_executor


def _is_loop_code(info: CodeInfo) -> bool:
    is_loop_module = info.package == "asyncio" and info.module.endswith("_events")
    return is_loop_module or info.module == "contextlib" or info.is_ours
