import os

import pytest

# The timer holds os._exit from before any leak, and fires only once the plugin sleeps out a grace period.
ARMED = """
    import os

    def arm(daemon=True):
        timer = threading.Timer(0, os._exit, [0])
        timer.finished.wait = lambda timeout: until_the_plugin_waits()
        timer.daemon = daemon
        timer.start()  # origin

    def until_the_plugin_waits():
        from pytest_threadguard.runtime import cpython
        while cpython.current_frames()[threading.main_thread().ident].f_code.co_name != "pause":
            time.sleep(0.001)

    def test_fails():
        assert False

    def test_arms():
        arm()

    def test_arms_no_daemon():
        arm(daemon=False)

    @pytest.mark.allow_leak(name="Thread-*")
    def test_arms_an_ignored_one():
        arm()
        leak()
"""


@pytest.mark.parametrize(
    ("chosen", "status"), [("fails or arms and not daemon and not ignored", 1), ("no_daemon", 0)], ids=["red", "green"]
)
def test_after_the_last_test_the_run_keeps_its_own_status_and_reports(suite, chosen, status):
    outcome = suite(ARMED, "-k", chosen, level="warn", grace="1")
    assert outcome.status == status
    (finding,) = (each for each in outcome.at("warn") if each["kind"] == "interference")
    assert "test_arms" in finding["test"]
    assert "os._exit(0)" in finding["message"]


def test_the_status_is_not_0_even_if_the_leak_is_ignored_and_the_kind_is_off(suite):
    outcome = suite(ARMED, "-k", "ignored", "-o", "threadguard_kind_severity=interference=off", grace="30")
    assert outcome.status == 1
    assert "work left by test_it.py::test_arms_an_ignored_one called os._exit(0) between tests" in outcome.text


@pytest.mark.parametrize(("asked", "status"), [(0, 1), (7, 7)])
def test_during_a_later_test_both_are_named(suite, asked, status):
    source = f"""
        import os

        def test_leaks():
            KEPT.append(threading.Thread(target=lambda: (NEVER.wait(), os._exit({asked})), daemon=True))
            KEPT[0].start()

        def test_victim():
            NEVER.set()
            KEPT[0].join()
    """
    outcome = suite(source, level="warn")
    assert outcome.status == status
    assert f"test_it.py::test_leaks called os._exit({asked}) during test_it.py::test_victim" in outcome.text
    assert "in <lambda>" in outcome.text
    assert ("interference", "test_leaks") in outcome.blamed("warn")
    assert (outcome.report["complete"], outcome.failed) == (False, {"test_victim"})


def test_os_exit_is_otherwise_as_it_was(suite, without_coverage):
    suite(f"""
        import copy, inspect, os, pickle
        from unittest import mock

        class Holder:
            leave = os._exit

        def test_it():
            assert pickle.loads(pickle.dumps(os._exit)) is copy.deepcopy(os._exit) is Holder().leave is os._exit
            assert (os._exit.__name__, str(inspect.signature(os._exit))) == ("_exit", "(status)")
            with mock.patch("os._exit", autospec=True) as fake:
                os._exit(3)
            fake.assert_called_once_with(3)
            with pytest.raises(TypeError):
                os._exit("3")

        @pytest.mark.skipif({not hasattr(os, "fork")}, reason="needs fork")
        def test_a_child_of_a_thread():
            def fork():
                if (pid := os.fork()) == 0:
                    os._exit(0)
                KEPT.append(os.waitpid(pid, 0)[1])
            together(fork)
            assert KEPT == [0]
    """).assert_clean()


def test_a_leak_that_exits_with_0_after_pytests_end_keeps_the_red_status(suite):
    source = """
        import os

        def test_leaks():
            threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(0))).start()

        def test_fails():
            assert False
    """
    assert suite(source, level="warn").status == 1


@pytest.mark.parametrize("hook", ["runtest_call", "runtestloop"])
def test_the_main_thread_waits_while_a_leaks_exit_is_reported(suite, hook):
    conftest = f"""
        from pytest_threadguard.runtime import cpython

        EXITS, REPORTING = threading.Event(), threading.Event()

        @pytest.hookimpl(wrapper=True)
        def pytest_{hook}():
            result = yield
            if len(KEPT) == 2:
                EXITS.set()
                REPORTING.wait()
            return result

        def pytest_threadguard_finding(finding):
            if finding.kind == "interference":
                REPORTING.set()
                while cpython.current_frames()[threading.main_thread().ident].f_code.co_name != "pause":
                    time.sleep(0.001)
    """
    suite.write(conftest, "conftest.py")
    source = """
        import conftest, os

        def test_leaks():
            threading.Thread(target=lambda: (conftest.EXITS.wait(), os._exit(0)), daemon=True).start()
            conftest.KEPT.append(1)

        def test_later():
            conftest.KEPT.append(2)
    """
    outcome = suite(source, level="warn")
    assert (outcome.status, outcome.report["complete"]) == (1, False)
    assert ("interference", "test_leaks") in outcome.blamed("warn")
