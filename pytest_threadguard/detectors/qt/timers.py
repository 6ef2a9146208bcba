"""A `QTimer` that is left active, and a `QTimer.singleShot` that has not fired.

- One whose object is about to be deleted, as qtbot's widgets are, is no leak.
- What a timer's slot starts or raises has the timer's owner, in whichever test it fires.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Generator
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from ...model.detector import Creation, Monitor, Resource, ResourceState
from ...runtime.attributes import instance_dict
from ...runtime.identity import IdentityMap
from ...runtime.known_code import TESTING_PACKAGES
from ...runtime.names import dotted_name
from ...runtime.real import Real
from ...runtime.references import holds
from .binding import Binding, Callback, QtDetector, receiver_in, running_frames

_SLACK, _LEAST_SLACK = 0.05, 4
"""A coarse timer may be early or late by this share of its delay, or by this many milliseconds."""
_SOON = 20
"""Qt makes no timer coarse up to this many milliseconds. To fire once so soon is to defer a call, and is no leak."""
_FEWEST_REPEATS = 3
"""A throttle restarts its timer once after the last call. One that goes on for longer will never end."""
_MOST_SHOTS = 50
"""Only so many of the latest are kept once they have fired, since each is compared with the stack of every start."""


class _Timer:
    creation: Creation
    has_leaked = False
    repeats = 0
    """This counts how often it has armed itself again."""
    starter: "weakref.ref[Any] | None" = None
    """This is the object whose method started it."""

    def __init__(self, qt: Binding, obj: object, thread: object) -> None:
        self.qt = qt
        self.ref: Callable[[], Any] = weakref.ref(obj) if obj is not None else lambda: None
        self.thread = None if thread is None else weakref.ref(thread)
        """This is the `QThread` that started it, unless the main thread did."""


class _Shot(_Timer):
    """Qt gives no handle on a single shot. A silent twin, armed just before it, shows when its time has come."""

    def __init__(self, qt: Binding, delay: int, receiver: object, function: object) -> None:
        super().__init__(qt, receiver, None)
        self.delay, self.has_receiver = delay, receiver is not None
        self.target, self.callback = dotted_name(function), Callback(function)
        self.frame_id: int | None = None
        """This is the id of the frame in which it was seen to run."""
        slack = 0 if delay <= _SOON else max(int(delay * _SLACK) + 1, _LEAST_SLACK)
        self.surely_due_at = Real.monotonic() + (delay + slack) / 1000
        self.twin = qt.QTimer()
        qt.call(self.twin, "setSingleShot", True)
        qt.call(self.twin, "setTimerType", qt.Qt.TimerType.PreciseTimer)
        qt.call(self.twin, "start", delay - slack)

    def is_pending(self) -> bool:
        return self.frame_id is None and bool(self.qt.call(self.twin, "isActive"))


class QtTimers(QtDetector):
    kind = "loop-timer"
    fix = "stop() it, or give its widget to qtbot.addWidget(), in the test or in a fixture's teardown"
    ends_when_freed = True

    def start_monitoring(self, monitor: Monitor) -> None:
        self._main_thread = Real.get_ident()
        self._timers: IdentityMap[_Timer] = IdentityMap()
        self._shots: list[_Shot] = []
        self._doomed: IdentityMap[bool] = IdentityMap()
        self._deleted_on_close: IdentityMap[bool] = IdentityMap()
        self._moved: IdentityMap[weakref.ref[Any]] = IdentityMap()
        super().start_monitoring(monitor)
        monitor.follow(self._firing, is_nested=True)

    def stop_monitoring(self) -> None:
        self._shots.clear()

    def watch(self, qt: Binding) -> None:
        # These three are slots. A signal that is connected to one must get Qt's own, and not a wrapper.
        self.monitor.observe_lookup(f"{qt.name}:QTimer.start", functools.partial(self._on_start, qt))
        self.monitor.observe_lookup(f"{qt.name}:QTimer.stop", self._on_stop)
        self.monitor.observe_lookup(f"{qt.name}:QObject.deleteLater", lambda obj: self._doomed.add(obj, True))
        self.monitor.observe(f"{qt.name}:QTimer.singleShot", functools.partial(self._on_shot, qt))
        self.monitor.observe(f"{qt.name}:QObject.moveToThread", self._on_move)
        widgets = qt.name.replace("QtCore", "QtWidgets")
        self.monitor.observe(f"{widgets}:QWidget.setAttribute", functools.partial(self._on_attribute, qt))

    def _on_start(self, qt: Binding, obj: object) -> None:
        earlier = self._timers.get(obj)
        if earlier is not None and earlier.has_leaked:
            earlier.repeats += 1
            return
        if qt.call(obj, "isActive"):
            return
        timer = _Timer(qt, obj, None if Real.get_ident() == self._main_thread else qt.current_thread())
        timer.creation = self.monitor.track(timer, stands_for=timer.ref)
        starter = next((receiver_in(frame) for frame in running_frames() if not _is_testing_tool(frame)), None)
        timer.starter = weakref.ref(starter) if type(starter).__weakrefoffset__ else None
        self._timers.pop(obj)
        self._timers.add(obj, timer)

    def _on_stop(self, obj: object) -> None:
        if (timer := self._timers.get(obj)) is not None:
            timer.has_leaked = False

    def _on_attribute(self, qt: Binding, widget: object, /, *args: object, **kwargs: object) -> None:
        if args and args[0] is qt.Qt.WidgetAttribute.WA_DeleteOnClose:
            self._deleted_on_close.add(widget, all(each is True for each in (*args[1:], *kwargs.values())))

    def _on_move(self, obj: object, /, *args: object, **kwargs: object) -> Generator[None, object]:
        yield
        if args and args[0] is not None:
            self._moved.add(obj, weakref.ref(args[0]))

    def _on_shot(self, qt: Binding, /, *args: Any, **kwargs: object) -> Generator[None, object]:
        args = args[1:] if args and qt.is_object(args[0]) else args  # It was called through an instance.
        if len(args) < 2 or type(args[0]) is not int or args[0] < 0:
            return
        if Real.get_ident() != self._main_thread or qt.application() is None:
            return  # This thread may have no event loop for the twin.
        delay, *others, function = args
        receiver = next(filter(qt.is_object, others), _receiver_of(qt, function))
        shot = _Shot(qt, delay, receiver, function)
        running = self._firing()
        earlier = (each for each in self._shots if each.creation is running and each.target == shot.target)
        shot.repeats = next((each.repeats + 1 for each in earlier), 0)
        shot.creation = self.monitor.track(shot, stands_for=shot.ref)
        yield
        self._shots.append(shot)
        if len(self._shots) > _MOST_SHOTS and not self._shots[-_MOST_SHOTS].is_pending():
            del self._shots[-_MOST_SHOTS]

    def _firing(self) -> Creation | None:
        if Real.get_ident() != self._main_thread:
            return None
        due = [each for each in reversed(self._shots[-_MOST_SHOTS:]) if not each.is_pending()]
        timers = [each for each in self._timers.values() if each.has_leaked or each.qt.call(each.ref(), "isActive")]
        if not (due or timers):
            return None
        frames = [each for each in running_frames() if not _is_testing_tool(each)]
        for frame in reversed(frames):
            for shot in due:
                if shot.frame_id in (None, id(frame)) and shot.callback.runs_in(frame):
                    shot.frame_id = id(frame)
                    return shot.creation
        # Qt tells the sender to a slot's object. For a slot without one, the timer itself can be asked.
        receivers = [receiver_in(frame) for frame in frames] if timers else []
        for qt in self.bindings.values():
            for obj in filter(qt.is_object, (*receivers, *(each.ref() for each in timers))):
                if (timer := self._timers.get(qt.call(obj, "sender"))) is not None:
                    return timer.creation
        return None

    def describe(self, timer: _Timer) -> Resource | None:
        qt, family = timer.qt, timer.qt.with_ancestors(timer.ref())
        moved = (self._moved.get(each) for each in family)
        home = next(filter(None, moved), timer.thread)
        thread = None if home is None else home()
        is_stranded = home is not None and not qt.call(thread, "isRunning")
        resource = self._describe_shot(timer) if isinstance(timer, _Shot) else self._describe_timer(timer)
        if resource is None or is_stranded or qt.application() is None or self._is_doomed(qt, family):
            return None
        timer.has_leaked = timer.creation.seconds_since_owner_ended is not None
        is_elsewhere = thread is not None and thread is not qt.current_thread()
        return dataclasses.replace(
            resource,
            state=resource.state or ("running" if is_elsewhere else "idle"),
            part_of=id(thread) if is_elsewhere else None,
            ends_with=[id(each) for each in family[-1:]] or [id(timer)],
        )

    def _describe_timer(self, timer: _Timer) -> Resource | None:
        qt, obj = timer.qt, timer.ref()
        interval, is_single = qt.call(obj, "interval"), qt.call(obj, "isSingleShot")
        if not qt.call(obj, "isActive") or (is_single and not interval):
            return None  # With no delay it only defers a call, like an event that is posted.
        parent = qt.call(obj, "parent")
        target = dotted_name(type(obj if parent is None else parent))
        name = qt.call(obj, "objectName") or type(obj).__name__
        state = _state_of_a_single(timer, interval) if is_single else None
        if parent is None and self._serves_a_doomed_object(timer):
            state = "closing"
        details = [f"fires {'once, after' if is_single else 'every'} {interval} ms"]
        return Resource(key=id(timer), name=name, target=target, details=details, state=state)

    def _describe_shot(self, shot: _Shot) -> Resource | None:
        qt, receiver = shot.qt, shot.ref()
        is_deleted = qt.is_object(receiver) and qt.call(receiver, "objectName") is None
        if not shot.is_pending() or is_deleted or (shot.has_receiver and receiver is None):
            # One that is late may yet fire in the next test, which must not own what it then starts.
            if shot.creation.seconds_since_owner_ended is not None and Real.monotonic() > shot.surely_due_at:
                self._shots = [each for each in self._shots if each is not shot]
            return None
        if not shot.delay:
            return None
        return Resource(
            key=id(shot),
            name=shot.target.rpartition(".")[2],
            target=shot.target,
            details=[f"a single shot of {shot.delay} ms"],
            state=_state_of_a_single(shot, shot.delay),
            fix="wait for it, or use a QTimer that has a parent, which can be stopped",
        )

    def _serves_a_doomed_object(self, timer: _Timer) -> bool:
        """A widget may hold its helper out of our sight, as through an icon. Only its deletion will tell."""
        values = list(instance_dict(timer.starter and timer.starter()).values())
        doomed = (each for each in values if self._doomed.get(each))
        is_due = any(timer.qt.call(each, "objectName") is not None for each in doomed)
        return is_due and any(each is timer.ref() for each in values)

    def _is_closed_for_good(self, qt: Binding, widget: Any) -> bool:
        """Qt takes the attribute off when it closes such a widget."""
        if not self._deleted_on_close.get(widget) or qt.call(widget, "objectName") is None:
            return False
        return not widget.testAttribute(qt.Qt.WidgetAttribute.WA_DeleteOnClose)

    def _is_doomed(self, qt: Binding, family: list[Any]) -> bool:
        """`deleteLater()` takes effect only once an event loop has run, which is after the test."""
        if any(self._doomed.get(each) or self._is_closed_for_good(qt, each) for each in family):
            return True
        doomed = (entry() for entry in list(self._doomed.entries.values()))
        return bool(family) and any(holds(getattr(each, "__dict__", None), {id(family[-1])}) for each in doomed)


def _state_of_a_single(timer: _Timer, delay: int) -> ResourceState | None:
    return "closing" if delay <= _SOON and timer.repeats < _FEWEST_REPEATS else None


def _receiver_of(qt: Binding, function: Any) -> object:
    """Qt drops the shot of a method whose object has gone."""
    is_bound = type(function) is MethodType or (type(function) is BuiltinMethodType and qt.is_object(function.__self__))
    receiver = function.__self__ if is_bound else None
    return receiver if type(receiver).__weakrefoffset__ else None


def _is_testing_tool(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in TESTING_PACKAGES
