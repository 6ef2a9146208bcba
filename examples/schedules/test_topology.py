import asyncio

import pytest
import topology
import topology_async


def check_threads(manager):
    topology.deliver(manager, "node", cpus=8, max_refs=2)
    assert manager.get("node") == {"cpus": 8, "max_refs": 2}


def check_asyncio(manager):
    asyncio.run(topology_async.deliver(manager, "node", cpus=8, max_refs=2))
    assert manager.options["node"] == {"cpus": 8, "max_refs": 2}


@pytest.mark.explore_schedules
def test_broken_with_threads():
    check_threads(topology.Manager())


@pytest.mark.explore_schedules
def test_fixed_with_threads():
    check_threads(topology.FixedManager())


@pytest.mark.explore_schedules(reorder_tasks=True)
def test_broken_with_asyncio():
    check_asyncio(topology_async.Manager())


@pytest.mark.explore_schedules(reorder_tasks=True)
def test_fixed_with_asyncio():
    check_asyncio(topology_async.FixedManager())
