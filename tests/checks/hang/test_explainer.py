"""Rarer waits, explained in this process, so that none has to reach a time limit."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from fake_run import FakeRun

from pytest_threadguard.checks.hang import chain, processes
from pytest_threadguard.checks.hang.explainer import Explainer
from pytest_threadguard.checks.hang.fork_notes import ForkNotes
from pytest_threadguard.model.severity import Severity

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="pipes and threads are traced through /proc")


@pytest.fixture
def run():
    run = FakeRun()
    run.begin()
    yield run
    run.recorder.stop()
    assert run.queue.drain() == ([], [])


@pytest.fixture
def explainer(run):
    return Explainer(run, run.queue.guard("the explainer"), ForkNotes(run))


@pytest.fixture
def says(explainer):
    def says(text, wait, release):
        """It looks again and again, since nothing tells when the thread has reached its wait."""
        thread = threading.Thread(target=wait, daemon=True)
        thread.start()
        deadline = time.monotonic() + 20
        try:
            while True:
                time.sleep(0.002)
                hang = explainer.of_thread(thread.ident, "call", "is stuck", Severity.ERROR)
                said = "\n".join([hang.finding.message, *(line for note in hang.finding.notes for line in note.lines)])
                if text in said or time.monotonic() > deadline:
                    break
        finally:
            release()
            thread.join()
        assert text in said
        return hang

    return says


def test_an_rlock_whose_owner_took_it_in_a_function_that_has_returned(says):
    lock = threading.RLock()

    def wait():
        with lock:
            pass

    with ThreadPoolExecutor(1, "owner") as pool:
        pool.submit(lock.acquire).result()
        hang = says("waits for a lock that thread 'owner_0' owns", wait, lambda: pool.submit(lock.release))
    assert not hang.fail_task(KeyError)


def test_a_job_that_runs_in_another_process(says):
    job = Future()
    job.set_running_or_notify_cancel()
    says("a job that no thread of this process runs", job.result, lambda: job.set_result(None))


@pytest.mark.parametrize(("turns", "text"), [(1, "nothing runs the loop of task"), (2, "cannot be followed")])
def test_a_task_on_a_loop_that_has_stopped(says, turns, text):
    near, far = socket.socketpair()
    with near, far, contextlib.closing(asyncio.new_event_loop()) as loop:
        near.setblocking(False)
        job = asyncio.run_coroutine_threadsafe(loop.sock_recv(near, 1), loop)
        for _ in range(turns):
            loop.stop()
            loop.run_forever()

        def release():
            far.send(b".")
            loop.run_until_complete(asyncio.wrap_future(job, loop=loop))

        says("waits for task", job.result, lambda: says(text, job.result, release))


def test_a_slot_that_has_been_emptied(says):
    class Holder:
        __slots__ = ("lock",)

        def empty(self):
            del self.lock
            return True

    holder = Holder()
    holder.lock = lock = threading.Lock()
    lock.acquire()
    says("cannot be followed", lambda: holder.lock.acquire(holder.empty()), lock.release)


def test_a_chain_that_takes_too_long_is_cut(says, monkeypatch):
    monkeypatch.setattr(chain, "_CPU_SECONDS_TO_FOLLOW", -1)
    stop = threading.Event()
    wait = stop.wait
    for _ in range(12):
        thread = threading.Thread(target=wait)
        thread.start()
        wait = thread.join
    says("the chain is too long", wait, stop.set)


def test_a_stub_of_qt_runs_no_loop(says, monkeypatch):
    for name in "PyQt6.QtCore", "PyQt6.QtWidgets":
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    stop = threading.Event()
    assert says("waits for an Event", stop.wait, stop.set).end is None


@linux_only
def test_a_read_from_a_bare_descriptor(says):
    reader, writer = os.pipe()
    says("nobody closes a pipe", lambda: os.read(reader, 1), lambda: os.close(writer))
    os.close(reader)
    assert not processes.is_full(reader)


def test_a_closed_file_has_no_descriptor():
    with open(__file__) as file:
        assert processes.descriptor_of(file) == file.fileno()
    assert processes.descriptor_of(file) is None


@linux_only
def test_a_fork_is_not_blamed_for_a_busy_child_or_without_a_lock(run):
    notes, lock = ForkNotes(run), threading.Lock()
    actors = processes.ProcessActors(run, notes)
    # This process stands for the child, since it has our command.
    child = SimpleNamespace(subject=os.getpid(), creation=SimpleNamespace(serial=0))
    with mock.patch.object(processes.kernel_waits, "is_at_work", return_value=False):
        assert actors.holder_at_fork(child) is None
        with lock:
            (taker := threading.Thread(target=notes.take)).start()
            taker.join()
        assert actors.holder_at_fork(child)[0].name == "MainThread"
    assert actors.holder_at_fork(child) is None


def test_ctrl_c_is_shown_where_the_cancelled_task_waited(explainer):
    async def main():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    try:
        try:
            asyncio.run(main())
        except asyncio.CancelledError:
            signal.default_int_handler(signal.SIGINT, None)
    except KeyboardInterrupt as error:
        hang = explainer.of_interrupt(error, "call", "was stuck", Severity.WARN)
    assert hang.finding.origin.source == "await asyncio.Event().wait()"


def test_a_keyboard_interrupt_that_the_test_raises_is_no_hang(explainer):
    with pytest.raises(KeyboardInterrupt) as raised:
        raise KeyboardInterrupt
    assert explainer.of_interrupt(raised.value, "call", "was stuck", Severity.WARN) is None
