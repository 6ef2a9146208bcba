"""gevent's greenlets that are left alive or scheduled, and their errors that nobody reads.

We never run the hub, which would run the user's code after its mocks are undone. So a greenlet gets no grace, and one
that the hub is about to kill or wake is looked at again once a later test has let the hub run.
"""

import ast
import functools
import gc
import sys
import traceback
import weakref
from types import CodeType, MethodType, ModuleType
from typing import Any

from ..introspection.source import source_of
from ..model.detector import Creation, Detector, ErrorState, Monitor, Resource, ResourceState
from ..runtime import cpython
from ..runtime.identity import IdentityMap
from ..runtime.names import dotted_name
from ..runtime.real import Real

_FIX_FOR_AN_ERROR = "call get() on it, or joinall() with raise_error=True, which raises the error in the test"
_GEVENTS_OWN_STARTERS = ("gevent.thread", "gevent.resolver")
"""Beginnings of module names. A patched thread is judged as a thread, and the hub's helpers live as long as the hub."""
_LINKS_THAT_ONLY_WAIT = (".switch", "._discard")
_LINKS_THAT_CLEAN_UP = ("gevent.threading.", "gevent.local.", "gevent._gevent_clocal.")
"""A greenlet gets one as soon as it uses a `threading.local` or asks for its thread, as logging does."""
_STEPS_TO_A_WAITER = 5
"""From a callback to its method, the event or queue, its list of links, the `switch` method and the greenlet."""


class _Spawned:
    def __init__(self, creation: Creation, target: str, parent: int) -> None:
        self.creation, self.target, self.parent = creation, target, parent
        self.thread = Real.get_ident()
        self.woken_by: set[int] | None = None
        """These are the ids of the hub's callbacks that were about to wake it when it was first judged."""
        self.is_read = False


class Greenlets(Detector):
    kind = "task"
    fix = "kill() or join() it, in the test or in a fixture's teardown"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._main_thread = Real.get_ident()
        self._gevent: Any = None
        self._spawned: IdentityMap[_Spawned] = IdentityMap()
        self._failed: weakref.WeakKeyDictionary[_Spawned, object] = weakref.WeakKeyDictionary()
        """This has each one's traceback as gevent has stored it, which it loads to raise the error again."""
        self._asking: dict[int, _Spawned] = {}
        """By thread, this has the one whose traceback we are making gevent load, to learn which it is."""
        monitor.when_imported("gevent", self._watch)

    def _watch(self, gevent: ModuleType) -> None:
        if self._gevent is None and isinstance(getattr(gevent, "Greenlet", None), type):  # It may be a suite's stub.
            self._gevent, self._current = gevent, gevent.getcurrent
            gevent.Greenlet.add_spawn_callback(self._on_spawn)
            self._monitor.observe("gevent.hub:Hub.handle_error", self._on_error)
            self._monitor.observe("gevent._tblib:Traceback.as_traceback", self._on_read)
            self._monitor.follow(self._running)

    def stop_monitoring(self) -> None:
        if self._gevent is not None:
            self._gevent.Greenlet.remove_spawn_callback(self._on_spawn)

    def _on_spawn(self, greenlet: Any) -> None:
        starter = cpython.get_frame(0).f_back
        if starter is None or not str(starter.f_globals.get("__name__")).startswith(_GEVENTS_OWN_STARTERS):
            creation = self._monitor.track(greenlet)
            function = vars(greenlet).get("_run", getattr(type(greenlet), "_run", None))
            self._spawned.add(greenlet, _Spawned(creation, dotted_name(function), id(self._current())))

    def _running(self) -> Creation | None:
        current = self._current()
        if (spawned := self._spawned.get(current)) is not None:
            return spawned.creation
        # Nothing tells for whom the hub itself starts something, such as the handler of a server's new connection.
        return self._monitor.session if issubclass(type(current), self._gevent.hub.Hub) else None

    def describe(self, greenlet: Any) -> Resource | None:
        spawned = self._spawned.get(greenlet)
        if spawned is None or self._gevent.Greenlet.dead.__get__(greenlet):
            return None
        frames = [] if greenlet.gr_frame is None else list(traceback.walk_stack(greenlet.gr_frame))
        outside = (each for each in frames if not str(each[0].f_globals.get("__name__")).startswith("gevent."))
        places = [f"waits in {frame.f_code.co_qualname}, at line {line}" for frame, line in outside]
        return Resource(
            key=id(greenlet),
            name=spawned.target.removesuffix("._run").rpartition(".")[2],
            target=spawned.target,
            details=places[:1] if frames else ["has not begun"],
            state=self._state(greenlet, spawned),
            part_of=spawned.parent,
        )

    def _state(self, greenlet: Any, spawned: _Spawned) -> ResourceState:
        if spawned.thread != self._main_thread:
            return "running"
        pending = {id(each) for each in greenlet.parent.loop._callbacks if _wakes(each, greenlet)}
        spawned.woken_by = pending if spawned.woken_by is None else spawned.woken_by & pending
        return "closing" if spawned.woken_by else "idle"

    def _on_error(self, hub: object, /, context: Any = None, *args: object, **kwargs: object) -> None:
        spawned = self._spawned.get(context)
        if spawned is None or (error := context.exception) is None:
            return
        if self._was_thrown_in(error) or _has_listener(context) or self._is_asked_for(spawned):
            return
        self._asking[Real.get_ident()] = spawned
        self._gevent.Greenlet.exc_info.__get__(context)
        self._asking.pop(Real.get_ident())
        state = functools.partial(self._state_of_error, spawned)
        self._monitor.failed(
            spawned.creation, error, noun="greenlet", target=spawned.target, fix=_FIX_FOR_AN_ERROR, state=state
        )

    def _is_asked_for(self, spawned: _Spawned) -> bool:
        """gevent's class cannot be patched, so only the names in its starters' code show that they look at it."""
        calls = self._monitor.calls(spawned.creation)
        is_mapped = any(call.module == "gevent.pool" and "map" in call.code.co_name for call in calls)
        return is_mapped or any(_asks_for_an_error(call.code) for call in calls if call.is_users)

    def _was_thrown_in(self, error: BaseException) -> bool:
        """Whoever calls `kill(error)` knows of that error."""
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        return not functions or (functions[-1].endswith("switch") and not isinstance(error, self._gevent.Timeout))

    def _on_read(self, trace: object) -> None:
        frame: Any = cpython.get_frame(1)
        while frame is not None and frame.f_code.co_name != "load_traceback":
            frame = frame.f_back
        if frame is None:
            return
        loaded = cpython.first_argument(frame)
        if (asking := self._asking.get(Real.get_ident())) is not None:
            self._failed[asking] = loaded
            return
        for spawned, stored in list(self._failed.items()):
            if stored is loaded:
                spawned.is_read = True

    def _state_of_error(self, spawned: _Spawned) -> ErrorState:
        if spawned.is_read:
            return "read"
        # Of several that fail, a wait with raise_error can raise only the first.
        starters = (call.code for call in self._monitor.calls(spawned.creation) if call.is_users)
        keywords = (each for code in starters for each in code.co_consts if type(each) is tuple)
        return "in doubt" if any("raise_error" in each for each in keywords) else "unread"


class _Links(list[object]):
    """gevent hides a greenlet's links, but `unlink` compares each with what it is given. This equals none."""

    def __eq__(self, link: object) -> bool:
        self.append(link)
        return False


def _has_listener(greenlet: Any) -> bool:
    """What is linked to it gets the error, unless it only waits for the end."""
    greenlet.unlink(links := _Links())
    names = map(dotted_name, links)
    return not all(name.endswith(_LINKS_THAT_ONLY_WAIT) or name.startswith(_LINKS_THAT_CLEAN_UP) for name in names)


def _asks_for_an_error(code: CodeType) -> bool:
    """A greenlet's `exception` and `exc_info` are never called, unlike a logger's and that of `sys`."""
    names = {"exception", "exc_info"}.intersection(code.co_names)
    if names and (function := source_of(code).function_of(code)) is not None:
        called = {node.func for node in ast.walk(function) if isinstance(node, ast.Call)}
        names &= {node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute) and node not in called}
    return bool(names) or "successful" in code.co_names


def _wakes(callback: Any, greenlet: object) -> bool:
    """Tell whether a pending callback of the hub kills it, or passes on what it waits for. To go on is neither."""
    function = callback.callback
    if function is None or dotted_name(function).endswith(".switch"):
        return False
    base = sys.modules["greenlet"].greenlet
    level = [function.__self__ if type(function) is MethodType else None, callback.args]
    for _ in range(_STEPS_TO_A_WAITER):
        if any(each is greenlet for each in level):
            return True
        level = gc.get_referents(*(each for each in level if _is_on_the_way(each, base)))
    return False


def _is_on_the_way(obj: object, greenlet_class: type) -> bool:
    """Other greenlets, the hub and the user's own objects lead everywhere."""
    kind = type(obj)
    is_plain = kind.__name__ in ("list", "tuple", "set", "deque", "method", "builtin_function_or_method")
    return is_plain or (str(kind.__module__).startswith("gevent.") and not issubclass(kind, greenlet_class))
