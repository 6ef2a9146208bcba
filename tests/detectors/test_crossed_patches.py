"""Two threads or tasks that undo patches of one attribute out of order leave a mock for good."""

from unittest import mock

REFUSES_A_SECOND_START = hasattr(mock.patch("os.sep"), "is_started")
SOURCE = """
    import contextlib
    from unittest import mock

    class Settings:
        threads = tasks = multiple = decorated = nested = covered = foreground = same = "real"

    class Client:
        def send(self):
            pass

    CLIENT, OPTIONS = Client(), {}

    def patching(make):
        def body(entered, may_leave):
            with make():  # origin
                entered.set()
                may_leave.wait()
        return body

    def begin(body):
        entered, may_leave = threading.Event(), threading.Event()
        thread = threading.Thread(target=body, args=(entered, may_leave))
        thread.start()  # origin
        entered.wait()
        return lambda: (may_leave.set(), thread.join())

    def overlap(body, order=list):
        for finish in order([begin(body), begin(body)]):
            finish()

    def test_threads():
        overlap(patching(lambda: mock.patch.object(Settings, "threads")))

    def test_global_instance():
        overlap(patching(lambda: mock.patch.object(CLIENT, "send")))

    def test_module():
        overlap(patching(lambda: mock.patch("colorsys.rgb_to_hls")))

    def test_own_module():
        KEPT.append(module := type(sys)("colorsys"))
        overlap(patching(lambda: mock.patch.object(module, "__doc__")))

    def test_multiple():
        overlap(patching(lambda: mock.patch.multiple(Settings, multiple="fake")))

    def test_decorated():
        @mock.patch.object(Settings, "decorated", "fake")
        def inner(entered, may_leave):
            entered.set()
            may_leave.wait()
        def body(*events):
            with contextlib.suppress(AttributeError):
                inner(*events)  # origin
        overlap(body)

    def test_foreground():
        with mock.patch.object(Settings, "foreground"):
            finish = begin(patching(lambda: mock.patch.object(Settings, "foreground")))
        finish()

    def test_tasks():
        async def work():
            with mock.patch.object(Settings, "tasks"):  # origin
                await asyncio.sleep(0)
        async def main():
            await asyncio.gather(work(), work())
        asyncio.run(main())

    def test_environment():
        overlap(patching(lambda: mock.patch.dict("os.environ", CROSSED="yes")))

    def test_other_keys():
        overlap(patching(lambda: mock.patch.dict(OPTIONS, {f"key{len(OPTIONS)}": object()})))

    def test_nested_entries():
        overlap(patching(lambda: mock.patch.dict(OPTIONS, nested=1)), reversed)

    def test_nested():
        overlap(patching(lambda: mock.patch.object(Settings, "nested")), reversed)

    def test_put_back_at_teardown(monkeypatch):
        monkeypatch.setattr(Settings, "covered", "other")
        overlap(patching(lambda: mock.patch.object(Settings, "covered")))

    def test_same_value():
        overlap(patching(lambda: mock.patch.object(Settings, "same", Settings.same)))

    def test_own_object():
        KEPT.append(client := Client())
        overlap(patching(lambda: mock.patch.object(client, "send")))
"""


def test_only_a_mock_that_later_tests_would_meet_is_a_finding(suite):
    outcome = suite(SOURCE, *["--deselect=test_it.py::test_decorated"] * REFUSES_A_SECOND_START)
    guilty = ("threads", "global_instance", "module", "multiple", "foreground", "tasks", "environment", "other_keys")
    guilty += () if REFUSES_A_SECOND_START else ("decorated",)
    outcome.assert_blames(*(("interference", f"test_{name}") for name in guilty))
    assert "test_it.CLIENT.send stays mocked" in outcome.text
