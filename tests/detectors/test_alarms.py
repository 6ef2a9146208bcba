"""An alarm or interval timer that is still armed is the leak of whoever armed it."""

import signal

import pytest

pytestmark = pytest.mark.skipif(not hasattr(signal, "alarm"), reason="Windows has no alarms")

SOURCE = """
    import signal
    from signal import alarm

    def test_alarm():
        alarm(500)  # origin

    def test_same_again():
        alarm(500)  # origin

    def test_cancelled_by_the_other_function():
        alarm(500)
        signal.setitimer(signal.ITIMER_REAL, 0)

    def test_in_a_thread():
        together(lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 500, 500))  # origin

    def test_innocent_meanwhile():
        pass

    @pytest.fixture
    def cancels():
        yield
        alarm(0)

    def test_cancelled_at_teardown(cancels):
        alarm(500)

    def test_went_off():
        fired = []
        signal.signal(signal.SIGALRM, lambda *args: fired.append(True))
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while not fired:
            time.sleep(0.001)

    class TestUnderAWatchdog:
        @pytest.fixture(scope="class", autouse=True)
        @staticmethod
        def watchdog():
            alarm(900)
            yield
            alarm(0)

        def test_puts_it_back(self):
            alarm(alarm(5))

        def test_last(self):
            pass

    @pytest.mark.timeout(300, method="signal")
    def test_puts_back_the_time_limit():
        signal.setitimer(signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, 5))

    def test_handler_arms_it_again():
        signal.signal(signal.SIGALRM, lambda *args: (alarm(500), KEPT.append(True)))
        alarm(500)  # origin

    def test_interrupted_by_that_handler():
        signal.raise_signal(signal.SIGALRM)
        assert KEPT
"""


def test_only_what_stays_armed_is_a_leak(suite):
    outcome = suite(SOURCE, "-p", "timeout")
    guilty = ("alarm", "same_again", "in_a_thread", "handler_arms_it_again")
    outcome.assert_blames(*(("loop-timer", f"test_{name}") for name in guilty))
    assert "signal.setitimer(signal.ITIMER_VIRTUAL, 0)" in outcome.text


def test_it_is_found_without_a_report_option(suite):
    suite.write("import signal\ndef test_arms(): signal.alarm(500)")
    result = suite.pytester.runpytest_subprocess("-p", "threadguard", "--threadguard=error")
    result.stdout.fnmatch_lines(["error: loop-timer 'SIGALRM' was left armed by test_it.py::test_arms"])
