"""Runs that something else ends: they are explained, keep their findings, and never read as complete."""

import os
import signal

import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="it needs signals")
STUCK = """
    import os, signal

    def upload():
        {first}
        NEVER.wait()  # root

    def test_leaks():
        leak()

    def test_stuck(request):
        pool = ThreadPoolExecutor(thread_name_prefix="uploader")
        request.addfinalizer(NEVER.set)
        pool.submit(upload).result()
"""


def signalled(name, seconds=1.2):
    return STUCK.format(first=f"threading.Timer({seconds}, os.kill, [os.getpid(), signal.{name}]).start()")


def assert_explained(outcome, severity):
    (hang,) = (each for each in outcome.findings if each["kind"] == "hang")
    assert (hang["test"], hang["severity"]) == ("test_it.py::test_stuck", severity)
    assert "thread 'uploader_0' waits for an Event" in hang["message"]
    assert "NEVER.wait()  # root" in outcome.text
    assert_incomplete(outcome)


def assert_incomplete(outcome):
    assert ("thread", "test_leaks") in outcome.blamed()
    assert outcome.report["complete"] is False


@posix
def test_ctrl_c(suite):
    handler = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)"  # CI may have it ignored
    suite.file("conftest.py", handler)
    outcome = suite(signalled("SIGINT"))
    assert outcome.status == pytest.ExitCode.INTERRUPTED
    assert_explained(outcome, "warn")


@posix
def test_sigterm(suite):
    outcome = suite(signalled("SIGTERM"), "--threadguard-timeout=600")
    assert (outcome.status, outcome.failed) == (-signal.SIGTERM, {"test_leaks", "test_stuck"})
    assert_explained(outcome, "error")


@posix
def test_sigkill(suite):
    assert_incomplete(suite(signalled("SIGKILL", 0)))


def test_the_thread_of_pytest_timeout(suite):
    outcome = suite(STUCK.format(first=""), "-p", "timeout", "--timeout=1", "--timeout-method=thread")
    assert (outcome.status, outcome.failed) == (1, {"test_leaks", "test_stuck"})
    assert_explained(outcome, "warn")


@posix
def test_the_signal_of_pytest_timeout_is_explained_and_turns_nothing_red(suite):
    source = "@pytest.mark.xfail\n@pytest.mark.timeout(0.3)\ndef test_known():\n    NEVER.wait()"
    outcome = suite(source, "-p", "timeout", "--threadguard-enable=all")
    assert (outcome.status, outcome.blamed("warn"), outcome.report["complete"]) == (0, [("hang", "test_known")], True)
    assert "was stuck when pytest-timeout ended it: the test waits for an Event" in outcome.text


@pytest.mark.parametrize("ending", ["pytest.exit('enough', 0)", "raise KeyboardInterrupt", "assert False"])
def test_a_run_that_stops_early_is_incomplete_and_has_no_hang(suite, ending):
    outcome = suite(f"def test_first():\n    {ending}\ndef test_second():\n    pass", "-x")
    assert (outcome.report["complete"], outcome.findings) == (False, [])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 8 has no such setting")
def test_faulthandlers_exit_comes_with_the_explanation(suite):
    options = ("-o", "faulthandler_timeout=0.5", "-o", "faulthandler_exit_on_timeout=true")
    outcome = suite("def test_stuck(): NEVER.wait()", "--threadguard-timeout=100", *options)
    assert (outcome.status, outcome.report["complete"]) == (1, False)
    assert "was stuck when faulthandler_timeout ended it" in outcome.text


def test_a_fault_in_following_the_chain_still_shows_where_the_test_is(suite):
    source = """
        from pytest_threadguard.checks.hang.chain import Chain

        Chain.explain = lambda self: 1 / 0

        def test_stuck():
            asyncio.run(asyncio.Event().wait())
    """
    outcome = suite(source, "--threadguard-timeout=0.3")
    assert outcome.blamed() == [("hang", "test_stuck")]
    assert "the chain could not be followed" in outcome.text
