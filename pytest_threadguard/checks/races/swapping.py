"""Put recording containers in the place of plain ones, and back, without ever splitting an alias."""

import collections
import gc
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from types import BuiltinMethodType, ModuleType
from typing import Any

from ...runtime import cpython_sync
from ...runtime.attributes import instance_dict, slots_of
from ...runtime.raw_locks import Mutex
from ...runtime.real import Real
from .accesses import AccessLog, Locations, Path
from .containers import RECORDING_TYPES
from .recording import PLAIN, Recording, refill

ALIASED = "something else refers to it too"
_RECORDING = frozenset(RECORDING_TYPES.values())
_CONTAINERS = (dict, list, set, collections.deque)
_PATIENT_SKIPS = 10
_mutex = Mutex()
_INSTRUMENTED = (cpython_sync.Lock, cpython_sync.RLock, cpython_sync.SimpleQueue)


class Attributes:
    """Reads and sets an object's own attributes, without running any of its code."""

    def __init__(self, obj: Any, slots: Mapping[str, Any] | None = None) -> None:
        self._obj = obj
        self._slots = slots_of(type(obj)) if slots is None else slots
        self._is_class = issubclass(type(obj), type)
        self._dict: Any = vars(obj) if self._is_class else instance_dict(obj)

    def names(self) -> list[str]:
        return [name for name in (*self._dict, *self._slots) if not str(name).startswith("__")]

    def get(self, name: Any) -> object:
        try:
            return self._slots[name].__get__(self._obj) if name in self._slots else self._dict.get(name)
        except AttributeError:
            return None

    def set(self, name: Any, value: object) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._obj, value)
        elif self._is_class:
            type.__setattr__(self._obj, name, value)
        else:
            self._dict[name] = value


def _keys(holder: Any) -> Collection[Any]:
    if type(holder) is Attributes:
        return holder.names()
    if isinstance(holder, dict):
        return list(dict.keys(holder))
    return range(list.__len__(holder)) if isinstance(holder, list) else ()


def _get(holder: Any, key: Any) -> Any:
    if type(holder) is Attributes:
        return holder.get(key)
    if isinstance(holder, dict):
        return dict.get(holder, key)
    return list.__getitem__(holder, key) if key < list.__len__(holder) else None


def _set(holder: Any, key: Any, value: object) -> None:
    if type(holder) is Attributes:
        holder.set(key, value)
    else:
        (dict.__setitem__ if isinstance(holder, dict) else list.__setitem__)(holder, key, value)


def _holders(holder: Any, key: Any) -> int:
    """Count how many references there are to the value under `key`."""
    return sys.getrefcount(_get(holder, key)) - _COUNTING + weakref.getweakrefcount(_get(holder, key))


_COUNTING = 0
_COUNTING = _holders([[]], 0) - 1
"""The act of counting adds this many references."""


def recording_copy(log: AccessLog, source: object, path: Path) -> Any:
    copy = refill(RECORDING_TYPES[type(source)], source)
    copy.watched, copy.adopt = Locations(log, path), _adopt_item
    return copy


def _adopt_item(holder: Any, key: Hashable) -> None:
    adopt(holder.watched, holder, key)


def adopt(watched: Locations, holder: Any, key: Hashable) -> None:
    """Start to record a container that was stored after the watch began.

    By its first use, its maker has usually let go.
    """
    log, path = watched.log, (*watched.path, key)
    with _mutex:
        if not log.is_active or type(_get(holder, key)) not in PLAIN:
            return
        if path not in log.skipped and len(log.skipped) < _PATIENT_SKIPS and _holders(holder, key) > 1:
            Real.sleep(0.002)  # another thread may be on its way here, with a reference in hand
        if _holders(holder, key) == 1:
            replaced = [_get(holder, key)]
            _set(holder, key, recording_copy(log, replaced[0], path))
            if _holders(replaced, 0) == 1:
                # Without the GIL only its maker's thread frees it, and until then it would alias its contents.
                replaced[0].clear()
            log.skipped.pop(path, None)
        else:
            log.skipped.setdefault(path, ALIASED)


def _swap_all(
    root: Any, is_due: Callable[[Any], bool], replace: Callable[[Any, Path], object], holders_a_place: int = 1
) -> dict[Path, str]:
    """Replace each container under `root` that nothing else holds. Returns those that had to stay."""
    places: dict[int, list[tuple[Any, Any, Path]]] = {}
    left: dict[Path, str] = {}
    unexplored: list[tuple[Any, Path]] = [(root, ())]
    while unexplored:
        holder, path = unexplored.pop()
        for key in _keys(holder):
            if not is_due(_get(holder, key)):
                if reason := _why_unwatchable(_get(holder, key)):
                    left[(*path, key)] = reason
                continue
            known = places.setdefault(id(_get(holder, key)), [])
            known.append((holder, key, (*path, key)))
            # One that is held twice is swapped when we reach the last of its places.
            if _holders(holder, key) == len(known) * holders_a_place:
                del places[id(_get(holder, key))]
                copy = replace(_get(holder, key), known[0][2])
                for other_holder, other_key, _ in known:
                    _set(other_holder, other_key, copy)
                unexplored.append((copy, known[0][2]))
    return left | {known[0][2]: ALIASED for known in places.values()}


def _why_unwatchable(value: Any) -> str:
    cls = type(value)
    if issubclass(cls, tuple) and any(type(item) in PLAIN for item in tuple.__iter__(value)):
        return "a container in a tuple cannot be replaced"
    if issubclass(cls, _CONTAINERS) and cls not in PLAIN and cls not in _RECORDING:
        return f"it is a {cls.__name__}, not a plain dict, list or set"
    return ""


def watch_containers(log: AccessLog, root: Attributes | Recording, has_original: bool = False) -> None:
    """With `has_original`, the root is a copy whose original still holds everything once more."""

    def replace(value: object, path: Path) -> object:
        return recording_copy(log, value, path)

    with _mutex:
        log.skipped |= _swap_all(root, lambda value: type(value) in PLAIN, replace, 2 if has_original else 1)


def restore_containers(roots: Collection[Attributes]) -> None:
    """Put plain containers back. One that has gained an alias stays in place, and no longer records."""

    def is_retired(value: Any) -> bool:
        return type(value) in _RECORDING and not value.watched.log.is_active

    def restore() -> bool:
        with _mutex:
            left = [_swap_all(root, is_retired, lambda value, _: value.copy()) for root in roots]
        return all(ALIASED not in each.values() for each in left)

    if not restore():
        gc.collect()  # the alias may be garbage, such as a frame in a traceback
        restore()


class BoundMethods:
    """A method such as `self.acquire = lock.acquire`, bound before the patches came, would go round them.

    For the time of a watch we bind those afresh in `obj`, in some modules, and in the objects that they hold.
    """

    def __init__(self, obj: object, module_names: Iterable[str]) -> None:
        self._swapped: list[tuple[Attributes, str, object, object]] = []
        modules = [module for name in module_names if (module := sys.modules.get(name)) is not None]
        for holder in map(Attributes, (obj, *modules)):
            self._rebind(holder)
            for value in map(holder.get, holder.names()):
                if not issubclass(type(value), ModuleType | type):
                    self._rebind(Attributes(value))

    def _rebind(self, holder: Attributes) -> None:
        for name in holder.names():
            method = holder.get(name)
            if type(method) is BuiltinMethodType and type(method.__self__) in _INSTRUMENTED:
                holder.set(name, fresh := getattr(method.__self__, method.__name__))
                self._swapped.append((holder, name, method, fresh))

    def restore(self) -> None:
        while self._swapped:
            holder, name, method, fresh = self._swapped.pop()
            if holder.get(name) is fresh:
                holder.set(name, method)
