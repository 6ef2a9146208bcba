import pytest
from shim import BrokenShim, Context, FixedShim, Tracker

pytestmark = pytest.mark.must_stop([BrokenShim, Context, Tracker])


def test_broken():
    shim = BrokenShim()
    shim.stop()
    assert not shim.running


def test_fixed():
    shim = FixedShim()
    shim.stop()
    assert not shim.running


def test_fixed_keeps_the_whole_contract(threadguard):
    threadguard.check_lifecycle(FixedShim)
