import asyncio
import queue
import sys
import threading
from concurrent.futures import Future

import pytest

from pytest_threadguard.runtime.interrupter import Interruption


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize(
    ("wait", "sleeps_in"),
    [
        (lambda: threading.Event().wait(), {"wait"}),
        (lambda: queue.Queue().get(), {"wait"}),
        (lambda: Future().result(), {"wait"}),
        (lambda: asyncio.run(asyncio.Event().wait()), {"select", "_poll"}),
    ],
    ids=["event", "queue", "future", "loop"],
)
def test_a_wait_ends_without_a_signal(wait, sleeps_in):
    """Only the main thread can have a signal, so another stands for a system that has none."""
    made, raised = queue.Queue(), []

    def stuck():
        try:
            made.put(Interruption(tuple, Interrupted))
            wait()
        except Interrupted as error:
            raised.append(type(error))

    thread = threading.Thread(target=stuck, daemon=True)
    thread.start()
    interruption, before, now = made.get(), None, None
    while now is None or now != before or now[0] not in sleeps_in:
        thread.join(0.02)
        frame = sys._current_frames()[thread.ident]
        before, now = now, (frame.f_code.co_name, frame.f_lasti)
    interruption.send()
    thread.join(60)
    assert raised == [Interrupted]
