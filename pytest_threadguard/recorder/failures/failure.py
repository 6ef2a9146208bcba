"""The note that we take when background work fails. It holds no traceback, and is rendered only if it is lost."""

from __future__ import annotations

from collections.abc import Sequence

from ...model.severity import Severity
from ...runtime.names import describe_error
from ...runtime.weak_copies import weak_copy
from ..code_info import CodeInfo, CodeTable, RawStack
from ..notes import StartNote
from ..owners import Owner
from ..recorder import Recorder
from .onlookers import reads_log

_WAYS_TO_STOP = ("SystemExit", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "GreenletExit", "OverTimeLimit")
_MOST_FRAMES = 40
_CANCELS_FOR_ITS_CALLER = ("asyncio.", "concurrent.futures.")
"""A timeout, or a map that has raised, cancels the jobs that are left. Their outcomes no longer matter."""


def is_error(error: object) -> bool:
    """A way to stop is no error. What `pytest.fail` raises is one, though it is no Exception."""
    kind = type(error)
    if kind is BaseExceptionGroup:
        return any(map(is_error, error.exceptions))  # type: ignore[attr-defined]
    return issubclass(kind, BaseException) and not any(cls.__name__ in _WAYS_TO_STOP for cls in kind.__mro__)


def ceiling_when_logged(test: Owner | None, logger: object) -> Severity:
    return Severity.WARN if reads_log(test, logger) else Severity.ERROR


class Raised:
    def __init__(self, label: str, error: BaseException, code: CodeTable) -> None:
        self.label, self.type_name = label, type(error).__name__
        self.error, self.stack = weak_copy(error), _raised_at(code, error)

    def text(self) -> str:
        """This may run the user's code, so it is for test boundaries."""
        return describe_error(self.error(), self.type_name)


def note_error(code: CodeTable, error: BaseException) -> list[Raised]:
    """Note the error, the first members of a group, and the cause."""
    chain = [("raised", error)]
    if isinstance(error, BaseExceptionGroup):
        chain += [("holding", each) for each in error.exceptions[:3]]
    if error.__cause__ is not None:
        chain.append(("cause", error.__cause__))
    return [Raised(label, each, code) for label, each in chain]


def _raised_at(code: CodeTable, error: BaseException) -> RawStack:
    stack = []
    trace = error.__traceback__
    while trace is not None:
        info = code.of(trace.tb_frame)
        if not info.runs_body and not info.hidden:
            stack.append((info, trace.tb_lasti))
        trace = trace.tb_next
    return stack[: -_MOST_FRAMES - 1 : -1]


class Failure:
    """Some work ended badly. Unless a subclass says otherwise, nobody can read its error any more."""

    can_be_read = False
    was_cancelled = False
    """Somebody called `cancel()` when the work had failed already."""

    ceiling = Severity.ERROR
    """It is below error where the test may have expected the failure."""
    shown_at: RawStack = ()
    """These frames lead the finding if the work's own stack has none of the user's."""
    fix = ""
    """It takes the place of the advice for its noun."""
    was_judged = False
    """The work was seen to outlive its owner, though it may have failed since."""

    def __init__(self, recorder: Recorder, work: StartNote, error: BaseException | None) -> None:
        self.work, self.noun, self.name, self.target = work, work.kind, work.name, work.target
        self.errors: Sequence[Raised] = () if error is None else note_error(recorder.code, error)
        self.serial = recorder.next_serial()

    def name_after(self, noun: str, target: str) -> None:
        self.noun, self.name, self.target = noun, target.rpartition(".")[2], target

    @property
    def likeness(self) -> tuple[object, ...]:
        return tuple(self.work.stack), self.target, self.errors[0].type_name if self.errors else ""

    def is_unread(self) -> bool:
        return True

    def may_be_read_now(self) -> bool:
        """Tell whether another thread is running what may read it."""
        return False

    def may_be_read_later(self) -> bool:
        return False

    def is_given_up_by(self, canceller: CodeInfo) -> bool:
        """A late `cancel()` excuses nothing, unless it is a library's way to drop work of its own."""
        is_users = canceller.user or any(info.user for each in self.errors for info, _ in each.stack)
        return canceller.module.startswith(_CANCELS_FOR_ITS_CALLER) or not is_users
