"""Make sets of threads and futures iterate in the same order in every run, and in every process."""

from typing import Any

from ....runtime.identity import IdentityMap
from ....runtime.patching import Function, Patcher
from ....runtime.real import Real
from .interception import controlled
from .switch_points import checksum


class StableHashes:
    """`patcher` must last for the session: an object that outlives its run has to keep its hash."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._hashes: IdentityMap[int] = IdentityMap()
        self._patch(Real.Thread)
        patcher.when_imported("concurrent.futures", lambda module: self._patch(module.Future))

    def _patch(self, cls: type) -> None:
        self._patcher.wrap(cls, "__init__", self._watch_init)
        self._patcher.wrap(cls, "__hash__", lambda real: lambda obj: self._hashes.get(obj) or real(obj))

    def _watch_init(self, real: Function) -> Function:
        def initialise(obj: object, /, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if (control := controlled()) is not None and self._hashes.get(obj) is None:
                me = control[1]
                me.objects_made += 1
                self._hashes.add(obj, checksum(f"{me.path} {me.objects_made}"))
            real(obj, *args, **kwargs)

        return initialise
