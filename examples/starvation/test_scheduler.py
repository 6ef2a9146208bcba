import pytest
from scheduler import BrokenScheduler, FixedScheduler, Pod

pytestmark = pytest.mark.no_starvation


def run_with_two_oversized_pods(scheduler):
    scheduler.submit(Pod("training-a", priority=100, cpus=64))
    scheduler.submit(Pod("training-b", priority=100, cpus=64))
    scheduler.submit(Pod("web", priority=1, cpus=1))
    scheduler.run(cycles=50)


def test_broken():
    scheduler = BrokenScheduler(free_cpus=8)
    run_with_two_oversized_pods(scheduler)
    assert "training-a" not in scheduler.bound


def test_fixed():
    scheduler = FixedScheduler(free_cpus=8)
    run_with_two_oversized_pods(scheduler)
    assert scheduler.bound == ["web"]
