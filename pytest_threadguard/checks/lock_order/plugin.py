"""Report a cycle of lock orders against the test that completes it."""

import pytest

from ...model.findings import Note
from ...ownership.records import Description, Event
from ...run import RUN
from ...runtime.cpython_sync import why_untested
from ...runtime.real import uses_green_threads
from .graph import Order, OrderWatch

_FIX = "take these locks in one order everywhere, or release the first before taking the second"


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(LockOrder(config), "threadguard-lock-order-hooks")


class LockOrder:
    def __init__(self, config: pytest.Config) -> None:
        self._ownership = config.stash[RUN].ownership
        self._queue = queue = config.stash[RUN].queue
        self._stacks = config.stash[RUN].stacks
        self._held: OrderWatch | None = None
        self._reported: set[object] = set()
        if reason := why_untested():
            queue.cannot_check(f"the order of locks is not checked: {reason}")
        else:
            self._held = OrderWatch(self._stacks, queue.guard("the lock-order check"), self._report)

    def _report(self, cycle: list[Order]) -> None:
        owner = self._ownership.test or self._ownership.current
        key = (owner.name, frozenset((order.first_at, *order.second_at[:1]) for order in cycle))
        if key in self._reported or not all(order.second_at for order in cycle):
            return
        self._reported.add(key)
        # Which order comes last is chance, and must not change the cause or its baseline entry.
        cycle = sorted(cycle, key=lambda order: (order.second_at[0][0].dotted, order.second_at[0][1]))
        notes = []
        for order in cycle:
            notes.append(
                Note("holds", (f"{order.thread_name} took a lock at",), self._stacks.resolve([order.first_at]))
            )
            notes.append(Note("takes", ("and then, under it, another at",), self._stacks.resolve(order.second_at)))
        creation = self._ownership.creation_for(owner)
        creation.stack = cycle[0].second_at
        info = creation.stack[0][0]
        how = "two locks in opposite orders" if len(cycle) == 2 else f"{len(cycle)} locks in orders that form a cycle"
        message = f"lock-order in {owner}: threads take {how}, which can deadlock"
        event = Event("lock-order", info.code.co_name, creation, info.dotted)
        self._queue.report(event, Description(message=message, notes=notes, fix=_FIX))

    # Before the detectors' patches are undone, since ours lie over them.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._held is not None and uses_green_threads():
            self._queue.cannot_check("the order of locks is not checked: gevent or eventlet has replaced threads")
        self.pytest_unconfigure()

    def pytest_unconfigure(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None
