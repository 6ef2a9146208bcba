"""Follow the owners that outlast one test: wider fixtures, and collectors that have a set-up of their own."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import pytest

from ..model.policy import Policy
from ..recorder.owners import Lifetime, Owner
from ..recorder.recorder import Recorder
from ..runtime.references import collection_paused
from ..settings import markers

_SCOPES = {pytest.Directory: "package", pytest.File: "module"}


class WideOwners:
    def __init__(self, recorder: Recorder, policies: markers.Policies) -> None:
        self._recorder = recorder
        self._notify = recorder.boundaries.notify
        self._policies = policies
        self._documents: dict[object, list[Owner]] = {}
        """By collector that is set up, these are its items whose lifetimes end with its own."""

    def prolong(self, item: pytest.Item) -> bool:
        """Return whether the running test lives on until its collector's teardown.

        A document's examples or a notebook's cells share what it sets up, so one may stop what another has started.
        """
        test = self._recorder.test
        if test is None or isinstance(item, pytest.Function) or item.parent not in self._documents:
            return False
        self._documents[item.parent].append(test)
        return True

    def set_up_fixture(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        owner = self._new_owner(fixturedef.argname, request.node, fixturedef.func, request.scope)
        request.addfinalizer(lambda: self._finish(owner))
        namespace = _namespace_of(request)
        before = dict(namespace)
        try:
            with self._setting_up(owner, request):
                value = yield
                self._adopt(owner, value, before, namespace)
                return value
        finally:
            _follow_late_finalizers(request, lambda: self._enter(owner))

    def follow_collector(self, node: Any) -> None:
        """pytest has no hook around a collector's setup and teardown, so each that has its own gets wrappers."""
        real_setup, real_teardown = node.setup, node.teardown
        scope = next((scope for cls, scope in _SCOPES.items() if isinstance(node, cls)), "class")
        owners: list[Owner] = []

        def setup() -> None:
            __tracebackhide__ = True
            owners.append(owner := self._new_owner(f"{type(node).__name__}.setup", node, None, scope))
            self._documents.setdefault(node, [])
            before = dict(vars(node))
            with self._setting_up(owner, node):
                real_setup()
                self._adopt(owner, None, before, vars(node))

        def teardown() -> None:
            __tracebackhide__ = True
            try:
                real_teardown()
            finally:
                while owners:
                    self._finish(owners.pop())
                for test in self._documents.pop(node, ()):
                    self._recorder.end(test)

        node.setup, node.teardown = setup, teardown

    def _new_owner(self, name: str, node: Any, function: object, scope: str) -> Owner:
        return Owner("fixture", name, Lifetime(self._policy(node), node=node.nodeid), function, scope)

    def _policy(self, node: Any) -> Policy:
        """Read the markers of the owner's scope, and the test's allowances that name a fixture."""
        policy = self._policies.policy_of(markers.markers_of(node))[0]
        test = self._recorder.test
        named = [each for each in test.lifetime.policy.allowances if each.rule.names("fixture")] if test else []
        return policy._replace(allowances=(*policy.allowances, *named)) if named else policy

    @contextlib.contextmanager
    def _setting_up(self, owner: Owner, request_or_node: Any) -> Iterator[None]:
        self._enter(owner)
        if owner.lifetime.policy.must_stop:
            self._notify("begin", owner.lifetime)
        try:
            yield
        finally:
            self._leave(owner)
            # Finalizers run in reverse, so this one comes just before the owner's own teardown.
            request_or_node.addfinalizer(lambda: self._enter(owner))

    def _adopt(
        self, owner: Owner, value: object, before: Mapping[str, object], namespace: Mapping[str, object]
    ) -> None:
        # setUpClass and its like return nothing, and leave their objects on the class, module or collector.
        assigned = [new for name, new in dict(namespace).items() if before.get(name) is not new]
        with self._recorder.guard("the record of fixtures"):
            self._recorder.fixture_values.offer(owner, [value, *assigned], self._recorder.next_serial())
            # One that returns nothing works by its effect on the process, such as sentry_sdk.init().
            is_users = owner.code is not None and self._recorder.code.users_code.is_users(owner.code.co_filename)
            if is_users and (value is None or owner.scope == "session"):
                self._recorder.ages.list_again()

    def _enter(self, owner: Owner) -> None:
        self._notify("sweep")
        self._decide_its_notes(owner)
        self._recorder.foreground.append(owner)

    def _leave(self, owner: Owner) -> None:
        self._notify("sweep")
        self._recorder.leave(owner)

    def _finish(self, owner: Owner) -> None:
        self._leave(owner)
        self._decide_its_notes(owner)
        self._recorder.fixture_values.withdraw(owner)
        self._recorder.end(owner)

    def _decide_its_notes(self, owner: Owner) -> None:
        """The judge needs the fixture's objects as they are now, to see what was started through them."""
        recorder = self._recorder
        if recorder.fixture_values.has(owner) and recorder.has_work_for_the_judge():
            with collection_paused():
                run = recorder.load_judge()
                run.inventory.take_notes()
                for failure in recorder.failures[:]:
                    run.ownership.decide(failure.work)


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
