"""The objects of one run, for the fixture and the checks. They live on its Config, so nested runs stay apart."""

from typing import NamedTuple

import pytest

from .introspection.stacks import Stacks
from .judging.finding_queue import FindingQueue
from .judging.inventory import Inventory
from .judging.leak_checker import LeakChecker
from .judging.rating import Rater
from .ownership.ownership import Ownership
from .runtime.patching import Patcher
from .session.collection import Collection
from .session.loader import Loader
from .session.outcomes import Outcomes
from .session.reporting import Reporting
from .session.results import Results
from .session.stale import StaleExemptions
from .settings.markers import Policies
from .settings.settings import Settings
from .shutdown.leaked_exit import LeakedExit
from .shutdown.session_end import SessionEnd


class Run(NamedTuple):
    settings: Settings
    policies: Policies
    patcher: Patcher
    stacks: Stacks
    ownership: Ownership
    rater: Rater
    queue: FindingQueue
    inventory: Inventory
    checker: LeakChecker
    loader: Loader
    results: Results
    outcomes: Outcomes
    session_end: SessionEnd
    collection: Collection
    stale: StaleExemptions
    reporting: Reporting
    leaked_exit: LeakedExit


RUN = pytest.StashKey[Run]()
