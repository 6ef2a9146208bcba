"""A hang under another runtime, or in what catches the interruption, costs one test and shows where it waits."""

import os

import pytest
from harness import needs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs signals")


def messages(outcome):
    assert (outcome.report["complete"], outcome.report["unchecked"]) == (True, [])
    hangs = {each["test"].split("::")[-1]: str(each) for each in outcome.errors if each["kind"] == "hang"}
    assert outcome.failed == set(hangs)
    return hangs


def test_trio_gevent_and_hypothesis(suite):
    for library in ("trio", "gevent", "hypothesis"):
        needs(library)
    source = """
        import gevent, hypothesis, gevent.queue, hypothesis.strategies, trio.testing, unittest
        from pytest_threadguard.checks.hang import watchdog
        watchdog._INTERRUPTS_AFTER = (0, 0.3, 0.6, 2.4, 2.7, 3)

        async def child(lock):
            async with lock:
                await trio.Event().wait()  # root

        def test_nursery():
            async def main():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(child, lock := trio.Lock())
                    await trio.testing.wait_all_tasks_blocked()
                    await lock.acquire()
            trio.run(main)

        def test_polls():
            async def main():
                while True:
                    await trio.sleep(0.001)
            trio.run(main)

        def test_thread_in_a_nursery():
            def call():
                NEVER.wait()  # root
            async def main():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(trio.to_thread.run_sync, call)
            trio.run(main)

        class Case(unittest.TestCase):
            def test_subtests(self):
                for number in range(100):
                    with self.subTest(number):
                        NEVER.wait()

        def test_greenlet():
            def work():
                gevent.sleep(100)  # root
            def consume():
                for item in inbox:
                    pass
            inbox = gevent.queue.Queue()
            workers = [gevent.spawn(work), gevent.spawn(consume)]
            gevent.joinall(workers)

        @hypothesis.settings(deadline=None, database=None)
        @hypothesis.given(hypothesis.strategies.integers())
        def test_examples(number):
            NEVER.wait()

        def test_afterwards():
            trio.run(trio.sleep, 0)
            gevent.sleep(0)
    """
    wrapper = "import pytest\n@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtest_makereport():\n    yield"
    suite.file("conftest.py", wrapper)  # pluggy warns of an exception that passes through such a hook.
    outcome = suite(source, "--threadguard-timeout=0.7", level="info")
    hangs, rooted = messages(outcome), {"test_nursery", "test_thread_in_a_nursery", "test_greenlet"}
    assert set(hangs) == {"test_polls", "test_subtests", "test_examples", *rooted}
    assert {name for name in rooted if "# root" in hangs[name]} == rooted
    assert "for item in inbox:" in hangs["test_greenlet"]
    assert "PluggyTeardownRaisedWarning" not in outcome.text


def test_twisted(suite):
    needs("pytest_twisted")
    source = """
        import pytest_twisted
        from twisted.internet import defer, reactor, task

        @pytest_twisted.inlineCallbacks
        def test_yields():
            yield defer.Deferred()  # root

        @pytest_twisted.ensureDeferred
        async def test_polls():
            while True:
                await task.deferLater(reactor, 0.001)  # root

        @pytest_twisted.async_yield_fixture()
        async def service():
            yield
            await defer.Deferred()  # root

        def test_teardown(service):
            pass

        def test_returns():
            return defer.Deferred()

        def test_afterwards():
            return task.deferLater(reactor, 0)
    """
    hangs = messages(suite(source, "-p", "twisted", "--threadguard-timeout=1", level="info"))
    assert set(hangs) == {"test_yields", "test_polls", "test_teardown", "test_returns"}
    assert all("# root" in hangs[each] for each in ("test_yields", "test_polls", "test_teardown"))


def test_qt(suite, monkeypatch):
    needs("PySide6")
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    source = """
        from PySide6 import QtCore, QtWidgets
        APPLICATION = QtWidgets.QApplication([])

        def test_dialog():
            QtWidgets.QDialog().exec()

        def test_loop():
            loop = QtCore.QEventLoop()
            loop.exec()

        def test_application():
            APPLICATION.exec()

        def test_afterwards():
            loop = QtCore.QEventLoop()
            QtCore.QTimer.singleShot(0, loop.quit)
            assert loop.exec() == 0
    """
    hangs = messages(suite(source, "--threadguard-timeout=1", level="info"))
    assert set(hangs) == {"test_dialog", "test_loop", "test_application"}
    assert "a modal window that nobody closes" in hangs["test_dialog"]
