"""`--threadguard-explore`, and replaying what it finds."""

import shlex

import pytest
from harness import ASYNCIO, XDIST

from pytest_threadguard.checks.schedules.control.plans import Plan, Stall, Start, Token

SOURCE = """
RUNS = []

def test_lost_update():
    state, lock = {"value": 0}, threading.Lock()
    RUNS.append(1)
    def bump():
        with lock if len(RUNS) == 1 else threading.Lock():
            seen = state["value"]
            state["value"] = seen + 1
    together(bump, bump)
    assert state["value"] == 2

def test_sound():
    together(lambda: 1, lambda: 2)

async def test_tasks_that_only_yield():
    await asyncio.gather(asyncio.sleep(0), asyncio.sleep(0))

def test_unrepeatable(seen=[]):
    seen.append(1)
    together(int, int)
    assert seen == [1]

@pytest.mark.explore_schedules(severity="off")
def test_exempt(seen=[]):
    seen.append(1)
    together(int, int)

async def test_starts_nothing(seen=[]):
    seen.append(1)
    await asyncio.sleep(0)
    assert seen == [1]
"""
COUNTS = "threadguard: 2 tests explored (1 with a finding), 1 inconclusive, 1 without a choice"


def test_under_xdist_it_shows_progress_and_counts(suite):
    outcome = suite(SOURCE, *ASYNCIO, *XDIST, "--threadguard-explore=12")
    assert outcome.blamed() == [("interleaving", "test_lost_update")]
    assert outcome.failed == {"test_lost_update"}
    assert [each["test"] for each in outcome.report["unchecked"]] == ["test_it.py::test_unrepeatable"]
    assert "] test_it.py::test_sound: 12 schedules passed in" in outcome.text
    assert COUNTS in outcome.text


def test_a_path_may_follow_it_and_its_command_replays_from_outside_the_rootdir(suite):
    suite.file("project/pytest.ini", "[pytest]\n")
    suite.write(SOURCE, "project/test_it.py")
    suite.write("def test_elsewhere():\n    assert False", "test_other.py")
    outcome = suite.run(*ASYNCIO, "--threadguard-explore", "project/test_it.py::test_lost_update")
    assert [case.get("name") for case in outcome.junit] == ["test_lost_update"]
    (finding,) = outcome.errors
    _, *arguments = shlex.split(finding["notes"][-1]["lines"][0])
    assert arguments[0] == "project/test_it.py::test_lost_update"
    assert "under the replayed schedule" in suite.run(*ASYNCIO, *arguments).errors[0]["message"]


@pytest.mark.parametrize("count", ["0", "many"])
def test_a_bad_count_is_refused(suite, count):
    outcome = suite("", f"--threadguard-explore={count}")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "is not a count" in outcome.text


def test_tokens_carry_every_part_of_a_plan_and_released_ones_still_parse():
    token = Token(1, 2, Plan(Start.LAST_JOB_FIRST, {(3, 4, 5): 1}, True, Stall((6, 7, 8), 9, 10), first_use=True))
    assert Token.parse(str(token)) == token
    released = "aeakjmfdi244sl3hdpuxx5c4aeaaaaabagzd6"
    assert str(Token.parse(released)) == released
    assert list(Token.parse(released).plan.deviations.values()) == [1]
