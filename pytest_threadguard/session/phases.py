"""Tell the recorder when each test and fixture begins and ends, and call the judge if anything has survived."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ..model.policy import Policy
from ..model.severity import Severity
from ..recorder.owners import Lifetime, Owner
from ..recorder.recorder import Recorder
from ..runtime import cpython, pytest_private
from ..runtime.real import Real
from ..runtime.references import collection_paused
from ..settings import markers

if TYPE_CHECKING:
    from .wide_owners import WideOwners


class _FunctionFixture(Owner):
    """Lighter than its base, since a test may have many."""

    type, scope = "fixture", "function"

    def __init__(self, definition: Any, lifetime: Lifetime) -> None:
        self._definition, self.lifetime, self.has_run = definition, lifetime, False
        self.name, self.body = definition.argname, definition.func

    @property
    def finished(self) -> bool:  # type: ignore[override]
        return self.has_run and pytest_private.is_torn_down(self._definition)


class Phases:
    def __init__(self, recorder: Recorder, policies: markers.Policies) -> None:
        self._recorder = recorder
        self._policies = policies
        self._marked: markers.Marked = []
        self._function_scoped: set[object] = set()
        self._ident = Real.get_ident()
        self._open: dict[pytest.Item, None] = {}
        """These tests have been set up and not torn down."""
        self._parent: object = None
        self._wide_owners: WideOwners | None = None

    def _wide(self) -> WideOwners:
        if self._wide_owners is None:
            from .wide_owners import WideOwners  # Many runs have none.

            self._wide_owners = WideOwners(self._recorder, self._policies)
        return self._wide_owners

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        recorder, policy, error = self._recorder, self._policies.base, None
        self._marked = marked = markers.markers_of(item)
        if marked:
            if not self._policies.is_dry_run:
                recorder.load_judge().loader.prepare_for(marked)
            policy, error = self._policies.policy_of(marked)
        if item.parent is not self._parent:
            self._parent = item.parent
            for collector in filter(_has_own_setup, item.listchain()[:-1]):
                self._wide().follow_collector(collector)
        self._open[item] = None
        if len(self._open) > 1:
            self._give_up_on_overlap(item, policy)
        else:
            if recorder.test is not None:  # It is set up again without a teardown.
                recorder.load_judge().checker.abandon(recorder.test)
            recorder.begin_test(item.nodeid, policy, item)
        if error is not None:
            pytest.fail(error, pytrace=False)

    def _give_up_on_overlap(self, item: pytest.Item, policy: Policy) -> None:
        """Nothing tells which of several running tests starts something, so it goes to the session."""
        run, unchecked = self._recorder.load_judge(), {item.nodeid: policy}
        if (test := self._recorder.test) is not None:
            unchecked[test.name] = test.lifetime.policy
            run.checker.abandon(test)
        for name, its_policy in unchecked.items():
            if its_policy.strictest is not Severity.OFF:
                run.queue.cannot_check("it ran at the same time as another test", name)

    # Outermost, so that every other plugin has cleaned up before we look.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        recorder = self._recorder
        recorder.is_tearing_down = True
        if recorder.test is not None and recorder.test.lifetime.fixtures:
            recorder.find_fixture = self._find_fixture
        if recorder.boundaries.listeners["before_teardown"]:
            recorder.boundaries.notify("before_teardown")
        try:
            result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException:
            self._end_test(item)
            raise
        self._end_test(item)
        return result

    def _end_test(self, item: pytest.Item) -> None:
        recorder, test = self._recorder, self._recorder.test
        self._open.pop(item, None)
        recorder.end_test(self._wide_owners is not None and self._wide_owners.prolong(item))
        has_notes = recorder.unjudged or recorder.failures or recorder.crashes
        if recorder.judge is None and not (has_notes and recorder.has_work_for_the_judge()):
            while recorder.ended:
                recorder.settle(recorder.ended.pop())
            return
        # Our own work must not start a collection. It might end a leak and hide it, or crash, as a QThread's does.
        with collection_paused():
            self._judge(item, test)

    def _judge(self, item: pytest.Item, test: Owner | None) -> None:
        recorder, run = self._recorder, self._recorder.load_judge()
        may_have_findings = test is not None and (recorder.unjudged or recorder.failures or test.lifetime.resources)
        # A test or fixture may add a marker while it runs.
        if test and may_have_findings and (marked := markers.markers_of(item)) != self._marked:
            test.lifetime.policy, error = self._policies.policy_of(marked)
            if error is not None:
                run.outcomes.fail_teardown(item, error)
        run.checker.judge(functools.partial(_waiting, item))
        if not run.queue.is_empty():
            run.outcomes.after_test(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        recorder, test = self._recorder, self._recorder.test
        # Indirect parameters may change the scope; otherwise it is slow to ask and always the same.
        if test is None or fixturedef not in self._function_scoped or hasattr(request, "param"):
            if getattr(fixturedef.func, "__name__", None) == pytest_private.DIRECT_PARAMETER:
                return (yield)
            if test is None or request.scope != "function":
                return (yield from self._wide().set_up_fixture(fixturedef, request))
            if not hasattr(request, "param"):
                self._function_scoped.add(fixturedef)
        owner = test.lifetime.fixtures[fixturedef] = _FunctionFixture(fixturedef, test.lifetime)
        recorder.foreground.append(owner)
        try:
            return (yield)
        finally:
            owner.has_run = True
            recorder.leave(owner)

    def _find_fixture(self) -> Owner | None:
        test, is_here = self._recorder.test, Real.get_ident() == self._ident
        innermost = cpython.get_frame() if is_here else cpython.current_frames().get(self._ident)
        frame = pytest_private.fixture_frame(innermost)
        return test.lifetime.fixtures.get(cpython.first_argument(frame)) if test and frame else None


def _has_own_setup(collector: Any) -> bool:
    methods = (type(collector).setup, type(collector).teardown)
    return methods != (pytest.Collector.setup, pytest.Collector.teardown) and "setup" not in vars(collector)


@contextlib.contextmanager
def _waiting(item: pytest.Item) -> Iterator[None]:
    """Around a grace period, which is our time and not the test's."""
    if cancel_timeout := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
        cancel_timeout(item=item)
    with pytest_private.capturing_teardown_output(item):
        yield
