"""Log records from a thread or task whose owner has ended."""

import logging
from collections.abc import Generator

from ..model.detector import Creation, Detector, Monitor
from ..runtime.names import describe_error
from ..runtime.weak_copies import WeakCopy, weak_copy


class LateLogs(Detector):
    kind = "late-log"
    fix = "stop it before its owner ends"
    reports_aftermath = True

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # Handlers and filters may walk the stack for their caller, so no frame of ours may be under them.
        monitor.observe("logging:LogRecord.__init__", self._on_record)

    def _on_record(self, record: logging.LogRecord, /, *args: object, **kwargs: object) -> object:
        actor = self._monitor.running()
        return None if actor is None or actor.seconds_since_owner_ended is None else self._once_made(actor, record)

    def _once_made(self, actor: Creation, record: logging.LogRecord) -> Generator[None, object]:
        yield
        if record.name is None:  # makeLogRecord only rebuilds one.
            return
        task = getattr(record, "taskName", None)
        source = f"task '{task}'" if task else f"thread '{record.threadName}'"
        logger, template, arguments = str(record.name), weak_copy(record.msg), weak_copy(record.args)
        self._monitor.report(
            actor,
            f"late-log: {source} logged {actor.seconds_since_owner_ended:.1f} s",
            name=logger,
            rows=lambda: {"logged": [f"{logger}: {_message(template, arguments)}"]},
        )


def _message(template: WeakCopy, arguments: WeakCopy) -> str:
    """Format it as logging does, which runs the `__str__` of its arguments."""
    text = ""
    try:
        text, values = str(template()), arguments()
        return text % values if values else text
    except Exception as error:  # An argument for %d, say, may have gone.
        return text or f"(could not be formatted: {describe_error(error)})"
