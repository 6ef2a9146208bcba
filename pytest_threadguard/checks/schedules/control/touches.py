"""Record which objects and files the steps of a run really touch. None of the user's code runs for it."""

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from logging import Logger
from threading import local
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from ....runtime import cpython_sync
from ....runtime.attributes import instance_dict
from ....runtime.identity import IdentityMap
from ....runtime.real import Real
from .accesses import Access, Key, Mode, Path

WHOLE: Any = ...
"""As a member, this is all that an object holds. As a value, it is one that we could not find."""
_ANY = object()
_ITEMS = object()
"""This member is what subscripts reach in an object of another class, as against its attributes."""
_CONTAINERS = (dict, list, set, deque, bytearray)
_PLAIN_KEYS = (str, int, bytes, float, bool, type(None))
_NO_DATA = (*_PLAIN_KEYS, tuple, frozenset, type, ModuleType, FunctionType, local, Logger)
_READING = frozenset({"get", "keys", "values", "items", "copy", "count", "index", "union", "difference", "decode"})
_KEYED = frozenset({"get", "pop", "setdefault"})
_CHANGING = frozenset(name for cls in (*_CONTAINERS, OrderedDict) for name in vars(cls)) - _READING


class Touch(NamedTuple):
    visit: int
    time: int
    """This counts the visits so far. A thread that was held touches its data long after its own visit."""
    actor: int
    who: str
    """This names the task, if there is one, and else the thread."""
    is_locked: bool
    holder: object
    """This stands for the object, or is a file's path."""
    member: object
    writes: bool
    name: str
    """The code calls the data so. It is empty where we only suppose a touch, which no finding may state as a fact."""

    def overlaps(self, other: "Touch") -> bool:
        return self.holder == other.holder and (self.member == other.member or WHOLE in (self.member, other.member))


class Touched:
    """Finds the conflicts of a touch with those that were added."""

    def __init__(self, touches: Iterable[Touch] = ()) -> None:
        self._by_data: defaultdict[tuple[object, object], set[tuple[int, bool, bool]]] = defaultdict(set)
        for touch in touches:
            self.add(touch)

    def add(self, touch: Touch) -> None:
        for member in (touch.member, _ANY):
            self._by_data[touch.holder, member].add((touch.actor, touch.writes, touch.is_locked))

    def conflicts(self, touch: Touch, unless_locked: bool = False) -> bool:
        excused = unless_locked and touch.is_locked
        return any(
            actor != touch.actor and (writes or touch.writes) and not (excused and is_locked)
            for member in ((_ANY,) if touch.member is WHOLE else (touch.member, WHOLE))
            for actor, writes, is_locked in self._by_data.get((touch.holder, member), ())
        )


def on_shared_objects(touches: Sequence[Touch]) -> list[Touch]:
    """Keep the touches of objects that are changed, and that more than one thread, job or task touches."""
    written = {touch.holder for touch in touches if touch.writes}
    touches = [touch for touch in touches if touch.holder in written]
    last = {touch.holder: (touch.actor, touch.who) for touch in touches}
    shared = {touch.holder for touch in touches if last[touch.holder] != (touch.actor, touch.who)}
    return [touch for touch in touches if touch.holder in shared]


class TouchRecorder:
    """Only the thread that has the turn may use this."""

    def __init__(self, is_explored: Callable[[FunctionType], bool], keeps_containers: bool) -> None:
        self._kept: list[object] | None = [] if keeps_containers else None
        self.touches: list[Touch] = []
        self.step: tuple[int, int, int, str, bool] = (0, 0, 0, "", False)
        """These are the first fields of the next touches."""
        self._is_explored = is_explored
        self._tokens: IdentityMap[object] = IdentityMap()
        self._only_actors: dict[object, int | None] = {}
        """For each object that just one thread or job has touched so far, this is that one."""
        self._under_construction = 0
        """This is the id of the object whose `__init__` has the current line."""

    def note_file(self, path: str, writes: bool, name: str) -> None:
        self.touches.append(Touch(*self.step, path, WHOLE, writes, name))

    def note_line(self, frame: FrameType, accesses: Sequence[Access]) -> bool:
        """Return whether the line calls the real `time.sleep`, through a reference that is older than the run."""
        # Up to 3.11 a comprehension has a frame of its own, which lacks the variable that it iterates over.
        outer = frame.f_back if ".0" in frame.f_code.co_varnames else None
        variables = (cpython_sync.traced_locals(outer) if outer else {}) | cpython_sync.traced_locals(frame)
        code = frame.f_code
        is_constructor = code.co_name == "__init__" and code.co_argcount > 0
        self._under_construction = id(variables.get(code.co_varnames[0])) if is_constructor else 0
        called = []
        for path, mode, _, argument in accesses:
            if mode is not Mode.CALL:
                value, name = self._follow(frame, variables, path, mode is Mode.WRITE)
                # Whoever replaces a container drops what others put in it meanwhile.
                if issubclass(type(value), _CONTAINERS):
                    self._note(value, WHOLE, mode is Mode.WRITE, name)
            elif path.steps:
                value, name = self._follow(frame, variables, Path(path.variable, path.steps[:-1]))
                called.append(self._note_call(value, str(path.steps[-1]), self._key(frame, variables, argument), name))
            else:
                called.append(variables.get(path.variable))
        return any(each is Real.sleep for each in called)

    def _note(self, holder: object, member: object, writes: bool, name: str) -> None:
        # An id is used again once its object is gone, so it serves only for what has no weak references.
        token: object = self._tokens.get(holder)
        if token is None:
            token = self._tokens.add(holder, object()).value if type(holder).__weakrefoffset__ else id(holder)
        if self._kept is not None and type(token) is int:
            self._kept.append(holder)
        actor = self.step[2]
        if self._only_actors.setdefault(token, actor) != actor:
            self._only_actors[token] = None
        elif id(holder) == self._under_construction:
            return  # nearly every object is handed on only once it is built, and a run shows if one is not
        self.touches.append(Touch(*self.step, token, member, writes, name))

    def _follow(self, frame: FrameType, variables: dict[str, Any], path: Path, writes: bool = False) -> tuple[Any, str]:
        """Note each step of a path as read, or the last one as written. Return the value at its end, and its name."""
        code, name, left = frame.f_code, path.variable, len(path.steps)
        if name in code.co_freevars or name in code.co_cellvars:
            # A frame does not show its cells, so two closures of one function look the same.
            self.touches.append(Touch(*self.step, code.co_filename, name, writes and not left, ""))
        if name in variables or name in code.co_varnames:
            value = variables.get(name, WHOLE)
        else:
            value = dict.get(frame.f_globals, name, WHOLE)
            self._note(frame.f_globals, name, writes and not left, name)
        for step in path.steps:
            left -= 1
            if value is WHOLE:
                break
            if isinstance(step, str):
                name = step
                value = self._attribute(value, _mangled(step, code.co_qualname), writes and not left, name)
            else:
                value = self._item(value, self._key(frame, variables, step), writes and not left, name)
        return value, name

    def _key(self, frame: FrameType, variables: dict[str, Any], key: Key) -> object:
        value = self._follow(frame, variables, key.value)[0] if isinstance(key.value, Path) else key.value
        return value if type(value) in _PLAIN_KEYS else WHOLE  # to hash any other key might run the user's code

    def _attribute(self, holder: Any, attribute: str, writes: bool, name: str) -> object:
        cls = type(holder)
        if issubclass(cls, local):
            return WHOLE
        if issubclass(cls, ModuleType):
            return self._item(instance_dict(holder), attribute, writes, name)
        is_class = issubclass(cls, type)
        base, value = _class_attribute(holder if is_class else cls, attribute)
        self._note(holder, (attribute,), writes, name)
        if type(value) is MemberDescriptorType and not is_class:
            try:
                return value.__get__(holder)
            except AttributeError:  # not assigned yet
                return WHOLE
        if not is_class and (own := dict.get(instance_dict(holder), attribute, WHOLE)) is not WHOLE:
            return own
        if base is not None and base is not holder and not writes:
            self._note(base, (attribute,), False, name)
        return WHOLE if _class_attribute(type(value), "__get__")[0] else value

    def _item(self, holder: Any, key: Any, writes: bool, name: str) -> object:
        cls = type(holder)
        if not issubclass(cls, _NO_DATA):
            items = WHOLE if issubclass(cls, _CONTAINERS) else _ITEMS
            self._note(holder, key if issubclass(cls, dict | list) else items, writes, name)
        if issubclass(cls, dict):
            return dict.get(holder, key, WHOLE)
        is_index = cls in (list, tuple) and type(key) is int and -len(holder) <= key < len(holder)
        return holder[key] if is_index else WHOLE

    def _note_call(self, holder: object, method: str, key: object, name: str) -> object:
        """Return what is called, where that is known."""
        cls = type(holder)
        if holder is WHOLE or issubclass(cls, _NO_DATA):
            return WHOLE
        function = _class_attribute(cls, method)[1]
        if issubclass(cls, _CONTAINERS):
            is_keyed = method in _KEYED and issubclass(cls, dict)
            self._note(holder, key if is_keyed else WHOLE, method in _CHANGING, name)
        elif function is WHOLE or _class_attribute(type(function), "__set__")[0]:  # a slot or property is no method
            return self._attribute(holder, method, False, method)
        elif type(function) not in (staticmethod, classmethod) and not (
            type(function) is FunctionType and self._is_explored(function)
        ):
            self._note(holder, WHOLE, True, "")  # we do not see inside a socket, say, so any method may change it
        return function


def _class_attribute(cls: type, name: str) -> tuple[type | None, Any]:
    for base in cls.__mro__:
        if name in (members := vars(base)):
            return base, members[name]
    return None, WHOLE


def _mangled(attribute: str, function: str) -> str:
    if not attribute.startswith("__") or attribute.endswith("__"):
        return attribute
    scopes = function.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner)]
    return f"_{classes[-1].lstrip('_')}{attribute}" if classes else attribute
