"""`--threadguard-enable=blocked-loop` goes by the call, in every test without the marker."""

import pytest
from harness import ASYNCIO

SOURCE = """
    import multiprocessing, socket
    import early

    CHILD = [sys.executable, "-c", ""]

    async def test_sleep():
        for _ in range(3):
            time.sleep(0.001)  # origin

    async def test_imported_before_the_run():
        early.pause()

    def test_callback_in_another_thread():
        async def main():
            asyncio.get_running_loop().call_soon(lambda: time.sleep(0.001))  # origin
            await asyncio.sleep(0)
        together(lambda: asyncio.run(main()))

    async def test_socket():
        near, far = socket.socketpair()
        with near, far:
            far.send(b"x")
            near.recv(1)  # origin

    async def test_child():
        subprocess.run(CHILD, timeout=60)  # origin

    async def test_process():
        context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
        reader, writer = context.Pipe()
        (child := context.Process(target=reader.poll, args=[60])).start()
        child.join(0)
        writer.send(None)
        child.join()  # origin
        child.join()

    GO = threading.Event()

    @pytest.mark.allow_leak(kind="thread")
    def test_leaves_a_thread():
        async def main():
            early.pause()
        KEPT.append(threading.Thread(target=lambda: GO.wait() and asyncio.run(main())))
        KEPT[-1].start()

    def test_beside_that_thread():
        GO.set()
        KEPT[-1].join()
        async def main():
            early.pause()
        asyncio.run(main())

    async def test_sockets_that_do_not_wait():
        near, far = socket.socketpair()
        with near, far, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
            near.setblocking(False)
            far.send(b"x")
            await asyncio.get_running_loop().sock_recv(near, 1)
            with pytest.raises(BlockingIOError):
                near.recv(1)
            datagrams.bind(("127.0.0.1", 0))
            datagrams.connect(datagrams.getsockname())

    async def test_socket_pair_as_on_windows():
        for each in getattr(socket, "_fallback_socketpair", socket.socketpair)():
            each.close()

    async def test_off_the_loop():
        await asyncio.to_thread(time.sleep, 0.001)
        await (await asyncio.create_subprocess_exec(*CHILD)).wait()
        child = subprocess.Popen(CHILD)
        await asyncio.to_thread(child.wait)
        child.wait()

    def test_no_loop():
        time.sleep(0.001)

    @pytest.mark.no_loop_blocking(threshold=30)
    async def test_marker_decides():
        time.sleep(0.001)

    @pytest.mark.no_loop_blocking(severity="off")
    async def test_exempt():
        time.sleep(0.001)
"""


@pytest.mark.parametrize("is_enabled", [True, False])
def test_blocking_calls(suite, is_enabled):
    suite.file("early.py", "from time import sleep\ndef pause():\n    sleep(0.001)  # origin")
    suite.file("conftest.py", "import early")
    outcome = suite(SOURCE, *ASYNCIO, *["--threadguard-enable=blocked-loop"] * is_enabled)
    guilty = ("sleep", "imported_before_the_run", "callback_in_another_thread", "socket", "child")
    guilty += ("process", "beside_that_thread")
    outcome.assert_blames(*(("blocked-loop", f"test_{name}") for name in guilty if is_enabled))
    assert ("early.pause" in [each["target"] for each in outcome.errors]) == is_enabled


@pytest.mark.parametrize(
    ("written", "added"), [("no_starvation", "no_loop_blocking"), ("no_loop_blocking", "no_starvation")]
)
def test_a_fixture_may_add_the_one_marker_when_the_run_has_only_the_other(suite, written, added):
    outcome = suite(f"""
        @pytest.fixture
        def marks(request):
            request.node.add_marker(pytest.mark.{added}(severity="wrong"))

        @pytest.mark.{written}
        def test_other():
            pass

        def test_marked_late(marks):
            pass
    """)
    assert outcome.failed == {"test_marked_late"}
    assert added in outcome.text and "'wrong'" in outcome.text


def test_it_and_the_timing_check_both_see_a_sleep(suite):
    source = """
        def test_relies_on_a_sleep():
            thread = threading.Thread(target=KEPT.append, args=[None])
            KEPT.clear()
            thread.start()
            time.sleep(0.1)
            assert KEPT
            thread.join()

        def test_sleeps_on_the_loop():
            async def main():
                time.sleep(0.01)
            asyncio.run(main())
    """
    for stall in (0.3, 5):  # on a loaded machine the sleep may outlast the short one
        outcome = suite(source, "--threadguard-enable=blocked-loop", f"--threadguard-timing={stall}")
        if ("timing", "test_relies_on_a_sleep") in outcome.blamed():
            break
    assert outcome.blamed() == [("blocked-loop", "test_sleeps_on_the_loop"), ("timing", "test_relies_on_a_sleep")]
    assert {each["origin"]["source"] for each in outcome.errors} == {"time.sleep(0.1)", "time.sleep(0.01)"}


def test_a_thread_that_only_sleeps_keeps_its_target(suite):
    source = "def test_leaks(): threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    assert [each["target"] for each in suite(source, "--threadguard-enable=blocked-loop").errors] == ["time.sleep"]
