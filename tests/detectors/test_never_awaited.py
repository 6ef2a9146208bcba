"""A coroutine that was never awaited is blamed only on the test that is seen to have made it."""

from harness import ASYNCIO

SOURCE = """
    import gc, unittest, warnings
    from unittest import mock

    async def notify():
        pass

    class Service:
        async def is_ready(self):
            return False

        def check(self):
            ready = self.is_ready()  # origin
            return bool(ready)

    def place_order():
        asyncio.create_task(notify())

    async def test_lost_statement():
        for _ in range(3):
            notify()  # origin

    def test_lost_under_another_name():
        handler = notify
        handler()  # origin

    async def test_lost_in_an_assert():
        assert Service().is_ready()  # origin

    def test_lost_in_an_assertion_of_unittest():
        unittest.TestCase().assertTrue(Service().is_ready())  # origin

    async def test_lost_in_a_condition():
        if Service().is_ready():  # origin
            pass

    async def test_lost_in_a_variable():
        await notify()
        result = notify()  # origin
        assert result is not None

    def test_lost_in_a_variable_of_a_plain_test():
        result = notify()  # origin
        assert result

    def test_lost_in_a_variable_of_a_helper():
        assert Service().check()

    def test_lost_in_the_main_task():
        async def main():
            result = notify()  # origin
        asyncio.run(main())

    async def test_lost_in_a_list():
        [notify() for _ in range(2)]  # origin

    async def test_lost_sleep():
        asyncio.sleep(1)  # origin

    def test_lost_as_the_target_of_a_thread():
        thread = threading.Thread(target=notify)
        thread.start()  # origin
        thread.join()

    async def test_lost_as_a_callback():
        asyncio.get_running_loop().call_soon(notify)  # origin
        await asyncio.sleep(0)

    @pytest.mark.filterwarnings("ignore:coroutine 'other' was never awaited")
    def test_lost_past_other_filters():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            notify()  # origin

    def test_doubt_a_fake_swallows_it(monkeypatch):
        monkeypatch.setattr(asyncio, "create_task", lambda coroutine: None)
        place_order()

    def test_doubt_a_fake_gives_it_back(monkeypatch):
        monkeypatch.setattr(asyncio, "create_task", lambda coroutine: coroutine)
        place_order()

    def test_doubt_a_fake_takes_the_variable():
        coroutine = notify()
        id(coroutine)

    def test_doubt_a_mock_makes_it():
        mock.AsyncMock().add(1)

    @pytest.mark.filterwarnings("ignore")
    def test_doubt_all_warnings_are_off():
        notify()

    def test_a_mock_swallows_it():
        gc.disable()
        with mock.patch("asyncio.create_task"):
            place_order()

    def test_collects_it():
        gc.enable()
        gc.collect()

    def test_keeps_some():
        KEPT.extend(notify() for _ in range(3))

    async def test_drops_them():
        await notify()
        KEPT.pop()
        del KEPT[0]
        KEPT.clear()

    def test_closes_it():
        notify().close()

    async def test_cancels_it_before_it_starts():
        task = asyncio.create_task(asyncio.wait_for(notify(), 1))
        task.cancel()
        await asyncio.wait([task])

    def test_expects_it_and_the_warning_names_its_line():
        with pytest.warns(RuntimeWarning, match="^coroutine 'notify' was never awaited$") as caught:
            notify()
        assert caught[0].filename == __file__

    def test_records_it(recwarn):
        notify()

    @pytest.mark.filterwarnings("ignore:coroutine 'notify' was never awaited")
    def test_filters_it():
        notify()

    def test_filters_it_in_a_block():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            notify()

    @pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
    def test_filters_what_pytest_makes_of_it():
        with warnings.catch_warnings(action="error"):
            notify()
"""


def test_who_is_blamed(suite):
    outcome = suite(SOURCE, *ASYNCIO)
    names = [case.get("name") for case in outcome.junit]
    outcome.assert_blames(*(("lost-error", name) for name in set(names) if name.startswith("test_lost")))
    assert outcome.blamed("warn") == sorted(("lost-error", name) for name in names if name.startswith("test_doubt"))
    assert set(outcome.blamed("info")) == {("lost-error", "session")}
    assert "coroutine 'notify' of test_it.py::test_lost_statement was never awaited" in outcome.text
