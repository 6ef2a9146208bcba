"""A fault in the recorder is reported as a crash, and never reaches the user's call."""

import pytest

SOURCE = """
    from unittest import mock
    from pytest_threadguard.recorder.recorder import Recorder

    def fault(*args, **kwargs):
        raise ZeroDivisionError("ours")

    async def main():
        loop, fired = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(0, fired.set)
        await asyncio.create_task(fired.wait())
        return await asyncio.to_thread(int, "7")

    def test_it(monkeypatch):
        monkeypatch.setattr(Recorder, "%s", fault)
        assert asyncio.run(main()) == 7
        with ThreadPoolExecutor() as pool, mock.patch("time.altzone", 0):
            pool.submit(int).add_done_callback(KEPT.append)
            together(int)
        assert subprocess.run([sys.executable, "-c", ""]).returncode == 0
        assert len(KEPT) == 1
"""


@pytest.mark.parametrize("method", ["fill", "keep", "trace"])
def test_the_test_passes_and_the_run_fails(suite, method):
    outcome = suite(SOURCE % method)
    assert (outcome.failed, outcome.status) == (set(), 1)
    assert {each["crash"] and "ZeroDivisionError" in each["reason"] for each in outcome.report["unchecked"]} == {True}
