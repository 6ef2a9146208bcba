"""What a leak does during later tests: late logs, flakes and exceptions."""

import logging
import types

import pytest
from fake_run import FakeRun

from pytest_threadguard.detectors.late_logs import LateLogs
from pytest_threadguard.recorder.observing import Observer
from pytest_threadguard.runtime.patching import Patcher

LOGS = """
        GO, LOGGED = threading.Event(), threading.Event()
        log = logging.getLogger("poller")
        log.propagate = False

        def poll():
            GO.wait()
            for number in range(1000):
                log.warning("polling %d", number)
            LOGGED.set()
            NEVER.wait()

        def test_starts():
            threading.Thread(target=poll, name="poller", daemon=True).start()  # origin

        def test_bystander(caplog):
            log.addHandler(caplog.handler)
            GO.set()
            LOGGED.wait()
            assert len(caplog.records) == 1000
            assert caplog.records[0].funcName == "poll"
"""
AT_ONCE = ("-o", "threadguard_late_log_after=0")


def test_a_late_log_is_one_finding_for_its_owner(suite):
    outcome = suite(LOGS, *AT_ONCE)
    outcome.assert_blames(("thread", "test_starts"), ("late-log", "test_starts"))
    outcome.result.stdout.fnmatch_lines(
        [
            "error: late-log: thread 'poller' logged * s after the end of test_it.py::test_starts",
            "  now at    test_it.py:* in poll    log.warning*",
            "  logged    poller: polling 0",
            "            while test_it.py::test_bystander was running",
        ]
    )


@pytest.mark.parametrize(
    ("args", "severities"),
    [
        (("-o", "threadguard_late_log_after=1000"), ["info"]),
        ((*AT_ONCE, "-o", "threadguard_kind_severity=thread=warn"), ["warn"]),
        ((*AT_ONCE, "--threadguard-baseline=known.json", "--threadguard-write-baseline"), ["info"]),
        ((*AT_ONCE, "--threadguard-ignore=poller"), []),
    ],
    ids=["prompt", "warned", "baselined", "ignored"],
)
def test_it_is_never_more_severe_than_its_thread(suite, args, severities):
    assert [each["severity"] for each in suite(LOGS, *args).findings if each["kind"] == "late-log"] == severities


def test_a_late_record_is_not_formatted_in_its_thread(suite):
    source = """
        class State:
            def __str__(self):
                KEPT.append(threading.current_thread().name)
                return "idle"

        STATE, GO, LOGGED = State(), threading.Event(), threading.Event()
        log = logging.getLogger("poller")
        log.addFilter(lambda record: False)

        def poll():
            GO.wait()
            log.warning("%s after %r in %s", STATE, KeyError("tea"), State())
            LOGGED.set()
            NEVER.wait()

        def test_starts():
            threading.Thread(target=poll, daemon=True).start()  # origin

        def test_bystander():
            GO.set()
            LOGGED.wait()
            assert KEPT == []
    """
    outcome = suite(source, *AT_ONCE)
    outcome.assert_blames(("thread", "test_starts"), ("late-log", "test_starts"))
    (finding,) = (each for each in outcome.findings if each["kind"] == "late-log")
    assert finding["notes"][0]["lines"][0] == "poller: idle after KeyError('tea') in <State>"


def test_basic_config_still_works(suite):
    suite(
        """
        def test_it():
            assert logging.root.handlers == []
            logging.basicConfig(level=logging.DEBUG)
            assert logging.root.level == logging.DEBUG
        """,
        "-pno:logging",
    ).assert_clean()


@pytest.mark.parametrize("level", ["warn", "error"])
def test_a_failure_names_earlier_leaks_that_still_run(suite, level):
    outcome = suite(
        """
        def test_leaks():
            KEPT.append(leak("poller"))

        def test_fails():
            assert False

        def test_fails_once_it_has_ended():
            NEVER.set()
            KEPT[0].join()
            assert False
        """,
        level=level,
    )
    first, second = (case.find("failure").text for case in outcome.junit if case.find("failure") is not None)
    assert "thread 'poller' left by test_it.py::test_leaks, started at test_it.py:" in first
    assert "ended during this test: thread 'poller'" in second


def test_a_leaked_thread_that_raises_names_its_owner(suite):
    outcome = suite(
        """
        def test_leaks():
            KEPT.append(threading.Thread(target=lambda: (NEVER.wait(), 1 / 0)))
            KEPT[0].start()

        def test_bystander():
            NEVER.set()
            KEPT[0].join()
        """,
        level="warn",
    )
    outcome.result.stdout.fnmatch_lines(
        ["*ZeroDivisionError*", "*threadguard: this thread was left running by test_it.py::test_leaks"]
    )


class Unprintable:
    def __str__(self):
        raise ValueError("no text")


def test_a_record_that_cannot_be_formatted_shows_what_is_left():
    reports = []
    actor = types.SimpleNamespace(seconds_since_owner_ended=1.0)
    monitor = types.SimpleNamespace(running=lambda: actor, report=lambda *args, rows, name: reports.append(rows))
    monitor.observe = lambda name, callback: observer.observe(name, callback)
    observer, template = Observer(patcher := Patcher(), FakeRun().queue.guard("late-log")), Unprintable()
    LateLogs().start_monitoring(monitor)
    try:
        logging.makeLogRecord({})
        for message, arguments in ("%d left", ("x",)), (template, ()):
            logging.LogRecord("app", logging.INFO, "", 0, message, arguments, None)
    finally:
        patcher.undo()
    shown = [rows()["logged"] for rows in reports]
    assert shown == [["app: %d left"], ["app: (could not be formatted: ValueError: no text)"]]
