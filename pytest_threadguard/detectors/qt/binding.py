"""What the detectors for Qt share. PySide6 and PyQt6 differ in little that matters here."""

import abc
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any

from ...model.detector import Detector, Monitor
from ...model.kinds import QT_MODULES
from ...runtime import cpython
from ...runtime.names import code_of

ERROR_HOOK = "report_slot_error"


class Binding:
    """This asks Qt's own methods, and never a subclass's or a test's mock of them."""

    def __init__(self, core: Any) -> None:
        self.name: str = core.__name__
        self.QObject, self.QThread, self.QTimer = core.QObject, core.QThread, core.QTimer
        self.QRunnable, self.Qt = core.QRunnable, core.Qt
        self.application, self.current_thread = core.QCoreApplication.instance, core.QThread.currentThread
        self.global_pool = core.QThreadPool.globalInstance
        self._methods = {
            name: getattr(cls, name)
            for cls, names in (
                (core.QObject, ("parent", "objectName", "sender")),
                (core.QThread, ("isRunning",)),
                (core.QThreadPool, ("activeThreadCount",)),
                (core.QRunnable, ("autoDelete",)),
                (core.QTimer, ("isActive", "isSingleShot", "interval", "setSingleShot", "setTimerType", "start")),
            )
            for name in names
        }

    def call(self, obj: object, method: str, *arguments: object) -> Any:
        """Return None if the object has gone, or Qt has deleted its own half of it."""
        try:
            return None if obj is None else self._methods[method](obj, *arguments)
        except RuntimeError:
            return None

    def is_object(self, obj: object) -> bool:
        return issubclass(type(obj), self.QObject)

    def with_ancestors(self, obj: object) -> list[Any]:
        found = []
        while obj is not None:
            found.append(obj)
            obj = self.call(obj, "parent") if self.is_object(obj) else None
        return found


class QtDetector(Detector):
    def start_monitoring(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.bindings: dict[str, Binding] = {}
        for name in QT_MODULES:
            monitor.when_imported(name, self._on_import)

    def _on_import(self, core: ModuleType) -> None:
        is_real = str(getattr(getattr(core, "QThread", None), "__module__", "")) in QT_MODULES  # Suites do stub Qt.
        if is_real and core.__name__ not in self.bindings:
            # All detectors must have Qt's own methods, before the first of them patches any.
            if core.__name__ not in _BINDINGS:
                _BINDINGS[core.__name__] = Binding(core)
            self.bindings[core.__name__] = _BINDINGS[core.__name__]
            self.watch(self.bindings[core.__name__])

    @abc.abstractmethod
    def watch(self, qt: Binding) -> None:
        """Begin to observe this binding."""


_BINDINGS: dict[str, Binding] = {}


def running_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first, with those of a slot whose error Qt is reporting."""
    for frame, _ in traceback.walk_stack(cpython.get_frame(1)):
        if frame.f_code.co_name == ERROR_HOOK:
            trace: Any = cpython.local_of(frame, "trace")
            yield from reversed([each for each, _ in traceback.walk_tb(trace)])
        else:
            yield frame


def receiver_in(frame: FrameType) -> object:
    return cpython.first_argument(frame) if cpython.can_read_locals(frame.f_code) else None


class Callback:
    """This knows a function that was handed to Qt by its frame, and does not keep it alive."""

    def __init__(self, function: object) -> None:
        code = code_of(function)
        self.code = code if isinstance(code, CodeType) else None
        self._receiver = id(function.__self__) if type(function) is MethodType else None

    def runs_in(self, frame: FrameType) -> bool:
        return frame.f_code is self.code and self._receiver in (None, id(receiver_in(frame)))
