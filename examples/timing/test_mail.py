"""The mail is sent in the background. One test hopes that it has gone, and the other waits for it."""

import threading
import time


def send_later(outbox, message):
    sender = threading.Thread(target=outbox.append, args=(message,), name="outbox")
    sender.start()
    return sender


def test_broken():
    outbox = []
    send_later(outbox, "hello")
    time.sleep(0.2)
    assert outbox == ["hello"]


def test_fixed():
    outbox = []
    send_later(outbox, "hello").join()
    assert outbox == ["hello"]
