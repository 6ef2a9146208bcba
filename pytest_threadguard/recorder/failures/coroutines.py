"""See coroutines being dropped without having been awaited.

Python can track where each coroutine is made, but that costs for every one and changes the text of its warning. So we
only note where one is dropped, and the judge reads the source.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Generator
from types import CoroutineType, FrameType
from typing import Any

from ...runtime import cpython
from ...runtime.known_code import END_OF_PYTEST_WARNS
from ..notes import StartNote
from ..recorder import Recorder, Watcher
from .failure import Failure


class DroppedCoroutine(Failure):
    def __init__(self, recorder: Recorder, coroutine: Any, frame: FrameType) -> None:
        super().__init__(recorder, recorder.fill(StartNote(), frame), None)
        self.body, self.qualified_name = recorder.code.of(coroutine.cr_frame), coroutine.__qualname__
        self.noun, self.name, self.target = "coroutine", coroutine.__name__, self.body.dotted
        self.dropped_at, self.line = (recorder.code.of(frame), frame.f_lasti), frame.f_lineno
        self.warning_text = f"coroutine '{self.qualified_name}' was never awaited"
        self.note_who_is_warned()

    def note_who_is_warned(self) -> None:
        self.filters, self.warning_recorder = tuple(cpython.warning_filters()), cpython.warning_recorder()


class CoroutineWatcher(Watcher):
    kind = "lost-error"

    def start(self) -> None:
        self._noted: set[object] = set()
        """A line in a loop is noted once for each owner."""
        note = self._on_unawaited

        class NoteThenWarn:
            """Python's warning names the frame that called it. `__new__` has returned by then, so that is not ours."""

            __init__ = staticmethod(getattr(warnings, cpython.WARN_UNAWAITED))

            def __new__(cls, coroutine: object) -> Any:
                note(coroutine, cpython.get_frame().f_back)
                return object.__new__(cls)

        self.patcher.replace(warnings, cpython.WARN_UNAWAITED, NoteThenWarn)
        self.observer.observe(END_OF_PYTEST_WARNS, self._on_end_of_warns)

    def _on_end_of_warns(self, block: Any, /, *args: object) -> Generator[None, object]:
        """`pytest.warns` passes on a warning that it does not expect."""
        dropped = [each for each in self.recorder.failures[:] if type(each) is DroppedCoroutine]
        dropped = [each for each in dropped if each.warning_recorder == cpython.warning_recorder()]
        yield
        for failure in dropped:
            fits_text = block.match_expr is None or re.search(block.match_expr, failure.warning_text)
            if not (fits_text and issubclass(RuntimeWarning, block.expected_warning)):
                failure.note_who_is_warned()

    def _on_unawaited(self, coroutine: object, frame: FrameType | None) -> None:
        with self.guard:
            is_watching = self.patcher.is_active and not self.guard.broken
            if is_watching and frame is not None and type(coroutine) is CoroutineType and coroutine.cr_frame:
                self._note(coroutine, frame)

    def _note(self, coroutine: Any, frame: FrameType) -> None:
        owner = self.recorder.foreground[-1]
        place = (owner, id(coroutine.cr_code), self.code.of(frame), frame.f_lasti, cpython.warning_recorder())
        if place not in self._noted:
            self._noted.add(place)
            self.recorder.failures.append(DroppedCoroutine(self.recorder, coroutine, frame))
