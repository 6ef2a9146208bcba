"""Where a run keeps its objects: on its Config, so that nested runs each have their own."""

import pytest

from ..core.finding_queue import FindingQueue
from ..core.inventory import Inventory
from ..core.leak_checker import LeakChecker
from ..core.ownership import Ownership
from ..core.rating import Rater
from ..runtime.patching import Patcher
from ..runtime.stacks import Stacks
from .loader import Loader
from .markers import Policies
from .outcomes import Outcomes
from .results import Results
from .session_end import SessionEnd
from .settings import Settings

OWNERSHIP = pytest.StashKey[Ownership]()
QUEUE = pytest.StashKey[FindingQueue]()
INVENTORY = pytest.StashKey[Inventory]()
CHECKER = pytest.StashKey[LeakChecker]()
STACKS = pytest.StashKey[Stacks]()
PATCHER = pytest.StashKey[Patcher]()
RATER = pytest.StashKey[Rater]()
SETTINGS = pytest.StashKey[Settings]()
POLICIES = pytest.StashKey[Policies]()
LOADER = pytest.StashKey[Loader]()
RESULTS = pytest.StashKey[Results]()
OUTCOMES = pytest.StashKey[Outcomes]()
SESSION_END = pytest.StashKey[SessionEnd]()
