"""All the state of one pytest run, and its wiring."""

import importlib
from typing import TYPE_CHECKING

import pytest

from ..core.engine import Engine
from ..core.findings import KINDS, Severity
from ..core.patching import Patcher
from ..core.policy import Policy
from ..detectors.loops import Loops
from ..reports.text import counted, render
from . import markers
from .ending import Ending
from .exemptions import Exemptions
from .extensions import Extensions
from .fixture import ThreadGuard
from .outcomes import Outcomes
from .phases import Phases
from .results import Receiver, Results, Sender
from .settings import Source, blaming, read_settings

if TYPE_CHECKING:
    from ..detectors.resources import Resources

_CHECK_ADAPTERS = {"no_starvation": "liveness", "no_loop_blocking": "liveness", "explore_schedules": "exploring"}


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._extensions = Extensions(config)
        detectors = self._extensions.new_detectors()
        self.kinds = list(dict.fromkeys([*KINDS, *(detector.kind for detector in detectors)]))
        self.settings = settings = read_settings(config, self.kinds)
        self.policy = settings.policy
        # When no test body runs, nothing has had its chance to clean up.
        self._is_dry = any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan"))
        if self._is_dry:
            self.policy = self.policy._replace(level=Severity.OFF, kind_levels={})
        self.usage_error: str | None = None
        self._resources: Resources | None = None
        self._loaded_checks: set[str] = set()

        self.engine = Engine(self.policy, str(config.rootpath), settings.baseline, settings.write_baseline)
        self.engine.assessor.library_rules += self._extensions.new_rules(self.kinds)
        self.engine.assessor.rules += settings.rules
        for detector in detectors:
            self.engine.add_detector(detector)
        self.loops = next(detector for detector in detectors if isinstance(detector, Loops))
        if settings.referrers:
            from ..core.referrers import Referrers

            self.engine.find_holders = Referrers()
        self.results = Results(config, self.engine)
        self.outcomes = Outcomes(config, self.engine, self.results)
        self.exemptions = Exemptions(self)
        self.engine.on_leak = self.outcomes.register
        self._register()
        self._guard_must_stop()
        if self.policy.strictest is not Severity.OFF:
            self.engine.start()

    def resources(self) -> "Resources":
        """Loaded only for a run that requires stops."""
        from ..detectors.resources import Resources

        if self._resources is None:
            self._resources = Resources()
            self.engine.add_detector(self._resources)
        return self._resources

    def _register(self) -> None:
        register = self.config.pluginmanager.register
        register(self, "threadguard-run")
        register(Phases(self), "threadguard-phases")
        register(Ending(self), "threadguard-ending")
        register(self.exemptions, "threadguard-exemptions")
        if self.results.is_worker:
            register(Sender(self.results), "threadguard-sender")
        elif self.config.getoption("dist", "no") != "no":
            register(Receiver(self.results), "threadguard-receiver")

    def _guard_must_stop(self) -> None:
        patcher = Patcher()
        patcher.replace(pytest.mark, "must_stop", markers.MustStopDecorator(pytest.mark.must_stop))
        self.config.add_cleanup(patcher.undo)

    def pytest_report_header(self) -> str:
        policy = self.settings.policy
        parts = [policy.level.value, *(f"{kind}={level}" for kind, level in policy.kind_levels.items())]
        parts.append(f"grace {policy.grace:g} s")
        if self.settings.baseline_path is not None:
            parts.append(f"{counted(len(self.settings.baseline), 'known finding')}")
        return f"threadguard: {', '.join(parts)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            self._read_what_collection_loaded()
        except pytest.UsageError as error:
            if not self.results.is_worker:
                raise
            # A worker that raises here becomes an internal error of the controller's.
            self.usage_error = str(error)
            session.items.clear()
        if self._is_dry:
            return
        self.engine.notify("sweep")  # what collection started is the session's
        if self.config.getoption("threadguard_replay"):
            self._load_check("exploring")  # to refuse a bad token, even if no test is marked
        # Start before any wide fixture, or what it owns would look like the asking test's.
        for item, marked in markers.marked_among(session.items):
            self.prepare_for(marked)
            self.exemptions.consider(item, marked)
        fixture_names = (getattr(item, "fixturenames", ()) for item in session.items)
        if not self.engine.started and any("threadguard" in names for names in fixture_names):
            self.engine.start()

    def prepare_for(self, marked: markers.Marked) -> None:
        """Start what these markers ask for. The opt-in checks are not imported before this."""
        for _, mark in marked:
            if mark.name in markers.ASKING and not self._is_dry:
                self.engine.start()
                if mark.name == "must_stop":
                    self.resources()
                self._load_check(_CHECK_ADAPTERS.get(mark.name))

    def _load_check(self, module: str | None) -> None:
        if module is not None and module not in self._loaded_checks:
            self._loaded_checks.add(module)
            importlib.import_module(f".{module}", __package__).register(self)

    def _read_what_collection_loaded(self) -> None:
        for detector in self._extensions.new_detectors():
            self.kinds += [detector.kind] if detector.kind not in self.kinds else []
            self.engine.add_detector(detector)
        self.engine.assessor.library_rules += self._extensions.new_rules(self.kinds)
        self.engine.unchecked += self._extensions.crashes
        if self.settings.must_stop:
            self._require_stops()

    def _require_stops(self) -> None:
        """Not sooner, because the user's packages may not be importable before collection."""
        from . import lifecycles

        requirements = []
        for line in self.settings.must_stop:
            with blaming(f"{Source(self.config).where_in_ini('threadguard_must_stop')}, in {line!r}"):
                requirements.append(lifecycles.requirement_from_line(line))
        session = self.engine.ownership.session.lifetime
        self.policy = session.policy = self.policy._replace(must_stop=tuple(requirements))
        self.resources()
        self.engine.notify("begin", session)

    def policy_of(self, marked: markers.Marked) -> tuple[Policy, str | None]:
        """With bad arguments: the run's policy, and what is wrong."""
        try:
            policy = markers.policy_from(marked, self.policy, self.kinds)
        except markers.MarkerError as error:
            return self.policy, str(error)
        return (self.policy if self._is_dry else policy), None

    def after_test(self, item: pytest.Item) -> None:
        found = self.results.take_from_engine()
        errors = [each for each in found if each.severity is Severity.ERROR and each.test == item.nodeid]
        if errors:
            self.outcomes.fail_teardown(item, render(errors))

    def make_fixture(self) -> ThreadGuard:
        self.engine.start()
        return ThreadGuard(self)


RUN = pytest.StashKey[Run]()
