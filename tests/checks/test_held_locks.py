import contextlib
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from pytest_threadguard.checks.sync.callers import Use, use_in
from pytest_threadguard.checks.sync.held_locks import HeldLocks
from pytest_threadguard.checks.sync.hooks import Hooks, SyncListener
from pytest_threadguard.checks.sync.primitives import Instrumentation


def holder(name):
    return SimpleNamespace(name=name, held=[])


def places(who):
    return [each.taken_at for each in who.held]


def test_an_rlock_is_held_until_its_last_release_in_whatever_order():
    table, me, outer, inner = HeldLocks(), holder("me"), threading.RLock(), threading.Lock()
    for lock, place in ((outer, "first"), (outer, "again"), (inner, "inner")):
        table.take(me, lock, place)
    assert table.release(outer, fully=False) is me
    assert (table.holder_of(outer), places(me)) == (me, ["first", "inner"])
    table.release(outer, fully=False)
    assert (table.holder_of(outer), places(me)) == (None, ["inner"])
    assert table.release(outer, fully=False) is None


def test_a_lock_has_one_holder_even_if_a_release_was_missed():
    table, first, second, lock = HeldLocks(), holder("first"), holder("second"), threading.Lock()
    table.take(first, lock, "before")
    table.take(second, lock, "after")
    assert (table.holder_of(lock), places(first), places(second)) == (second, [], ["after"])


def test_locks_that_die_while_held_do_not_pile_up_or_pass_for_new_ones():
    table, me = HeldLocks(), holder("me")
    for _ in range(100):
        lock = threading.Lock()
        assert table.holder_of(lock) is None
        table.take(me, lock, "here")
        del lock
    assert (len(me.held), table.all()) == (1, [])


def test_no_check_sees_the_lock_that_coverage_takes_in_its_callbacks():
    frame = eval("sys._getframe()", {"__name__": "coverage.sysmon", "sys": sys})
    assert use_in(frame) is Use.BOOKKEEPING


@pytest.mark.skipif(sys.platform == "win32", reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_check_hears_of_the_locks_that_a_child_takes_in_earlier_fork_hooks():
    """`threading` has such a hook. A check could wait there for a mutex that another thread held at the fork."""
    heard_in = set()

    class Listener(SyncListener):
        def acquired(self, *args):
            heard_in.add(os.getpid())

        releasing = acquired

    with contextlib.closing(Instrumentation()):
        Hooks.add(listener := Listener())
        try:
            if not (child := os.fork()):
                os._exit(os.getpid() in heard_in)
            with threading.Lock():
                pass
        finally:
            Hooks.remove(listener)
    assert (os.waitpid(child, 0)[1], heard_in) == (0, {os.getpid()})
