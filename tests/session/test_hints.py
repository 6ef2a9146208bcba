import shlex
import sys

import pytest
from harness import ASYNCIO


def hints(outcome):
    failures = {case.get("name"): case.find("failure") for case in outcome.junit}
    texts = {name: failure.text for name, failure in failures.items() if failure is not None}
    return {
        name: text.partition("earlier leaks were still running")[2].splitlines()[1:] for name, text in texts.items()
    }


SETTLED = """
    def until_idle(thread):
        while sys._current_frames()[thread.ident].f_code.co_name != "wait":
            time.sleep(0.001)
        time.sleep(0.05)  # from that frame to the system call

    GO = threading.Event()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the clocks of other threads")
def test_what_ended_or_ran_comes_first_and_the_command_repeats_the_failure(suite):
    source = """
    import queue

    SETTINGS, JOBS = {"region": "eu"}, queue.Queue()

    @pytest.mark.parametrize("number", range(3))
    def test_idle(number):
        until_idle(leak("sleeper"))

    @pytest.mark.parametrize("number", range(2))
    def test_serves(number):
        def serve():
            while True:
                JOBS.get()()
        threading.Thread(target=serve, name="server", daemon=True).start()

    @pytest.mark.parametrize("name", ["two words"])
    def test_reloads(name):
        KEPT.append(threading.Thread(target=lambda: (GO.wait(), SETTINGS.clear()), name="reloader", daemon=True))
        KEPT[0].start()

    def test_victim():
        if len(threading.enumerate()) > 3:
            barrier = threading.Barrier(3)
            JOBS.put(barrier.wait), JOBS.put(barrier.wait)
            barrier.wait()
        GO.set()
        for thread in KEPT:
            thread.join()
        assert SETTINGS
    """
    ended, ran, idle, command = hints(suite(SETTLED + source, level="warn", grace="0"))["test_victim"]
    assert ended.startswith("ended during this test: thread 'reloader' left by test_it.py::test_reloads[two words], ")
    assert ran.startswith(
        "ran during this test: thread 'server' left by test_it.py::test_serves[1], started at test_it"
    )
    assert ran.endswith(", and 1 more")
    assert idle.startswith("idle: thread 'sleeper'")
    assert idle.endswith(", and 2 more")
    again = suite.run(*shlex.split(command.partition(": pytest")[2]), level="warn", grace="0")
    assert (len(again.junit), again.failed) == (2, {"test_victim"})


def test_tasks_and_what_has_gone(suite):
    source = """
    pytestmark = pytest.mark.asyncio(loop_scope="module")

    async def serve(jobs):
        while True:
            await jobs.get()

    async def test_leaks():
        for name in "busy", "quiet":
            KEPT.append(jobs := asyncio.Queue())
            KEPT.append(asyncio.create_task(serve(jobs), name=name))
        await asyncio.sleep(0)

    async def test_wakes_one():
        KEPT[0].put_nowait(1)
        await asyncio.sleep(0)
        assert False

    async def test_ends_both():
        KEPT[1].cancel(), KEPT[3].cancel()
        await asyncio.wait(KEPT[1::2])

    async def test_fails_by_itself():
        assert False
    """
    suite.write(source, "project/test_it.py")
    found = hints(suite.run("--rootdir=project", "project", *ASYNCIO))
    assert [line.partition(" left by")[0] for line in found["test_wakes_one"]] == [
        "ran during this test: task 'busy'",
        "idle: task 'quiet'",
        "to run the two together: pytest project/test_it.py::test_leaks project/test_it.py::test_wakes_one",
    ]
    assert found["test_fails_by_itself"] == []


def test_among_many_leaks_an_old_one_is_still_found(suite):
    source = """
    def test_many():
        for _ in range(100):
            leak("sleeper")

    def test_culprit():
        KEPT.append(leak("culprit", GO))

    @pytest.mark.parametrize("turn", range(3))
    def test_in_between(turn):
        pass

    def test_victim():
        GO.set()
        KEPT[0].join()
        assert False
    """
    lines = hints(suite(SETTLED + source, level="warn", grace="0"))["test_victim"]
    assert any(line.startswith("ended during this test or shortly before: thread 'culprit'") for line in lines)
