"""Find the user's blocking calls on a running event loop, in every test that has no `no_loop_blocking` marker.

How long a call takes depends on the machine, so it counts however short it was.
"""

import functools
import itertools
import os
import sys
import time
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import FrameType, ModuleType
from typing import Any

from ...model.findings import Note
from ...ownership.records import Description, Event
from ...recorder.code_info import LOOP_WRAPPER, CodeInfo, RawStack
from ...recorder.observing import Observer, observed_caller
from ...recorder.stack_reading import read_stack
from ...run import Run
from ...runtime import cpython
from ...runtime.attributes import instance_dict
from ...runtime.known_code import TESTING_PACKAGES, TOOLS, TRACERS
from ...runtime.patching import StandIn
from ...settings.markers import markers_of

KIND, MARKER = "blocked-loop", "no_loop_blocking"
_RECEIVING = ("accept", "recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into")
_ON_A_STREAM = ("connect", "connect_ex", "sendall")
"""On a datagram socket these wait for nobody."""
_NOT_THE_USERS = (*TOOLS, *TESTING_PACKAGES, *TRACERS, "pytest_", "asyncio.")
_IN_A_THREAD = "or move the call to a thread with asyncio.to_thread()"
_FOR_A_SLEEP = f"await asyncio.sleep(), {_IN_A_THREAD}"
_FOR_A_SOCKET = f"use asyncio's streams or an asynchronous client, {_IN_A_THREAD}"
_FOR_A_CHILD = f"use asyncio.create_subprocess_exec(), {_IN_A_THREAD}"


class BlockingCalls:
    def __init__(self, run: Run) -> None:
        self._run, self._recorder = run, run.ownership.recorder
        self._observer = Observer(run.patcher, run.queue.guard(KIND, f"the {KIND} check"))
        self._reported: set[object] = set()

    def start(self) -> None:
        observer = self._observer
        self._observe_sleep()
        observer.when_imported("socket", self._observe_sockets)
        for method in "read", "do_handshake":
            observer.observe(f"ssl:SSLSocket.{method}", functools.partial(self._on_socket, method))
        for method in "wait", "communicate":
            observer.observe(f"subprocess:Popen.{method}", functools.partial(self._on_child, method))
        observer.observe("multiprocessing.process:BaseProcess.join", self._on_join)
        observer.observe("os:system", lambda *args, **kwargs: self._on_call("os.system", _FOR_A_CHILD))
        observer.observe("os:waitpid", self._on_waitpid)

    def _observe_sleep(self) -> None:
        real = time.sleep
        self._observer.observe_attribute(time, "sleep", lambda *args: self._on_call("time.sleep", _FOR_A_SLEEP))
        stand_in: Any = time.sleep
        if type(stand_in) is StandIn:  # A thread that runs it must keep its target, which rules and the baseline name.
            functools.update_wrapper(stand_in.func, real)
        # The root conftest.py may have imported the project already, with its `from time import sleep`.
        for module in list(sys.modules.values()):
            variables = instance_dict(module)
            names = [name for name, value in variables.copy().items() if value is real]
            if names and self._run.stacks.is_users(variables.get("__file__") or "<none>"):
                for name in names:
                    self._run.patcher.replace(module, name, time.sleep)

    def _observe_sockets(self, socket: ModuleType) -> None:
        self._socket = socket
        for method in (*_RECEIVING, *_ON_A_STREAM):
            if hasattr(socket.socket, method):
                self._observer.observe_attribute(socket.socket, method, functools.partial(self._on_socket, method))

    def _on_socket(self, method: str, sock: Any, /, *args: object, **kwargs: object) -> None:
        base = self._socket.SocketType  # A subclass's methods would be the user's code.
        if not _has_running_loop() or not issubclass(type(sock), base) or base.gettimeout(sock) == 0:
            return
        if method in _ON_A_STREAM and base.type.__get__(sock) != self._socket.SOCK_STREAM:
            return
        flags = args[1:2] if method in ("recv", "recvfrom", "sendall") else args[2:3]
        if not any(isinstance(each, int) and each & getattr(self._socket, "MSG_DONTWAIT", 0) for each in flags):
            self._on_call(f"socket.{method}", _FOR_A_SOCKET)

    def _on_child(self, method: str, child: object, /, *args: object, **kwargs: object) -> None:
        only_polls = method == "wait" and _is_zero(kwargs.get("timeout", args[0] if args else None))
        if instance_dict(child).get("returncode") is None and not only_polls:
            self._on_call(f"Popen.{method}", _FOR_A_CHILD)

    def _on_join(self, process: object, /, timeout: object = None) -> None:
        if not _is_zero(timeout) and not cpython.is_known_to_have_exited(process):
            self._on_call("Process.join", _FOR_A_CHILD)

    def _on_waitpid(self, pid: object = 0, options: object = 0, /) -> None:
        if type(options) is int and not options & getattr(os, "WNOHANG", 0):
            self._on_call("os.waitpid", _FOR_A_CHILD)

    def _on_call(self, function: str, fix: str) -> None:
        test, ownership = self._recorder.test, self._run.ownership
        if test is None or not _has_running_loop() or not _is_run_by_a_loop(caller := observed_caller()):
            return
        stack = [raw for raw in read_stack(self._recorder.code, caller) if not raw[0].is_ours]
        line = next((raw for raw in stack if raw[0].user), None)
        if line is None or (test.name, line) in self._reported or not _is_the_users(stack):
            return
        if stack[0][0].dotted in cpython.MAKES_A_SOCKET_PAIR:
            return  # On Windows it accepts a connection that it has just made itself.
        if any(mark.name == MARKER for _, mark in markers_of(test.body)):
            return  # The marker's threshold decides.
        creation = ownership.creation(caller)
        if creation.owner.type == "session" or creation.owner.lifetime.ended_at is not None:
            return  # It is an import's work, or that of a leak, which has its own finding.
        self._reported.add((test.name, line))
        name = line[0].code.co_qualname  # One helper that many tests call is then one cause.
        inside = [] if stack[0] is line else [Note("inside", frames=self._run.stacks.resolve(stack[:1]))]
        message = f"'{name}' called {function}() on the event loop in {creation.owner}"
        self._run.queue.report(
            Event(KIND, name, creation, line[0].dotted), Description(message=message, notes=inside, fix=fix)
        )


def _is_zero(timeout: object) -> bool:
    return type(timeout) in (int, float) and timeout == 0


def _has_running_loop() -> bool:
    events = sys.modules.get("asyncio.events")
    return hasattr(events, "get_running_loop") and cpython.running_loop(events) is not None


def _is_run_by_a_loop(frame: FrameType | None) -> bool:
    """A library that drives its loop in a greenlet leaves it marked as running under the test's plain code."""
    while frame is not None and frame.f_code.co_name != LOOP_WRAPPER:
        frame = frame.f_back
    return frame is not None


def _is_the_users(stack: RawStack) -> bool:
    """The user made the call, or called a plain function that did. A library's coroutine is the library's to mend."""
    between = itertools.takewhile(lambda info: not info.user, (info for info, _ in stack))
    return not any(map(_is_out_of_reach, between))


def _is_out_of_reach(info: CodeInfo) -> bool:
    is_asynchronous = info.code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR)
    return bool(is_asynchronous) or f"{info.module}.".startswith(_NOT_THE_USERS)
