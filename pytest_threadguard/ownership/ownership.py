"""Decide whose a resource is, at the moment when it is created.

The first rule that applies gives the owner:
1. A pool's workers and helpers are the pool's.
2. What an import or a `functools.cache` function starts is the session's. So is what a finalizer starts during a
   garbage collection, which may run in any test.
3. What a wider fixture's object starts is that fixture's (fixture_objects.py). stack_search.py finds 2 and 3.
4. What a background thread, task, job or callback starts has the same owner as that.
5. Otherwise it is the fixture's that is being set up or torn down, or else the running test's, or else the session's.

One more rule waits until something has leaked: older_objects.py.
"""

import itertools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from ..introspection.stacks import MAX_DEPTH, RawStack, Stacks
from ..model.policy import Policy
from ..runtime.collector import Collector
from ..runtime.real import Real, current_ident
from .callers import callers_of
from .fixture_objects import FixtureObjects
from .records import Creation, Lifetime, Owner, Record
from .stack_search import StackSearch

_FRAMES_INHERITED = 24
_NOT_ASKED: Any = object()
_POOL_PACKAGES = ("multiprocessing.", "concurrent.futures.")


class Ownership:
    def __init__(self, policy: Policy, stacks: Stacks) -> None:
        self.session = Owner("session", "session", Lifetime(policy))
        self._foreground = [self.session]
        """The session, the running test, then the fixtures being set up or torn down."""
        self.test: Owner | None = None
        self.enter: Callable[[Owner], None] = self._foreground.append
        """Put a fixture in the foreground."""
        self._fixture_objects = FixtureObjects()
        self._search = StackSearch(stacks, self._fixture_objects, self.session).search
        self.find_fixture: Callable[[], Owner | None] | None = None
        """Set while a test's own fixtures may run without entering, as in its teardown. It spares each two calls."""
        self.code_outside_tests: dict[int, object] = {}
        """By id: the user's code that started something while no test was running."""
        self.acting: dict[int, Creation] = {}
        """By thread ident: the job or loop callback that the thread is running."""
        self.running_task: Callable[[], Record | None] | None = None
        self.running_thread: Callable[[int], Creation | None] = lambda ident: None
        self.pools_at_work: dict[int, Record] = {}
        """By thread ident: the pool that may be starting its workers there."""
        self.find_maker: Callable[[FrameType, object], Record | None] | None = None
        self.next_serial = itertools.count(1).__next__
        self._stacks = stacks
        self._main_thread = (Real.getpid(), Real.native_ident())
        self._foreign = Creation(self.session, (), None, 0)
        self.collector = Collector()

    @property
    def current(self) -> Owner:
        """The owner of what the foreground starts."""
        owner = self._foreground[-1]
        return (self.find_fixture() or owner) if self.find_fixture is not None and owner is self.test else owner

    def foreground(self) -> list[Owner]:
        return self._foreground.copy()

    def leave(self, owner: Owner) -> None:
        while owner in self._foreground:
            self._foreground.remove(owner)

    def set_test(self, test: Owner | None) -> None:
        """Begin or end a test. Either way, no fixture is left in the foreground."""
        self.test, self.find_fixture = test, None
        if test is None:
            del self._foreground[1:]
        else:
            self._foreground[1:] = (test,)
            self._fixture_objects.begin_test()

    def continue_in_fork(self) -> None:
        """This process is a forked child that runs tests itself."""
        self._main_thread = (Real.getpid(), Real.native_ident())

    def adopt(self, fixture: Owner, values: Iterable[object]) -> None:
        """From now on, what is started through these objects is the fixture's."""
        self._fixture_objects.offer(fixture, values)

    def withdraw(self, fixture: Owner) -> None:
        self._fixture_objects.withdraw(fixture)

    def running(self, task: Record | None = _NOT_ASKED) -> Creation | None:
        """The creation of the task, callback, job or thread that is running; None in the foreground."""
        if task is _NOT_ASKED:
            task = None if self.running_task is None else self.running_task()
        if task is not None:
            creation: Creation | None = task.creation
        else:
            ident = current_ident()
            creation = self.acting.get(ident) or self.running_thread(ident)
            if creation is None:
                pid, native_ident = self._main_thread
                return None if Real.native_ident() == native_ident or Real.getpid() != pid else self._foreign
        return None if creation is None or creation.stands_in else creation

    def act_as(self, creation: Creation | None) -> Creation | None:
        """Make this thread act for `creation`. Pass the result back in afterwards."""
        ident = current_ident()
        previous = self.acting.pop(ident, None)
        if creation is not None:
            self.acting[ident] = creation
        return previous

    def creation_for(self, owner: Owner) -> Creation:
        """A creation that we did not witness, or whose owner is given."""
        return Creation(owner, (), self.test.name if self.test else None, self.next_serial())

    def creation(
        self,
        frame: FrameType,
        subject: object = None,
        held: bool = False,
        reach: int = MAX_DEPTH,
        task: Record | None = _NOT_ASKED,
    ) -> Creation:
        """Apply the ownership rules to the call in `frame`, which starts `subject`.

        With `held`, the subject is a thread, process, pool or handle, which a fixture or an older object may hold.
        `reach` is how many frames are searched beyond the recorded ones. `task` is the running one or None,
        if the caller has asked already.
        """
        fixture_objects, serial = self._fixture_objects, self.next_serial()
        if fixture_objects.adopters:
            fixture_objects.refresh()
        stack, owner, has_origin = self._search(frame, subject, reach)
        if held and owner is None and subject is not None and fixture_objects.adopters:
            owner = fixture_objects.holder_of(subject)
        actor = self.running(task)
        if self.collector.runs_in_this_thread():
            owner = self.session
        elif owner is None:
            if actor is None:
                owner = self.current
            elif actor.owner is not (owner := self._foreground[-1]):
                owner = self._owner_acting(actor, stack)
        creation = Creation(owner, stack, self.test.name if self.test else None, serial)
        creation.has_origin = has_origin
        if self.test is None:
            self.code_outside_tests.update((id(info.code), info.code) for info, _ in stack if info.user)
        if held:
            creation.callers = () if owner is self.session else callers_of(frame, self._stacks)
        if actor is not None:
            if not has_origin:
                creation.stack = [*stack, *actor.stack[-_FRAMES_INHERITED:]]
            if actor.owner is owner:
                creation.test_stack = actor.test_stack or (actor.stack if actor.has_origin else ())
                creation.thread = actor.thread or (None if actor.callers is None else actor)
                creation.parent, creation.maker, creation.rating = actor.serial, actor.maker, actor.rating
        if self.find_maker is not None:
            creation.maker = self.find_maker(frame, subject) or creation.maker
        return creation

    def worker_creation(self, frame: FrameType, subject: object) -> Creation:
        """Like creation(), for a thread or process, which may be a pool's worker or helper."""
        pool = self.pools_at_work.get(current_ident())
        if pool is None and self._stacks.of(self._stacks.first_shown(frame)).module.startswith(_POOL_PACKAGES):
            actor = self.running()
            pool = actor.pool if actor else None
        if pool is None:
            return self.creation(frame, subject, held=True)
        creation = self.creation_for(pool.creation.owner)
        creation.stack, creation.pool = pool.creation.stack, pool
        return creation

    def _owner_acting(self, actor: Creation, stack: RawStack) -> Owner:
        """When something of another owner's is running."""
        is_of_this_test = self.test is not None and actor.owner.lifetime is self.test.lifetime
        current = self._foreground[-1] if is_of_this_test else self.current  # the second may search a stack
        body = current.code
        if any(info.code is body for info, _ in stack):
            return current  # someone else's thread or task runs the test's own body
        if actor.owner.lifetime.settled:
            actor.owner.lifetime.pass_rating_to(actor)
            if actor.rating is None:
                return self.session  # a callback of an owner that was found clean
        return actor.owner
