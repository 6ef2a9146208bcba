"""An extra run may hang, crash in the background or skip its clean-up. None of that reaches a later test."""

import sys
import time

import pytest
from harness import ASYNCIO

from pytest_threadguard.checks.timing.extra_runs import Hung, TimeLimit

SOURCE = """
    import _thread
    from multiprocessing.pool import ThreadPool
    from pytest_threadguard.checks.timing import search
    search._HALVINGS, search._FAILURES_NEEDED = 0, 1

    @pytest.fixture(scope="module")
    def shared():
        loop, pool = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield loop, pool
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        pool.shutdown()

    async def arm():
        return asyncio.get_running_loop().call_later(600, int), asyncio.create_task(asyncio.sleep(600))

    async def disarm(timer, task):
        timer.cancel(), task.cancel()
        await asyncio.wait([task])

    def relies_on_a_sleep():
        sent = []
        thread = threading.Thread(target=sent.append, args=(1,))
        thread.start()
        time.sleep(0.15)  # origin
        assert sent
        thread.join()

    def test_fragile(shared):
        loop, shared_pool = shared
        stop, ended, pool, timer = threading.Event(), threading.Event(), ThreadPool(1), threading.Timer(600, int)
        KEPT.append(pool)
        timer.start()
        _thread.start_new_thread(lambda: (stop.wait(), ended.set()), ())
        _, job = shared_pool.submit(stop.wait), shared_pool.submit(stop.wait)
        armed = asyncio.run_coroutine_threadsafe(arm(), loop).result()
        relies_on_a_sleep()
        stop.set(), timer.cancel(), timer.join(), ended.wait(), job.result(), pool.terminate(), pool.join()
        asyncio.run_coroutine_threadsafe(disarm(*armed), loop).result()

    @pytest.mark.threadguard(severity="off")
    def test_nothing_is_left(shared):
        loop, pool = shared
        assert pool.submit(int).result(30) == 0
        assert asyncio.all_tasks(loop) == set()
        assert threading.active_count() == _thread._count() + 1 == 3
"""
DISTURBED = """
    def test_fragile_in_the_background():
        sent, checked = [], []
        def check():
            time.sleep(0.15)  # origin
            checked.append(sent[0])
        threads = [threading.Thread(target=each) for each in (check, lambda: sent.append(1))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: checked[0])
        assert checked

    async def test_fragile_on_a_loop():
        async def check(sent):
            await asyncio.sleep(0.15)
            assert sent
        async def send(sent):
            await asyncio.sleep(0.01)
            sent.append(1)
        async with asyncio.TaskGroup() as group:
            group.create_task(check(sent := [])), group.create_task(send(sent))

    @pytest.mark.allow_leak(kind="thread", name="service")
    def test_fragile_with_a_timeout_that_must_run_out():
        late = threading.Event()
        timer = threading.Timer(0.3, late.set)
        timer.start()
        assert not late.wait(0.01)
        timer.cancel(), timer.join()
        restart()

    def restart():
        if "service" in globals():
            service.stop.set(), service.join()
        globals()["service"] = leak("service", until=(stop := threading.Event()))
        service.stop = stop

    def test_the_restarted_service_is_spared():
        assert service.is_alive()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a wait for a lock cannot be interrupted there")
def test_timers_pools_jobs_and_tasks_are_ended(suite):
    outcome = suite(SOURCE + DISTURBED, "--threadguard-timing", "test_it.py", *ASYNCIO, grace="2")
    assert {kind for kind, _ in outcome.blamed()} == {"timing"}
    assert outcome.failed == {case.get("name") for case in outcome.junit if case.get("name").startswith("test_fragile")}
    assert outcome.report["unchecked"] == []


def test_an_extra_run_that_is_over_its_limit_is_interrupted():
    limit = TimeLimit(-1)
    try:
        with pytest.raises(Hung):
            limit.tick()
            time.sleep(30)
    finally:
        limit.close()
    assert limit.has_run_out
