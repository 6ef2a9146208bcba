"""Grace, levels, markers and ignore rules."""

import pytest
from harness import PATIENT, XDIST

LEAKS = """
        def test_leaks():
            leak()
"""


@pytest.mark.parametrize(
    ("level", "status", "severities"),
    [(None, 0, ["warn"]), ("off", 0, []), ("info", 0, ["info"]), ("error", 1, ["error"])],
)
def test_levels(suite, level, status, severities):
    outcome = suite(LEAKS, level=level)
    assert (outcome.status, [each["severity"] for each in outcome.findings]) == (status, severities)
    assert ("thread 'leaked' outlived" in outcome.text) == (level in (None, "error"))


def test_info_is_counted_and_listed_with_v(suite):
    assert "threadguard: 1 info" in suite(LEAKS, level="info").text
    assert "info: thread 'leaked' outlived" in suite.run("-v", level="info").text


def test_a_clean_run_adds_only_the_header(suite):
    outcome = suite("def test_nothing(): pass")
    ours = [line for line in outcome.result.outlines if line.startswith(("threadguard", "=")) and "threadguard" in line]
    assert ours == ["threadguard: error, grace 0.1 s"]
    assert outcome.report.items() >= {"format": 1, "findings": [], "unchecked": [], "stale": []}.items()


@pytest.mark.parametrize("level", ["warn", "error"])
def test_what_ends_within_grace_is_no_leak(suite, level):
    suite("def test_slow_exit(): threading.Timer(0.05, int).start()", PATIENT, level=level).assert_clean()


def test_only_what_could_fail_the_run_blocks_it(suite):
    # With a grace this long, any wait between the tests would end in the harness's timeout.
    suite(
        """
        @pytest.mark.parametrize("number", range(3))
        def test_warns(number):
            leak()

        @pytest.mark.threadguard
        @pytest.mark.allow_leak
        def test_allowed():
            leak(until=threading.Event())

        def test_releases():
            NEVER.set()
        """,
        level="warn",
        grace="1000",
    ).assert_clean()


def test_the_nearest_setting_wins(suite):
    suite.file("pytest.ini", "[pytest]\nthreadguard = error\nthreadguard_kind_severity = thread=info")
    source = """
        def test_plain():
            leak()

        @pytest.mark.threadguard(severity="warn")
        class TestClass:
            def test_inherits(self):
                leak()

            @pytest.mark.threadguard
            def test_bare(self):
                leak()

            @pytest.mark.threadguard(severity="off")
            def test_off(self):
                leak()
    """
    severities = {each["test"].split("::")[-1]: each["severity"] for each in suite(source, level="warn").findings}
    assert severities == {"test_plain": "info", "test_inherits": "warn", "test_bare": "error"}
    assert len(suite.run(level="off").findings) == 2


def test_off_patches_nothing_unless_a_test_asks(suite):
    source = """
        def test_patched():
            assert hasattr(subprocess.Popen._execute_child, "__wrapped__") == {}
    """
    suite(source.format(False), level="off").assert_clean()
    suite.write("@pytest.mark.threadguard\ndef test_asks(): pass", "test_later.py")
    suite(source.format(True), level="off").assert_clean()


def test_xfail_does_not_swallow_an_error(suite):
    suite("""
        @pytest.fixture
        def breaks():
            yield
            raise ValueError

        @pytest.mark.xfail
        def test_xfails():
            leak()
            raise ValueError

        @pytest.mark.xfail
        def test_teardown_xfails(breaks):
            leak()
    """).assert_blames(("thread", "test_xfails"), ("thread", "test_teardown_xfails"))


def test_a_failing_teardown_keeps_its_own_error(suite):
    outcome = suite("""
        @pytest.fixture
        def breaks():
            yield
            raise ValueError("own error")

        def test_both(breaks):
            leak()
    """)
    text = outcome.junit[0].find("error").text
    assert "own error" in text
    assert "thread 'leaked' outlived" in text


def test_allow_leak(suite):
    suite("""
        @pytest.fixture(scope="module")
        def broker():
            leak()

        @pytest.mark.allow_leak
        def test_any():
            leak()

        @pytest.mark.allow_leak(name="cache-*", reason="lives for the process")
        def test_matching():
            leak("cache-1")

        @pytest.mark.allow_leak(name="cache-*")
        def test_other():
            leak("poller")

        @pytest.mark.allow_leak(fixture="broker")
        def test_fixture(broker):
            pass

        def test_added_while_running(request):
            request.applymarker(pytest.mark.allow_leak)
            leak()
    """).assert_blames(("thread", "test_other"))


@pytest.mark.parametrize(
    ("rule", "ignored"),
    [
        ("leaked", True),
        ("kind=thread target=threading.Event.wait", True),
        ("started_by=test_it", True),
        ("started_by=test_it.py", True),
        ("test=test_it.py::test_leaks", True),
        ("kind=task name=leaked", False),
        ("started_by=_pytest.*", False),
        ("started_by=test_it.test_leaks", False),
        ("fixture=*", False),
    ],
)
def test_ignore_rules(suite, rule, ignored):
    assert suite(LEAKS, f"--threadguard-ignore={rule}").status == (0 if ignored else 1)


def test_the_offered_rule_silences_its_cause_alone(suite):
    outcome = suite(f"""{LEAKS}
        def test_same_target_elsewhere():
            threading.Thread(target=NEVER.wait, daemon=True).start()  # origin
    """)
    rule = outcome.errors[0]["allow"]
    suite.run(f"--threadguard-ignore={rule}").assert_blames(("thread", "test_same_target_elsewhere"))


def test_one_entry_a_cause(suite):
    outcome = suite(
        """
        @pytest.mark.parametrize("number", range(4))
        def test_leaks(number):
            leak(f"worker-{number}")
        """,
        level="warn",
    )
    assert outcome.text.count("warn: thread") == 1
    assert "also in   3 more tests (-v lists them)" in outcome.text
    assert len(outcome.findings) == 4


def test_the_summary_is_coloured_as_pytests_is(suite):
    assert "\x1b[31m\x1b[1merror: thread" in suite(LEAKS, "--color=yes").text
    assert "\x1b[33m\x1b[1mwarn: thread" in suite.run("--color=yes", level="warn").text


@pytest.mark.parametrize("level", ["warn", "error"])
def test_xdist_gives_the_same_findings_and_status(suite, level):
    source = """
        leak("on import")

        @pytest.fixture(scope="session", autouse=True)
        def broker():
            leak("broker")

        @pytest.mark.parametrize("number", range(4))
        def test_leaks(number):
            leak("lone \\udc80 surrogate")
    """

    def essence(outcome):
        return outcome.status, sorted((each["severity"], each["name"], each["message"]) for each in outcome.findings)

    alone = essence(suite(source, level=level))
    assert len(alone[1]) == 6
    assert essence(suite.run(*XDIST, level=level)) == alone
