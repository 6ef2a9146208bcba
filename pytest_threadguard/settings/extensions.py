"""Ask each plugin for its detectors and ignore rules."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import pytest

from ..model.parsing import BadValue
from ..runtime.names import describe_error
from .settings import blaming, parse_rule

if TYPE_CHECKING:
    from ..model.detector import Detector
    from ..model.rules import Rule


def is_extended(config: pytest.Config) -> bool:
    hooks = config.hook.pytest_threadguard_detectors, config.hook.pytest_threadguard_ignore_rules
    return any(hook.get_hookimpls() for hook in hooks)


class Extensions:
    """Each plugin is asked once and by itself, so that one that crashes takes no other with it."""

    def __init__(self, config: pytest.Config) -> None:
        self.crashes: list[str] = []
        self._config = config
        self._asked: set[tuple[str, str]] = set()

    def new_detectors(self) -> list[Detector]:
        detectors = []
        for where, detector in self._answers("pytest_threadguard_detectors"):
            from ..model.detector import Detector  # A run without such plugins does not need it.

            with blaming(where):
                if not isinstance(detector, Detector):
                    raise BadValue(f"{detector!r} is not an instance of pytest_threadguard.Detector.")
                if not isinstance(detector.kind, str) or not detector.kind:
                    raise BadValue(f"{type(detector).__name__} needs a kind, such as kind = 'socket'.")
            detectors.append(detector)
        return detectors

    def new_rules(self, kinds: Collection[str]) -> list[Rule]:
        rules = []
        for where, line in self._answers("pytest_threadguard_ignore_rules"):
            with blaming(f"{where}, in {line!r}"):
                if not isinstance(line, str):
                    raise BadValue("a rule is a string, such as 'kind=thread name=cache-*'.")
                rules.append(parse_rule(line, kinds))
        return rules

    def _answers(self, hook_name: str) -> Iterator[tuple[str, object]]:
        manager = self._config.pluginmanager
        implementations = getattr(manager.hook, hook_name).get_hookimpls()
        for implementation in implementations:
            if (hook_name, implementation.plugin_name) in self._asked:
                continue
            self._asked.add((hook_name, implementation.plugin_name))
            where = f"{hook_name} in {implementation.plugin_name}"
            others = [other.plugin for other in implementations if other is not implementation]
            try:
                answers = manager.subset_hook_caller(hook_name, others)(config=self._config)
            except Exception as error:
                self.crashes.append(f"{where} crashed with {describe_error(error)}")
                continue
            for answer in answers:
                if not isinstance(answer, list | tuple):
                    raise pytest.UsageError(f"{where}: return a list, not {type(answer).__name__}.")
                yield from ((where, each) for each in answer)
