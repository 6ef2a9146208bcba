"""Other plugins, and pytest's own modes."""

import sys

import pytest
from harness import needs

PAIR = """
        def test_leaks():
            leak()

        def test_bystander():
            pass
"""
LEAK = ("thread", "test_leaks")


@pytest.mark.parametrize(
    ("module", "args"),
    [
        ("pytest_cov", ("-p", "pytest_cov", "--cov=.")),
        ("pytest_randomly", ("-p", "randomly", "-p", "no:cacheprovider", "--randomly-seed=3")),
        ("pytest_timeout", ("-p", "timeout", "--timeout=100")),
        ("pytest", ("--pdb",)),
        ("pytest", ("-W", "error", "--strict-markers")),
        ("pytest", ("-p", "no:terminal")),
        ("pytest", ("-p", "no:capture")),
    ],
    ids=["cov", "randomly", "timeout", "pdb", "strict", "no terminal", "no capture"],
)
def test_the_same_verdict_beside(suite, module, args):
    needs(module)
    suite(PAIR, *args).assert_blames(LEAK)


def test_run_parallel(suite):
    needs("pytest_run_parallel")
    suite(PAIR, "-p", "run-parallel", "--parallel-threads=2").assert_blames(LEAK, LEAK)


def test_grace_does_not_count_against_a_timeout(suite):
    source = "@pytest.mark.timeout(1.5)\ndef test_slow_exit(): threading.Thread(target=NEVER.wait, args=(2,)).start()"
    suite(source, "-p", "timeout", grace="30").assert_clean()


@pytest.mark.parametrize(
    ("plugin", "marker"),
    [("rerunfailures", "flaky(reruns=1)"), ("flaky", "flaky(max_runs=2)")],
    ids=["reruns", "flaky"],
)
def test_a_passing_rerun_does_not_turn_the_run_green(suite, plugin, marker):
    source = f"""
        @pytest.mark.{marker}
        def test_leaks():
            KEPT.append("attempt")
            if len(KEPT) == 1:
                leak()
            assert len(KEPT) > 1
    """
    outcome = suite(source, "-p", plugin)
    assert (outcome.status, outcome.blamed()) == (1, [LEAK])
    assert any("thread 'leaked' outlived" in "".join(case.itertext()) for case in outcome.junit)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are built in from pytest 9")
def test_subtests(suite):
    suite("""
        def test_leaks(subtests):
            stop = threading.Event()
            with subtests.test("starts"):
                thread = leak(until=stop)
                leak()
            with subtests.test("stops one"):
                stop.set(), thread.join()
    """).assert_blames(LEAK)


def test_hypothesis(suite):
    source = """
        from hypothesis import given, strategies

        @given(strategies.integers())
        def test_leaks(number):
            KEPT.append(number)
            if len(KEPT) == 1:
                leak()

        @given(strategies.integers())
        def test_bystander(number):
            pass
    """
    suite(source, "-p", "hypothesispytest").assert_blames(LEAK)


def test_djangos_live_server(suite):
    needs("pytest_django")
    suite.file(
        "site_settings.py",
        """
        from django.http import HttpResponse
        from django.urls import path

        SECRET_KEY, ROOT_URLCONF, STATIC_URL, ALLOWED_HOSTS = "x", __name__, "/static/", ["*"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
        urlpatterns = [path("", lambda request: HttpResponse("hello"))]
        """,
    )
    source = """
        import http.client

        def get(server):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            connection.request("GET", "/")
            assert connection.getresponse().read() == b"hello"
            return connection

        @pytest.fixture(scope="module")
        def connections():
            yield KEPT
            KEPT.pop().close()

        def test_keeps_its_connection(live_server, connections):
            connections.append(get(live_server))

        def test_leaks(live_server):
            leak()

        @pytest.mark.threadguard(grace=30)
        def test_last(live_server):
            pass
    """
    suite(source, "-p", "django", "--ds=site_settings", "--liveserver=127.0.0.1", grace="1").assert_blames(LEAK)


def test_exit_first_and_last_failed(suite):
    suite(PAIR, "-x").result.assert_outcomes(passed=1, errors=1)
    suite.run("--lf").result.assert_outcomes(passed=1, errors=1)


@pytest.mark.parametrize("mode", ["--collect-only", "--setup-plan", "--setup-only"])
def test_modes_that_run_no_test_find_nothing(suite, mode):
    outcome = suite("@pytest.fixture\ndef half(): leak()\ndef test_it(half): NEVER.set()", mode)
    assert (outcome.status, outcome.findings) == (0, [])


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_keeps_what_was_found_and_blames_nobody_else(suite):
    outcome = suite(f"""{PAIR}
        def test_interrupted():
            import signal
            leak()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
    """)
    assert (outcome.status, outcome.blamed()) == (pytest.ExitCode.INTERRUPTED, [LEAK])


def test_a_crashed_worker_keeps_what_it_had_found(suite):
    outcome = suite(PAIR + "\n        def test_crashes(): __import__('os')._exit(1)", "-p", "xdist", "-n1")
    assert (outcome.status, outcome.blamed()) == (1, [LEAK])
    assert "crashed" in outcome.report["unchecked"][0]["reason"]


def test_nested_runs(suite):
    suite(
        """
        INNER = '''
        import threading
        def test_inner():
            threading.Thread(target=threading.main_thread().release.wait, daemon=True).start()
        '''

        @pytest.mark.threadguard(grace=30)
        def test_runs_pytest(pytester):
            threading.main_thread().release = release = threading.Event()
            before = threading.Thread.start
            pytester.makepyfile(INNER)
            result = pytester.runpytest_inprocess("-p", "threadguard", "--threadguard=error", "--threadguard-grace=0")
            result.assert_outcomes(passed=1, errors=1)
            assert threading.Thread.start is before
            release.set()

        def test_leaks():
            leak()
        """,
        "-p",
        "pytester",
    ).assert_blames(LEAK)


REPORTER = """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            if report.failed:
                with open("seen", "a") as file:
                    print(item.name, report.when, file=file)
            return report

        def pytest_sessionfinish(session, exitstatus):
            with open("status", "w") as file:
                print(int(exitstatus), int(session.exitstatus), file=file)
"""
LEAKY_FIXTURE = """
        @pytest.fixture(scope="module")
        def careless():
            leak()

        def test_it(careless):
            pass
"""


def test_a_reporters_wrapper_sees_each_failure_of_ours_and_xfail_swallows_none(suite):
    suite.write(REPORTER, "conftest.py")
    outcome = suite("""
        @pytest.fixture
        def broken():
            yield
            raise ValueError

        def test_leaks():
            leak()

        @pytest.mark.xfail
        def test_xfail_leaks(broken):
            leak()
            assert False

        @pytest.mark.xfail
        @pytest.mark.threadguard(timeout=0.5)
        def test_xfail_hangs():
            NEVER.wait()

        @pytest.mark.xfail
        def test_xfail_still_works():
            assert False
    """)
    seen = ["test_leaks teardown", "test_xfail_leaks teardown", "test_xfail_hangs call"]
    assert (suite.path / "seen").read_text().splitlines() == seen
    assert outcome.failed == {each.split()[0] for each in seen}


def test_a_plugin_that_passes_failures_does_not_pass_ours(suite):
    lenient = """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport():
            report = yield
            report.outcome = "passed"
            return report
    """
    suite.write(lenient, "conftest.py")
    suite(PAIR).assert_blames(LEAK)


@pytest.mark.parametrize("args", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
def test_a_reporter_is_given_the_true_status(suite, args):
    suite.write(REPORTER, "conftest.py")
    outcome = suite(LEAKY_FIXTURE, *args)
    assert (outcome.status, (suite.path / "status").read_text()) == (1, "1 1\n")
    assert "threadguard failed this run: 1 error" in outcome.text


def test_a_reporter_is_given_the_true_status_when_a_known_leak_has_grown(suite):
    suite.write(REPORTER, "conftest.py")
    source = "def test_it(): [leak() for _ in range({})]"
    assert suite(source.format(1), "--threadguard-baseline=known.json", "--threadguard-write-baseline").status == 0
    assert suite.run("--threadguard-baseline=known.json").status == 0
    assert suite(source.format(10), "--threadguard-baseline=known.json").status == 1
    assert (suite.path / "status").read_text() == "1 1\n"


def test_a_failure_is_explained_without_a_terminal_reporter(suite):
    outcome = suite(LEAKY_FIXTURE, "-p", "no:terminal")
    outcome.result.stderr.fnmatch_lines(["error: thread 'leaked' outlived*", "threadguard failed this run: 1 error"])


@pytest.mark.parametrize(
    "args", [(), ("--continue-on-collection-errors",), ("-p", "xdist", "-n2")], ids=["stops", "continues", "xdist"]
)
def test_a_collection_error_leaves_the_report_incomplete(suite, args):
    suite.file("test_broken.py", "import no_such_module")
    report = suite("def test_clean(): pass", *args).report
    assert report["complete"] is False
    assert [each["test"] for each in report["unchecked"] if "collected" in each["reason"]] == ["test_broken.py"]


@pytest.mark.parametrize("args", [(), ("-p", "xdist", "-n1")], ids=["alone", "in a worker"])
def test_ctrl_c_in_the_last_wait_leaves_its_leaks_unchecked(suite, args):
    interrupting = """
        from pytest_threadguard.runtime.real import Real

        def interrupt(seconds):
            raise KeyboardInterrupt

        def pytest_sessionfinish():
            Real.sleep = interrupt
    """
    suite.write(interrupting, "conftest.py")
    outcome = suite(PAIR, *args, level="warn", grace="100")
    assert (outcome.report["complete"], outcome.status) == (False, pytest.ExitCode.INTERRUPTED)
    assert "unchecked: test_it.py::test_leaks: Ctrl-C" in outcome.text
