"""Exploring never fails correct code, never hangs, and says when it cannot be sure."""

import sys

from harness import ASYNCIO

MARKED = """
import queue, socket, unittest
pytestmark = pytest.mark.explore_schedules(count=15)


def two_workers():
    done = []
    together(lambda: done.append(1), lambda: done.append(2))
    assert sorted(done) == [1, 2]
"""


def reasons(outcome):
    return {each["test"].split("::")[-1]: each["reason"] for each in outcome.report["unchecked"]}


def test_correct_code_passes_conclusively(suite):
    outcome = suite(
        MARKED
        + """
import http.server, multiprocessing, sqlite3, urllib.request

def test_timeouts_wait_for_held_threads():
    event = threading.Event()
    thread = threading.Thread(target=lambda: event.set())
    thread.start()
    assert event.wait(30)
    thread.join(30)
    assert not thread.is_alive()

def test_timeouts_expire():
    def wait():
        began = time.time()
        with pytest.raises(queue.Empty):
            queue.SimpleQueue().get(timeout=0.01)
        assert not threading.Semaphore(0).acquire(timeout=0.01)
        assert time.time() - began >= 0.019
    together(wait, wait)

def test_spinning_on_a_sleeper_and_on_the_clock():
    flag = []
    def spin():
        while not flag:
            pass
        end = time.perf_counter() + 0.02
        while time.perf_counter() < end:
            time.sleep(0)
    together(spin, lambda: (time.sleep(0.02), flag.append(1)))

@pytest.mark.parametrize("turns", [1, 200])
def test_spinning_with_a_deadline(turns):
    done, lock = [], threading.Lock()
    def work():
        for turn in range(turns):
            with lock:
                done.append(turn)
    thread = threading.Thread(target=work)
    thread.start()
    end = time.monotonic() + 0.5
    while len(done) < turns: assert time.monotonic() < end
    thread.join()

def test_a_lock_written_in_c():
    lock, seen = multiprocessing.Lock(), []
    def work():
        with lock:
            seen.append(len(seen))
    together(work, work)
    assert seen == [0, 1]

def test_a_server_on_loopback():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        client = http.client.HTTPConnection(*server.server_address)
        client.request("GET", "/")
        assert client.getresponse().status == 204
        client.close()
        server.shutdown()
        thread.join()

@pytest.mark.explore_schedules(count=4)
def test_a_child_process():
    subprocess.run([sys.executable, "-S", "-c", "pass"], timeout=60, check=True)
    two_workers()

def test_fixtures_of_pytest(tmp_path, caplog, capsys, monkeypatch, recwarn, record_property):
    (tmp_path / "new").mkdir()
    record_property("once", 1)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    together(lambda: logging.warning("hello"), lambda: print("world"))
    assert caplog.messages == ["hello"]
    assert capsys.readouterr().out == "world\\n"

@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_always_raises():
    together(lambda: 1 / 0, two_workers)

@pytest.mark.allow_leak
def test_an_allowed_leak():
    leak()
    two_workers()
    assert sum(thread.name == "leaked" for thread in threading.enumerate()) <= 2

class TestFreshInstance:
    def test_method(self):
        assert not vars(self)
        self.used = True
        two_workers()

class Case(unittest.TestCase):
    def setUp(self):
        self.items = []

    def test_case(self):
        for number in range(2):
            with self.subTest(number=number):
                together(lambda: self.items.append(1), lambda: self.items.append(2))
        self.assertEqual(len(self.items), 4)

async def test_timers_keep_their_order():
    loop, order = asyncio.get_running_loop(), []
    for number in range(3):
        loop.call_later(0.01 + number / 10_000, order.append, number)
    await asyncio.sleep(0.02)
    assert order == [0, 1, 2]

async def test_ready_tasks_keep_their_order():
    order = []
    async def note(name, delay):
        await asyncio.sleep(0)
        order.append(name)
        await asyncio.sleep(delay)
    tasks = [asyncio.create_task(note(name, 0.001)) for name in "abc"]
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert order == list("abc")
    await asyncio.wait_for(asyncio.gather(*tasks), 30)
""",
        *ASYNCIO,
        "-v",
        grace="30",
    )
    outcome.assert_clean()
    assert reasons(outcome) == {}
    assert outcome.text.count("schedules passed") == len(outcome.junit) == 15
    assert [len(case.findall("properties/property")) for case in outcome.junit].count(1) == 1


def test_it_says_why_it_cannot_be_sure(suite):
    outcome = suite(
        MARKED
        + """
RUNS = {"once": [], "few": [], "alternate": [], "stuck": []}
REAL = {"sleep": time.sleep}

def test_no_choice():
    assert sum(range(3)) == 3

@pytest.mark.parametrize("kind", ["once", "few", "alternate"])
def test_unrepeatable(kind):
    RUNS[kind].append(1)
    two_workers()
    count = len(RUNS[kind])
    assert {"once": count == 1, "few": count < 6, "alternate": count % 2}[kind]

def test_sees_the_scheduler():
    two_workers()
    assert sys.gettrace() is None

@pytest.mark.explore_schedules(count=1_000_000, time_limit=3)
def test_too_many():
    two_workers()
    REAL["sleep"](0.3)

@pytest.mark.explore_schedules(time_limit=2)
def test_polls_for_ever():
    RUNS["stuck"].append(1)
    while len(RUNS["stuck"]) > 1:
        time.sleep(0.01)

@pytest.fixture(scope="module")
def shared_pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool

def test_older_thread(shared_pool):
    assert shared_pool.submit(time.sleep, 0.01).result(30) is None

def test_idle_older_thread_does_not_matter(shared_pool):
    two_workers()
""",
        grace="30",
    )
    outcome.assert_clean()
    said = reasons(outcome)
    assert all(reason.startswith("inconclusive: ") for reason in said.values())
    assert "no schedule had a choice" in said.pop("test_no_choice")
    assert "cannot be repeated" in said.pop("test_unrepeatable[once]")
    assert "cannot be repeated" in said.pop("test_unrepeatable[few]")
    assert said.pop("test_unrepeatable[alternate]")
    assert "under every schedule" in said.pop("test_sees_the_scheduler")
    assert "time limit" in said.pop("test_too_many")
    assert "time limit" in said.pop("test_polls_for_ever")
    assert "which it did not start" in said.pop("test_older_thread")
    assert said == {}


def test_a_normal_run_that_fails_or_hangs_is_a_failed_test(suite):
    ways = ["spinning", "joining"] + ["sleeping"] * (sys.platform != "win32")  # no signal ends a sleep there
    outcome = suite(
        MARKED
        + f"WAYS = {ways}"
        + """
LOCK, RUNS = threading.Lock(), []

def test_fails():
    RUNS.append(1)
    assert False

@pytest.mark.explore_schedules(time_limit=0.5)
@pytest.mark.parametrize("how", WAYS)
def test_hangs(how):
    def spin():
        while True:
            pass
    {"sleeping": lambda: time.sleep(3600), "spinning": spin, "joining": lambda: together(spin)}[how]()

def test_always_deadlocks():
    other, barrier = threading.Lock(), threading.Barrier(2)
    def work(first, second):
        first.acquire()
        barrier.wait()
        second.acquire()
    together(lambda: work(LOCK, other), lambda: work(other, LOCK))

@pytest.mark.explore_schedules(severity="off")
def test_the_run_goes_on():
    assert RUNS == [1]
    assert not LOCK.locked()
    assert threading.active_count() == 1
""",
        grace="30",
    )
    assert outcome.blamed() == [("deadlock", "test_always_deadlocks")]
    hung = {f"test_hangs[{how}]" for how in ways}
    assert outcome.failed == {"test_fails", "test_always_deadlocks", *hung}
    assert "did not finish within its time limit of 0.5 s" in outcome.text
    assert reasons(outcome) == {}
