"""Say which of a test's own threads, jobs, tasks and children were running when it failed, and where."""

import traceback
from dataclasses import replace

from ..judging.parts import Parts
from ..model.findings import Finding, Note
from ..model.severity import Severity
from ..ownership.records import Rating, Record, State
from ..recorder.aio.tasks import TaskNote
from ..recorder.code_info import RawStack
from ..recorder.moments import Moment
from ..recorder.pools import PoolNote
from ..reports.text import counted, details, printable
from ..runtime.own_modules import PACKAGE

TITLE = "threadguard: still running when it failed"
_CAUSES_SHOWN = 8
"""More would push the failure itself off the screen."""


def lines(parts: Parts, moment: Moment, error: BaseException) -> list[str]:
    test = parts.ownership.test
    is_our_own_failure = type(error).__module__.partition(".")[0] == PACKAGE  # It has said all this.
    if test is None or is_our_own_failure or test.lifetime.policy.strictest is Severity.OFF:
        return []
    causes: dict[object, list[tuple[Record, RawStack]]] = {}
    for note, stack in moment.items():
        if parts.ownership.decide(note).owner.lifetime is not test.lifetime:
            continue
        record = parts.inventory.record_of(note)
        if _is_at_work(parts, record, error) and not parts.rater.is_by_design(record):
            origin = parts.stacks.origin(record.creation.stack)
            causes.setdefault((record.kind, record.target, origin, parts.stacks.origin(stack)), []).append(
                (record, stack)
            )
    result = []
    for alike in list(causes.values())[:_CAUSES_SHOWN]:
        finding = _as_finding(parts, *alike[0])
        more = f", and {len(alike) - 1} more like it" if len(alike) > 1 else ""
        result += [f"{finding.kind} '{finding.name}'{more}", *details([finding])]
    if len(causes) > _CAUSES_SHOWN:
        result.append(f"... and {counted(len(causes) - _CAUSES_SHOWN, 'more cause')}")
    return list(map(printable, result))


def _is_at_work(parts: Parts, record: Record, error: BaseException) -> bool:
    note = record.creation.note
    if isinstance(note, TaskNote):
        # A loop that has ended cancelled its tasks. They were alive at the failure only if that came out of a loop.
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        was_alive = not note.fate or (note.loop.closed and "asyncio.base_events" in modules)
        return was_alive and not (note.is_runners_own or _has_only_an_unread_error(note))
    if isinstance(note, PoolNote):
        return False  # Its jobs are listed.
    # What has ended since the failure is the best clue. What is still there may be a library's idle worker.
    is_idle = record.kind == "thread" and parts.inventory.state_of(record) is State.GONE and not note.is_over()
    return not is_idle


def _has_only_an_unread_error(note: TaskNote) -> bool:
    task = note.ref()
    return not note.fate and task is not None and task.done() and not note.is_over()


def _as_finding(parts: Parts, record: Record, stack: RawStack) -> Finding:
    """A finding is masked and printed in the usual way. This one is never counted."""
    description = parts.inventory.describe(record)
    has_ended = parts.inventory.state_of(record) is State.GONE
    notes = [Note("state", ("it ended just after the failure",))] if has_ended else description.notes
    description = description._replace(stack=stack or description.stack, notes=notes, fix="")
    finding = parts.rater.finding(record, Rating(Severity.INFO, baselined=True), description)
    return replace(finding, during=None)
