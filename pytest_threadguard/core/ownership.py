"""Decide at birth whose a resource is."""

import itertools
from collections.abc import Callable
from inspect import CO_VARARGS
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import cpython
from .adoption import Adoption
from .names import code_of
from .owners import Birth, Lifetime, Owner
from .policy import Policy
from .real import Real, current_ident
from .stacks import MAX_DEPTH, RawFrame, RawStack, Role, Sites

if TYPE_CHECKING:
    from .tracking import Tracked

_FRAMES_FROM_ORIGIN = 6
_FRAMES_INHERITED = 24
_POOL_PACKAGES = ("multiprocessing.", "concurrent.futures.")


class Ownership:
    def __init__(self, policy: Policy, sites: Sites) -> None:
        self.session = Owner("session", "session", Lifetime(policy))
        self.foreground = [self.session]
        """The session, the running test, then the fixtures being set up or torn down."""
        self.test: Owner | None = None
        self.adoption = Adoption(sites)
        self.acting: dict[int, Birth] = {}
        """By thread ident: the job or loop callback that the thread is running."""
        self.running_task: Callable[[], Birth | None] | None = None
        self.running_thread: Callable[[int], Birth | None] = lambda ident: None
        self.pools_at_work: dict[int, Tracked] = {}
        """By thread ident: the pool that may be starting its workers there."""
        self.find_maker: Callable[[FrameType, object], Tracked | None] | None = None
        self.holders: dict[Lifetime, None] = {}
        """Lifetimes that have resources."""
        self.next_serial = itertools.count(1).__next__
        self._sites = sites
        self._foreground_thread = (Real.getpid(), Real.native_ident())
        self._foreign = Birth(self.session, (), None, 0)

    def actor(self) -> Birth | None:
        """The birth of the task, callback, job or thread that is running; None in the foreground."""
        birth = self.running_task() if self.running_task else None
        if birth is None:
            ident = current_ident()
            birth = self.acting.get(ident) or self.running_thread(ident)
            if birth is None:
                pid, native_ident = self._foreground_thread
                return None if Real.native_ident() == native_ident or Real.getpid() != pid else self._foreign
        return None if birth.stands_in else birth

    def act_as(self, birth: Birth | None) -> Birth | None:
        """Make this thread act for `birth`. Pass the result back in afterwards."""
        ident = current_ident()
        previous = self.acting.pop(ident, None)
        if birth is not None:
            self.acting[ident] = birth
        return previous

    def birth_for(self, owner: Owner) -> Birth:
        """A birth that we did not witness, or whose owner is given."""
        return Birth(owner, (), self.test.name if self.test else None, self.next_serial())

    def birth(
        self,
        frame: FrameType,
        subject: object = None,
        held: bool = False,
        reach: int = MAX_DEPTH,
        task: "Tracked | None" = None,
    ) -> Birth:
        """Apply the ownership rules to the call in `frame`, which starts `subject`.

        With `held`, the call is a method of the subject, so a fixture that returned it adopts it.
        `reach` is how many frames are searched beyond the recorded ones. `task` is the running one, if known.
        """
        repeats = self.adoption.repeats
        stack = repeats.recognise(frame) if repeats.known else None
        owner, has_origin = None, True
        if stack is None:
            stack, owner, has_origin = self._walk(frame, subject, reach, held)
            if owner is not None:
                repeats.distrust()
            elif has_origin:
                repeats.count(frame, stack, reach, self.adoption.strangers)
        if held and owner is None and subject is not None and self.adoption.adopters:
            owner = self.adoption.holder_of(subject)
        actor = self.actor() if task is None or task.birth.stands_in else task.birth
        if owner is None:
            owner = self.foreground[-1]
            if actor is not None and actor.owner is not owner:
                owner = self._owner_acting(actor, stack)
        birth = Birth(owner, stack, self.test.name if self.test else None, self.next_serial())
        if actor is not None:
            if not has_origin:
                birth.stack = [*stack, *actor.stack[-_FRAMES_INHERITED:]]
            if actor.owner is owner:
                birth.parent, birth.maker, birth.verdict = actor.serial, actor.maker, actor.verdict
        if self.find_maker is not None:
            birth.maker = self.find_maker(frame, subject) or birth.maker
        return birth

    def worker_birth(self, frame: FrameType, subject: object) -> Birth:
        """Like birth(), for a thread or process, which may be a pool's worker or helper."""
        pool = self.pools_at_work.get(current_ident())
        if pool is None and self._sites.of(frame).module.startswith(_POOL_PACKAGES):
            actor = self.actor()
            pool = actor.pool if actor else None
        if pool is None:
            return self.birth(frame, subject, held=True)
        birth = self.birth_for(pool.birth.owner)
        birth.stack, birth.pool = pool.birth.stack, pool
        return birth

    def _owner_acting(self, actor: Birth, stack: RawStack) -> Owner:
        """When something of another owner's is running."""
        current = self.foreground[-1]
        body = code_of(getattr(current.body, "function", current.body))
        if any(site.code is body for site, _ in stack):
            return current  # someone else's thread or task runs the test's own body
        if actor.owner.lifetime.settled:
            actor.owner.lifetime.pass_verdict_to(actor)
            if actor.verdict is None:
                return self.session  # a callback of an owner that was found clean
        return actor.owner

    def _walk(
        self, innermost: FrameType, subject: object, reach: int, thorough: bool
    ) -> tuple[list[RawFrame], Owner | None, bool]:
        """The creating frames, the owner that they decide if any, and whether one is the user's.

        `thorough` asks again about methods, whose class an adopter may have gained since the last birth.
        """
        strangers = self.adoption.strangers
        self.adoption.held_code = None
        owner = None
        stack: list[RawFrame] = []
        room = _FRAMES_FROM_ORIGIN
        awaited = False
        frame: FrameType | None = innermost
        inner = innermost
        for _ in range(MAX_DEPTH):
            if frame is None:
                break
            # Nearly every frame is plain code that decides nothing, and costs only this look-up.
            site: Any = strangers.get(id(frame.f_code))
            if site is None or (thorough and site.class_name):
                site = self._sites.of(frame)
                if site.role is Role.RUNS_BODY:
                    if room < 0 and (outermost := self._sites.of(inner)).user:
                        stack.append((outermost, inner.f_lasti))  # the test's own line, however deep the call
                    break
                if site.role is Role.SINGLETON or id(inner.f_code) in site.cached_callees:
                    owner = self.session
                awaited = awaited or site.role is Role.AWAITS_TASK
                if owner is None and (owner := self.adoption.claim(frame, site)) and awaited:
                    # A fixture that only runs its caller's coroutine to the end adopts nothing.
                    owner = None if _was_handed(frame, subject) else owner
            if room > 0:
                stack.append((site, frame.f_lasti))
                if site.user or room < _FRAMES_FROM_ORIGIN:
                    room -= 1
            elif (room := room - 1) < -reach:
                break
            inner = frame
            frame = frame.f_back
        return stack, owner, room < _FRAMES_FROM_ORIGIN


def _was_handed(frame: FrameType, coroutine: object) -> bool:
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    arguments: list[Any] = cpython.frame_values(frame, code.co_varnames[:count])
    arguments += [item for argument in arguments if type(argument) is tuple for item in argument]
    coroutine_code = getattr(coroutine, "cr_code", coroutine)
    return any(argument is coroutine or code_of(argument) is coroutine_code for argument in arguments)
