import sqlite3
import sys

import pytest
from harness import ASYNCIO, XDIST, needs

from pytest_threadguard.detectors.unclosed.detector import _connection_is_open

ENABLED = "--threadguard-enable=unclosed"
HELPERS = """
    import contextlib, gc, multiprocessing, os, socket, sqlite3, tempfile

    class Cycle:
        def __init__(self, handle):
            self.handle, self.me = handle, self

    def until_collected():
        KEPT.append([[] for _ in range(100_000)])
        KEPT.pop()
"""


def assert_only_open_tests_are_blamed(outcome, *others):
    names = [case.get("name") for case in outcome.junit if case.get("name").startswith("test_open")]
    assert names
    outcome.assert_blames(*(("unclosed", name) for name in names), *others)
    return {each["test"].split("::")[-1]: each for each in outcome.errors}


def test_each_type_of_handle(suite):
    source = """
    def test_open_socket():
        KEPT.append(socket.create_server(("127.0.0.1", 0)))  # origin

    def test_open_tls_socket():
        import ssl
        KEPT.append(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(socket.socket(), server_hostname="a"))  # origin

    @pytest.mark.xfail
    @pytest.mark.parametrize("stop", [pytest.skip, pytest.fail])
    def test_never_reaches_its_close(stop):
        file = open(__file__)
        stop("early")
        file.close()

    def test_open_file(tmp_path):
        KEPT.append((tmp_path / "export.csv").open("w"))  # origin

    def test_open_loop():
        KEPT.append(asyncio.new_event_loop())  # origin

    def test_open_connection():
        sqlite3.connect(":memory:")  # origin

    def test_open_pipe_of_a_child():
        KEPT.append(subprocess.Popen([sys.executable, "-Sc", ""], stdout=subprocess.PIPE))  # origin
        KEPT[-1].wait()

    def test_open_descriptor():
        reader, writer = os.pipe()  # origin
        os.close(reader)

    def test_open_temporary_file(tmp_path):
        tempfile.mkstemp(dir=tmp_path)  # origin

    def test_open_end_of_a_multiprocessing_pipe():
        KEPT.extend(multiprocessing.Pipe())  # origin
        KEPT[-1].close()

    def test_all_closed_and_kept(tmp_path):
        reader, writer = os.pipe()
        handles = [
            socket.socket(), open(tmp_path / "a", "wb", 0), asyncio.new_event_loop(), sqlite3.connect(":memory:"),
            *multiprocessing.Pipe(), open(reader), os.fdopen(tempfile.mkstemp(dir=tmp_path)[0]),
        ]
        KEPT.extend([*handles, open(writer, "w", closefd=False)])
        os.close(writer)
        for handle in handles:
            handle.close()
        subprocess.run([sys.executable, "-Sc", ""], capture_output=True)
        asyncio.run(asyncio.sleep(0))

    def test_open_is_otherwise_as_it_was(tmp_path):
        import io, pickle
        from unittest import mock
        assert pickle.loads(pickle.dumps(open)) is io.open is type("Holder", (), {"opener": open})().opener
        with mock.patch("builtins.open", mock.mock_open(read_data="faked")):
            assert open("anything").read() == "faked"
        KEPT.append(sqlite3.connect(database=tmp_path / "db"))  # origin
        assert type(KEPT[-1]) is sqlite3.Connection
    """
    found = assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED))
    assert (
        found["test_open_file"]["message"] == "unclosed: file 'export.csv' was left open by test_it.py::test_open_file"
    )
    assert found["test_open_socket"]["notes"][0]["lines"][0].startswith("bound to 127.0.0.1:")


@pytest.mark.skipif(sys.platform == "win32", reason="a socket is no file descriptor there")
def test_it_does_not_matter_when_the_collector_runs(suite):
    source = """
    def test_open_socket_that_is_collected_early():
        gc.collect()  # One that is in an older generation than its cycle is closed by reference counting.
        Cycle(socket.socket())  # origin
        until_collected()

    def test_open_connection_that_is_collected_early():
        sqlite3.connect(":memory:")  # origin
        until_collected()

    def test_open_loop_that_is_collected_early():
        asyncio.new_event_loop()  # origin
        until_collected()

    def test_open_file_that_is_collected_later():
        gc.disable()
        Cycle(open(__file__))  # origin

    def test_in_which_it_is_collected():
        gc.enable()
        gc.collect()

    def test_collects_its_own():
        Cycle(socket.socket())
        gc.collect()

    def test_closed_before_it_is_collected():
        for handle in socket.socket(), open(__file__), sqlite3.connect(":memory:"), asyncio.new_event_loop():
            Cycle(handle).handle.close()
        del handle
        until_collected()

    def test_reference_counting():
        open(__file__).read()
        socket.socket()

    def test_its_number_lives_on():
        with open(__file__) as file:
            pass
        again = os.open(__file__, os.O_RDONLY)
        del file
        detached = Cycle(socket.socket()).handle.detach()
        until_collected()
        os.close(again), os.close(detached)

    @pytest.fixture
    def client():
        return {"socket": socket.socket()}

    def test_reference_counting_closes_a_fixtures_value(client):
        pass

    def test_lets_go_of_a_transaction(tmp_path):
        sqlite3.connect(tmp_path / "db").execute("begin exclusive")
        gc.collect()
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as second:
            second.execute("begin exclusive")
    """
    found = assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED))
    assert "garbage collector" in found["test_open_socket_that_is_collected_early"]["notes"][0]["lines"][0]


def test_whose_it_is(suite):
    suite.file(
        "conftest.py",
        """
        def pytest_runtest_call(item):
            item.config.log = open(__file__)
        """,
    )
    source = """
    import http.server

    def test_leaks_a_server():
        server = http.server.HTTPServer(("127.0.0.1", 0), None)
        threading.Thread(target=server.serve_forever, daemon=True).start()  # origin

    def test_leaks_a_subclass():
        sock = socket.socket()
        class Reader(threading.Thread):
            def run(self):
                NEVER.wait(), sock
        Reader(daemon=True).start()  # origin

    def test_makes_the_threads_current_loop():
        try:
            asyncio.set_event_loop(None)
            asyncio.get_event_loop()
        except RuntimeError:
            asyncio.set_event_loop(asyncio.new_event_loop())

    def test_leaks_a_thread_that_opens_it():
        opened = threading.Event()
        def work():
            with open(__file__):
                opened.set()
                NEVER.wait()
        threading.Thread(target=work, daemon=True).start()  # origin
        opened.wait()

    @pytest.mark.asyncio(loop_scope="module")
    async def test_leaks_a_task():
        async def hold(file):
            await asyncio.sleep(60)
        KEPT.append(asyncio.create_task(hold(open(__file__))))  # origin
        await asyncio.sleep(0)

    @pytest.mark.asyncio(loop_scope="module")
    async def test_its_transport_closes_on_the_next_turn():
        ours, theirs = socket.socketpair()
        theirs.close()
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
        asyncio.get_running_loop().call_soon(transport.close)
        KEPT.append(ours)

    @pytest.mark.asyncio(loop_scope="module")
    async def test_runs_that_turn():
        await asyncio.sleep(0)

    @pytest.fixture(scope="module")
    def idle_loop():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            yield loop
            loop.run_until_complete(asyncio.sleep(0))

    def test_its_transport_is_closed_but_the_loop_has_stopped(idle_loop):
        async def main():
            ours, theirs = socket.socketpair()
            with theirs:
                return await idle_loop.create_connection(asyncio.Protocol, sock=ours)
        idle_loop.run_until_complete(main())[0].close()

    def test_tools(capfd, caplog, monkeypatch, tmp_path_factory):
        tmp_path_factory.mktemp("folder")

    @pytest.mark.allow_leak(kind="unclosed", target="socket.socket")
    def test_allowed():
        KEPT.append(socket.socket())

    @pytest.fixture
    def kept():
        KEPT.append(socket.socket())  # origin
        return KEPT[-1]

    def test_open_beside_a_leak():
        leak()
        KEPT.append(socket.socket())  # origin

    def test_uses_a_fixture(kept):
        pass
    """
    others = [("thread", f"test_leaks_a_{name}") for name in ("server", "subclass", "thread_that_opens_it")]
    others += [("task", "test_leaks_a_task"), ("thread", "test_open_beside_a_leak"), ("unclosed", "kept")]
    assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED, *ASYNCIO), *others)


def test_a_pooled_connection_of_an_older_client(suite):
    source = """
    class Client:
        connection = None

        def send(self):
            if self.connection is None:
                self.connection = socket.socket()  # origin

    SHARED = Client()

    def test_first_use():
        SHARED.send()

    def test_open_client_of_its_own():
        KEPT.append(Client())
        KEPT[-1].send()
    """
    assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED))


def test_a_number_that_was_closed_and_is_in_use_again(suite):
    source = """
    def test_the_other_end_gets_it():
        reader, writer = os.pipe()
        os.close(writer)
        assert os.dup(reader) == writer
        os.close(reader)

    def test_the_same_end_gets_it():
        reader, writer = os.pipe()
        copy = os.dup(writer)
        os.close(writer)
        assert os.dup(copy) == writer
        os.close(reader)

    def test_the_same_file_gets_it(tmp_path):
        descriptor, path = tempfile.mkstemp(dir=tmp_path)
        os.close(descriptor)
        assert os.open(path, os.O_RDWR) == descriptor

    def test_open_although_its_copy_is_closed():
        reader, writer = os.pipe()  # origin
        os.close(reader), os.close(os.dup(writer))
    """
    assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED))


def test_what_a_closed_client_leaves_to_its_own_finalizer(suite):
    library = """
    import socket, warnings, weakref

    def close_all(idle):
        for each in idle:
            each.close()

    def complain(idle):
        warnings.warn("never closed", ResourceWarning)

    class Pool:
        def __init__(self, finalizer=close_all):
            self.idle = []
            weakref.finalize(self, finalizer, self.idle)

        def fetch(self, is_streamed=False):
            connection = socket.socket()
            self.idle += [] if is_streamed else [connection]
            return self, connection

    class Session:
        def __init__(self, *args):
            self.pool = Pool(*args)

        def get(self, *args):
            return self.pool.fetch(*args)

        def close(self):
            self.pool = None
    """
    suite.file("site-packages/lib.py", library)
    source = """
    import lib

    def get(session, *args):
        KEPT.extend([session, session.get(*args)])  # origin
        return session

    def test_closed(): get(lib.Session()).close()
    def test_dropped(): KEPT.append(lib.Session().get())
    def test_open_session(): get(lib.Session())
    def test_open_stream(): get(lib.Session(), True).close()
    def test_open_and_the_library_minds(): get(lib.Session(lib.complain)).close()
    def test_open_pool(): KEPT.append(lib.Pool().fetch())  # origin
    """
    assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED, "-o", "pythonpath=site-packages"))


def test_with_a_fake_file_system(suite):
    needs("pyfakefs")
    source = """
    FAKED = os.path.abspath("faked")

    def test_fake(fs):
        fs.create_dir(os.path.dirname(FAKED))
        KEPT.append(open(FAKED, "w"))

    def test_open_real():
        assert not os.path.exists(FAKED)
        KEPT.append(open(__file__))  # origin
    """
    assert_only_open_tests_are_blamed(suite(HELPERS + source, ENABLED, "-p", "pyfakefs.pytest_plugin"))


def test_it_is_not_even_imported_until_named_and_works_with_xdist_and_the_baseline(suite):
    source = """
    def test_open(request):
        KEPT.append(socket.socket())  # origin
        is_named = bool(request.config.option.threadguard_enable)
        assert ("pytest_threadguard.detectors.unclosed.detector" in sys.modules) == is_named
    """
    suite(HELPERS + source).assert_clean()
    assert_only_open_tests_are_blamed(suite.run(ENABLED, *XDIST))
    options = [ENABLED, "--threadguard-baseline=known.json"]
    suite.run(*options, "--threadguard-write-baseline")
    outcome = suite.run(*options)
    outcome.assert_clean()
    assert [each["kind"] for each in outcome.findings if each["baselined"]] == ["unclosed"]


def test_a_connection_may_be_closed_by_another_thread_while_we_look():
    connection = sqlite3.connect(":memory:")
    assert _connection_is_open(connection)
    connection.close()
    assert not _connection_is_open(connection)
