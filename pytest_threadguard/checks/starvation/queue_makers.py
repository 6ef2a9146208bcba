"""Record whose code made each queue. Libraries use these queues as pools, where idle items are meant to wait."""

import fnmatch
import queue
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ...introspection.stacks import Stacks
from ...judging.finding_queue import FindingQueue
from ...recorder.code_info import CodeInfo
from ...runtime import cpython
from ...runtime.identity import IdentityMap
from ...runtime.patching import Function, Patcher

CHECK_NAME = "the no_starvation check"
_GO_BETWEENS = frozenset({"queue", "asyncio.queues", "typing"})


class QueueMakers:
    """This lives for the run, because a wider fixture may make its queue during a test with no marker."""

    def __init__(self, findings: FindingQueue, stacks: Stacks) -> None:
        self.bases: list[type] = []
        self.on_class: Callable[[type], None] | None = None
        self._stacks = stacks
        self._guard = findings.guard(CHECK_NAME)
        self._makers: IdentityMap[CodeInfo] = IdentityMap()
        self._patcher = Patcher()
        self._watch(queue.Queue)
        self._patcher.when_imported("asyncio", lambda asyncio: self._watch(asyncio.Queue))

    def close(self) -> None:
        self._patcher.undo()

    def is_checked(self, instance: object, caller: FrameType | None, include: Sequence[str]) -> bool:
        """For a queue that is older than we are, such as one made at import, the caller stands for the maker."""
        info = self._makers.get(instance) or self._outside(instance, caller)
        return info is not None and (info.user or any(_is_within(info.module, package) for package in include))

    def _watch(self, base: type) -> None:
        if base.__module__ in _GO_BETWEENS:  # gevent puts classes of its own there
            self.bases.append(base)
            self._patcher.wrap(base, "__init__", self._watch_init)

    def _watch_init(self, original: Function) -> Function:
        def make_queue(instance: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            with self._guard:
                if (maker := self._outside(instance, cpython.get_frame(1))) is not None:
                    self._makers.add(instance, maker)
                if (on_class := self.on_class) is not None:
                    on_class(type(instance))
            original(instance, *args, **kwargs)

        return make_queue

    def _outside(self, instance: object, frame: FrameType | None) -> CodeInfo | None:
        """Return the nearest caller that is not the queue's own method or generated code, such as a dataclass's."""
        classes = {(cls.__module__, cls.__name__) for cls in type(instance).__mro__}
        while frame is not None:
            info = self._stacks.of(frame)
            is_generated = info.code.co_filename.startswith("<") and info.code.co_name == "__init__"
            is_own_method = (info.module, info.class_name) in classes
            if not (is_generated or is_own_method or info.is_ours or info.module in _GO_BETWEENS):
                return info
            frame = frame.f_back
        return None


def _is_within(module: str, package: str) -> bool:
    return fnmatch.fnmatchcase(module, package) or fnmatch.fnmatchcase(f"{module}.", f"{package}.*")
