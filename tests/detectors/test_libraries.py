"""Threads that libraries keep by design, and tools that fake the clock, the disk or threads."""

import pytest
from harness import ASYNCIO, needs

BY_DESIGN = {
    "tqdm": "import io, tqdm; tqdm.tqdm(total=1, file=io.StringIO()).close()",
    "pycares": "import pycares; pycares.Channel(servers=['127.0.0.1']).close()",
    "trio": "import trio; trio.run(trio.to_thread.run_sync, int)",
    "anyio": "import anyio; anyio.run(anyio.to_thread.run_sync, int)",
    "joblib": "import joblib; joblib.Parallel(2)([joblib.delayed(int)()])",
    "fsspec": "import fsspec.asyn; fsspec.asyn.sync(fsspec.asyn.get_loop(), asyncio.to_thread, int)",
    "dask": "import dask; dask.delayed(int)().compute()",
}
# These start their threads through `_thread`. Each leaves one running.
RAW_BY_DESIGN = {
    "gevent": "import gevent; gevent.get_hub().threadpool.apply(threading.current_thread)",
    "execnet": "import execnet; KEPT.append(execnet.makegateway('popen'))",
}
SIMILAR_NAMES = ["tqdm_monitor", "Trio thread 0", "AnyIO worker thread", "pytest_timeout x", "pydevd.Reader"]


@pytest.mark.parametrize("library", BY_DESIGN)
def test_a_librarys_own_threads_are_ignored(suite, library):
    needs(library)
    source = f"@pytest.mark.threadguard(grace=5)\ndef test_it(): {BY_DESIGN[library]}"
    outcome = suite(source)
    outcome.assert_clean()
    assert [each for each in outcome.findings if each["kind"] == "thread"] == []
    assert "keep the interpreter" not in outcome.text


@pytest.mark.parametrize("library", RAW_BY_DESIGN)
def test_a_librarys_raw_threads_are_seen_and_then_ignored(suite, library):
    needs(library)
    outcome = suite(f"@pytest.mark.allow_leak(kind='process')\ndef test_it(): {RAW_BY_DESIGN[library]}")
    assert (outcome.status, [each for each in outcome.findings if each["kind"] != "process"]) == (0, [])
    suite.file("conftest.py", "from pytest_threadguard.runtime import known_code; known_code.BY_DESIGN.clear()")
    assert [each for each in suite.run().findings if each["target"].startswith(f"{library}.")]


def test_the_debuggers_threads_are_ignored(suite):
    needs("debugpy")
    suite("""
        def test_it():
            import debugpy._vendored.force_pydevd
            from _pydevd_bundle.pydevd_daemon_thread import PyDBDaemonThread

            class Debugger:
                created_pydb_daemon_threads = {}

            KEPT.append(Debugger())
            thread = PyDBDaemonThread(KEPT[0], (NEVER.wait, (), {}))
            thread.daemon = True
            thread.start()
    """).assert_clean()


def test_the_test_plugins_threads_are_ignored(suite):
    needs("pytest_rerunfailures")
    plugins = ["-p", "timeout", "-p", "rerunfailures", "-p", "xdist", "-n1"]
    outcome = suite("def test_it(): pass", *plugins, "--timeout=100", "--timeout-method=thread")
    assert (outcome.status, outcome.findings) == (0, [])


def test_a_similar_name_hides_nothing(suite):
    outcome = suite(f"def test_it(): [leak(name) for name in {SIMILAR_NAMES}]")
    assert [each["name"] for each in outcome.errors] == SIMILAR_NAMES


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_reused_worker_that_is_stuck_is_a_leak(suite, backend):
    needs(backend)
    outcome = suite(f"""
        import anyio

        async def abandon():
            started = threading.Event()

            async def work():
                await anyio.to_thread.run_sync(lambda: (started.set(), NEVER.wait()), abandon_on_cancel=True)

            async with anyio.create_task_group() as group:
                group.start_soon(work)
                while not started.is_set():
                    await anyio.sleep(0)
                group.cancel_scope.cancel()

        def test_it():
            anyio.run(abandon, backend="{backend}")
    """)
    assert (outcome.status, outcome.blamed()) == (1, [("thread", "test_it")])


def test_green_threads(suite):
    needs("gevent")
    suite.file("conftest.py", "from gevent import monkey; monkey.patch_all()")
    suite("""
        @pytest.mark.threadguard(grace=30)
        def test_about_to_end():
            threading.Timer(0.01, int).start()

        def test_leaks():
            leak()
    """).assert_blames(("thread", "test_leaks"))


@pytest.mark.parametrize(
    ("library", "faking"),
    [
        ("freezegun", "__import__('freezegun').freeze_time('2020-01-01')"),
        ("unittest", "mock.patch.multiple(time, monotonic=lambda: 0, sleep=None)"),
        ("unittest", "mock.patch('threading.enumerate', None)"),
    ],
)
def test_fakes_that_span_tests_change_nothing(suite, library, faking):
    needs(library)
    suite(f"""
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def fake():
            with {faking}:
                yield

        def test_leaks():
            leak()

        def test_last():
            pass
    """).assert_blames(("thread", "test_leaks"))


def test_a_fake_file_system_changes_nothing(suite):
    needs("pyfakefs")
    source = """
        def test_leaks(fs_module):
            leak(daemon=False)

        def test_last(fs_module):
            pass
    """
    suite(source, "-p", "pyfakefs.pytest_plugin").assert_blames(("thread", "test_leaks"))


def on_one_anyio_loop(backend):
    return f"""
        pytestmark = pytest.mark.anyio

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "{backend}"

        @pytest.fixture(scope="module", autouse=True)
        async def keeps_the_loop(anyio_backend):
            yield
"""


def test_what_is_handed_to_a_shared_anyio_worker_is_the_submitters(suite):
    needs("anyio")
    suite(
        f"""{on_one_anyio_loop("asyncio")}
        import anyio

        async def test_starts_the_worker():
            await anyio.to_thread.run_sync(int)

        async def test_its_job_leaks():
            await anyio.to_thread.run_sync(leak)

        async def test_abandons_its_job():
            with anyio.CancelScope() as scope:
                job = lambda: (anyio.from_thread.run_sync(scope.cancel), NEVER.wait())
                await anyio.to_thread.run_sync(job, abandon_on_cancel=True)  # origin

        async def test_bystander():
            await anyio.to_thread.run_sync(int)
        """,
        "-p",
        "anyio",
    ).assert_blames(("thread", "test_its_job_leaks"), ("thread", "test_abandons_its_job"))


def test_anyios_worker_process_is_ignored_while_its_loop_lives_on(suite):
    needs("trio")
    suite(
        f"""{on_one_anyio_loop("trio")}
        import anyio.to_process

        async def test_starts_the_worker():
            await anyio.to_process.run_sync(int)

        async def test_later():
            pass
        """,
        "-p",
        "anyio",
    ).assert_clean()


def test_a_closed_websockets_heartbeat_is_ignored(suite):
    needs("aiohttp")
    suite(
        """
        from aiohttp import test_utils, web

        async def echo(request):
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            async for message in socket:
                await socket.send_str(message.data)
            return socket

        async def test_it():
            app = web.Application()
            app.router.add_get("/", echo)
            async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
                async with client.ws_connect("/", heartbeat=600) as socket:
                    await socket.send_str("hello")
                    await socket.receive()
        """,
        *ASYNCIO,
    ).assert_clean()
