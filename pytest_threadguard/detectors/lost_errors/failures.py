"""The note that we take when background work fails. It holds no traceback, and is rendered only if it is lost."""

from collections.abc import Sequence
from typing import NamedTuple

from ...introspection.stacks import CodeInfo, RawStack, Stacks
from ...model.findings import Note
from ...model.severity import Severity
from ...ownership.records import Description, Event, Owner, Record
from ...runtime.names import describe_error
from ...runtime.weak_copies import WeakCopy, weak_copy

_WAYS_TO_STOP = ("SystemExit", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "GreenletExit")
_MOST_LINES = 60
"""This fits a private key, which must still be whole when it is masked."""
_MOST_FRAMES = 40
_CANCELS_FOR_ITS_CALLER = ("asyncio.", "concurrent.futures.")
"""A timeout, or a map that has raised, cancels the jobs that are left. Their outcomes no longer matter."""
_FIXES = {
    "thread": "fix the error, or run the work in a pool and ask for its result, which raises the error in the test",
    "job": "ask for its result, which raises the error in the test",
    "task": "await it, or start it in a TaskGroup, which raises the error in the test",
    "callback": "fix the error, or catch it in the callback",
    "initializer": "fix the error, or ask for the result of a job, which then fails in the test",
}


def is_error(error: object) -> bool:
    """A way to stop is no error. What `pytest.fail` raises is one, though it is no Exception."""
    kind = type(error)
    return issubclass(kind, BaseException) and not any(cls.__name__ in _WAYS_TO_STOP for cls in kind.__mro__)


def ceiling_when_logged(test: Owner | None) -> Severity:
    """Some errors can only be seen in the log. A test that reads the log may be checking for just that."""
    code = None if test is None else test.code
    reads_log = code is not None and ("caplog" in code.co_varnames or "assertLogs" in code.co_names)
    return Severity.WARN if reads_log else Severity.ERROR


class Raised(NamedTuple):
    label: str
    type_name: str
    error: WeakCopy
    stack: RawStack

    def text(self) -> str:
        """This may run the user's code, so it is for test boundaries."""
        return describe_error(self.error(), self.type_name)


def note_error(stacks: Stacks, error: BaseException) -> list[Raised]:
    """Note the error, the first members of a group, and the cause."""
    chain = [("raised", error)]
    if isinstance(error, BaseExceptionGroup):
        chain += [("holding", each) for each in error.exceptions[:3]]
    if error.__cause__ is not None:
        chain.append(("cause", error.__cause__))
    return [Raised(label, type(each).__name__, weak_copy(each), _raised_at(stacks, each)) for label, each in chain]


def _raised_at(stacks: Stacks, error: BaseException) -> RawStack:
    stack = []
    trace = error.__traceback__
    while trace is not None:
        info = stacks.of(trace.tb_frame)
        if not info.runs_body and not info.hidden:
            stack.append((info, trace.tb_lasti))
        trace = trace.tb_next
    return stack[: -_MOST_FRAMES - 1 : -1]


class Failure:
    """Some work ended badly. Unless a subclass says otherwise, nobody can read its error any more."""

    can_be_read = False
    was_cancelled = False
    """Somebody called `cancel()` when the work had failed already."""

    def __init__(self, work: Record | Event, errors: Sequence[Raised], ceiling: Severity = Severity.ERROR) -> None:
        self.creation, self.noun, self.name, self.target = work.creation, work.kind, work.name, work.target
        self.errors = errors
        self.ceiling = ceiling
        """It is below error where the test may have expected the failure."""
        self.is_late = self.creation.seconds_since_owner_ended is not None
        type_name = errors[0].type_name if errors else ""
        self.likeness = (str(self.creation.owner), tuple(self.creation.stack), self.target, type_name)
        self.run = 0
        """This tells the runs of an explored test apart."""

    def weigh(self) -> None:
        """Do what had to wait for the next test boundary. It may lower the ceiling."""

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

    def describe(self, stacks: Stacks) -> Description:
        owner, work, error = self.creation.owner, f"{self.noun} '{self.name}'", self.errors[0].type_name
        if self.is_late and owner.type != "session":
            message = f"lost-error: {work} raised {error} after the end of {owner}"
        else:
            message = f"lost-error: {work} of {owner} raised {error}, and nobody retrieved it"
        notes = [Note(each.label, _lines(each.text()), stacks.resolve(each.stack)) for each in self.errors]
        if self.was_cancelled:
            notes.append(Note("state", ("it had failed before cancel() was called, which hid the error",)))
        return Description(message=message, notes=notes, fix=_FIXES[self.noun])


def _lines(text: str) -> tuple[str, ...]:
    """Keep both ends, since a traceback from another process is text that ends with what matters."""
    lines, half = [line for line in text.splitlines() if line.strip()], _MOST_LINES // 2
    return tuple(lines) if len(lines) <= _MOST_LINES else (*lines[:half], "...", *lines[-half:])
