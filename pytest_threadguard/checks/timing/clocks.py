"""Put stand-ins in the place of the built-in clocks and sleep, also where a module has imported them by name."""

import importlib.util
import sys
import time
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ...runtime.known_code import TESTING_PACKAGES
from ...runtime.patching import Function, Patcher, StandIn

CLOCKS = tuple(name + unit for name in ("monotonic", "perf_counter", "time") for unit in ("", "_ns"))
FREEZEGUNS_IDS = "_real_time_object_ids"
"""freezegun replaces a module's global only if its id is in this set, which it makes when it is imported."""
_LEFT_ALONE = {*TESTING_PACKAGES, "coverage", "execnet"}


def replace_built_ins(patcher: Patcher, makers: dict[str, Callable[[Function], Function]]) -> None:
    """`makers` go by the function's name in `time`. What is imported later gets the stand-ins by itself."""
    # Its C module takes what it finds in `time` for C functions, also as it is imported, and would crash on ours.
    time_machine = importlib.util.find_spec("_time_machine") and importlib.import_module("_time_machine")
    built_ins = {name: real for name in makers if isinstance(real := getattr(time, name), BuiltinFunctionType)}
    stand_ins = {id(real): StandIn.of(time, name, makers[name](real)) for name, real in built_ins.items()}
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module_name.partition(".")[0] not in _LEFT_ALONE:
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    patcher.replace(module, name, stand_ins[id(value)])
    if (freezegun := sys.modules.get("freezegun.api")) is not None:
        known = getattr(freezegun, FREEZEGUNS_IDS)
        patcher.replace(freezegun, FREEZEGUNS_IDS, known | {id(stand_ins[each]) for each in known & stand_ins.keys()})

    def with_built_ins(original: Function) -> Function:
        def rewrite_built_ins() -> Any:
            restored = Patcher()
            for name, real in built_ins.items():
                if getattr(time, name) is stand_ins[id(real)]:
                    restored.replace(time, name, real)
            try:
                return original()
            finally:
                restored.undo()

        return rewrite_built_ins

    for name in "patch", "unpatch":
        patcher.wrap(time_machine, name, with_built_ins)
