"""Coroutines that were dropped without being awaited.

Python can track where each coroutine is made, but that costs for every one and changes the text of its warning. So we
only note where one is dropped, and read the source at the next test boundary (unawaited_calls.py). If that does not
show who made it, or if the collector found it, it is the session's.
"""

import warnings
from types import CoroutineType, FrameType
from typing import Any

from ...introspection.coroutines import coroutine_name
from ...introspection.stacks import CodeInfo, RawFrame, Stacks
from ...judging.monitor import BuiltInDetector
from ...model.detector import Monitor
from ...model.severity import Severity
from ...ownership.records import Creation, Description, Event
from ...runtime import cpython
from ...runtime.known_code import MOCK_MODULES
from .failures import Failure
from .judge import LostErrors
from .warning_filters import RUNTIME_WARNING, UNRAISABLE_WARNING, filter_for

_MOCK_PREFIXES = tuple(f"{module}." for module in MOCK_MODULES)
_PYTESTS_UNRAISABLE_HOOK = "_pytest.unraisableexception"


class DroppedCoroutine(Failure):
    dropped_at: RawFrame | None = None
    """None if the collector found it, since the frame that this interrupts has nothing to do with it."""
    body: tuple[Any, str] | None = None
    """The code and the module of the test, fixture or task that may just have returned."""
    _is_handed_on = False

    def __init__(self, stacks: Stacks, coroutine: Any, creation: Creation, nobodys: Creation, frame: FrameType) -> None:
        super().__init__(Event("coroutine", coroutine.__name__, creation, coroutine_name(stacks, coroutine)), ())
        self._stacks, self._nobodys = stacks, nobodys
        self._qualified_name, self._info = coroutine.__qualname__, stacks.of(coroutine.cr_frame)
        self._filters, self._recorder = tuple(cpython.warning_filters()), cpython.warning_recorder()
        self._warned_at = (stacks.of(frame).module, frame.f_lineno)

    def weigh(self) -> None:
        self.ceiling = self._ceiling_by_filters()
        if self.ceiling is Severity.OFF:
            return
        from .unawaited_calls import find_call  # a clean run does not need it

        call = self.dropped_at and find_call(self._stacks, self.name, self._info, self.dropped_at, self.body)
        if call is None:
            self.creation = self._nobodys
            return
        if call.place is not self.dropped_at:
            self.creation.stack = [call.place, *self.creation.stack]
        self._is_handed_on = call.is_handed_on
        # A mock may stand for a function that is not async, and a library's own slip is not the user's to fix.
        is_users = call.place[0].user or self._info.user
        if call.is_handed_on or self.target.startswith(_MOCK_PREFIXES) or not is_users:
            self.ceiling = min(self.ceiling, Severity.WARN)

    def _ceiling_by_filters(self) -> Severity:
        if self._recorder != cpython.warning_recorder():
            return Severity.OFF  # the test was recording warnings itself, as pytest.warns does
        text = f"coroutine '{self._qualified_name}' was never awaited"
        found = filter_for(self._filters, RUNTIME_WARNING, text, *self._warned_at)
        if found.action != "error":
            return found.ceiling
        # The warning is then raised in a finalizer, and pytest warns of that when the phase ends.
        about = f"<coroutine object {self._qualified_name} at 0x0>"
        texts = (f"Exception ignored{words} {about}\n\n{text}" for words in (" in:", " while finalizing coroutine"))
        filters = cpython.warning_filters()
        return min(filter_for(filters, UNRAISABLE_WARNING, each, _PYTESTS_UNRAISABLE_HOOK).ceiling for each in texts)

    def describe(self, stacks: Stacks) -> Description:
        owner = self.creation.owner
        if self.creation is self._nobodys:
            message = f"lost-error: coroutine '{self.name}' was never awaited, and its maker is not known"
            return Description(message=message, fix="run python -X tracemalloc, so that its warning shows the line")
        fix = "await it, or close() it where a mock or a fake takes it" if self._is_handed_on else "await it"
        return Description(message=f"lost-error: coroutine '{self.name}' of {owner} was never awaited", fix=fix)


class NeverAwaited(BuiltInDetector):
    kind = "lost-error"

    def __init__(self) -> None:
        self._noted: set[object] = set()
        """A line in a loop is noted once between two test boundaries."""

    def start_monitoring(self, monitor: Monitor) -> None:
        self._lost = self.needs(LostErrors)
        self._lost.before_flush.append(self._noted.clear)
        note = self._on_unawaited

        class NoteThenWarn:
            """Python's warning names the frame that called it. `__new__` has returned by then, so that is not ours."""

            __init__ = staticmethod(getattr(warnings, cpython.WARN_UNAWAITED))

            def __new__(cls, coroutine: object) -> Any:
                note(coroutine, cpython.get_frame().f_back)
                return object.__new__(cls)

        self.patcher.replace(warnings, cpython.WARN_UNAWAITED, NoteThenWarn)

    def _on_unawaited(self, coroutine: object, frame: FrameType | None) -> None:
        with self.guard:
            is_watching = self.patcher.is_active and not self.guard.broken
            if is_watching and frame is not None and type(coroutine) is CoroutineType and coroutine.cr_frame:
                self._note(coroutine, frame)

    def _note(self, coroutine: Any, frame: FrameType) -> None:
        ownership, info = self.ownership, self.stacks.of(frame)
        creation = ownership.creation(frame)
        place = (creation.owner, id(coroutine.cr_code), info, frame.f_lasti, cpython.warning_recorder())
        if place in self._noted:
            return
        self._noted.add(place)
        failure = DroppedCoroutine(self.stacks, coroutine, creation, ownership.creation_for(ownership.session), frame)
        if not ownership.collector.runs_in_this_thread():
            failure.dropped_at, failure.body = (info, frame.f_lasti), self._body_under(info, creation)
        self._lost.add(failure)

    def _body_under(self, dropper: CodeInfo, creation: Creation) -> tuple[Any, str] | None:
        """A function's variables go when it returns, and by then the running frame is that of whatever ran it."""
        if dropper.user:
            return None
        record = self.ownership.running_task and self.ownership.running_task()
        task: Any = record and record.subject()
        code = getattr(task and task.get_coro(), "cr_code", None)
        if (info := self.stacks.known.get(id(code))) is not None and info.user:
            return code, info.module
        is_runners = record is None or getattr(record, "is_runners_own", False)
        is_users_call = record is None and any(each.user for each, _ in creation.stack)
        function = getattr(creation.owner.body, "function", creation.owner.body)
        if not is_runners or is_users_call or creation.owner.code is None:
            return None
        return creation.owner.code, str(getattr(function, "__module__", ""))
