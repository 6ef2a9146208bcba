"""Tell the core when each test and fixture begins and ends."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ..introspection.stacks import Stacks
from ..judging.finding_queue import FindingQueue
from ..judging.inventory import Inventory
from ..judging.leak_checker import LeakChecker
from ..model.policy import Policy
from ..model.severity import Severity
from ..ownership.ownership import Ownership
from ..ownership.records import Lifetime, Owner
from ..runtime import cpython, pytest_private
from ..runtime.names import code_of
from ..runtime.real import Real
from ..settings import markers
from .loader import Loader
from .outcomes import Outcomes
from .wide_owners import WideOwners


class _FunctionFixture(Owner):
    """Lighter than its base, since a test may have many."""

    __slots__ = ("_definition", "has_run")
    type, scope = "fixture", "function"

    def __init__(self, definition: Any, lifetime: Lifetime) -> None:
        self._definition, self.lifetime, self.has_run = definition, lifetime, False
        self.name, self.body = definition.argname, definition.func

    @property
    def finished(self) -> bool:  # type: ignore[override]
        return self.has_run and pytest_private.is_torn_down(self._definition)


class Phases:
    def __init__(
        self,
        ownership: Ownership,
        queue: FindingQueue,
        inventory: Inventory,
        checker: LeakChecker,
        stacks: Stacks,
        policies: markers.Policies,
        loader: Loader,
        outcomes: Outcomes,
    ) -> None:
        self._ownership = ownership
        self._queue = queue
        self._inventory = inventory
        self._checker = checker
        self._policies = policies
        self._loader = loader
        self._outcomes = outcomes
        self._marked: markers.Marked = []
        self._function_scoped: set[object] = set()
        self._fixtures: dict[object, _FunctionFixture] = {}
        self._ident = Real.get_ident()
        self._open: dict[pytest.Item, None] = {}
        """The tests that have been set up and not torn down."""
        self._parent: object = None
        self._wide_owners = WideOwners(ownership, queue, inventory, checker, stacks, policies)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._marked = marked = markers.markers_of(item)
        policy, error = self._policies.base, None
        if marked:
            if not self._policies.is_dry_run:
                self._loader.prepare_for(marked)
            policy, error = self._policies.policy_of(marked)
        if item.parent is not self._parent:
            self._parent = item.parent
            self._wide_owners.follow_collectors(item)
        if self._fixtures:
            self._fixtures = {}
        self._open[item] = None
        if len(self._open) == 1:
            self._checker.begin_test(item.nodeid, policy, item)
        else:
            self._give_up_on_overlap(item, policy)
        if error is not None:
            pytest.fail(error, pytrace=False)

    def _give_up_on_overlap(self, item: pytest.Item, policy: Policy) -> None:
        """Nothing tells which of several running tests starts something, so it goes to the session."""
        unchecked = {item.nodeid: policy}
        if (test := self._ownership.test) is not None:
            unchecked[test.name] = test.lifetime.policy
            self._checker.abandon(test)
        for name, its_policy in unchecked.items():
            if its_policy.strictest is not Severity.OFF:
                self._queue.cannot_check("it ran at the same time as another test", name)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A plugin may run the bodies of tests by itself, and use pytest's phases only to report them."""
        if stray := self._ownership.code_outside_tests:
            for item in getattr(session, "items", ()):
                if id(code_of(getattr(item, "function", None))) in stray:
                    self._queue.cannot_check("its body ran outside pytest's phases", item.nodeid)

    # Outermost, so that every other plugin has cleaned up before we look.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._fixtures:
            self._ownership.find_fixture = self._find_fixture
        if self._inventory.listeners["before_teardown"]:
            self._inventory.notify("before_teardown")
        try:
            result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException:
            self.judge(item)
            raise
        self.judge(item)
        return result

    def judge(self, item: pytest.Item) -> None:
        self._open.pop(item, None)
        test, self._ownership.find_fixture = self._ownership.test, None
        # A test or fixture may add a marker while it runs.
        if test is not None and test.lifetime.resources and (marked := markers.markers_of(item)) != self._marked:
            test.lifetime.policy, error = self._policies.policy_of(marked)
            if error is not None:
                self._outcomes.fail_teardown(item, error)
        self._checker.end_test(lambda: _waiting(item))
        if not self._queue.is_empty():
            self._outcomes.after_test(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        test = self._ownership.test
        # Indirect parameters may change the scope; otherwise it is slow to ask and always the same.
        if test is None or fixturedef not in self._function_scoped or hasattr(request, "param"):
            if getattr(fixturedef.func, "__name__", None) == pytest_private.DIRECT_PARAMETER:
                return (yield)
            if test is None or request.scope != "function":
                return (yield from self._wide_owners.set_up_fixture(fixturedef, request))
            if not hasattr(request, "param"):
                self._function_scoped.add(fixturedef)
        owner = self._fixtures[fixturedef] = _FunctionFixture(fixturedef, test.lifetime)
        self._ownership.enter(owner)
        try:
            return (yield)
        finally:
            owner.has_run = True
            self._ownership.leave(owner)

    def _find_fixture(self) -> Owner | None:
        test = self._ownership.test
        is_here = Real.get_ident() == self._ident
        frame = pytest_private.fixture_frame(
            cpython.get_frame() if is_here else cpython.current_frames().get(self._ident)
        )
        definition: Any = frame and cpython.first_argument(frame)
        if test is None or definition is None or definition.scope != "function":
            return None
        return self._fixtures.get(definition) or self._fixtures.setdefault(
            definition, _FunctionFixture(definition, test.lifetime)
        )


@contextlib.contextmanager
def _waiting(item: pytest.Item) -> Iterator[None]:
    """Around a grace period, which is our time and not the test's."""
    if cancel_timeout := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
        cancel_timeout(item=item)
    with pytest_private.capturing_teardown_output(item):
        yield
