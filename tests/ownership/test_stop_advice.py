"""Advice is proved by following it: a second run calls what the first one advised, and must be clean."""

import json
import re

import pytest
from harness import ASYNCIO, needs

LIBRARY = """
import asyncio, queue, socket, threading, time

def spawn(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread

class Flagged:
    def start(self):
        self.is_running = True
        spawn(self._work)

    def _work(self):
        while self.is_running:
            time.sleep(0.005)

    def close(self):  # It comes first by name.
        self.history = []

    def disconnect(self):
        self.is_running = False

class Fed:
    def __init__(self):
        self._inbox = queue.Queue()
        self._worker = threading.Thread(target=self._inbox.get, daemon=True)

    def send(self):
        self._worker.start()

    def shutdown(self):
        self._tell()

    def _tell(self):
        self._inbox.put(None)

class Ticker:
    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._next = self._loop.call_later(60, print)

    def close(self):
        self._loop.stop()

    def stop(self):
        self._next.cancel()

class Reader:
    def __init__(self):
        self._tasks = []
        task = asyncio.create_task(asyncio.sleep(60))
        self._tasks.append(task)

    async def aclose(self):
        for each in self._tasks:
            each.cancel()
        await asyncio.wait(self._tasks)

def connect():
    client = Fed()
    client.send()
    return client

def notify():
    Fed().send()

def relay():
    spawn(spawn, threading.Event().wait).join()

class Careless:
    def __init__(self):
        self._log = open(__file__)
        self._log.close()
        self._worker = spawn(threading.Event().wait)

    def close(self):
        self._log.close()
        self._worker = None

class Impatient:
    def __init__(self):
        self._worker = spawn(threading.Event().wait)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self._worker.join(0)

class Marked(Impatient):
    def close(self):
        self._is_closed = True
        super().close()
"""
FOLLOWER = """
import inspect, json, pathlib
import lib

ADVISED = json.loads(pathlib.Path("advised.json").read_text())

@pytest.fixture
async def keep(request):
    kept = []
    yield lambda obj: (kept.append(obj), KEPT.append(obj))[0] or obj
    if method := ADVISED.get(request.node.name):
        if inspect.isawaitable(result := getattr(kept[0], method)()):
            await result
"""


def advice_of(outcome):
    assert not outcome.report["unchecked"]
    return {each["test"].split("::")[-1]: each["fix"] for each in outcome.errors}


@pytest.fixture
def run(suite):
    suite.file("site-packages/lib.py", LIBRARY)

    def run(source, advised, *args, **settings):
        suite.file("advised.json", json.dumps(advised))
        return suite(FOLLOWER + source, "-o", "pythonpath=site-packages", *ASYNCIO, *args, **settings)

    return run


def assert_following_it_works(run, source, expected, *args):
    fixes = advice_of(run(source, {}, *args, grace="0"))
    named = {test: re.match(r"(?:call|await) (\w+\.\w+)\(\)|", fix)[1] or fix for test, fix in fixes.items()}
    assert named == expected
    followed = run(source, {test: method.partition(".")[2] for test, method in named.items()}, *args, grace="30")
    followed.assert_blames()
    # gRPC's own thread may raise when its channel is closed.
    assert {kind for kind, _ in followed.blamed("warn")} <= {"lost-error"}


def test_made_up_libraries_and_the_standard_one(run):
    source = """
import http.server, multiprocessing

def test_flag(keep): keep(lib.Flagged()).start()
def test_queue(keep): keep(lib.Fed()).send()
def test_factory(keep): keep(lib.connect())
async def test_timer(keep): keep(lib.Ticker())
async def test_task(keep): keep(lib.Reader())
def test_feeder(keep): keep(multiprocessing.Queue()).put(1)
def test_manager(keep): keep(multiprocessing.Manager())

def test_one_of_two(keep):
    keep(lib.Flagged()).start()
    other = lib.Flagged()
    other.disconnect()

def test_server(keep):
    server = keep(http.server.HTTPServer(("127.0.0.1", 0), None))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
"""
    expected = {
        "test_flag": "Flagged.disconnect",
        "test_queue": "Fed.shutdown",
        "test_factory": "Fed.shutdown",
        "test_timer": "Ticker.stop",
        "test_task": "Reader.aclose",
        "test_feeder": "Queue.close",
        "test_manager": "SyncManager.shutdown",
        "test_one_of_two": "Flagged.disconnect",
        "test_server": "HTTPServer.shutdown",
    }
    assert_following_it_works(run, source, expected)


def test_real_libraries(run):
    for library in "aiosqlite", "apscheduler", "grpc", "tornado", "watchdog":
        needs(library)
    source = """
import aiosqlite, grpc, socket, tornado.ioloop
from apscheduler.schedulers.background import BackgroundScheduler
from watchdog.observers.polling import PollingObserver

def test_scheduler(keep): keep(BackgroundScheduler(timezone="UTC")).start()
def test_observer(keep): keep(PollingObserver(timeout=0.01)).start()
async def test_periodic(keep): keep(tornado.ioloop.PeriodicCallback(print, 60_000)).start()

async def test_database(keep):
    connection = keep(aiosqlite.connect(":memory:"))
    connection._thread.daemon = True
    await connection

def test_channel(keep):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        channel = keep(grpc.insecure_channel(f"127.0.0.1:{deaf.getsockname()[1]}", [("grpc.enable_http_proxy", 0)]))
        channel.subscribe(lambda state: None)
"""
    expected = {
        "test_scheduler": "BackgroundScheduler.shutdown",
        "test_observer": "PollingObserver.stop",
        "test_periodic": "PeriodicCallback.stop",
        "test_database": "Connection.close",
        "test_channel": "Channel.close",
    }
    assert_following_it_works(run, source, expected)


def test_the_client_that_holds_a_handle(run):
    needs("sqlalchemy")
    source = """
import sqlalchemy, sqlalchemy.orm

def test_connection(keep):
    with keep(sqlalchemy.create_engine("sqlite://")).connect():
        pass

def test_session(keep):
    with sqlalchemy.orm.Session(keep(sqlalchemy.create_engine("sqlite://"))) as session:
        session.execute(sqlalchemy.text("select 1"))
"""
    expected = dict.fromkeys(["test_connection", "test_session"], "Engine.dispose")
    assert_following_it_works(run, source, expected, "--threadguard-enable=unclosed")


def test_no_method_is_named_that_would_not_work_or_was_called(run):
    source = """
class Mine:
    def __init__(self): self.worker = leak()
    def close(self): ...

def tidy(obj): obj.close()

def test_does_not_end_it(): KEPT.append(lib.Careless())
def test_has_no_handle(): lib.notify()
def test_has_none_on_what_that_starts(): lib.relay()
def test_called(): lib.Impatient().close()
def test_left_its_mark(keep): tidy(keep(lib.Marked()))

def test_called_by_with():
    with lib.Impatient():
        pass

def test_own_called(): Mine().close()
def test_own_not_called(): Mine()

def test_own_called_despite_a_failure():
    mine = Mine()
    try:
        assert False
    finally:
        mine.close()

def test_own_called_before_a_failure():
    Mine().close()
    assert False

@pytest.mark.parametrize("end", [pytest.fail, pytest.skip], ids=["fail", "skip"])
def test_cut_short(end):
    mine = Mine()
    end()
    mine.close()

@pytest.fixture
def half_made():
    mine = Mine()
    assert False
    yield
    mine.close()

def test_set_up_cut_short(half_made): ...
"""
    fixes = advice_of(run(source, {}, grace="0"))
    for test in "test_cut_short[fail]", "test_cut_short[skip]", "test_set_up_cut_short":
        assert fixes.pop(test).startswith("call Mine.close() in a finally block or a fixture's teardown")
    for test in "test_own_called_despite_a_failure", "test_own_called_before_a_failure":
        assert fixes.pop(test) == fixes["test_own_called"]
    assert fixes.pop("test_own_called") == "change Mine.close(): it must end this thread and wait for it"
    assert fixes.pop("test_own_not_called").startswith("call Mine.close(), ")
    assert [fix.partition(", in the test")[0] for fix in fixes.values()] == [
        "lib started it, so end it through what lib gave you"
    ] * 6


def test_nor_a_step_of_a_servers_exit_or_the_closing_of_a_loop(run):
    needs("uvicorn"), needs("tornado")
    source = """
import tornado.ioloop, uvicorn

async def app(scope, receive, send): ...

def test_server():
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, lifespan="off", log_config=None))
    threading.Thread(target=server.run, daemon=True).start()

async def test_timer():
    tornado.ioloop.IOLoop.current().call_later(60, print)
"""
    fixes = advice_of(run(source, {}, grace="0"))
    assert [fix.partition(",")[0] for fix in fixes.values()] == [
        "signal it to stop and join it",
        "keep the handle and cancel it",
    ]
