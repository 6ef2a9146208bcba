import queue
import threading

from pytest_threadguard.runtime.ticker import Ticker


def test_a_ticker_is_unseen_takes_a_new_interval_at_once_and_can_start_again():
    ticks = queue.SimpleQueue()
    ticker = Ticker(lambda: ticks.put(threading.get_ident()), 3600)
    ticker.start()
    ticker.await_start()
    assert ticks.get(timeout=60) not in [thread.ident for thread in threading.enumerate()]
    ticker.set_interval(0.001)
    ticks.get(timeout=60)
    ticker.set_interval(3600)
    ticker.stop(for_good=False)

    ticks = queue.SimpleQueue()
    ticker.start()
    ticks.get(timeout=60)
    ticker.stop(for_good=True)
    ticker.start()
    assert not ticker.is_running
