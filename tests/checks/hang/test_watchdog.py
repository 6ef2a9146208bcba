"""The clocks and the last steps of the check for hangs, with mocks for what would end this process."""

import signal
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from pytest_threadguard.checks.hang import last_resort, watchdog
from pytest_threadguard.checks.hang.plugin import Hangs, Stuck
from pytest_threadguard.checks.hang.watchdog import BETWEEN_PHASES, Phase, Watchdog


@pytest.fixture
def idle():
    """Its thread is never started, so the test makes its ticks."""
    dog = Watchdog(mock.Mock(), mock.Mock(), mock.Mock(), mock.MagicMock(), Stuck)
    dog.ident, dog._trap = threading.get_ident(), SimpleNamespace(was_set=False)
    return dog


@pytest.mark.parametrize(("stuck_at", "moved"), [(0, 0), (3, 63)])
def test_a_suspension_moves_the_clocks_of_a_running_phase(idle, stuck_at, moved):
    idle.phase = phase = Phase("call", None, 2, began=1)
    phase.stuck_at = stuck_at
    with mock.patch.object(idle, "_advance_clock", return_value=60):
        idle._on_tick()
    assert (phase.began, phase.stuck_at) == (61, moved)


@pytest.mark.parametrize("is_at_a_prompt", [False, True])
def test_a_prompt_restarts_the_clock_of_a_body_outside_its_phase(idle, request, monkeypatch, is_at_a_prompt):
    monkeypatch.setattr(watchdog, "stops_the_clock", lambda frame: is_at_a_prompt)
    monkeypatch.setattr(watchdog, "is_debugger_attached", bool)
    policies = SimpleNamespace(policy_of=lambda markers: [SimpleNamespace(timeout=5)])
    idle.bodies = watchdog.Bodies(policies)
    idle.bodies.items, between = [request.node], Phase(BETWEEN_PHASES, None, 5, 0)
    idle._clock = 10
    assert idle._overdue_body(between, 10) is None
    idle._clock = 20
    assert (idle._overdue_body(between, 20) is None) == is_at_a_prompt


@pytest.mark.parametrize(("error", "gives_up"), [(BaseExceptionGroup("", [Stuck()]), True), (KeyError(), False)])
def test_an_interruption_that_ends_a_plugins_own_loop_is_reported(error, gives_up):
    hangs = mock.Mock(_stuck=["phase"], _base=SimpleNamespace(timeout=0))
    hook = Hangs.pytest_runtestloop(hangs, mock.Mock())
    next(hook)
    with pytest.raises(type(error)):
        hook.throw(error)
    assert hangs.on_giving_up.called == gives_up


def test_without_an_explanation_the_signal_ends_the_wait():
    assert Hangs.end_wait(mock.Mock(), Phase("call", None, 1, 0)) is False


@pytest.mark.parametrize("has_reported", [False, True])
def test_sigterm_after_the_summary_only_adds_to_the_reports(has_reported):
    hangs = mock.Mock(_session_end=SimpleNamespace(has_reported=has_reported))
    Hangs.on_sigterm(hangs, None)
    early_end = hangs._early_end
    assert (early_end.report_at_exit.called, early_end.report.called) == (has_reported, not has_reported)


def test_another_plugins_timeout_between_tests_is_not_explained():
    hangs = mock.MagicMock(_ownership=SimpleNamespace(test=None))
    Hangs.on_other_timeout(hangs, threading.get_ident())
    assert hangs.mock_calls == []


def test_a_process_that_ignores_sigterm_exits_with_its_status(monkeypatch):
    for name in "SYSTEM", "Real":
        monkeypatch.setattr(last_resort, name, mock.Mock())
    monkeypatch.setattr(last_resort, "exit_now", sys.exit)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        last_resort.SigtermTrap.end_process(mock.Mock())
