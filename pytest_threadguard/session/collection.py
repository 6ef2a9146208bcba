"""Once the tests are collected: take in what their conftests added, and start what their markers ask for."""

import pytest

from ..model.parsing import is_stall_token
from ..settings import markers
from ..settings.extensions import Extensions
from ..settings.settings import Settings
from .loader import Loader
from .results import Results
from .stale import StaleExemptions


class Collection:
    def __init__(
        self,
        policies: markers.Policies,
        extensions: Extensions,
        loader: Loader,
        results: Results,
        stale: StaleExemptions,
    ) -> None:
        self._policies = policies
        self._extensions = extensions
        self._loader = loader
        self._results = results
        self._stale = stale

    def finish(self, session: pytest.Session, settings: Settings, uses_fixture: bool) -> None:
        try:
            self._read_what_collection_loaded(settings)
        except pytest.UsageError as error:
            if not self._results.is_worker:
                raise
            # A worker that raises here becomes an internal error of the controller's.
            self._results.usage_error = str(error)
            session.items.clear()
        if self._policies.is_dry_run:
            return
        if (token := session.config.getoption("threadguard_replay")) and not is_stall_token(token):
            self._loader.load("schedules")  # to refuse a bad token, even if no test is marked
        # Start before any wide fixture, or what it owns would look like the asking test's.
        for item, marked in markers.marked_among(session.items):
            self._loader.prepare_for(marked)
            self._stale.consider(item, marked)
        if uses_fixture:
            self._loader.start()

    def note_run_outside_phases(self, tests: list[str]) -> None:
        """List them as unchecked, unless they are already."""
        self._results.take_from_queue()
        listed = {each.test for each in self._results.unchecked}
        for test in tests:
            if test not in listed:
                self._loader.parts.queue.cannot_check("its body ran outside pytest's phases", test)

    def _read_what_collection_loaded(self, settings: Settings) -> None:
        for detector in self._extensions.new_detectors():
            self._policies.add_kind(detector.kind)
            self._loader.add(detector)
        self._loader.parts.rater.add_library_rules(self._extensions.new_rules(self._policies.kinds))
        for reason in self._extensions.crashes:
            self._loader.parts.queue.crashed(reason)
        if settings.must_stop:
            self._loader.load("lifecycles")  # not sooner: the user's packages may not be importable before collection
