"""Make the `hang` finding, from a thread that is stuck now or from the traceback of one that was."""

import dis
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...introspection.tracebacks import LiveFrame, frames_of
from ...model.findings import Finding, Note
from ...model.masking import masked_finding
from ...model.severity import Severity
from ...recorder.guard import CrashGuard
from ...recorder.owners import Owner
from ...run import Run
from ...runtime import cpython, cpython_waits
from ...runtime.known_code import TIMEOUT_PLUGIN
from ...runtime.names import code_of
from ...runtime.real import Real
from .actors import Actor, places_from
from .chain import Chain, Explanation
from .fork_notes import ForkNotes
from .runtimes import ErrorIfStuck

_MOST_CAUSES = 100


class Hang(NamedTuple):
    finding: Finding
    task: Actor | None
    """This task runs the stuck async test or fixture."""
    end: Callable[[ErrorIfStuck], bool] | None
    """This asks a runtime other than asyncio to end the wait."""

    def fail_task(self, error_if_stuck: ErrorIfStuck) -> bool:
        """Fail the stuck task alone, from any thread. Return whether there is one."""
        if self.task is None:
            return False
        task = self.task.subject

        def fail() -> None:
            awaited = _innermost_future(task)
            if (error := error_if_stuck()) is not None and cpython_waits.is_pending(awaited):
                awaited.set_exception(error)

        task.get_loop().call_soon_threadsafe(fail)
        return True

    def end_task(self, error: BaseException) -> None:
        """End the stuck task. On a loop that outlives the test, it would otherwise wake during a later test."""
        if self.task is None or (loop := self.task.subject.get_loop()).is_closed() or loop.is_running():
            return
        awaited = _innermost_future(self.task.subject)
        if self.task.creation and self.task.creation.stands_in and cpython_waits.is_pending(awaited):
            awaited.set_exception(error)  # a runner's task has later tests to run, so it must not be cancelled
        else:
            self.task.subject.cancel()


def _innermost_future(awaited: Any) -> Any:
    while hasattr(awaited, "get_coro"):
        awaited = cpython.awaited_future(awaited)
    return awaited


class Explainer:
    def __init__(self, run: Run, guard: CrashGuard, fork_notes: ForkNotes) -> None:
        self._fork_notes = fork_notes
        self._run = run
        self._ownership = run.ownership
        self._stacks = run.stacks
        self._guard = guard

    def of_thread(self, ident: int, phase: str, state: str, severity: Severity, owner: Owner | None = None) -> Hang:
        """`state` completes the sentence about what is stuck, as in "has been stuck for 30 s"."""
        places = places_from(cpython.current_frames().get(ident))
        handler = [n for n, (frame, _) in enumerate(places) if frame.f_globals.get("__name__") == TIMEOUT_PLUGIN]
        return self._explain(ident, places[handler[-1] + 1 :] if handler else places, phase, state, severity, owner)

    def of_interrupt(self, error: BaseException, phase: str, state: str, severity: Severity) -> Hang | None:
        """Return None for a KeyboardInterrupt that the test raised itself."""
        places = _places_of_error(error)
        frame, offset = places[0]
        if dis.opname[frame.f_code.co_code[offset]] == "RAISE_VARARGS" and not self._stacks.of(frame).standard:
            return None
        return self._explain(Real.get_ident(), places, phase, state, severity)

    def _explain(
        self,
        ident: int,
        places: Sequence[LiveFrame],
        phase: str,
        state: str,
        severity: Severity,
        owner: Owner | None = None,
    ) -> Hang:
        owner = owner or self._stuck_owner()
        if owner.type == "session":
            subject, label = ("the interpreter's exit", "the exit") if phase == "exit" else ("the session", "pytest")
        elif owner.type == "fixture":
            subject, label = f"the {'teardown' if phase == 'finish' else phase} of {owner}", "the fixture"
        else:
            subject, label = str(owner) if phase == "call" else f"the {phase} of {owner}", "the test"
        with self._guard:
            chain = Chain(self._run, owner, Actor("thread", "", places, ident=ident, label=label), self._fork_notes)
            return self._hang(owner, f"{subject} {state}", chain.explain(), severity)
        frames = self._stacks.resolve((self._stacks.of(frame), offset) for frame, offset in places)
        plain = Explanation("the chain could not be followed", (Note(label, (), frames),))
        return self._hang(owner, f"{subject} {state}", plain, severity)

    def _stuck_owner(self) -> Owner:
        """A plugin's fixture for one test, such as the one that closes its loop, is stuck on that test's account."""
        owner, test = self._ownership.current, self._ownership.test
        if owner.type != "fixture" or owner.is_wide_fixture or test is None:
            return owner
        code: Any = code_of(owner.body)
        return owner if code is not None and self._stacks.is_users(code.co_filename) else test

    def _hang(self, owner: Owner, headline: str, explanation: Explanation, severity: Severity) -> Hang:
        test = self._ownership.test
        finding = Finding(
            kind="hang",
            severity=severity,
            name=owner.name,
            owner=self._run.rater.owner_name(owner),
            message=f"{headline}: {explanation.root}",
            test=owner.lifetime.test,
            during=test.name if test else None,
            target=explanation.target,
            origin=explanation.origin,
            notes=explanation.notes,
            fix=explanation.fix,
        )
        return Hang(masked_finding(finding, explanation.secrets), explanation.task, explanation.end)


def _places_of_error(error: BaseException) -> list[LiveFrame]:
    """Return where a KeyboardInterrupt struck. asyncio first cancels its main task, whose tracebacks then show it."""
    places = frames_of(error)
    cancelled: list[LiveFrame] = []
    for _ in range(_MOST_CAUSES):
        if error.__context__ is None or type(error.__context__).__name__ != "CancelledError":
            break
        error = error.__context__
        cancelled = frames_of(error) + cancelled
    return cancelled or places
