"""Start detectors and opt-in checks, each only when the run has a use for it."""

import functools
from typing import Any

import pytest

from ..judging.monitor import BuiltInDetector, D, DetectorMonitor
from ..judging.parts import Parts
from ..model.detector import Detector
from ..model.kinds import BUILT_IN, REPLACEABLE, Kind
from ..model.severity import Severity
from ..recorder.observing import Observer
from ..runtime import own_modules
from ..settings import markers
from .watching import start_watching


class Loader:
    def __init__(self, config: pytest.Config, policies: markers.Policies, parts: Parts) -> None:
        self.started = False
        self._config = config
        self._policies = policies
        self.parts = parts
        self._recorder, self._queue, self._inventory = parts.ownership.recorder, parts.queue, parts.inventory
        self._waiting: list[Detector] = []
        self._replaced: set[str] = set()
        self._monitors: list[DetectorMonitor] = []
        self._built_ins: dict[type, Any] = {}

    def add(self, detector: Detector) -> None:
        """Add another plugin's detector. It replaces a replaceable kind of the same name, even one that has started."""
        if detector.kind in REPLACEABLE and detector.kind not in self._replaced:
            self._replaced.add(detector.kind)
            self._recorder.retire(detector.kind)
        self._queue.guard(detector.kind, f"the {detector.kind} detector ({type(detector).__name__})")
        if self.started:
            self._start(detector)
        else:
            self._waiting.append(detector)

    def start(self) -> None:
        """Begin to watch. Until then nothing is patched."""
        if self.started:
            return
        self.started = True
        start_watching(self._recorder)
        for kind in BUILT_IN:
            base = self._policies.base
            is_off = kind.name in base.disabled or base.kind_levels.get(kind.name) is Severity.OFF
            if kind.name in self._replaced or (kind.is_optional and is_off):
                continue
            if kind.detector:
                self._load_when_needed(kind)
            if kind.check:
                self.load(kind.check)
        for detector in self._waiting:
            self._start(detector)

    def prepare_for(self, marked: markers.Marked) -> None:
        """Start what these markers ask for."""
        for _, mark in marked:
            if mark.name in markers.ASKING:
                self.start()
            if mark.name in markers.CHECKS:
                self.load(markers.CHECKS[mark.name])
            if mark.name == "threadguard" and mark.kwargs.get("timeout"):
                self.load("hang")

    def load(self, check: str) -> None:
        """Register the plugin.py of a folder of checks/. pytest then calls its pytest_configure."""
        self.start()
        name = f"threadguard-{check}"
        if not self._config.pluginmanager.has_plugin(name):
            self._config.pluginmanager.register(own_modules.load(f"{own_modules.PACKAGE}.checks.{check}.plugin"), name)

    def built_in(self, cls: type[D]) -> D:
        """Return the run's instance of a built-in detector, started if it was not."""
        if cls not in self._built_ins:
            self._built_ins[cls] = cls()
            self._start(self._built_ins[cls])
        detector: D = self._built_ins[cls]
        return detector

    def _load_when_needed(self, kind: Kind) -> None:
        guard = self._queue.guard(kind.name, f"the {kind.name} detector")
        for name in kind.once_imported:
            Observer(self._recorder.patcher, guard).when_imported(name, functools.partial(self._load_detector, kind))
        if kind.once_leaked:
            self._inventory.listen("leaked", functools.partial(self._load_detector, kind), guard)
        elif not kind.once_imported:
            with guard:
                self._load_detector(kind)

    def _load_detector(self, kind: Kind, occasion: object = None) -> None:
        if kind.name in self._replaced:
            return
        module, _, name = kind.detector.partition(":")
        self.built_in(getattr(own_modules.load(f"{own_modules.PACKAGE}.detectors.{module}"), name))

    def _start(self, detector: Detector) -> None:
        observer = Observer(self._recorder.patcher, self._queue.guard(detector.kind, f"the {detector.kind} detector"))
        if isinstance(detector, BuiltInDetector):
            detector.connect(self.parts, observer, self.built_in)
        self._monitors.append(DetectorMonitor(detector, self.parts, observer))
        self._monitors[-1].start()
