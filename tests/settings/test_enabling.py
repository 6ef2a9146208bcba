"""Background failures are judged at the run's level, and an optional kind only once a setting names it."""

import pytest

LOSES = """
    @pytest.mark.threadguard
    def test_loses():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int, "x")
"""


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ([], False),
        (["--threadguard-enable=interference, lost-error"], False),
        (["--threadguard-enable=lock-order, unclosed"], True),
        (["-o", "threadguard_enable=all"], True),
        (["-o", "threadguard_kind_severity=unclosed=error"], True),
    ],
)
def test_neither_the_runs_level_nor_a_marker_turns_on_an_optional_kind(suite, options, is_on):
    outcome = suite(LOSES + "        KEPT.append(open(__file__))", *options)
    assert outcome.blamed() == [("lost-error", "test_loses"), *[("unclosed", "test_loses")] * is_on]


def test_an_unknown_kind_is_refused(suite):
    outcome = suite(LOSES, "--threadguard-enable=lost-eror")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "'lost-error'" in outcome.text


@pytest.mark.parametrize("folder", [".", "deep/er"], ids=["at-start-up", "during-collection"])
def test_another_plugins_kind_of_the_same_name_takes_precedence(suite, folder):
    plugin = """
        from pytest_threadguard import Detector, Resource

        OPEN = []

        class Theirs(Detector):
            ends_by_itself = False

            def __init__(self, kind):
                self.kind = kind

            def scan(self):
                return [Resource(key=name, name=name) for name in OPEN]

        def pytest_threadguard_detectors():
            return [Theirs("lost-error"), Theirs("unclosed"), Theirs("interference")]
    """
    suite.file(f"{folder}/conftest.py", plugin)
    leaks = """
    def test_leaks():
        import conftest
        conftest.OPEN.append("theirs")

    def test_loses_no_detector_of_ours():
        import multiprocessing.shared_memory
        assert "pytest_threadguard.detectors.unclosed.shared_memory" not in sys.modules
    """
    suite.write(LOSES + leaks, f"{folder}/test_it.py")
    assert suite.run().blamed() == [(kind, "test_leaks") for kind in ("interference", "lost-error", "unclosed")]
    outcome = suite.run("-k", "loses", "--threadguard-enable=unclosed")
    assert (outcome.findings, outcome.failed) == ([], set())
