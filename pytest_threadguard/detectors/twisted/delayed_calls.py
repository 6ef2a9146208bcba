"""Twisted's delayed calls and `LoopingCall`s that are left armed.

What the reactor runs for a call, a port, a connection or a job has the owner of that, in whichever test it happens.
"""

import sys
import weakref
from collections.abc import Generator
from types import CodeType, MethodType
from typing import Any, NamedTuple

from ...model.detector import Creation, Detector, Monitor, Resource, ResourceState
from ...runtime import cpython, twisted_private
from ...runtime.identity import IdentityMap
from ...runtime.known_code import TWISTED_RUNS_CALLS, TWISTED_RUNS_IO
from ...runtime.names import dotted_name
from ...runtime.real import Real

_RUNNERS = {
    TWISTED_RUNS_CALLS: "call",
    "twisted.internet.task.LoopingCall.__call__": "self",
    **dict.fromkeys(TWISTED_RUNS_IO, "selectable"),
}
"""Each of these functions has a variable that says what it is running."""
_NAMES_OF_RUNNERS = {name.rpartition(".")[2] for name in _RUNNERS}
_RUNS_TESTS = "pytest_twisted."
"""Once installed, it runs every test in a call of its own. That is the foreground, and no background work."""
_PROTOCOL_METHODS = ("connectionMade", "dataReceived")


class _Armed(NamedTuple):
    creation: Creation
    armed_by: Creation | None
    thread: int
    is_immediate: bool = False


class DelayedCalls(Detector):
    kind = "loop-timer"
    fix = "cancel() what callLater() or deferLater() returned, in the test or in a fixture's teardown"

    def start_monitoring(self, monitor: Monitor) -> None:
        if twisted_private.is_stubbed():
            return
        self._monitor = monitor
        self._main_thread = Real.get_ident()
        self._armed: IdentityMap[_Armed] = IdentityMap()
        """This has the calls, and also the ports, connections and jobs, which are never findings of this kind."""
        self._keys: weakref.WeakKeyDictionary[Creation, int] = weakref.WeakKeyDictionary()
        monitor.observe("twisted.internet.base:ReactorBase.callLater", self._on_call_later)
        monitor.observe("twisted.internet.task:LoopingCall.start", self._on_loop)
        monitor.observe("twisted.internet.abstract:FileDescriptor.__init__", self._on_transport)
        monitor.observe("twisted.internet.base:ReactorBase.callFromThread", self._on_outcome)
        monitor.follow(self._running)

    def _on_call_later(self, reactor: object, /, *args: object, **kwargs: Any) -> Generator[None, Any]:
        call = yield
        if reactor is not twisted_private.reactor():
            return
        if _is_loop(call.func) and (loop := self._armed.get(call.func)):
            self._armed.add(call, loop)
        elif not dotted_name(call.func).startswith(_RUNS_TESTS):
            self._track(call, is_immediate=(args[0] if args else kwargs.get("delay")) == 0)

    def _on_loop(self, loop: Any, /, *args: object, **kwargs: object) -> None:
        if not loop.running and loop.clock is twisted_private.reactor():
            self._track(loop)

    def _on_transport(self, transport: object, /, *args: object, **kwargs: object) -> None:
        self._track(transport)

    def _on_outcome(self, reactor: object, function: object = None, /, *args: object, **kwargs: object) -> None:
        """A job fires its Deferred so. What follows from that is the job's."""
        if type(function) is MethodType and dotted_name(function).startswith("twisted.internet.defer.Deferred."):
            self._track(function.__self__)

    def _track(self, obj: object, is_immediate: bool = False) -> None:
        armed_by = self._running()
        creation = self._monitor.track(obj)
        self._keys[creation] = id(obj)
        self._armed.add(obj, _Armed(creation, armed_by, Real.get_ident(), is_immediate))

    def _running(self) -> Creation | None:
        """The reactor's own frame says what it is running, so none of ours has to stand under the user's code."""
        frame: Any = cpython.get_frame(1) if self._armed.entries else None
        while frame is not None:
            if frame.f_code.co_name in _NAMES_OF_RUNNERS and (variable := _RUNNERS.get(_name_of(frame))):
                work = cpython.local_of(frame, variable)
                if work is None and type(handed := cpython.local_of(frame, "f")) is MethodType:
                    work = handed.__self__  # A thread has handed the reactor the outcome of a job's Deferred.
                return armed.creation if (armed := self._armed.get(work)) else None
            frame = frame.f_back
        return None

    def describe(self, obj: Any) -> Resource | None:
        armed = self._armed.get(obj)
        if armed is None:
            return None
        if _is_loop(obj):
            # trial cancels the next call of one that it reports, and leaves it marked as running.
            if not obj.running or not (obj.call is None or obj.call.active()):
                return None
            function, fix = obj.f, "call stop() on the LoopingCall, in the test or in a fixture's teardown"
        elif type(obj).__name__ == "DelayedCall" and obj.active() and not armed.is_immediate:
            function, fix = obj.func, ""
        else:
            return None
        target = dotted_name(function)
        return Resource(
            key=id(obj),
            name=target.rpartition(".")[2],
            target=target,
            fix=fix,
            state=self._state(armed),
            part_of=self._loop_behind(armed),
        )

    def _loop_behind(self, armed: _Armed) -> int | None:
        """A `LoopingCall` may be waiting for a call that its function has armed."""
        key = self._keys.get(armed.armed_by) if armed.armed_by else None
        entry = self._armed.entries.get(key or 0)
        return key if entry and entry.value.creation is armed.armed_by and _is_loop(entry()) else None

    def _state(self, armed: _Armed) -> ResourceState:
        if armed.thread != self._main_thread:
            return "running"
        # A protocol cancels its timeout or heartbeat when the reactor gets round to closing its connection.
        calls = self._monitor.calls(armed.creation)
        is_a_protocols = any(_is_protocols(call.module, call.code) for call in calls)
        return "closing" if is_a_protocols and twisted_private.is_closing_a_connection() else "idle"


def _name_of(frame: Any) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _is_protocols(module: str, code: CodeType) -> bool:
    return module.startswith(("twisted.protocols.", "twisted.web.")) or code.co_name in _PROTOCOL_METHODS


def _is_loop(obj: object) -> bool:
    return getattr(sys.modules.get("twisted.internet.task"), "LoopingCall", None) in type(obj).__mro__
