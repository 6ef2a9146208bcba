"""Start the recorder, and arrange for the judge to be built when there is first something to judge."""

from __future__ import annotations

import sys
from threading import RLock
from typing import Any

import pytest

from .model.kinds import BUILT_IN, KINDS, OPTIONAL
from .model.parsing import is_stall_token
from .model.severity import Severity
from .recorder.recorder import Recorder
from .runtime import finders, pytest_private
from .runtime.known_code import TIMEOUT_PLUGIN
from .runtime.real import Real
from .runtime.references import collection_paused
from .session.edges import Edges
from .session.phases import Phases
from .session.watching import start_watching
from .settings.extensions import Extensions, is_extended
from .settings.markers import Policies
from .settings.settings import Settings, read_settings

RECORDER = pytest.StashKey[Recorder]()
_RUNS_TESTS_AGAIN = ("threadguard_explore", "threadguard_timing", "threadguard_replay")


def configure(config: pytest.Config) -> None:
    finders.note_present()
    extensions = Extensions(config)
    detectors = extensions.new_detectors()
    kinds = list(dict.fromkeys([*KINDS, *(detector.kind for detector in detectors)]))
    settings = read_settings(config, kinds)
    is_dry_run = any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan"))
    not_asked_for = [kind.name for kind in BUILT_IN if kind.option and config.getoption(kind.option) is None]
    policies = Policies(settings.policy, kinds, is_dry_run, not_asked_for)
    recorder = config.stash[RECORDER] = Recorder(policies.base, str(config.rootpath))
    beginning = (settings, policies, extensions, Real.monotonic(), pytest_private.command_line_frame())
    building = RLock()

    def build_judge() -> None:
        from . import judge

        recorder.judge = run = judge.build(config, recorder, judge.Beginning(*beginning))
        for detector in detectors:
            policies.add_kind(detector.kind)
            run.loader.add(detector)
        if recorder.is_watching:
            run.loader.start()

    def load_judge() -> Any:
        """Any thread may ask, since a loop may end in any. Only a judge that is ready is handed to another."""
        with building:
            if recorder.judge is None:
                with collection_paused():  # So many allocations would collect, and so end, what is to be judged.
                    build_judge()
        return recorder.judge

    recorder.load_judge = load_judge
    config.pluginmanager.register(Phases(recorder, policies), "threadguard-phases")
    config.pluginmanager.register(Edges(recorder, settings), "threadguard-edges")
    config.add_cleanup(lambda: _stop(recorder))
    if policies.base.strictest is not Severity.OFF:
        start_watching(recorder)
    if _has_work_from_the_start(config, settings):
        run = load_judge()
        run.rater.add_library_rules(extensions.new_rules(kinds))
        if config.getoption("threadguard_explore") is not None:
            run.loader.load("schedules")
        if config.getoption("threadguard_timing") is not None or is_stall_token(config.getoption("threadguard_replay")):
            run.loader.load("timing")


def _has_work_from_the_start(config: pytest.Config, settings: Settings) -> bool:
    """These need more than notes even if nothing leaks: they write a file, follow the tests, or patch more."""
    policy = settings.policy
    writes = settings.json_path or settings.html_path or settings.baseline_path
    checks_more = settings.must_stop or policy.timeout or any(kind not in policy.disabled for kind in OPTIONAL)
    explores = any(config.getoption(name) is not None for name in _RUNS_TESTS_AGAIN)
    is_distributed = hasattr(config, "workerinput") or config.getoption("dist", "no") != "no"
    has_company = is_extended(config) or is_distributed or TIMEOUT_PLUGIN in sys.modules
    return bool(writes or checks_more or explores or has_company or settings.rules or settings.force_exit)


def _stop(recorder: Recorder) -> None:
    if recorder.judge is None:
        recorder.stop()
        recorder.exit_patcher.undo()
    else:
        recorder.judge.leaked_exit.stop()
        recorder.judge.session_end.stop()
