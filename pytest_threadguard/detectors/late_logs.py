"""Log records from a thread or task whose owner has ended."""

import logging
from typing import Any, NamedTuple

from ..core import cpython
from ..core.assessor import Event
from ..core.findings import Note, Severity
from ..core.names import describe_error
from ..core.owners import Birth, Owner
from ..core.patching import Function
from ..core.real import Real
from ..core.stacks import RawStack
from ..core.tracking import Description, Tracker

_MOST_LOGGERS_AN_OWNER = 20
_LONGEST_MESSAGE = 300


class LateRecord(NamedTuple):
    birth: Birth
    logger: str
    source: str
    message: str
    delay: float
    running_test: str | None
    stack: RawStack


class LateLogs(Tracker):
    """Keeps the first record of each logging thread or task, and only until its owner is reported."""

    kind = "late-log"
    wakes_itself = True

    def __init__(self) -> None:
        self._prompt: dict[Owner, dict[Birth, LateRecord]] = {}
        self._late: dict[Owner, dict[Birth, LateRecord]] = {}
        self._reported: set[Owner] = set()

    def install(self) -> None:
        # Below filters and above handlers: it sees loggers that do not propagate, and adds no handler.
        self.engine.patcher.wrap(logging.Logger, "callHandlers", self._watch)

    def _watch(self, original: Function) -> Function:
        ownership, shield = self.engine.ownership, self.engine.shield(self.kind)

        def call_handlers(logger: logging.Logger, /, record: logging.LogRecord) -> Any:
            __tracebackhide__ = True
            if ownership.holders:
                with shield:
                    if (actor := ownership.actor()) is not None:
                        self._notice(actor, record)
            return original(logger, record)

        return call_handlers

    def _notice(self, actor: Birth, record: logging.LogRecord) -> None:
        owner, verdict = actor.owner, actor.verdict
        ended_at = owner.lifetime.ended_at
        if ended_at is None or owner.type == "session" or owner in self._reported:
            return
        if verdict.severity is Severity.OFF if verdict else owner.lifetime.settled:
            return  # an ignored thread, or a callback of an owner that was found clean
        delay = Real.monotonic() - ended_at
        is_late = delay > owner.lifetime.policy.late_log_after
        records = (self._late if is_late else self._prompt).setdefault(owner, {})
        if actor not in records and len(records) < _MOST_LOGGERS_AN_OWNER:
            self.engine.wake(self)
            test = self.engine.ownership.test
            stack = [raw for raw in self.engine.sites.capture(cpython.get_frame()) if raw[0].module != "logging"]
            task = getattr(record, "taskName", None)
            source = f"task '{task}'" if task else f"thread '{record.threadName}'"
            running = test.name if test else None
            records[actor] = LateRecord(actor, str(record.name), source, _message(record), delay, running, stack)

    def flush(self, last: bool) -> None:
        if self._late:
            for owner in list(self._late):
                # Its severity depends on that of the resource, which may still be in its grace period.
                if last or owner.lifetime.settled or all(birth.verdict for birth in self._late[owner].copy()):
                    self._report(owner, self._late.pop(owner), Severity.ERROR)
        if last:
            for owner in list(self._prompt):
                self._report(owner, self._prompt.pop(owner), Severity.INFO)

    def _report(self, owner: Owner, records: dict[Birth, LateRecord], ceiling: Severity) -> None:
        if owner in self._reported or not records:
            return
        record = max(records.copy().values(), key=_severity_of_resource)
        severity = min(_severity_of_resource(record), owner.lifetime.policy.severity(self.kind), ceiling)
        if severity is Severity.OFF:
            return
        self._reported.add(owner)
        self._prompt.pop(owner, None)
        when = f"while {record.running_test} was running" if record.running_test else "between tests"
        whose = self.engine.assessor.whose(owner)
        description = Description(
            message=f"late-log: {record.source} logged {record.delay:.1f} s after the end of {whose}",
            stack=record.stack,
            notes=[Note("logged", (f"{record.logger}: {record.message}", when))],
            fix="stop it before its owner ends",
        )
        self.engine.report(Event(self.kind, record.logger, record.birth, asked_severity=severity), description)


def _severity_of_resource(record: LateRecord) -> Severity:
    """One that ended within grace has no finding, so its log is only noted."""
    verdict = record.birth.verdict
    return Severity.INFO if verdict is None else verdict.severity


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()[:_LONGEST_MESSAGE]
    except Exception as error:
        return f"(could not be formatted: {describe_error(error)})"
