"""The objects that every part of the judge, and every detector, works with."""

from typing import NamedTuple

from ..introspection.stacks import Stacks
from ..ownership.ownership import Ownership
from .finding_queue import FindingQueue
from .inventory import Inventory
from .rating import Rater


class Parts(NamedTuple):
    ownership: Ownership
    queue: FindingQueue
    inventory: Inventory
    rater: Rater
    stacks: Stacks
