"""Say whose a failure is, how much it can matter, and what happened."""

import logging
from collections.abc import Sequence
from typing import Any

from ...introspection.stacks import Stacks
from ...model.findings import Note
from ...model.severity import Severity
from ...ownership.ownership import Ownership
from ...ownership.records import Description
from ...recorder.aio.tasks import TaskNote
from ...recorder.failures.coroutines import DroppedCoroutine
from ...recorder.failures.failure import Failure
from ...recorder.failures.onlookers import reads_log, reads_stderr
from ...recorder.failures.threads import ThreadFailure
from ...recorder.threads import RawThreadNote
from ...runtime import cpython
from ...runtime.known_code import MOCK_MODULES, PYTESTS_THREAD_HOOK, PYTESTS_UNRAISABLE_HOOK
from .hand_overs import is_handed_over
from .unawaited_calls import find_call
from .warning_filters import RUNTIME_WARNING, THREAD_WARNING, UNRAISABLE_WARNING, filter_for

_MOST_LINES = 60
"""This fits a private key, which must still be whole when it is masked."""
_FIXES = {
    "thread": "fix the error, or run the work in a pool and ask for its result, which raises the error in the test",
    "job": "ask for its result, which raises the error in the test",
    "task": "await it, or start it in a TaskGroup, which raises the error in the test",
    "callback": "fix the error, or catch it in the callback",
    "initializer": "fix the error, or ask for the result of a job, which then fails in the test",
}
_MOCK_PREFIXES = tuple(f"{module}." for module in MOCK_MODULES)


class Loss:
    """A failure that is lost unless somebody reads it in time."""

    _session_ceiling = Severity.ERROR

    def __init__(self, failure: Failure, ownership: Ownership, stacks: Stacks) -> None:
        self.failure, self.ceiling = failure, failure.ceiling
        self._ownership, self._stacks = ownership, stacks
        work = ownership.decide(failure.work)
        owner, stack = ownership.owner_of_failure(work, failure.serial, failure.was_judged), work.stack
        if not any(info.user for info, _ in stack):
            stack = [*failure.shown_at, *stack]
        self.creation = work.copy_for(owner, stack)
        if owner.type == "session":
            # What is allowed to stay works for others, and a library's own trouble is nothing that the user can fix.
            is_excused = work.owner is not owner or (work.rating is not None and work.rating.severity is Severity.OFF)
            is_users = any(info.user for each in failure.errors for info, _ in each.stack)
            self._session_ceiling = Severity.INFO if is_excused else Severity.ERROR if is_users else Severity.WARN
        self.is_late = failure.serial > owner.lifetime.ended_before and owner.type != "session"
        self._item = failure.work.test and failure.work.test.body

    def limit(self) -> Severity:
        """Return the gravest that its finding may be. This reads the source, so it is for an error that is lost."""
        test = self.failure.work.test
        is_output_read = reads_log(test, logging.getLogger()) or reads_stderr(test)
        is_in_doubt = any(is_handed_over(each.stack, is_output_read) for each in self.failure.errors[:1])
        ceilings = self.ceiling, self.failure.ceiling, self._session_ceiling
        return min(*ceilings, Severity.WARN if is_in_doubt else Severity.ERROR)

    def describe(self) -> Description:
        failure, owner = self.failure, self.creation.owner
        work, error = f"{failure.noun} '{failure.name}'", failure.errors[0].type_name
        if self.is_late:
            message = f"lost-error: {work} raised {error} after the end of {owner}"
        else:
            message = f"lost-error: {work} of {owner} raised {error}, and nobody retrieved it"
        notes = [Note(each.label, _lines(each.text()), self._stacks.resolve(each.stack)) for each in failure.errors]
        if failure.was_cancelled:
            notes.append(Note("state", ("it had failed before cancel() was called, which hid the error",)))
        return Description(message=message, notes=notes, fix=failure.fix or _FIXES[failure.noun])


class LossInThread(Loss):
    """It is left alone if the user has filtered pytest's warning of it, or has made that fail the right test."""

    failure: ThreadFailure

    def weigh(self, filters: Sequence[Any]) -> None:
        if isinstance(self.failure.work, RawThreadNote):
            category, hook = UNRAISABLE_WARNING, PYTESTS_UNRAISABLE_HOOK
            heading = f"Exception ignored in thread started by: <function {self.failure.name} at 0x0>"
        else:
            category, hook, heading = THREAD_WARNING, PYTESTS_THREAD_HOOK, f"Exception in thread {self.failure.name}"
        found = filter_for(filters, self._item, category, self._warning_text(heading), hook.rstrip("."))
        fails_right_test = found.action == "error" and self.failure.is_warned_of and not self.is_late
        self.ceiling = Severity.OFF if fails_right_test else found.ceiling
        if self._is_a_librarys_own():
            self.ceiling = min(self.ceiling, Severity.WARN)

    def _is_a_librarys_own(self) -> bool:
        """The user neither started the thread nor wrote what raised, so there may be nothing for them to fix."""
        starters = (info for info, _ in self.failure.work.stack if not (info.hidden or info.standard))
        is_started_by_a_library = not getattr(next(starters, None), "user", True)
        return is_started_by_a_library and not any(info.user for each in self.failure.errors for info, _ in each.stack)

    def _warning_text(self, heading: str) -> str:
        """This is close enough to pytest's text for a filter that names the thread, a function or the error."""
        raised = self.failure.errors[0]
        lines = [heading, "", "Traceback (most recent call last):"]
        for frame in reversed(self._stacks.resolve(raised.stack)):
            lines += [f'  File "{frame.file}", line {frame.line}, in {frame.function}', f"    {frame.source}"]
        return "\n".join([*lines, raised.text(), ""])


class LostCoroutine(Loss):
    """It is the session's if the collector found it, or if the source does not show who made it."""

    failure: DroppedCoroutine
    _is_handed_on = _is_nobodys = False

    def weigh(self) -> None:
        failure, creation = self.failure, self.creation
        self.ceiling = self._ceiling_by_filters()
        if self.ceiling is Severity.OFF:
            return
        call = None
        if not failure.work.in_collection:  # The frame that the collector interrupts has nothing to do with it.
            call = find_call(self._stacks, failure.name, failure.body, failure.dropped_at, self._body_that_returned())
        if call is None:
            self.creation, self._is_nobodys = creation.copy_for(self._ownership.session, ()), True
            self.ceiling = min(self.ceiling, Severity.INFO)
            return
        if call.place is not failure.dropped_at:
            creation.stack = [call.place, *creation.stack]
        self._is_handed_on = call.is_handed_on
        # A mock may stand for a function that is not async, and a library's own slip is not the user's to fix.
        is_users = call.place[0].user or failure.body.user
        if call.is_handed_on or failure.target.startswith(_MOCK_PREFIXES) or not is_users:
            self.ceiling = min(self.ceiling, Severity.WARN)

    def _body_that_returned(self) -> tuple[Any, str] | None:
        """A function's variables go when it returns, and by then the running frame is that of whatever ran it.

        Return the code and the module of the test, fixture or task that this may be.
        """
        work, owner = self.failure.work, self.creation.owner
        if self.failure.dropped_at[0].user:
            return None
        if isinstance(task := work.parent, TaskNote):
            if task.body is not None and task.body.user:
                return task.body.code, task.body.module
            if not task.is_runners_own:
                return None
        elif any(info.user for info, _ in work.stack):
            return None
        function = getattr(owner.body, "function", owner.body)
        return owner.code and (owner.code, str(getattr(function, "__module__", "")))

    def _ceiling_by_filters(self) -> Severity:
        failure = self.failure
        if failure.warning_recorder != cpython.warning_recorder():
            return Severity.OFF  # the test was recording warnings itself, as pytest.warns does
        text = failure.warning_text
        found = filter_for(
            failure.filters, self._item, RUNTIME_WARNING, text, failure.dropped_at[0].module, failure.line
        )
        if found.action != "error":
            return found.ceiling
        # The warning is then raised in a finalizer, and pytest warns of that when the phase ends.
        about = f"<coroutine object {failure.qualified_name} at 0x0>"
        texts = (f"Exception ignored{words} {about}\n\n{text}" for words in (" in:", " while finalizing coroutine"))
        filters, hook = cpython.warning_filters(), PYTESTS_UNRAISABLE_HOOK.rstrip(".")
        return min(filter_for(filters, self._item, UNRAISABLE_WARNING, each, hook).ceiling for each in texts)

    def describe(self) -> Description:
        owner = self.creation.owner
        if self._is_nobodys:
            message = f"lost-error: coroutine '{self.failure.name}' was never awaited, and its maker is not known"
            return Description(message=message, fix="run python -X tracemalloc, so that its warning shows the line")
        fix = "await it, or close() it where a mock or a fake takes it" if self._is_handed_on else "await it"
        return Description(message=f"lost-error: coroutine '{self.failure.name}' of {owner} was never awaited", fix=fix)


def _lines(text: str) -> tuple[str, ...]:
    """Keep both ends, since a traceback from another process is text that ends with what matters."""
    lines, half = [line for line in text.splitlines() if line.strip()], _MOST_LINES // 2
    return tuple(lines) if len(lines) <= _MOST_LINES else (*lines[:half], "...", *lines[-half:])
