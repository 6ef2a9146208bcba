"""Where a second hold is tried, after a run in which one thread was held."""

from collections import Counter

from pytest_threadguard.checks.schedules.control.switch_points import PointType, SwitchPoint
from pytest_threadguard.checks.schedules.control.touches import WHOLE, Touch
from pytest_threadguard.checks.schedules.control.trials import Trial
from pytest_threadguard.checks.schedules.search.strategy import with_held

HELD, OTHER = 1, 2
CHANGE, NEXT = (OTHER, 1, 1), (OTHER, 2, 1)


def run_in_which_the_other_changes(name):
    steps = [(HELD, 0, 1), CHANGE, NEXT, (OTHER, 3, 1), (HELD, 4, 1)]
    visits = [(step[0], step, SwitchPoint(PointType.LINE, str(step), None, None), "", 0) for step in steps]
    change = Touch(1, 2, OTHER, "other", False, "data", WHOLE, True, name)
    use = Touch(4, 5, HELD, "held", False, "data", WHOLE, False, name)
    return Trial(visits=visits, touches=[change, use], holds=[0])


def test_before_and_after_a_change_however_often_it_was_tried():
    assert with_held(run_in_which_the_other_changes("file"), Counter({CHANGE: 5})) == {CHANGE, NEXT}


def test_once_before_a_call_that_we_do_not_see_inside():
    trial = run_in_which_the_other_changes("")
    assert with_held(trial, Counter()) == {CHANGE}
    assert with_held(trial, Counter({CHANGE: 1})) == set()
