"""Whose code made each queue. Libraries use these queues as pools, where idle items are meant to wait."""

import fnmatch
import queue
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ..core import cpython
from ..core.engine import Engine
from ..core.identity import IdentityMap
from ..core.patching import Function, Patcher
from ..core.stacks import Site

SHIELD = "the no_starvation check"
_GO_BETWEENS = frozenset({"queue", "asyncio.queues", "typing"})


class QueueMakers:
    """Lives for the run, because a wider fixture may make its queue during a test with no marker."""

    def __init__(self, engine: Engine) -> None:
        self.bases: list[type] = []
        self.on_class: Callable[[type], None] | None = None
        self._sites = engine.sites
        self._shield = engine.shield(SHIELD)
        self._makers: IdentityMap[Site] = IdentityMap()
        self._patcher = Patcher()
        self._watch(queue.Queue)
        self._patcher.when_imported("asyncio", lambda asyncio: self._watch(asyncio.Queue))

    def close(self) -> None:
        self._patcher.undo()

    def is_checked(self, instance: object, caller: FrameType | None, include: Sequence[str]) -> bool:
        """For a queue that is older than we are, such as one made at import, the caller stands for the maker."""
        site = self._makers.get(instance) or self._outside(instance, caller)
        return site is not None and (site.user or any(_is_within(site.module, package) for package in include))

    def _watch(self, base: type) -> None:
        if base.__module__ in _GO_BETWEENS:  # gevent puts classes of its own there
            self.bases.append(base)
            self._patcher.wrap(base, "__init__", self._watch_init)

    def _watch_init(self, original: Function) -> Function:
        def make_queue(instance: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            with self._shield:
                if (maker := self._outside(instance, cpython.get_frame(1))) is not None:
                    self._makers.add(instance, maker)
                if (on_class := self.on_class) is not None:
                    on_class(type(instance))
            original(instance, *args, **kwargs)

        return make_queue

    def _outside(self, instance: object, frame: FrameType | None) -> Site | None:
        """The nearest caller that is not the queue's own method or generated code, such as a dataclass's."""
        classes = {(cls.__module__, cls.__name__) for cls in type(instance).__mro__}
        while frame is not None:
            site = self._sites.of(frame)
            is_generated = site.code.co_filename.startswith("<") and site.code.co_name == "__init__"
            is_ours = site.module.startswith("pytest_threadguard.")
            if not (
                is_generated or is_ours or site.module in _GO_BETWEENS or (site.module, site.class_name) in classes
            ):
                return site
            frame = frame.f_back
        return None


def _is_within(module: str, package: str) -> bool:
    return fnmatch.fnmatchcase(module, package) or fnmatch.fnmatchcase(f"{module}.", f"{package.removesuffix('.*')}.*")
