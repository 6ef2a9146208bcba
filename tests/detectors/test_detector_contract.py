"""One contract for every leak detector."""

from pathlib import Path

import pytest
from harness import ASYNCIO

SOCKET_PLUGIN = Path(__file__).parents[2] / "examples/socket_plugin/conftest.py"

# For each kind: start() makes one and gives back a function that ends it and waits.
# start(seconds) makes one that ends by itself.
IN_BACKGROUND_LOOP = """
        LOOP = asyncio.new_event_loop()
        threading.Thread(target=LOOP.run_forever, daemon=True).start()

        def on_loop(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result()
"""
KINDS = {
    "thread": """
        def start(seconds=600):
            stop = threading.Event()
            thread = threading.Thread(target=stop.wait, args=(seconds,), daemon=True)
            thread.start()  # origin
            return lambda: (stop.set(), thread.join())
    """,
    "job": """
        POOL = ThreadPoolExecutor(8)

        def start(seconds=600):
            stop = threading.Event()
            future = POOL.submit(stop.wait, seconds)  # origin
            return lambda: (stop.set(), future.result())
    """,
    "task": f"""{IN_BACKGROUND_LOOP}
        def start(seconds=600):
            async def make():
                return asyncio.create_task(asyncio.sleep(seconds))  # origin

            async def end():
                task.cancel()
                await asyncio.wait([task])

            task = on_loop(make())
            return lambda: on_loop(end())
    """,
    "loop-timer": f"""{IN_BACKGROUND_LOOP}
        def start(seconds=600):
            async def make():
                return LOOP.call_later(seconds, int)  # origin

            async def end():
                timer.cancel()

            timer = on_loop(make())
            return lambda: on_loop(end())
    """,
    "process": """
        def start(seconds=600):
            code = "import sys; sys.stdin.read()" if seconds == 600 else "pass"
            child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)  # origin
            KEPT.append(child)
            return child.communicate
    """,
    "resource": """
        class Lease:
            def stop(self):
                pass

        def start(seconds=None):
            lease = Lease()  # origin
            if seconds:
                threading.Timer(seconds, lease.stop).start()
            return lease.stop

        pytestmark = pytest.mark.must_stop([Lease])
    """,
    "socket": """
        import socket

        def start(seconds=None):
            KEPT.append(connection := socket.socket())  # origin
            if seconds:
                threading.Timer(seconds, connection.close).start()
            return connection.close
    """,
}
CONTRACT = """
        @pytest.fixture(scope="module")
        def tidy_wide():
            yield (end := start())
            end()

        @pytest.fixture(scope="module")
        def leaky_wide():
            start()

        def test_leaks():
            start()

        def test_clean_twin():
            start()()

        @pytest.mark.threadguard(grace=30)
        def test_slow_exit():
            start(0.05)

        def test_wide(tidy_wide, leaky_wide):
            pass

        def test_bystander():
            pass
"""


@pytest.mark.parametrize("kind", KINDS)
def test_contract(suite, kind):
    if kind == "socket":
        suite.file("conftest.py", SOCKET_PLUGIN.read_text(encoding="utf-8"))
    outcome = suite(KINDS[kind].rstrip() + "\n" + CONTRACT, *ASYNCIO)
    outcome.assert_blames((kind, "test_leaks"), (kind, "leaky_wide"))
    assert outcome.at("warn") == []
