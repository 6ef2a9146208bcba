"""Errors in slots, in `QThread.run` and in jobs, which Qt only gives to `sys.excepthook`.

pytest-qt puts its own hook in front of ours for each test, so we get just what it does not report.
"""

import sys
import traceback
from types import TracebackType

from ...model.detector import ErrorState, Monitor
from ...runtime.patching import Patcher
from .binding import Binding, QtDetector

_FIX = "fix the error, or catch it there and hand it to the test"


class SlotErrors(QtDetector):
    kind = "lost-error"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._patcher = Patcher()
        super().start_monitoring(monitor)

    def stop_monitoring(self) -> None:
        self._patcher.undo()

    def watch(self, qt: Binding) -> None:
        if len(self.bindings) > 1:
            return
        previous = sys.excepthook
        is_default = previous is sys.__excepthook__

        def report_slot_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            # Code that calls the hook from its own `except` block has dealt with the error.
            if self._patcher.is_active and trace is not None and sys.exception() is not error:
                self._report(error, trace, is_default and sys.excepthook is report_slot_error)
            previous(kind, error, trace)

        self._patcher.replace(sys, "excepthook", report_slot_error)
        # Consoles compare the two to learn whether there is a hook. So does PyQt, which aborts if there is none.
        if is_default and qt.name.startswith("PySide"):
            self._patcher.replace(sys, "__excepthook__", report_slot_error)

    def _report(self, error: BaseException, trace: TracebackType, is_only_hook: bool) -> None:
        frame, _ = next(traceback.walk_tb(trace))
        target = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        state: ErrorState = "unread" if is_only_hook else "in doubt"
        is_body = frame.f_code.co_name == "run"
        self.monitor.failed(
            self.monitor.running() if is_body else None,
            error,
            noun="thread" if is_body else "slot",
            target=target.removesuffix(".run"),
            fix=_FIX,
            state=lambda: state,
        )
