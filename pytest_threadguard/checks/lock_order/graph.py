"""Which lock has been taken while which other was held, and the cycles in that which can deadlock."""

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ...introspection.stacks import RawFrame, RawStack

_LONGEST_CYCLE = 4
_THREADS_KEPT, _GUARDS_KEPT = 4, 8
_MOST_STEPS = 2000
_serials = itertools.count()


class Order(NamedTuple):
    """One thread waited for a lock while it held another."""

    thread: object
    thread_name: str
    held: frozenset[int]
    """The serials of all that it held. Two orders that share one cannot happen at once."""
    first_at: RawFrame
    second_at: RawStack


class Node:
    """A lock. It dies with the lock, and takes its orders along."""

    __slots__ = ("__weakref__", "before", "holder", "is_signal", "reported", "serial")

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.before: weakref.WeakKeyDictionary[Node, dict[frozenset[int], list[Order]]] | None = None
        """The locks that were taken under it, then the orders by what was held."""
        self.holder: object = None
        self.is_signal = False
        """One thread has released it for another, so its holder is not whom a waiter waits for."""
        self.reported: frozenset[frozenset[int]] = frozenset()


def is_news(first: Node, second: Node, thread: object, held: frozenset[int]) -> bool:
    known = (first.before and first.before.get(second)) or {}
    if (orders := known.get(held)) is None:
        return len(known) < _GUARDS_KEPT
    return len(orders) < _THREADS_KEPT and all(order.thread is not thread for order in orders)


def add(first: Node, second: Node, order: Order) -> list[Order]:
    """The cycle that this order completes, if no cycle of the same locks was returned before."""
    if first.before is None:
        first.before = weakref.WeakKeyDictionary()
    first.before.setdefault(second, {}).setdefault(order.held, []).append(order)
    for nodes, orders in itertools.islice(_paths([first, second], [order]), _MOST_STEPS):
        locks = frozenset(node.serial for node in nodes)
        if nodes[-1] is first and locks not in first.reported and not any(node.is_signal for node in nodes):
            for node in nodes:
                node.reported |= {locks}
            return orders
    return []


def _paths(nodes: list[Node], orders: list[Order]) -> Iterator[tuple[list[Node], list[Order]]]:
    """Each way to go on with another thread that holds none of the same locks."""
    if (before := nodes[-1].before) is None or len(orders) == _LONGEST_CYCLE:
        return
    for node in [nodes[0], *(reference() for reference in before.keyrefs())]:
        if node is None or node in nodes[1:]:
            continue
        for order in itertools.chain(*before.get(node, {}).copy().values()):
            if all(order.thread is not each.thread and order.held.isdisjoint(each.held) for each in orders):
                yield [*nodes, node], [*orders, order]
                if node is not nodes[0]:
                    yield from _paths([*nodes, node], [*orders, order])
