"""Two threads take two locks in opposite orders. Plain pytest would wait for ever."""

import contextlib
import threading

import pytest
from bank import BrokenLedger, FixedLedger

pytestmark = pytest.mark.threadguard(timeout=2)


def post_during_audit(ledger):
    both_hold_a_lock = threading.Barrier(2)

    def meet():
        with contextlib.suppress(threading.BrokenBarrierError):
            both_hold_a_lock.wait(0.3)

    poster = threading.Thread(target=ledger.post, args=[meet], name="poster", daemon=True)
    auditor = threading.Thread(target=ledger.audit, args=[meet], name="auditor", daemon=True)
    poster.start()
    auditor.start()
    poster.join()
    auditor.join()


def test_broken():
    post_during_audit(BrokenLedger())


def test_fixed():
    post_during_audit(FixedLedger())
