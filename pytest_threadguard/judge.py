"""Build the judge: all that reads notes, waits, rates and reports. A run that leaves nothing never imports it."""

from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import pytest

from .introspection.stacks import Stacks
from .judging.finding_queue import FindHolders, FindingQueue
from .judging.holders import Holders
from .judging.inventory import Inventory
from .judging.leak_checker import LeakChecker
from .judging.parts import Parts
from .judging.rating import Rater
from .model.rules import Rule
from .ownership.ownership import Ownership
from .recorder.recorder import Recorder
from .run import RUN, Run
from .runtime import known_code, pytest_private
from .session.collection import Collection
from .session.hints import Hints
from .session.loader import Loader
from .session.outcomes import Outcomes
from .session.reporting import Reporting, Reruns
from .session.results import Receiver, Results, Sender
from .session.stale import StaleExemptions
from .settings.extensions import Extensions
from .settings.markers import Policies
from .settings.settings import Settings
from .shutdown.leaked_exit import LeakedExit
from .shutdown.session_end import Closing, SessionEnd

if TYPE_CHECKING:
    from .baseline.known_leaks import KnownLeaks


class Beginning(NamedTuple):
    """This is what was known when the run was configured."""

    settings: Settings
    policies: Policies
    extensions: Extensions
    time: float
    command_line: FrameType | None


def build(config: pytest.Config, recorder: Recorder, beginning: Beginning) -> Run:
    settings, policies, extensions, began, command_line = beginning
    is_embedded = not hasattr(config, "workerinput") and command_line is None
    stacks, ownership = Stacks(recorder.code), Ownership(recorder)
    rater = Rater(stacks, settings.rules, _known_leaks(settings), is_embedded)
    rater.add_library_rules(Rule.parse(line, policies.kinds) for line in known_code.BY_DESIGN)
    queue = FindingQueue(ownership, rater, stacks, _holder_search(settings, stacks))
    inventory = Inventory(ownership, queue)
    parts = Parts(ownership, queue, inventory, rater, stacks)
    holders = Holders(
        parts,
        fixtures_of=lambda owner: pytest_private.fixture_functions(owner.body),
        kept_on_config=lambda: pytest_private.kept_on(config),
    )
    checker = LeakChecker(parts, holders)
    loader, results = Loader(config, policies, parts), Results(config, queue)
    stale, reporting = StaleExemptions(config, settings, policies, rater), Reporting(config, settings, results)
    session_end = SessionEnd(
        config, Closing(settings, policies, loader, checker, results, stale, reporting), began, command_line
    )
    run = config.stash[RUN] = Run(
        settings=settings,
        policies=policies,
        patcher=recorder.patcher,
        stacks=stacks,
        ownership=ownership,
        rater=rater,
        queue=queue,
        inventory=inventory,
        checker=checker,
        loader=loader,
        results=results,
        outcomes=Outcomes(config, queue, inventory, Hints(inventory, checker, stacks), results),
        session_end=session_end,
        collection=Collection(policies, extensions, loader, results, stale),
        stale=stale,
        reporting=reporting,
        leaked_exit=LeakedExit(config, parts, checker, results, session_end),
    )
    _register_hooks(config, run)
    inventory.listen("forking", lambda: _follow_forks(config, run), queue.guard("the support for forked tests"))
    return run


def _register_hooks(config: pytest.Config, run: Run) -> None:
    settings, policies, results, queue, inventory = run.settings, run.policies, run.results, run.queue, run.inventory
    plugins: dict[str, object] = {"reruns": Reruns(), "reporting": run.reporting}
    if settings.json_path or settings.html_path:
        from .session.timeline import TimelineRecorder

        kinds = [kind for kind in policies.kinds if policies.looks_for(kind, [])]
        plugins["timeline"] = results.timeline = TimelineRecorder(config, inventory, policies.base, kinds)
        queue.on_resource = results.timeline.follow
    if results.is_worker:
        plugins["sender"] = Sender(results)
    elif config.getoption("dist", "no") != "no":
        plugins["receiver"] = Receiver(results)
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"threadguard-{name}")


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


def _follow_forks(config: pytest.Config, run: Run) -> None:
    from .session.forked_tests import ForkedTests

    if not config.pluginmanager.has_plugin("threadguard-forked-tests"):
        config.pluginmanager.register(
            ForkedTests(run.inventory, run.checker, run.results, run.stale), "threadguard-forked-tests"
        )
