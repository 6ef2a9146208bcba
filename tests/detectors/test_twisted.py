"""Twisted's delayed calls, Deferreds, ports and connections, under pytest-twisted and trial."""

from harness import needs

HEAD = """
import asyncio, gc, threading
import pytest
from twisted.internet import defer, endpoints, protocol, reactor, task, threads

KEPT = []

def later(delay=60, function=int):
    return reactor.callLater(delay, function)  # origin

def looping(function=int):
    loop = task.LoopingCall(function)
    loop.start(0.01)  # origin
    return loop

def failed():
    return defer.maybeDeferred(divmod, 1, 0)  # origin

def listen(cls=protocol.Protocol):
    return reactor.listenTCP(0, protocol.Factory.forProtocol(cls), interface="127.0.0.1")  # origin

def connect(port, cls=protocol.Protocol):
    endpoint = endpoints.TCP4ClientEndpoint(reactor, "127.0.0.1", port.getHost().port)
    return endpoints.connectProtocol(endpoint, cls())  # origin

def sleep(seconds):
    return task.deferLater(reactor, seconds)  # origin
"""


def test_under_pytest_twisted(suite):
    needs("pytest_twisted")
    source = """
        from pytest_twisted import async_yield_fixture, ensureDeferred
        from twisted.logger import capturedLogs

        def test_call():
            later()

        def test_deferred_call():
            sleep(60)

        def test_loop():
            looping()

        def test_loop_that_waits():
            looping(lambda: sleep(0.02))

        def rearm():
            later(0.01, rearm)

        def test_chain():
            rearm()

        @ensureDeferred
        async def test_while_the_leaks_run():
            looping().stop()
            later().cancel()
            await sleep(0.1)

        def test_thread_with_an_asyncio_loop():
            running = threading.Event()

            async def serve():
                running.set()
                await asyncio.sleep(60)

            loop = asyncio.new_event_loop()
            threading.Thread(target=lambda: loop.run_until_complete(serve()), daemon=True).start()  # origin
            running.wait()

        def test_fake_clock():
            loop = task.LoopingCall(int)
            loop.clock = task.Clock()
            loop.start(1)
            KEPT.append(loop)

        def test_reactor_of_its_own():
            from twisted.internet.selectreactor import SelectReactor
            KEPT.append(own := SelectReactor())
            own.waker.connectionLost(None)  # On Windows it is a pair of sockets.
            own.callLater(60, int)

        def test_call_from_another_thread():
            (thread := threading.Thread(target=later)).start()
            thread.join()

        def test_no_delay():
            later(0)

        class Heartbeat(protocol.Protocol):
            def connectionMade(self):
                self.beat = later()

            def connectionLost(self, reason):
                self.beat.cancel()

        @async_yield_fixture(scope="module")
        async def server():
            port, loop = listen(Heartbeat), looping(lambda: later(0.005))
            yield port
            loop.stop()
            await port.stopListening()
            await sleep(0.05)

        @ensureDeferred
        async def test_closes_without_waiting(server):
            client = await connect(server, Heartbeat)
            await sleep(0.03)
            client.transport.loseConnection()
            listen().stopListening()

        class Client(protocol.Protocol):
            def connectionMade(self):
                self.lost = defer.Deferred()

            def connectionLost(self, reason):
                self.lost.callback(None)

        @ensureDeferred
        async def test_server_has_yet_to_see_its_client_go():
            port = listen(Heartbeat)
            client = await connect(port, Client)
            await sleep(0.03)
            await port.stopListening()
            client.transport.loseConnection()
            await client.lost

        @ensureDeferred
        async def test_port():
            await sleep(0.02)
            listen()

        @ensureDeferred
        async def test_connection():
            port = listen()
            await connect(port)
            await port.stopListening()

        def test_dropped_failure():
            failed()

        def test_kept_failure():
            KEPT.append(failed())

        @ensureDeferred
        async def test_failure_in_the_background():
            async def work():
                await sleep(0.001)
                raise KeyError("coffee")

            defer.ensureDeferred(work())
            await sleep(0.03)

        GO, JOBS = threading.Event(), []

        @ensureDeferred
        async def test_first_use_of_the_reactors_pool():
            await defer.gatherResults([threads.deferToThread(int) for _ in range(3)])

        def start_thread():
            threading.Thread(target=threading.Event().wait, daemon=True).start()  # origin

        def test_job_that_starts_a_thread():
            return threads.deferToThread(start_thread)

        def test_job_with_no_deferred():
            reactor.callInThread(GO.wait)  # origin

        def test_job_that_fails_later():
            JOBS.append(threads.deferToThread(lambda: GO.wait() / 0))  # origin

        @ensureDeferred
        async def test_while_the_job_fails():
            GO.set()
            while not JOBS[0].called:
                await sleep(0.01)

        @ensureDeferred
        async def test_handled_failures():
            failed().addErrback(lambda failure: None)
            with pytest.raises(ZeroDivisionError):
                await failed()
            with pytest.raises(ZeroDivisionError):
                await defer.succeed(None).addCallback(lambda _: failed())
            with pytest.raises(defer.FirstError):
                await defer.gatherResults([failed(), failed()], consumeErrors=True)
            sleep(60).cancel()

        @ensureDeferred
        async def test_gathered_failure():
            await defer.DeferredList([failed()])

        def test_logged_failure():
            with capturedLogs() as events:
                failed()
                gc.collect()
            assert events

        def test_fails_by_itself():
            assert not KEPT

        @ensureDeferred
        async def test_fails_later():
            await sleep(0.001)
            assert not KEPT

        def test_skips():
            pytest.skip("for no reason")
    """
    suite.write(source, prelude=HEAD)
    outcome = suite.run("-p", "twisted", "--threadguard-enable=unclosed")
    expected = [
        *(("thread", f"test_{each}") for each in ("job_that_starts_a_thread", "thread_with_an_asyncio_loop")),
        *(("job", f"test_job_{each}") for each in ("with_no_deferred", "that_fails_later")),
        *(("loop-timer", f"test_{each}") for each in ("call", "deferred_call", "loop", "loop_that_waits", "chain")),
        ("loop-timer", "test_call_from_another_thread"),
        *(("unclosed", f"test_{each}") for each in ("port", "connection")),
        *(("lost-error", f"test_{each}") for each in ("dropped_failure", "kept_failure", "failure_in_the_background")),
    ]
    failed = [*(name for _, name in expected), "test_fails_by_itself", "test_fails_later"]
    outcome.assert_blames(*expected, ("lost-error", "test_job_that_fails_later"), failed=failed)
    assert outcome.blamed("warn") == [("lost-error", "test_gathered_failure"), ("lost-error", "test_logged_failure")]
    assert "kind=loop-timer target=twisted.internet.defer.Deferred.callback started_by=test_it.sleep" in outcome.text
    assert "from exiting" not in outcome.text


def test_what_trial_says_is_not_repeated(suite):
    needs("twisted")
    source = """
        from twisted.trial import unittest

        class TestIt(unittest.TestCase):
            def test_dirty(self):
                later()
                KEPT.append(looping())
                KEPT.append(listen())

            def test_logged(self):
                failed()
                gc.collect()

            def test_expected(self):
                failed()
                gc.collect()
                self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 1)

            def test_asserted(self):
                self.failureResultOf(failed(), ZeroDivisionError)
                return self.assertFailure(failed(), ZeroDivisionError)

            def test_waits(self):
                return sleep(0.01)

            def test_unseen_by_trial(self):
                KEPT.append(failed())
    """
    suite.write(source, prelude=HEAD)
    outcome = suite.run("--threadguard-enable=unclosed")
    failed = ["test_dirty", "test_logged", "test_unseen_by_trial"]
    outcome.assert_blames(("lost-error", "test_unseen_by_trial"), failed=failed)
    assert outcome.at("warn") == []


def test_an_import_within_a_test_loads_the_judge(suite):
    needs("twisted")
    suite.write("def test_it():\n    from twisted.internet import reactor\n    reactor.callLater(60, int)")
    result = suite.pytester.runpytest_subprocess("-p", "threadguard", "--threadguard=error", timeout=120)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["error: loop-timer 'int' outlived test_it.py::test_it"])


def test_stubs_of_the_libraries_are_left_alone(suite):
    names = ["twisted", "twisted.internet.base", "twisted.internet.defer", "gevent", "PyQt6.QtCore"]
    suite.file("conftest.py", f"import sys, unittest.mock as m\nsys.modules.update((n, m.Mock()) for n in {names})")
    suite("def test_it(): together(int)").assert_clean()
