"""Lazily started workers of older objects, each beside the twin that must stay an error."""

import pytest
from harness import ASYNCIO

LIBRARY = """
import threading

def spawn(owner=None):
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread

class Engine:
    def __init__(self):
        self.idle = []

    def connect(self):
        return Connection(self)

    def start(self):
        self.idle.append(spawn())

    def fire_and_forget(self):
        spawn()

    def dispose(self): ...

class Connection:
    def __init__(self, engine):
        self.engine = engine

    def open(self):
        self.worker = spawn()
        return self

    def close(self):
        self.engine.idle.append(self.worker)
"""
SUITE = """
import enum, functools, queue, weakref
import lib

ENGINE, REGISTRY, KEYED, LOCAL = lib.Engine(), [], {}, threading.local()
SEARCHED = []
plain = early = either = reset = replaced = engine = configured = None
is_started = False

def get_plain():
    global plain
    if plain is None:
        plain = leak()

def get_early():
    global early
    with threading.Lock():
        if early is not None:
            return early
        early = leak()

def get_either():
    global either
    either = either or leak()

def get_keyed():
    worker = KEYED.get("a")
    if worker is None:
        KEYED["a"] = leak()

def get_by_except():
    try:
        return KEYED["b"]
    except KeyError:
        KEYED["b"] = leak()

def get_local():
    if not hasattr(LOCAL, "worker"):
        LOCAL.worker = leak()

def ensure_started():
    global is_started
    if not is_started:
        is_started = True
        leak()

def get_reset():
    global reset
    if reset is None:
        reset = leak()

def get_replaced():
    global replaced
    if replaced is None:
        replaced = leak()

def get_engine():
    global engine
    if engine is None:
        engine = lib.Engine()
    return engine

@functools.cache
def cached_engine():
    return lib.Engine()

def keyed_engine():
    if "engine" not in KEYED:
        KEYED["engine"] = lib.Engine()
    return KEYED["engine"]

class Service:
    instance, enabled = None, True

    def __init__(self):
        self.worker, self.workers = None, []

    @classmethod
    def shared(cls):
        if cls.instance is None:
            cls.instance = cls()
            cls.instance.worker = leak()

    @property
    def is_running(self):
        return self.worker is not None

    def send(self):
        if self.is_running:
            return
        self.worker = leak()

    def start(self):
        if self.worker is None:
            self.worker = leak()

    def follow(self):
        if self.enabled:
            self.workers.append(leak())

State = enum.Enum("State", "NEW RUNNING")

class Pool:
    state = State.NEW

    def submit(self):
        if self.state is State.NEW:
            self.launch()

    def launch(self):
        self.state, self.worker = State.RUNNING, leak()

class Borg:
    shared = {"worker": None}

    def __init__(self):
        self.__dict__ = self.shared

    def send(self):
        if self.worker is None:
            self.worker = leak()

    def spawn(self):
        if self.worker is not None:
            self.last = leak()

@functools.cache
def table():
    return {}

def get_from_cached_table():
    workers = table()
    if "a" not in workers:
        workers["a"] = leak()

def get_by_name():
    if not any(thread.name == "janitor" for thread in threading.enumerate()):
        leak("janitor")

def get_by_search():
    if next((each for each in SEARCHED if each.name == "a"), None) is None:
        SEARCHED.append(leak("a"))

def add_up_to_a_bound():
    if len([each for each in SEARCHED if each.is_alive()]) < 100:
        SEARCHED.append(leak())

class Shipper(logging.Handler):
    def __init__(self):
        super().__init__()
        self.worker = leak()

def set_up_logging():
    logger = logging.getLogger("shipped")
    if not logger.handlers:
        logger.addHandler(Shipper())

class Account:
    everyone, by_id = weakref.WeakSet(), {}

    @functools.cache
    def client(self):
        return leak()

    def join(self):
        if self not in self.everyone:
            self.everyone.add(self)
            self.worker = leak()

    def register(self):
        if id(self) not in self.by_id:
            self.by_id[id(self)] = leak()

ACCOUNT, BOX, IDLE, account = Account(), [None], queue.LifoQueue(), None

def get_account():
    global account
    if account is None:
        account = Account()
    return account

class Reusable(Service):
    @classmethod
    def get(cls):
        if not hasattr(LOCAL, "reusable"):
            LOCAL.reusable = cls()
        return LOCAL.reusable

class Container:
    def __init__(self):
        self.service, self.by_name, self.latest = None, {}, None

    def resolve(self):
        if self.service is None:
            self.service = Service()
        return self.service

    def named(self):
        if "a" not in self.by_name:
            self.by_name["a"] = Service()
        return self.by_name["a"]

    def create(self):
        self.latest = Service()
        return self.latest

CONTAINER = Container()

def get_boxed():
    if BOX[0] is None:
        BOX[0] = leak()

def borrow():
    try:
        worker = IDLE.get_nowait()
    except queue.Empty:
        worker = leak()
    IDLE.put(worker)

def on_pool(pool):
    return lambda: pool.submit()

decorated = on_pool(Pool())
LAZY, STARTED, FEEDS = Service(), Service(), Service()

@pytest.fixture(scope="module")
def configure():
    global configured
    configured = lib.Engine()

def test_kept_plain(): get_plain()
def test_kept_early(): get_early()
def test_kept_either(): get_either()
def test_kept_keyed(): get_keyed()
def test_kept_by_except(): get_by_except()
def test_kept_local(): get_local()
def test_kept_flag(): ensure_started()
def test_kept_by_closure_and_state(): decorated()
def test_kept_by_shared_state(): Borg().send()
def test_kept_by_cached_table(): get_from_cached_table()
def test_kept_by_name(): get_by_name()
def test_kept_by_search(): get_by_search()
def test_kept_by_a_logger(): set_up_logging()
def test_kept_by_cached_method(): ACCOUNT.client()
def test_kept_by_cached_method_of_a_getters_object(): get_account().client()
def test_kept_by_a_getter_of_its_class(): Reusable.get().send()
def test_kept_by_a_getter_of_an_older_object(): CONTAINER.resolve().send()
def test_kept_by_a_keyed_getter_of_that(): CONTAINER.named().send()
def test_kept_boxed(): get_boxed()
def test_kept_in_a_queue(): borrow()
def test_kept_by_class(): Service.shared()
def test_kept_by_older_object(): LAZY.send()
def test_kept_returned_to_pool(): ENGINE.connect().open().close()
def test_kept_by_getters_engine(): get_engine().connect().open().close()
def test_kept_by_keyed_engine(): keyed_engine().connect().open().close()
def test_kept_by_cached_engine(): cached_engine().connect().open().close()
def test_kept_by_fixtures_engine(configure): configured.connect().open().close()

def test_kept_by_late_import():
    import late
    late.ENGINE.connect().open().close()

def test_no_check_in_the_test_either(threadguard):
    with threadguard.no_leaks():
        ENGINE.connect().open().close()

def test_dropped_later(): get_replaced()

def test_drops_it():
    global replaced
    replaced = None

def test_leaks_own_object(): KEPT.append(Service()), KEPT[-1].send()
def test_leaks_by_asking(): STARTED.start()
def test_leaks_by_asking_a_library(): ENGINE.start()
def test_leaks_on_each_call(): FEEDS.follow()
def test_leaks_into_shared_state(): Borg().spawn()
def test_leaks_into_a_bounded_list(): add_up_to_a_bound()
def test_leaks_into_a_logger(): logging.getLogger("shipped").addHandler(Shipper())
def test_leaks_by_its_own_objects_cached_method(): Account().client()
def test_leaks_under_its_own_object_as_key(): KEPT.append(Account()), KEPT[-1].join()
def test_leaks_under_the_id_of_that(): Account().register()
def test_leaks_what_an_older_object_only_remembers(): CONTAINER.create().send()
def test_leaks_unheld(): ENGINE.fire_and_forget()
def test_leaks_connection(): KEPT.append(ENGINE.connect().open())
def test_leaks_own_engine(): KEPT.append(lib.Engine()), KEPT[-1].connect().open().close()

def test_leaks_after_a_check():
    assert not REGISTRY
    REGISTRY.append(leak())

def test_leaks_what_is_reset(monkeypatch):
    monkeypatch.setitem(globals(), "reset", None)
    get_reset()
"""


@pytest.fixture
def library(suite):
    suite.file("site-packages/lib.py", LIBRARY)
    suite.file("site-packages/late.py", "import lib\nENGINE = lib.Engine()")
    return "-o", "pythonpath=site-packages"


def names(prefix):
    return sorted(line[4:].partition("(")[0] for line in SUITE.splitlines() if line.startswith(f"def {prefix}"))


def test_what_an_older_holder_keeps_is_the_sessions(suite, library):
    outcome = suite(SUITE, *library, grace="0")
    assert outcome.blamed() == [("thread", name) for name in names("test_leaks")]
    kept = sorted(each["during"].partition("::")[2] for each in outcome.at("info"))
    assert kept == [*names("test_kept"), "test_no_check_in_the_test_either"]
    [dropped] = outcome.at("warn")
    assert (dropped["during"], dropped["owner"]["type"]) == ("test_it.py::test_dropped_later", "session")
    assert "test_it.replaced kept it" in outcome.text


def test_what_a_kept_thread_has_started_goes_with_it(suite):
    suite("""
        worker, is_ready = None, threading.Event()

        def supervise():
            leak()
            is_ready.set()
            NEVER.wait()

        def test_first_user():
            global worker
            if worker is None:
                worker = threading.Thread(target=supervise, daemon=True)
                worker.start()
            is_ready.wait()
    """).assert_clean()


def test_a_singletons_task_is_the_sessions_only_on_a_loop_that_lasts(suite):
    source = """
        class Bus:
            task = None

            async def publish(self):
                if self.task is None:
                    self.task = asyncio.create_task(self.flush())  # origin
                await asyncio.sleep(0)

            async def start(self):
                await self.publish()

            async def flush(self):
                self.helper = asyncio.create_task(asyncio.sleep(60))  # origin
                await asyncio.gather(asyncio.sleep(60), asyncio.sleep(60))

        LAZY, STARTED, ON_OWN_LOOP = Bus(), Bus(), Bus()
        lasting = pytest.mark.asyncio(loop_scope="module")

        @lasting
        async def test_first_user(): await LAZY.publish()

        @lasting
        async def test_asks(): await STARTED.start()

        @lasting
        async def test_own_object(): KEPT.append(Bus()), await KEPT[-1].publish()

        async def test_own_loop(): await ON_OWN_LOOP.publish()
    """
    outcome = suite(source, *ASYNCIO)
    outcome.assert_blames(*[("task", name) for name in ("test_asks", "test_own_object", "test_own_loop")] * 2)
    assert outcome.at("warn") == []


def test_replaying_a_guard_runs_none_of_the_users_code(suite):
    suite("""
        CALLS = []

        def spy(result):
            return lambda *args: CALLS.append(result) or result

        class Meta(type):
            __eq__, __hash__ = spy(False), type.__hash__

        class Spy(metaclass=Meta):
            __bool__, __len__, __eq__, __lt__, __contains__, __getattr__, __getitem__, ask = map(spy, [True, 1] * 4)
            __hash__, lazy = spy(0), property(spy(2))

        class Table(dict):
            __contains__, __len__, __missing__, get = map(spy, [True, 1, 2, 3])

        SPY, TABLE, worker = Spy(), Table(), None

        def test_first_user():
            global worker
            if SPY and len(SPY) and SPY == 1 and SPY < 1 and 1 in SPY and SPY.a and SPY[0] and SPY.lazy and SPY.ask():
                if TABLE and SPY in TABLE and "a" in TABLE and TABLE[SPY] and TABLE.get("a") or worker is None:
                    if worker is None:
                        worker = leak()
            CALLS.clear()

        def test_nothing_was_called():
            assert CALLS == []
    """).assert_clean()


def test_a_finding_names_the_object_to_stop(suite, library):
    outcome = suite(
        """
        import http.server, lib

        ENGINE = lib.Engine()

        class Client:
            def start_channels(self): self.worker = leak()
            def send(self): self.worker = leak()
            def stop_channels(self): ...
            def close(self): ...

        class Poller:
            def __init__(self): self.task = asyncio.create_task(asyncio.sleep(60))
            async def aclose(self): ...

        @pytest.fixture
        def client():
            return Client()  # made

        def test_counterpart():
            Client().start_channels()  # made

        def test_lazy(client):
            KEPT.append(client), client.send()

        def test_connection():
            connection = ENGINE.connect()  # made
            connection.open()
            KEPT.append(connection)

        def test_engine():
            KEPT.append(lib.Engine())  # made
            KEPT[-1].connect().open().close()

        def test_server():
            server = http.server.HTTPServer(("127.0.0.1", 0), None)  # made
            threading.Thread(target=server.serve_forever, daemon=True).start()

        def test_task():
            async def main():
                KEPT.append(Poller())  # made
            asyncio.run(main())

        def test_plain():
            leak()
        """,
        *library,
        grace="0",
    )
    *held, plain = outcome.errors
    assert [each["fix"].partition(",")[0] for each in held] == [
        "call Client.stop_channels()",
        "call Client.close()",
        "lib started it",  # Neither close() nor dispose() of this library ends the thread.
        "lib started it",
        "call HTTPServer.shutdown()",
        "await Poller.aclose()",
    ]
    assert [each["object"]["origin"]["source"][-6:] for each in held if each["object"]] == ["# made"] * 4
    assert (held[0]["object"]["type"], plain["object"]) == ("test_it.Client", None)
