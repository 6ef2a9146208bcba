"""Tell the engine when each test and fixture begins and ends."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ..core.owners import Lifetime, Owner
from ..core.policy import Policy
from . import markers, pytest_private

if TYPE_CHECKING:
    from .run import Run


class Phases:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._engine = run.engine
        self._ownership = run.engine.ownership
        self._marked: markers.Marked = []
        self._function_scoped: set[object] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._marked = marked = markers.markers_of(item)
        policy, error = self._run.policy, None
        if marked:
            policy, error = self._run.policy_of(marked)
            self._run.prepare_for(marked)
        if type(item) is not pytest.Function:
            self._locate_doctest(item)
        self._engine.begin_test(item.nodeid, policy, item)
        if error is not None:
            pytest.fail(error, pytrace=False)

    # Outermost, so that every other plugin has cleaned up before we look.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._engine.listeners["before_teardown"]:
            self._engine.notify("before_teardown")
        try:
            result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException:
            self._judge(item)
            raise
        self._judge(item)
        return result

    def _judge(self, item: pytest.Item) -> None:
        test = self._ownership.test
        # A test or fixture may add a marker while it runs.
        if test is not None and test.lifetime.resources and (marked := markers.markers_of(item)) != self._marked:
            test.lifetime.policy, error = self._run.policy_of(marked)
            if error is not None:
                self._run.outcomes.fail_teardown(item, error)
        self._engine.end_test(lambda: _waiting(item))
        if self._engine.findings or self._engine.unchecked:
            self._run.after_test(item)

    def _locate_doctest(self, item: Any) -> None:
        """Each example is compiled under a name of its own."""
        doctest = getattr(item, "dtest", None)
        if doctest is not None and doctest.lineno is not None:
            for number, example in enumerate(doctest.examples):
                place = (str(item.path), doctest.lineno + example.lineno)
                self._engine.sites.aliases[f"<doctest {doctest.name}[{number}]>"] = place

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
        owner = Owner("fixture", fixturedef.argname, test.lifetime, fixturedef.func, "function")
        foreground = self._ownership.foreground
        # Finalizers run last in, first out: these two bracket the fixture's own.
        fixturedef.addfinalizer(functools.partial(_finish, foreground, owner))
        foreground.append(owner)
        try:
            return (yield)
        finally:
            if owner in foreground:
                foreground.remove(owner)
            fixturedef.addfinalizer(functools.partial(foreground.append, owner))

    def _set_up_wide(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        engine = self._engine
        lifetime = Lifetime(self._wide_policy(request.node), node=request.node.nodeid)
        owner = Owner("fixture", fixturedef.argname, lifetime, fixturedef.func, request.scope)
        namespace = _namespace_of(request)
        before = dict(namespace)

        def enter() -> None:
            engine.notify("sweep")
            self._ownership.foreground.append(owner)

        def leave() -> None:
            engine.notify("sweep")
            while owner in self._ownership.foreground:
                self._ownership.foreground.remove(owner)

        def finish() -> None:
            leave()
            self._ownership.adoption.withdraw(owner)
            engine.end(owner)

        request.addfinalizer(finish)
        enter()
        if lifetime.policy.must_stop:
            engine.notify("begin", lifetime)
        try:
            value = yield
            # setUpClass and its like return nothing, and leave their objects on the class or module.
            assigned = [new for name, new in dict(namespace).items() if before.get(name) is not new]
            with engine.shield("the record of fixtures"):
                self._ownership.adoption.offer(owner, [value, *assigned])
            return value
        finally:
            leave()
            request.addfinalizer(enter)
            _follow_late_finalizers(request, enter)

    def _wide_policy(self, node: Any) -> Policy:
        """From the markers of the fixture's scope, and the test's allowances that name a fixture."""
        policy = self._run.policy_of(markers.markers_of(node))[0]
        test = self._ownership.test
        named = [each for each in test.lifetime.policy.allowances if each.rule.names("fixture")] if test else []
        return policy._replace(allowances=(*policy.allowances, *named)) if named else policy


def _finish(foreground: list[Owner], owner: Owner) -> None:
    owner.finished = True
    if owner in foreground:
        foreground.remove(owner)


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
