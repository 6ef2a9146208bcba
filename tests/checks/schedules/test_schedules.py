"""`explore_schedules` as a user meets it: the finding, replay, arguments, and other plugins."""

import json
import re
import shlex

import pytest
from harness import PATIENT, XDIST

LOST_UPDATE = """
RUNS = []

class Counter:
    value = 0

    def bump(self):
        seen = self.value
        self.value = seen + 1

@pytest.mark.explore_schedules(count=20, time_limit=300)
@pytest.mark.parametrize("locked", [False, True])
def test_bump(locked, request):
    counter, lock = Counter(), threading.Lock()
    is_normal_run = request.node not in RUNS
    RUNS.append(request.node)
    def work():
        with lock if locked or is_normal_run else threading.Lock():
            counter.bump()
    threads = [threading.Thread(target=work, name=name) for name in ("first", "second")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print("printed")
    assert counter.value == 2
"""


def notes_of(outcome):
    (finding,) = outcome.errors
    return {note["label"]: note["lines"] for note in finding["notes"]}


def test_a_finding_tells_the_story_and_its_command_replays_it(suite):
    outcome = suite(LOST_UPDATE, level="off")
    assert outcome.blamed() == [("interleaving", "test_bump[False]")]
    notes = notes_of(outcome)
    assert list(notes) == ["failure", "schedule", "replay"]
    assert notes["failure"][0] == "AssertionError: assert 1 == 2"
    assert len(notes["schedule"]) <= 7
    assert re.fullmatch(
        r"(\w+) read `value` at test_it.py:\d+, \w+ changed it at (\S+) before \1 went on at \2, "
        r"and then the test fails with AssertionError.",
        notes["schedule"][0],
    )
    steps = [re.sub(r" +test_it.py:\d+ +", " ", line).split(None, 1)[1] for line in notes["schedule"][1:]]
    assert [" ".join(step.split()) for step in steps] == [
        "seen = self.value",
        "self.value = seen + 1 <- is held before this line",
        "self.value = seen + 1",
        "self.value = seen + 1 <- goes on",
    ]
    program, *arguments = shlex.split(notes["replay"][0])
    assert program == "pytest"

    assert notes_of(suite.run(*arguments))["replay"] == notes["replay"]
    suite.write("\n\n# Lines that move do not matter.\n" + LOST_UPDATE)
    assert suite.run(arguments[1], *XDIST).blamed() == [("interleaving", "test_bump[False]")]

    suite.write(LOST_UPDATE.replace("self.value = seen + 1", "self.value += 1"))
    edited = suite.run(*arguments)
    edited.assert_clean()
    assert "the replay token no longer fits the code" in edited.text
    assert "fits none of the selected tests" in suite.run(arguments[1], "-k", "True").text
    cut_short = suite.run(arguments[1][:-3])
    assert cut_short.status == pytest.ExitCode.USAGE_ERROR
    assert "is not a replay token" in cut_short.text


def test_it_counts_as_one_test_under_xdist(suite):
    outcome = suite(LOST_UPDATE, *XDIST, "-v", "-rP")
    assert outcome.blamed() == [("interleaving", "test_bump[False]")]
    assert "2 passed, 1 error" in outcome.text
    assert len(outcome.junit) == 2
    assert "explored: test_it.py::test_bump[True]: 20 schedules passed" in outcome.text
    assert 2 <= outcome.text.splitlines().count("printed") <= 3


def test_coverage_is_the_same_as_without_the_marker(suite):
    source = LOST_UPDATE + "\ndef test_later():\n    thread = threading.Thread(target=lambda: 1)\n    thread.start()\n"
    source += "    thread.join()\n    leak(until=type('Done', (), {'wait': int})).join()\n    together(int)\n"

    def covered(text):
        suite(text, "-p", "pytest_cov", "--cov=.", "--cov-branch", "--cov-report=json")
        return json.loads((suite.path / "coverage.json").read_text())["files"]["test_it.py"]

    explored = covered(source)
    assert explored["missing_lines"] == []
    assert explored == covered(source.replace("count=20", "severity='off'"))


def test_fixtures_leaks_and_patches(suite):
    outcome = suite("""
        import gc, random, selectors

        SET_UP = []
        def process_state():
            lock = type(threading.Lock())
            return [time.sleep, time.time, lock.acquire, threading.Thread.join, selectors.DefaultSelector.select,
                    sys.gettrace(), threading.gettrace(), gc.isenabled(), random.getstate()]

        @pytest.fixture(scope="module")
        def wide():
            SET_UP.append("wide")
            return process_state()

        @pytest.fixture
        def narrow():
            SET_UP.append("narrow")
            yield
            SET_UP.append("torn down")

        def test_before(wide):
            assert wide == process_state()

        @pytest.mark.explore_schedules(count=7)
        def test_leaks(wide, narrow):
            leak()
            with ThreadPoolExecutor(2) as pool:
                assert list(pool.map(lambda number: -number, [1, 2])) == [-1, -2]

        def test_after(wide):
            assert SET_UP == ["wide", *["narrow", "torn down"] * 8]
            assert wide == process_state()
            assert threading.active_count() == 2
    """)
    outcome.assert_blames(("thread", "test_leaks"))


def test_log_handlers_do_not_pile_up(suite):
    suite(
        """
        @pytest.mark.explore_schedules(count=5)
        def test_adds_a_handler():
            logging.getLogger("app").addHandler(logging.NullHandler())
            leak(until=(done := threading.Event()))
            done.set()

        def test_later():
            assert len(logging.getLogger("app").handlers) == 1
    """,
        PATIENT,
    ).assert_clean()


def test_bad_arguments_are_errors_of_that_test(suite):
    outcome = suite("""
        BAD = [{"count": 0}, {"seed": "x"}, {"granularity": "opcodes"}, {"include": ["no_such_package"]}, {"cuont": 1}]

        @pytest.mark.parametrize("number", [
            pytest.param(number, marks=pytest.mark.explore_schedules(**given)) for number, given in enumerate(BAD)
        ])
        def test_bad(number):
            raise AssertionError("must not run")

        def test_bystander():
            assert threading.active_count() == 1
    """)
    assert outcome.failed == {f"test_bad[{number}]" for number in range(5)}
    for text in ("0 is not a count", "not a seed", "Did you mean 'opcode'?", "no package 'no_such", "mean 'count'?"):
        assert text in outcome.text
    assert "must not run" not in outcome.text
