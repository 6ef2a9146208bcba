"""Build the objects of one run, and register their hooks."""

from typing import TYPE_CHECKING

import pytest

from .adapters import markers, pytest_private, stash
from .adapters.collection import Collection
from .adapters.extensions import Extensions
from .adapters.hints import Hints
from .adapters.leaked_exit import LeakedExit
from .adapters.loader import Loader
from .adapters.outcomes import Outcomes
from .adapters.phases import Phases
from .adapters.reporting import Reporting
from .adapters.results import Receiver, Results, Sender
from .adapters.session_end import SessionEnd
from .adapters.settings import Settings, read_settings
from .adapters.stale import StaleExemptions
from .core.finding_queue import FindHolders, FindingQueue
from .core.holders import Holders
from .core.inventory import Inventory
from .core.leak_checker import LeakChecker
from .core.ownership import Ownership
from .core.rating import Rater
from .model.kinds import KINDS
from .model.severity import Severity
from .runtime import finders
from .runtime.patching import Patcher
from .runtime.stacks import Stacks

if TYPE_CHECKING:
    from .core.known_leaks import KnownLeaks


def configure(config: pytest.Config) -> None:
    finders.note_present()
    extensions = Extensions(config)
    detectors = extensions.new_detectors()
    kinds = list(dict.fromkeys([*KINDS, *(detector.kind for detector in detectors)]))
    keep = config.stash
    keep[stash.SETTINGS] = settings = read_settings(config, kinds)
    is_dry_run = any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan"))
    keep[stash.POLICIES] = policies = markers.Policies(settings.policy, kinds, is_dry_run)

    is_embedded = not hasattr(config, "workerinput") and not pytest_private.is_command_line_run()
    keep[stash.STACKS] = stacks = Stacks(str(config.rootpath))
    keep[stash.PATCHER] = patcher = Patcher()
    keep[stash.RATER] = rater = Rater(stacks, settings.rules, _known_leaks(settings), is_embedded)
    keep[stash.OWNERSHIP] = ownership = Ownership(policies.base, stacks)
    keep[stash.QUEUE] = queue = FindingQueue(ownership, rater, stacks, _holder_search(settings, stacks))
    keep[stash.INVENTORY] = inventory = Inventory(queue)
    holders = Holders(ownership, queue, inventory, stacks, lambda owner: pytest_private.fixture_functions(owner.body))
    keep[stash.CHECKER] = checker = LeakChecker(ownership, queue, inventory, rater, stacks, holders)
    keep[stash.LOADER] = loader = Loader(config, policies, ownership, queue, inventory, rater, stacks, patcher)
    rater.add_library_rules(extensions.new_rules(kinds))
    for detector in detectors:
        policies.add_kind(detector.kind)
        loader.add(detector)

    keep[stash.RESULTS] = results = Results(config, queue)
    hints = Hints(inventory, checker, stacks)
    keep[stash.OUTCOMES] = outcomes = Outcomes(config, queue, inventory, hints, results)
    stale = StaleExemptions(config, settings, policies, rater)
    reporting = Reporting(config, settings, results)
    keep[stash.SESSION_END] = session_end = SessionEnd(
        config, settings, policies, loader, inventory, checker, rater, results, stale, reporting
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
        from .adapters.timeline import TimelineRecorder

        plugins["timeline"] = results.timeline = TimelineRecorder(config, inventory, policies.base, kinds)
        queue.on_resource = results.timeline.follow
    if results.is_worker:
        plugins["sender"] = Sender(results)
    elif config.getoption("dist", "no") != "no":
        plugins["receiver"] = Receiver(results)
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"threadguard-{name}")

    inventory.listen("forking", lambda: _follow_forks(config, stale), queue.guard("the support for forked tests"))
    loader.on_start = lambda: config.pluginmanager.register(LeakedExit(config), "threadguard-leaked-exit")
    if policies.base.strictest is not Severity.OFF:
        loader.start()
    if config.getoption("threadguard_explore") is not None:
        loader.load("schedules")


def _known_leaks(settings: Settings) -> "KnownLeaks | None":
    if settings.baseline_path is None:
        return None
    from .core.known_leaks import KnownLeaks

    return KnownLeaks(settings.baseline, settings.write_baseline, settings.fail_stale)


def _holder_search(settings: Settings, stacks: Stacks) -> FindHolders | None:
    if not settings.referrers:
        return None
    from .core.referrers import Referrers

    return Referrers(stacks.is_users)


def _follow_forks(config: pytest.Config, stale: StaleExemptions) -> None:
    from .adapters.forked_tests import ForkedTests

    if not config.pluginmanager.has_plugin("threadguard-forked-tests"):
        config.pluginmanager.register(ForkedTests(config, stale), "threadguard-forked-tests")
