"""gevent's greenlets and their errors."""

import pytest
from harness import needs

SOURCE = """
    import gevent, gevent.event, gevent.pool, gevent.queue, gevent.server, gevent.socket
    import logging, pytest, sys, threading

    POOL = gevent.pool.Pool()

    def spawn(function, *arguments, start=gevent.spawn):
        greenlet = start(function, *arguments)  # origin
        gevent.sleep(0.001)
        return greenlet

    def poll():
        while True:
            gevent.sleep(0.005)

    def spin():
        while True:
            gevent.sleep(0)

    def breed():
        while True:
            spawn(gevent.sleep, 0.2)
            gevent.sleep(0.01)

    def fail(*arguments):
        raise KeyError("coffee")

    def test_polls():
        spawn(poll)

    def test_spins():
        spawn(spin)

    def test_breeds():
        spawn(breed)

    def test_scheduled():
        gevent.spawn_later(60, poll)  # origin

    def test_not_begun():
        gevent.spawn(poll)  # origin

    def test_on_an_older_pool():
        spawn(poll, start=POOL.spawn)

    def test_while_the_leaks_run():
        spawn(poll).kill()
        gevent.spawn_later(60, poll).kill()
        gevent.Greenlet(poll)
        gevent.sleep(0.05)

    def test_killed_without_waiting():
        greenlets = [spawn(poll), spawn(poll)]
        greenlets[0].kill(block=False)
        gevent.killall(greenlets[1:], block=False)

    def test_woken_without_waiting():
        event, queue = gevent.event.Event(), gevent.queue.Queue()
        spawn(event.wait), spawn(queue.get)
        event.set(), queue.put(None)

    @pytest.fixture(scope="module")
    def server():
        server = gevent.server.StreamServer(("127.0.0.1", 0), lambda peer, _: (peer.send(b"."), peer.recv(1)))
        server.start()
        yield server
        server.stop()

    def test_a_fixtures_server(server):
        with gevent.socket.create_connection(server.address) as client:
            client.recv(1)

    def test_thread_pool():
        assert gevent.get_hub().threadpool.apply(int) == 0

    def test_unread():
        spawn(fail)

    def test_only_joined():
        gevent.joinall([gevent.spawn(fail)])  # origin

    def test_unread_on_a_pool():
        spawn(fail, start=POOL.spawn).join()

    def test_unread_after_a_log_record():
        def work():
            threading.local().user = "ann"
            logging.error("trouble")
            fail()

        spawn(work)

    def test_unread_beside_a_loggers_exception():
        spawn(fail)
        logging.exception("other trouble", exc_info=sys.exc_info())

    def test_read():
        with pytest.raises(KeyError):
            spawn(fail).get()
        with pytest.raises(KeyError):
            gevent.joinall([spawn(fail)], raise_error=True)
        with pytest.raises(KeyError):
            gevent.pool.Pool().map(fail, [1, 2])

    def test_asked():
        assert isinstance(spawn(fail).exception, KeyError)

    def test_linked():
        greenlet = gevent.spawn(fail)
        greenlet.link_exception(lambda _: None)
        greenlet.link(gevent.queue.Queue().put)
        greenlet.join()

    def test_killed_with_an_error():
        spawn(poll).kill(KeyError)
        gevent.spawn(poll).kill(KeyError)

    def test_error_of_a_plain_callback():
        gevent.get_hub().loop.run_callback(fail)
        gevent.sleep(0.001)

    def test_traceback_that_is_no_greenlets():
        from gevent._tblib import Traceback
        assert Traceback(pytest.raises(KeyError, fail).tb).as_traceback()

    def test_thread():
        def work():
            greenlet = gevent.spawn(poll)  # origin
            begun.set()
            threading.Event().wait()

        begun = threading.Event()
        threading.Thread(target=work, daemon=True).start()  # origin
        begun.wait()
"""


@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()\n"], ids=["plain", "patched"])
def test_greenlets(suite, prelude):
    needs("gevent")
    suite.write(SOURCE, prelude=prelude)
    outcome = suite.run("--threadguard-enable=unclosed")
    unread = ["unread_on_a_pool", "unread_after_a_log_record", "unread_beside_a_loggers_exception"]
    alive = ["polls", "spins", "breeds", "scheduled", "not_begun", "on_an_older_pool", "thread"]
    outcome.assert_blames(
        *(("task", f"test_{each}") for each in alive),
        *(("lost-error", f"test_{each}") for each in ("unread", "only_joined", *unread)),
        ("thread", "test_thread"),
    )
    assert outcome.at("warn") == []
