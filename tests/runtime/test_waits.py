"""What frames and the kernel say of a thread's wait. Each is tested alone, since one would cover for the other."""

import asyncio
import contextlib
import math
import multiprocessing.connection
import os
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_threadguard.runtime import cpython_waits, kernel_waits


def by_frames(thread):
    return cpython_waits.timeout_of_wait(thread.ident)


def by_kernel(thread):
    return kernel_waits.seconds_asleep(os.getpid(), thread.native_id, 0)


def comes_to(read, thread, least, most=math.inf):
    """The thread needs a moment to get into its wait."""
    deadline = time.monotonic() + 10
    while not (is_there := least <= read(thread) <= most) and time.monotonic() < deadline:
        time.sleep(0.001)
    return is_there


@contextlib.contextmanager
def waiting(wait, wake):
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        yield thread
    finally:
        wake()
        thread.join()


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("read", [by_frames, pytest.param(by_kernel, marks=ON_LINUX)])
def test_waits_with_and_without_a_limit(read):
    event = threading.Event()
    with waiting(event.wait, event.set) as first, waiting(first.join, event.set) as joiner:
        assert comes_to(read, first, math.inf)
        assert comes_to(read, joiner, math.inf)
    event.clear()
    with waiting(lambda: event.wait(600), event.set) as thread:
        assert comes_to(read, thread, 500, 600)
    with ThreadPoolExecutor() as pool:
        assert comes_to(read, pool.submit(threading.current_thread).result(), math.inf)
    assert read(threading.current_thread()) == 0


def test_a_loop_waits_for_good_only_while_it_listens_to_nothing():
    loop = asyncio.new_event_loop()
    ours, theirs = socket.socketpair()
    with contextlib.closing(loop), ours, theirs:
        with waiting(loop.run_forever, lambda: loop.call_soon_threadsafe(loop.stop)) as thread:
            assert comes_to(by_frames, thread, math.inf)
            ours.setblocking(False)
            received = asyncio.run_coroutine_threadsafe(loop.sock_recv(ours, 1), loop)
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
            assert not any(by_frames(thread) or time.sleep(0.001) for _ in range(20))
            theirs.send(b"x")
            received.result()
            assert comes_to(by_frames, thread, math.inf)
        if sys.platform != "win32":  # There, this wait uses no selector.
            with waiting(lambda: multiprocessing.connection.wait([ours]), theirs.close) as thread:
                assert comes_to(by_frames, thread, math.inf)


@ON_LINUX
def test_a_pipe_is_waited_on_for_good_and_a_socket_is_not():
    reading, writing = os.pipe()
    with waiting(lambda: os.read(reading, 1), lambda: os.close(writing)) as thread:
        assert comes_to(by_kernel, thread, math.inf)
    os.close(reading)
    ours, theirs = socket.socketpair()
    with ours, waiting(lambda: os.read(ours.fileno(), 1), theirs.close) as thread:
        assert not any(by_kernel(thread) or time.sleep(0.001) for _ in range(20))


@ON_LINUX
def test_a_child_and_a_polled_pipe_are_waited_on_for_good():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        (poll := select.poll()).register(child.stdout)
        with waiting(child.wait, child.kill) as waiter, waiting(poll.poll, child.kill) as poller:
            assert comes_to(by_kernel, waiter, math.inf)
            assert comes_to(by_kernel, poller, math.inf)
