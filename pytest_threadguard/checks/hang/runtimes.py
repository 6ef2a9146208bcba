"""Find where a test waits under trio, gevent, Twisted or Qt, and end that wait in the runtime's own way.

An exception in the middle of such a runtime's loop would break it for every later test, or never arrive.
All private names of these libraries that a hang needs are here, and tests/checks/hang/test_runtimes.py meets each.
"""

import ast
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, GeneratorType, SimpleNamespace
from typing import Any, NamedTuple

from ...introspection.tracebacks import LiveFrame, position_of
from ...model.kinds import QT_MODULES
from ...recorder.aio import coroutines
from ...runtime import cpython
from ...runtime.attributes import instance_dict
from ..sync.signals import EVENT, Signal
from .actors import Actor, Actors, places_from
from .source import value_of

ErrorIfStuck = Callable[[], BaseException | None]
"""A runtime may get round to our request only when the test is over."""
_TRIO_RUNS = ("trio._core._run.run", "anyio._backends._trio.TestRunner._call_in_runner_task")
_TRIO_YIELDS = "trio._core._traps"
"""Every wait ends in this module, so its frames say nothing."""
_TRIO_WORKER = "trio._threads.to_thread_run_sync.<locals>.worker_fn"
_TRIO_SIGNALS = {
    "trio.Event.wait": EVENT,
    "trio.MemoryReceiveChannel.receive": Signal("an item from a channel", ("send", "send_nowait"), "send one"),
}
_TWISTED_WAITS = ("pytest_twisted.blockon_default", "twisted.trial._asynctest.TestCase._wait")
_TWISTED_TEARDOWN = "pytest_twisted._create_async_yield_fixture_finalizer.<locals>.finalizer"
_QT_PACKAGES = ("PySide6", "PyQt6")


class Awaited(NamedTuple):
    actors: list[Actor]
    signal: Signal | None = None
    subject: object = None
    """The signal is this object's."""
    what: str = ""
    """This names a wait that leads no further."""


class Runtimes:
    def __init__(self, actors: Actors, stuck: Actor, code: CodeType | None) -> None:
        self.own = stuck
        """This is the task or greenlet in which the test waits."""
        self.end: Callable[[ErrorIfStuck], bool] | None = None
        """Any thread may call this. It returns whether the thread must be spared our signal."""
        self._actors, self._code = actors, code
        self._known: dict[int, Actor] = {}
        self._modal = False
        self._find(stuck)

    def _find(self, stuck: Actor) -> None:
        infos = [self._actors.info(place) for place in stuck.places]
        inner = infos[: next((number for number, info in enumerate(infos) if info.user), None)]
        if self._find_qt(stuck):
            return
        if any(info.dotted in _TRIO_RUNS for info in inner):
            self._find_trio(stuck)
            return
        main = None if any(info.package == "pluggy" for info in infos) else _main_greenlet()
        if main is not None and not any(info.user for info in infos):
            self.own = Actor("greenlet", "main", places_from(main.gr_frame), main)
        if any(info.module.startswith("twisted.internet.") for info in inner):
            self._find_twisted()
        elif self.own is not stuck and (hub := next(_instances("gevent.hub", "Hub", main), None)) is not None:
            self.end = _through(hub.loop.run_callback_threadsafe, self.own.subject.throw)

    def _actor(self, kind: str, name: str, places: list[LiveFrame], subject: object) -> Actor:
        if id(subject) not in self._known:
            self._known[id(subject)] = Actor(kind, name, places, subject)
        return self._known[id(subject)]

    def _runs_the_test(self, places: Any) -> bool:
        return any(place.frame.f_code is self._code for place in places)

    def _trio_task(self, task: Any) -> Actor:
        places = [each for each in _awaiting_in(task.coro) if self._actors.info(each).module != _TRIO_YIELDS]
        return self._actor("trio task", task.name, places, task)

    def _find_trio(self, stuck: Actor) -> None:
        runs = (each.frame for each in stuck.places if self._actors.info(each).dotted == _TRIO_RUNS[0])
        runner = next((cpython.frame_values(frame, ("runner",))[0] for frame in runs), None)
        tasks = [each for each in _instances("trio.lowlevel", "Task") if runner in (None, each._runner)]
        live = [actor for actor in map(self._trio_task, tasks) if actor.places]
        self._actors.foreign += live
        own = [each for each in live if self._runs_the_test(each.places)]
        if found := own or [each for each in live if each.subject is each.subject._runner.main_task]:
            self.own, task = found[0], found[0].subject
            self.end = _through(task._runner.entry_queue.run_sync_soon, lambda error: _abort_trio_task(task, error))

    def _find_twisted(self) -> None:
        def cancel(_: BaseException) -> None:
            # Only the reactor's thread can tell which it is, since a test that polls keeps changing it.
            if (deferred := self._awaited_deferred() or outermost) is not None:
                deferred.cancel()

        waits = (each.frame for each in self.own.places if self._actors.info(each).dotted in _TWISTED_WAITS)
        outermost: Any = next((cpython.frame_values(frame, ("d",))[0] for frame in waits), None)
        # While another greenlet runs, nothing else tells which fixture is being torn down.
        for frame in (each.frame for each in self.own.places if self._actors.info(each).dotted == _TWISTED_TEARDOWN):
            self._code = getattr(cpython.frame_values(frame, ("coroutine",))[0], "ag_code", self._code)
        for each in gc.get_objects():
            is_coroutine = type(each) in (CoroutineType, GeneratorType, AsyncGeneratorType)
            if is_coroutine and self._runs_the_test(places := _awaiting_in(each)):
                self.own = Actor("coroutine", each.__name__, places, each)
        if outermost is not None or self.own.kind == "coroutine":
            self.end = _through(sys.modules["twisted.internet.reactor"].callFromThread, cancel)

    def _awaited_deferred(self) -> Any:
        """A coroutine that waits is an argument of a callback of the Deferred that it waits for."""
        for deferred in _instances("twisted.internet.defer", "Deferred"):
            fields = instance_dict(deferred)  # Twisted 25.5 renamed the list, and warns of its old name
            for (_, arguments, _), _ in list(fields.get("_callbacks") or fields.get("callbacks") or ()):
                if any(self._runs_the_test(_awaiting_in(each)) for each in arguments or ()):
                    return deferred
        return None

    def _find_qt(self, stuck: Actor) -> bool:
        for package in (each for each in _QT_PACKAGES if f"{each}.QtCore" in sys.modules):
            core, widgets = sys.modules[f"{package}.QtCore"], sys.modules.get(f"{package}.QtWidgets")
            if not stuck.places or not _runs_qt_loop(core):
                continue
            window = widgets and (widgets.QApplication.activePopupWidget() or widgets.QApplication.activeModalWidget())
            if window is not None and widgets is not None:
                self._modal = not self._actors.is_standard(stuck.places[0])
                self.end = _queued_in_qt(core, window, "reject" if isinstance(window, widgets.QDialog) else "close")
            else:
                self.end = _queued_in_qt(core, _running_qt_loop(core) or core.QCoreApplication.instance(), "quit")
        return self.end is not None

    def awaited_by(self, actor: Actor) -> Awaited | None:
        if actor.kind == "trio task":
            return self._awaited_in_trio(actor)
        if actor.kind == "greenlet" and actor.places:
            return self._awaited_in_greenlet(actor.places[0])
        if actor.kind == "coroutine":
            return Awaited([], what="a Deferred that nothing has fired")
        return Awaited([], what="a modal window that nobody closes") if self._modal and actor is self.own else None

    def _awaited_in_trio(self, actor: Actor) -> Awaited | None:
        for place in reversed(actor.places):
            info = self._actors.info(place)
            if info.package != "trio":
                continue
            name = f"trio.{info.code.co_qualname}"
            subject: Any = cpython.first_argument(place.frame)
            if name == "trio.Nursery._nested_child_finished":
                return Awaited([self._trio_task(each) for each in list(subject.child_tasks)])
            if name == "trio._LockImpl.acquire" and (holder := subject.statistics().owner) is not None:
                return Awaited([self._trio_task(holder)])
            if name == "trio.to_thread_run_sync" and (workers := self._trio_workers(actor.subject)):
                return Awaited(workers)
            if name in ("trio.sleep", "trio.sleep_until", "trio.sleep_forever"):
                return Awaited([], what="the end of a sleep")
            if name in _TRIO_SIGNALS:
                return Awaited([], _TRIO_SIGNALS[name], subject)
        return None

    def _trio_workers(self, task: object) -> list[Actor]:
        workers = self._actors.frames_in(_TRIO_WORKER)
        return [each for each, frame in workers if cpython.frame_values(frame, ("task_register",))[0] == [task]]

    def _awaited_in_greenlet(self, place: LiveFrame) -> Awaited | None:
        """gevent is compiled, so only the caller's source tells what it is asked to wait for."""
        if (call := self._actors.source.current_call(place)) is None:
            return None
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        nodes = [each for node in (*receiver, *call.args[:1]) for each in getattr(node, "elts", [node])]
        values = [value_of(node, place.frame) for node in nodes]
        values = [each for value in values for each in (value if type(value) in (list, tuple, set) else [value])]
        greenlets = [each for each in values if issubclass(type(each), sys.modules["greenlet"].greenlet)]
        places = [(each, places_from(each.gr_frame)) for each in greenlets if each.gr_frame]
        actors = [self._actor("greenlet", own[-1].frame.f_code.co_name, own, each) for each, own in places]
        return Awaited(actors) if actors else None


def _instances(module: str, name: str, parent: object = None) -> Iterator[Any]:
    cls = getattr(sys.modules.get(module), name, None)
    found = (each for each in gc.get_objects() if issubclass(type(each), cls)) if cls else ()
    return (each for each in found if parent is None or each.parent is parent)


def _main_greenlet() -> Any:
    """Return the greenlet in which pytest runs, if it has switched to another."""
    for each in _instances("greenlet", "greenlet"):
        if any(str(frame.f_globals.get("__name__")).startswith("pluggy.") for frame, _ in places_from(each.gr_frame)):
            return each
    return None


def _awaiting_in(coroutine: object) -> list[LiveFrame]:
    chain = coroutines.await_chain(SimpleNamespace(get_coro=lambda: coroutine))
    return [position_of(frame) for _, frame in chain][::-1]


def _through(
    call_soon: Callable[[Callable[[], None]], object], end: Callable[[BaseException], object]
) -> Callable[[ErrorIfStuck], bool]:
    def request(error_if_stuck: ErrorIfStuck) -> bool:
        def in_its_loop() -> None:
            if (error := error_if_stuck()) is not None:
                end(error)

        call_soon(in_its_loop)
        return True

    return request


def _abort_trio_task(task: Any, error: BaseException) -> None:
    """A wait can be asked only once to end. A task that polls is never seen to wait."""

    def throw() -> None:
        raise error

    if task._abort_func is not None:
        task._attempt_abort(throw)
    elif task.child_nurseries and (nursery := task.child_nurseries[-1])._parent_waiting_in_aexit:
        for child in nursery.child_tasks:  # They have been cancelled, and go on.
            _abort_trio_task(child, error)
    else:
        if task._next_send_fn is None:  # Its wait has refused to end, as that for a thread does.
            task._runner.reschedule(task)
        task._next_send_fn, task._next_send = task.coro.throw, error


def _runs_qt_loop(core: Any) -> bool:
    cls: Any = getattr(core, "QCoreApplication", None)
    application = cls.instance() if getattr(cls, "__module__", None) in QT_MODULES else None  # Suites do stub Qt.
    return application is not None and bool(application.thread().loopLevel())


def _running_qt_loop(core: Any) -> object:
    for loop in _instances(core.__name__, "QEventLoop"):
        with contextlib.suppress(RuntimeError):  # Qt has deleted it
            if loop.isRunning() and loop.thread() is core.QCoreApplication.instance().thread():
                return loop
    return None


def _queued_in_qt(core: Any, receiver: object, slot: str) -> Callable[[ErrorIfStuck], bool]:
    def request(_: ErrorIfStuck) -> bool:
        core.QMetaObject.invokeMethod(receiver, slot, core.Qt.ConnectionType.QueuedConnection)
        return False  # the signal's handler runs once Qt has returned, so the test does not go on with that answer

    return request
