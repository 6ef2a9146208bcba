"""Build the objects of one run, and register their hooks."""

from typing import TYPE_CHECKING

import pytest

from .introspection.stacks import Stacks
from .judging.finding_queue import FindHolders, FindingQueue
from .judging.holders import Holders
from .judging.inventory import Inventory
from .judging.leak_checker import LeakChecker
from .judging.rating import Rater
from .model.kinds import KINDS
from .model.severity import Severity
from .ownership.ownership import Ownership
from .run import RUN, Run
from .runtime import finders, pytest_private
from .runtime.patching import Patcher
from .session.collection import Collection
from .session.hints import Hints
from .session.loader import Loader
from .session.outcomes import Outcomes
from .session.phases import Phases
from .session.reporting import Reporting
from .session.results import Receiver, Results, Sender
from .session.stale import StaleExemptions
from .settings import markers
from .settings.extensions import Extensions
from .settings.settings import Settings, read_settings
from .shutdown.leaked_exit import LeakedExit
from .shutdown.session_end import SessionEnd

if TYPE_CHECKING:
    from .baseline.known_leaks import KnownLeaks


def configure(config: pytest.Config) -> None:
    finders.note_present()
    extensions = Extensions(config)
    detectors = extensions.new_detectors()
    kinds = list(dict.fromkeys([*KINDS, *(detector.kind for detector in detectors)]))
    settings = read_settings(config, kinds)
    is_dry_run = any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan"))
    policies = markers.Policies(settings.policy, kinds, is_dry_run)

    is_embedded = not hasattr(config, "workerinput") and not pytest_private.is_command_line_run()
    stacks = Stacks(str(config.rootpath))
    patcher = Patcher()
    rater = Rater(stacks, settings.rules, _known_leaks(settings), is_embedded)
    ownership = Ownership(policies.base, stacks)
    queue = FindingQueue(ownership, rater, stacks, _holder_search(settings, stacks))
    inventory = Inventory(queue)
    holders = Holders(ownership, queue, inventory, stacks, lambda owner: pytest_private.fixture_functions(owner.body))
    checker = LeakChecker(ownership, queue, inventory, rater, stacks, holders)
    loader = Loader(config, policies, ownership, queue, inventory, rater, stacks, patcher)
    rater.add_library_rules(extensions.new_rules(kinds))
    for detector in detectors:
        policies.add_kind(detector.kind)
        loader.add(detector)

    results = Results(config, queue)
    hints = Hints(inventory, checker, stacks)
    outcomes = Outcomes(config, queue, inventory, hints, results)
    stale = StaleExemptions(config, settings, policies, rater)
    reporting = Reporting(config, settings, results)
    session_end = SessionEnd(config, settings, policies, loader, inventory, checker, rater, results, stale, reporting)
    run = config.stash[RUN] = Run(
        settings,
        policies,
        patcher,
        stacks,
        ownership,
        rater,
        queue,
        inventory,
        checker,
        loader,
        results,
        outcomes,
        session_end,
    )
    phases = Phases(ownership, queue, inventory, checker, stacks, policies, loader, outcomes)
    plugins: dict[str, object] = {
        "collection": Collection(settings, policies, extensions, loader, queue, inventory, rater, results, stale),
        "phases": phases,
        "reporting": reporting,
        "session-end": session_end,
        "stale": stale,
        "loader": loader,
    }
    if settings.json_path or settings.html_path:
        from .session.timeline import TimelineRecorder

        plugins["timeline"] = results.timeline = TimelineRecorder(config, inventory, policies.base, kinds)
        queue.on_resource = results.timeline.follow
    if results.is_worker:
        plugins["sender"] = Sender(results)
    elif config.getoption("dist", "no") != "no":
        plugins["receiver"] = Receiver(results)
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"threadguard-{name}")

    inventory.listen("forking", lambda: _follow_forks(config, run, stale), queue.guard("the support for forked tests"))
    loader.on_start = lambda: config.pluginmanager.register(LeakedExit(config, run), "threadguard-leaked-exit")
    if policies.base.strictest is not Severity.OFF:
        loader.start()
    if config.getoption("threadguard_explore") is not None:
        loader.load("schedules")


def _known_leaks(settings: Settings) -> "KnownLeaks | None":
    if settings.baseline_path is None:
        return None
    from .baseline.known_leaks import KnownLeaks

    return KnownLeaks(settings.baseline, settings.write_baseline, settings.fail_stale)


def _holder_search(settings: Settings, stacks: Stacks) -> FindHolders | None:
    if not settings.referrers:
        return None
    from .ownership.referrers import Referrers

    return Referrers(stacks.is_users)


def _follow_forks(config: pytest.Config, run: Run, stale: StaleExemptions) -> None:
    from .session.forked_tests import ForkedTests

    if not config.pluginmanager.has_plugin("threadguard-forked-tests"):
        config.pluginmanager.register(
            ForkedTests(run.ownership, run.inventory, run.checker, run.results, stale), "threadguard-forked-tests"
        )
