import sys

from harness import ASYNCIO

# Each test_leaks_* leaves a worker that does what a later test asks of it, which makes the moment certain.
HELPERS = """
    import os, queue
    from os import chdir
    from unittest import mock

    WORKERS = {}

    def start(name):
        def serve():
            while (job := jobs.get()) is not None:
                try:
                    job()
                finally:
                    jobs.task_done()
        jobs = queue.Queue()
        WORKERS[name] = jobs, threading.Thread(target=serve, daemon=True)
        WORKERS[name][1].start()  # origin

    def run(name, *functions):
        jobs, thread = WORKERS[name]
        for function in (*functions, None):
            jobs.put(function)
        thread.join()
"""


def acts(outcome):
    assert not [each for each in outcome.report["unchecked"] if each["crash"]]
    found = [each for each in outcome.findings if each["kind"] == "interference"]
    assert all(each["origin"]["source"].endswith("# origin") for each in found)
    return sorted(
        each["message"].removeprefix("interference: work left by ").replace("test_it.py::", "") for each in found
    )


def test_what_a_leak_does_to_a_later_test(suite):
    source = """
    def test_leaks_a():
        start("a")

    def test_mock():
        with mock.patch("os.getlogin"), mock.patch("os.getcwd") as getcwd:
            run("a", lambda: [os.getlogin() for _ in range(50)])
        getcwd.assert_not_called()

    def test_leaks_b():
        start("b")

    def write(folder):
        (folder / "draft").write_text("")

    def test_file_before(tmp_path):
        WORKERS["b"][0].put(lambda: write(tmp_path))
        WORKERS["b"][0].join()

    def test_file_again(tmp_path):
        test_file_before(tmp_path)

    def test_file(tmp_path):
        run("b", lambda: (tmp_path / "draft").write_text(""))

    def test_leaks_c():
        start("c")

    def test_folder_and_environment(monkeypatch, tmp_path):
        monkeypatch.chdir(".")
        monkeypatch.setenv("REGION", "eu")
        run("c", lambda: chdir(tmp_path), lambda: os.environ.update(REGION="us"), lambda: os.mkdir("cache"))

    def test_leaks_d():
        start("d")

    def test_child_of_a_mock():
        client = mock.Mock(name="client")
        run("d", lambda: client.cursor.close())

    @pytest.mark.asyncio(loop_scope="module")
    async def test_leaks_a_task():
        async def forward():
            (await KEPT[0].get())()
        KEPT.append(asyncio.Queue())
        KEPT.append(asyncio.create_task(forward()))  # origin

    @pytest.mark.asyncio(loop_scope="module")
    async def test_on_the_same_loop():
        KEPT[0].put_nowait(mock.Mock())
        await KEPT[1]
    """
    outcome = suite(HELPERS + source, *ASYNCIO, level="warn", grace="30")
    assert acts(outcome) == [
        "test_leaks_a called the mock 'getlogin' of test_mock",
        "test_leaks_a_task called a mock of test_on_the_same_loop",
        "test_leaks_b changed 'draft' in the tmp_path of test_file",
        "test_leaks_b changed 'draft' in the tmp_path of test_file_before",
        "test_leaks_c changed 'cache' in the tmp_path of test_folder_and_environment",
        "test_leaks_c changed the environment variable REGION during test_folder_and_environment",
        "test_leaks_c changed the working directory during test_folder_and_environment",
        "test_leaks_d called the mock 'client.cursor.close' of test_child_of_a_mock",
    ]
    assert outcome.status == 0
    assert 'in <lambda>    run("b", lambda: (tmp_path / "draft").write_text(""))' in outcome.text


def test_what_harms_no_later_test(suite):
    source = """
    import unittest.mock

    UNPATCHED = vars(unittest.mock.CallableMixin)["_increment_mock_call"]

    def is_observed():
        return vars(unittest.mock.CallableMixin)["_increment_mock_call"] is not UNPATCHED

    @pytest.fixture(scope="module")
    def wide_mock():
        return mock.Mock()

    def test_before_any_leak():
        assert not is_observed() and "pytest_threadguard.detectors.interference" not in sys.modules

    def test_leaks_first():
        start("first")

    def test_leaks(tmp_path):
        assert is_observed()
        KEPT.extend([mock.Mock(), tmp_path])
        start("own")

    def test_it_keeps_to_its_own(tmp_path, wide_mock, monkeypatch):
        own_mock, own_folder = KEPT
        monkeypatch.setenv("REGION", "eu")
        (tmp_path / "notes").touch()
        run(
            "own",
            own_mock.made_by_the_later_test,
            lambda: own_mock.made_by_the_leak(),
            lambda: mock.Mock()(),
            wide_mock.child,
            (own_folder / "draft").touch,
            (tmp_path / "notes").read_text,
            lambda: tmp_path.mkdir(exist_ok=True),
            lambda: os.chdir(os.getcwd()),
            lambda: os.environ.update(REGION="eu"),
        )

    @pytest.mark.allow_leak(kind="thread")
    def test_starts_a_worker_for_all():
        start("allowed")

    def test_uses_that_worker():
        run("allowed", mock.Mock())

    def test_leaks_a_pool():
        KEPT.append(ThreadPoolExecutor(1))
        KEPT[-1].submit(int).result()

    def test_a_job_acts_for_its_submitter():
        KEPT[-1].submit(mock.Mock()).result()
        KEPT[-1].shutdown()
        together(mock.Mock())
        run("first")

    def test_after_the_last_leak():
        assert not is_observed()
    """
    outcome = suite(HELPERS + source, level="warn", grace="0")
    assert (acts(outcome), outcome.failed) == ([], set())


def test_named_it_fails_the_run_but_not_the_victim(suite):
    source = """
    def test_leaks():
        start("a")

    def test_victim():
        run("a", mock.Mock())

    @pytest.mark.allow_leak(kind="interference")
    def test_allowed():
        start("b")

    def test_second_victim():
        run("b", mock.Mock())
    """
    levels = ["-o", "threadguard_kind_severity=interference=error"]
    suite(HELPERS + source, *levels, level="warn").assert_blames(("interference", "test_leaks"), failed=())


def test_a_leak_that_acts_from_a_deleted_folder_or_with_no_tmp_path_to_harm(suite):
    source = """
    def test_leaks():
        start("a"), start("b")

    def test_has_no_tmp_path(tmp_path_factory):
        run("a", (tmp_path_factory.getbasetemp() / "own").touch)

    @pytest.mark.skipif(sys.platform == "win32", reason="a folder in use cannot be deleted")
    def test_in_a_deleted_folder(tmp_path, monkeypatch):
        (folder := tmp_path / "gone").mkdir()
        monkeypatch.chdir(folder)
        folder.rmdir()
        run("b", (tmp_path / "draft").touch)
    """
    expected = ["test_leaks changed 'draft' in the tmp_path of test_in_a_deleted_folder"]
    assert acts(suite(HELPERS + source)) == ([] if sys.platform == "win32" else expected)
