"""Threads from `_thread.start_new_thread`, which are in no list of `threading`."""

import weakref
from collections.abc import Sequence
from types import MethodType, ModuleType
from typing import Any

from ..introspection.stacks import Stacks
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..ownership.records import Creation, Description, Record, State
from ..runtime import cpython
from ..runtime.names import call_name
from ..runtime.patching import Function
from ..runtime.real import Real
from .threads import Threads


class _Keywords(dict[str, Any]):
    """The interpreter holds a thread's keyword arguments for exactly as long as it runs, and this can be watched."""


class RawThreadRecord(Record):
    kind = "thread"
    may_have_holder = True
    ident: int | None = None
    keywords: "weakref.ref[_Keywords]"

    def __init__(self, creation: Creation, target: str, stacks: Stacks) -> None:
        super().__init__(creation)
        self.target, self.name = target, target.rpartition(".")[2]
        self._stacks = stacks

    def state(self) -> State:
        return State.GONE if self.keywords() is None else State.RUNNING

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(
            stack=self._stacks.stack_of_thread(self.ident),
            fix="signal it to stop, in the test or in a fixture's teardown; a threading.Thread could also be joined",
        )


class RawThreads(BuiltInDetector):
    kind = "thread"

    def start_monitoring(self, monitor: Monitor) -> None:
        self._running = self.needs(Threads).raw_threads
        self.observer.when_imported("_thread", self._patch)

    def _patch(self, module: ModuleType) -> None:
        for name in "start_new_thread", "start_new":
            self.patcher.wrap(module, name, self._watch_start)

    def _watch_start(self, original: Function) -> Function:
        def start_new_thread(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            record = None
            with self.guard:
                if self.patcher.is_active and _is_raw_start(args):
                    creation = self.ownership.creation(cpython.get_frame(1), held=True)
                    record = RawThreadRecord(creation, call_name(args[0], args[1]), self.stacks)
                    args = (args[0], args[1], _Keywords(*args[2:]))
            ident = original(*args, **kwargs)
            if record is not None:
                self._track(record, ident, args[2])
            return ident

        return start_new_thread

    def _track(self, record: RawThreadRecord, ident: int, keywords: _Keywords) -> None:
        running = self._running

        def ended(_: object) -> None:
            record.forget()
            if running.get(ident) is record.creation:
                del running[ident]

        record.ident, record.keywords = ident, weakref.ref(keywords, ended)
        running[ident] = record.creation
        self.inventory.add(record)


def _is_raw_start(args: Sequence[Any]) -> bool:
    """A wrong call is left to raise its own error, and a copy of `threading` starts a Thread that is seen anyway."""
    if len(args) not in (2, 3) or any(type(keywords) is not dict for keywords in args[2:]):
        return False
    return not (type(args[0]) is MethodType and issubclass(type(args[0].__self__), Real.Thread))
