"""Tell the core when each test and fixture begins and ends."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from ..core.finding_queue import FindingQueue
from ..core.inventory import Inventory
from ..core.leak_checker import LeakChecker
from ..core.ownership import Ownership
from ..core.records import Lifetime, Owner
from ..model.policy import Policy
from ..runtime import cpython
from ..runtime.real import Real
from ..runtime.stacks import Stacks
from . import markers, pytest_private
from .loader import Loader
from .outcomes import Outcomes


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
        self._stacks = stacks
        self._policies = policies
        self._loader = loader
        self._outcomes = outcomes
        self._marked: markers.Marked = []
        self._function_scoped: set[object] = set()
        self._fixtures: dict[object, _FunctionFixture] = {}
        self._ident = Real.get_ident()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._marked = marked = markers.markers_of(item)
        policy, error = self._policies.base, None
        if marked:
            if not self._policies.is_dry_run:
                self._loader.prepare_for(marked)
            policy, error = self._policies.policy_of(marked)
        if type(item) is not pytest.Function:
            self._locate_doctest(item)
        if self._fixtures:
            self._fixtures = {}
        self._checker.begin_test(item.nodeid, policy, item)
        if error is not None:
            pytest.fail(error, pytrace=False)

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
        test, self._ownership.find_fixture = self._ownership.test, None
        # A test or fixture may add a marker while it runs.
        if test is not None and test.lifetime.resources and (marked := markers.markers_of(item)) != self._marked:
            test.lifetime.policy, error = self._policies.policy_of(marked)
            if error is not None:
                self._outcomes.fail_teardown(item, error)
        self._checker.end_test(lambda: _waiting(item))
        if not self._queue.is_empty():
            self._outcomes.after_test(item)

    def _locate_doctest(self, item: Any) -> None:
        """Each example is compiled under a name of its own."""
        doctest = getattr(item, "dtest", None)
        if doctest is not None and doctest.lineno is not None:
            for number, example in enumerate(doctest.examples):
                place = (str(item.path), doctest.lineno + example.lineno)
                self._stacks.aliases[f"<doctest {doctest.name}[{number}]>"] = place

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        test = self._ownership.test
        # Indirect parameters may change the scope; otherwise it is slow to ask and always the same.
        if test is None or fixturedef not in self._function_scoped or hasattr(request, "param"):
            if getattr(fixturedef.func, "__name__", None) == pytest_private.DIRECT_PARAMETER:
                return (yield)
            if test is None or request.scope != "function":
                return (yield from self._set_up_wide(fixturedef, request))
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

    def _set_up_wide(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        lifetime = Lifetime(self._wide_policy(request.node), node=request.node.nodeid)
        owner = Owner("fixture", fixturedef.argname, lifetime, fixturedef.func, request.scope)
        namespace = _namespace_of(request)
        before = dict(namespace)

        def enter() -> None:
            self._inventory.notify("sweep")
            self._ownership.enter(owner)

        def leave() -> None:
            self._inventory.notify("sweep")
            self._ownership.leave(owner)

        def finish() -> None:
            leave()
            self._ownership.withdraw(owner)
            self._checker.end(owner)

        request.addfinalizer(finish)
        enter()
        if lifetime.policy.must_stop:
            self._inventory.notify("begin", lifetime)
        try:
            value = yield
            # setUpClass and its like return nothing, and leave their objects on the class or module.
            assigned = [new for name, new in dict(namespace).items() if before.get(name) is not new]
            with self._queue.guard("the record of fixtures"):
                self._ownership.adopt(owner, [value, *assigned])
                # One that returns nothing works by its effect on the process, such as sentry_sdk.init().
                is_users = owner.code is not None and self._stacks.is_users(owner.code.co_filename)
                if is_users and (value is None or request.scope == "session"):
                    self._checker.note_shared_setup()
            return value
        finally:
            leave()
            request.addfinalizer(enter)
            _follow_late_finalizers(request, enter)

    def _wide_policy(self, node: Any) -> Policy:
        """From the markers of the fixture's scope, and the test's allowances that name a fixture."""
        policy = self._policies.policy_of(markers.markers_of(node))[0]
        test = self._ownership.test
        named = [each for each in test.lifetime.policy.allowances if each.rule.names("fixture")] if test else []
        return policy._replace(allowances=(*policy.allowances, *named)) if named else policy


def _namespace_of(request: Any) -> Any:
    holder = request.cls if request.scope == "class" else None
    if request.scope == "module" and isinstance(request.node, pytest.Module):
        holder = request.node.obj
    return getattr(holder, "__dict__", {})


def _follow_late_finalizers(request: Any, enter: Callable[[], None]) -> None:
    """A factory adds finalizers long after setup. They would run ahead of `enter`, as the last test."""
    add = request.addfinalizer

    def addfinalizer(finalizer: Callable[[], object]) -> None:
        add(finalizer)
        add(enter)

    request.addfinalizer = addfinalizer


@contextlib.contextmanager
def _waiting(item: pytest.Item) -> Iterator[None]:
    """Around a grace period, which is our time and not the test's."""
    if cancel_timeout := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
        cancel_timeout(item=item)
    with pytest_private.capturing_teardown_output(item):
        yield
