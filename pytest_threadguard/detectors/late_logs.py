"""Log records from a thread or task whose owner has ended."""

import logging
from collections.abc import Generator
from typing import NamedTuple

from ..introspection.stacks import RawStack
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..model.findings import Note
from ..model.severity import Severity
from ..ownership.records import Creation, Description, Event, Owner
from ..runtime import cpython
from ..runtime.names import describe_error
from ..runtime.real import Real
from ..runtime.weak_copies import WeakCopy, weak_copy

_MOST_LOGGERS_AN_OWNER = 20


class LateRecord(NamedTuple):
    creation: Creation
    logger: str
    source: str
    template: WeakCopy
    arguments: WeakCopy
    delay: float
    running_test: str | None
    stack: RawStack


class LateLogs(BuiltInDetector):
    """Keeps the first record of each logging thread or task, and only until its owner is reported."""

    kind = "late-log"

    def __init__(self) -> None:
        self._prompt: dict[Owner, dict[Creation, LateRecord]] = {}
        self._late: dict[Owner, dict[Creation, LateRecord]] = {}
        self._reported: set[Owner] = set()

    def start_monitoring(self, monitor: Monitor) -> None:
        # Handlers and filters may walk the stack for their caller, so no frame of ours may be under them.
        monitor.observe("logging:LogRecord.__init__", self._on_record)

    def _on_record(self, record: logging.LogRecord, /, *args: object, **kwargs: object) -> object:
        actor = None if self.inventory.is_empty() else self.ownership.running()
        return None if actor is None or actor.owner.lifetime.ended_at is None else self._once_made(actor, record)

    def _once_made(self, actor: Creation, record: logging.LogRecord) -> Generator[None, object]:
        yield
        if record.name is not None:  # makeLogRecord only rebuilds one
            self._notice(actor, record)

    def _notice(self, actor: Creation, record: logging.LogRecord) -> None:
        owner, rating = actor.owner, actor.rating
        ended_at = owner.lifetime.ended_at
        if ended_at is None or owner.type == "session" or owner in self._reported:
            return
        if rating.severity is Severity.OFF if rating else owner.lifetime.settled:
            return  # an ignored thread, or a callback of an owner that was found clean
        delay = Real.monotonic() - ended_at
        is_late = delay > owner.lifetime.policy.late_log_after
        records = (self._late if is_late else self._prompt).setdefault(owner, {})
        if actor not in records and len(records) < _MOST_LOGGERS_AN_OWNER:
            self.listen("flush", self._flush)
            test = self.ownership.test
            stack = [raw for raw in self.stacks.capture(cpython.get_frame()) if raw[0].module != "logging"]
            task = getattr(record, "taskName", None)
            source = f"task '{task}'" if task else f"thread '{record.threadName}'"
            running = test.name if test else None
            template, arguments = weak_copy(record.msg), weak_copy(record.args)
            records[actor] = LateRecord(actor, str(record.name), source, template, arguments, delay, running, stack)

    def _flush(self, last: bool) -> None:
        if self._late:
            for owner in list(self._late):
                # Its severity depends on that of the resource, which may still be in its grace period.
                if last or owner.lifetime.settled or all(creation.rating for creation in self._late[owner].copy()):
                    self._report(owner, self._late.pop(owner), Severity.ERROR)
        if last:
            for owner in list(self._prompt):
                self._report(owner, self._prompt.pop(owner), Severity.INFO)

    def _report(self, owner: Owner, records: dict[Creation, LateRecord], ceiling: Severity) -> None:
        if owner in self._reported or not records:
            return
        record = max(records.copy().values(), key=_severity_of_resource)
        severity = min(_severity_of_resource(record), owner.lifetime.policy.severity(self.kind), ceiling)
        if severity is Severity.OFF:
            return
        self._reported.add(owner)
        self._prompt.pop(owner, None)
        when = f"while {record.running_test} was running" if record.running_test else "between tests"
        description = Description(
            message=f"late-log: {record.source} logged {record.delay:.1f} s after the end of {owner}",
            stack=record.stack,
            notes=[Note("logged", (f"{record.logger}: {_message(record)}", when))],
            fix="stop it before its owner ends",
        )
        self.queue.report(Event(self.kind, record.logger, record.creation, asked_severity=severity), description)


def _severity_of_resource(record: LateRecord) -> Severity:
    """One that ended within grace has no finding, so its log is only noted."""
    rating = record.creation.rating
    return Severity.INFO if rating is None else rating.severity


def _message(record: LateRecord) -> str:
    """Format it as logging does, which runs the `__str__` of its arguments."""
    template = ""
    try:
        template = str(record.template())
        arguments = record.arguments()
        return template % arguments if arguments else template
    except Exception as error:  # an argument for %d, say, may have gone
        return template or f"(could not be formatted: {describe_error(error)})"
