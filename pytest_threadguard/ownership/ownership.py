"""Decide whose a resource is, from the note that was taken when it started. The first rule that fits applies:

1. A pool's workers are the pool's. The helper of a queue or loop is that thing's, while its owner lives.
2. What an import or a `functools.cache` function starts is the session's, as is the thread's implicit event loop. So is
   what a finalizer starts during a garbage collection, which may run in any test.
3. What a wider fixture's object starts is that fixture's (fixture_objects.py).
4. What a background thread, task, job or callback starts has the same owner as that.
5. Otherwise it is the fixture's that was being set up or torn down, or else the running test's, or else the session's.

One more rule waits until something has outlived its owner: older_objects.py.
"""

from types import FrameType

from ..introspection.singletons import cache_on
from ..model.severity import Severity
from ..recorder.code_info import RawFrame, RawStack
from ..recorder.notes import LoopWorkNote, StartNote
from ..recorder.owners import Owner
from ..recorder.recorder import Recorder
from ..runtime import cpython
from ..runtime.known_code import LOOP_CLASSES
from .fixture_objects import FixtureObjects
from .records import Creation

_FRAMES_FROM_ORIGIN = 6
"""A finding keeps the user's innermost frame and five callers, which is enough to see through a helper or two."""
_FRAMES_INHERITED = 24
_LOOP_PACKAGES = {dotted.partition(":")[0] for dotted in LOOP_CLASSES}


class Ownership:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.session, self.collector = recorder.session, recorder.collector
        self.next_serial, self.set_test = recorder.next_serial, recorder.set_test

    @property
    def test(self) -> Owner | None:
        return self.recorder.test

    @property
    def current(self) -> Owner:
        """Return the owner of what the foreground starts."""
        return self.recorder.current()

    def foreground(self) -> list[Owner]:
        return self.recorder.foreground.copy()

    def running(self) -> Creation | None:
        """Return the creation of the task, callback, job or thread that is running, or None in the foreground."""
        return self._in_background(self.recorder.running())

    def running_thread(self, ident: int) -> Creation | None:
        note = self.recorder.running_thread(ident)
        return None if note is None else self.decide(note)

    def acting_in(self, ident: int) -> Creation | None:
        """Return the creation of the job or callback that another thread is running."""
        return self._in_background(self.recorder.acting.get(ident))

    def creation(self, frame: FrameType, subject: object = None, held: bool = False) -> Creation:
        """Take a note of the call in `frame` and decide it at once, for a check that the user has asked for.

        With `held`, the `subject` that it starts is one that a fixture or an older object may hold.
        """
        note = StartNote()
        note.may_be_held, vars(note)["ref"] = held, lambda: subject
        try:
            return self.decide(self.recorder.fill(note, frame, subject))
        finally:
            del vars(note)["ref"]

    def creation_for(self, owner: Owner) -> Creation:
        """Return a creation that we did not witness, or whose owner is given."""
        return self.decide(self.recorder.fill_unseen(StartNote(), owner))

    def decide(self, note: StartNote) -> Creation:
        """Each note is decided once, even if two threads ask together."""
        creation: Creation = note.creation or vars(note).setdefault("creation", self._creation_of(note))
        return creation

    def owner_of_failure(self, work: Creation, serial: int, was_judged: bool) -> Owner:
        """What is allowed to stay, or had been found clean by then, works for others."""
        lifetime = work.owner.lifetime
        if work.rating is not None:
            return self.session if work.rating.severity is Severity.OFF else work.owner
        was_found_clean = serial > lifetime.settled_before and not (lifetime.rating or was_judged)
        return self.session if was_found_clean else work.owner

    def _in_background(self, note: StartNote | None) -> Creation | None:
        creation = None if note is None else self.decide(note)
        return None if creation is None or creation.stands_in else creation

    def _creation_of(self, note: StartNote) -> Creation:
        actor = self._in_background(note.parent)
        if isinstance(note, LoopWorkNote):
            return self._creation_of_loop_work(note, actor)
        if note.pool is not None:
            pool = self.decide(note.pool)
            return Creation(note, pool.owner, pool.stack)
        owner, kept_by = self._owner_of(note, actor)
        creation = Creation(note, owner, _shown(note.stack))
        creation.kept_by, creation.maker = kept_by, note.maker
        creation.has_origin = any(info.user for info, _ in creation.stack)
        # A library's reused worker stands in for whoever uses it, unless a wider fixture is its only user.
        creation.stands_in = note.may_stand_in and not (note.may_be_held and owner.is_wide_fixture)
        if actor is not None:
            _inherit(creation, actor)
        if note.serves is not None:
            creation.maker = self.decide(note.serves).maker or creation.maker
        return creation

    def _owner_of(self, note: StartNote, actor: Creation | None) -> tuple[Owner, str]:
        """Return the owner, and what keeps the resource if that is why it is the session's."""
        if note.in_collection or any(map(_acts_for_the_process, note.stack)):
            return self.session, ""
        if (cache := cache_on(note.stack, but=self._methods_of_new_objects(note))) is not None:
            # A fixture that clears the cache after each test makes what was in it the test's again.
            was_cleared = note.test is not None and note.test.finished and not cache.cache_info().currsize
            if not was_cleared:
                return self.session, "a functools.cache function" if note.test and note.may_be_held else ""
        if note.serves is not None:
            served = self.decide(note.serves).owner
            if note.serial < served.lifetime.ended_before:
                return served, ""
            if note.serves.runs_for_others:
                return self.session, ""
        adopters = self.recorder.fixture_values.adopters
        if adopters and (fixture := FixtureObjects(adopters, note).owner()):
            return fixture, ""
        return (note.foreground if actor is None else self._owner_in_background(note, actor)), ""

    def _methods_of_new_objects(self, note: StartNote) -> list[int]:
        """Return their positions in the stack. A cached method makes one result for each object, and no singleton."""
        if note.test is None or cache_on(note.stack) is None:
            return []
        objects = {position: ref() for position, (_, _, ref, _) in note.receivers.items() if ref is not None}
        instances = {position: each for position, each in objects.items() if not issubclass(type(each), type)}
        return [position for position, each in instances.items() if not self.recorder.ages.is_older(each, note.serial)]

    def _owner_in_background(self, note: StartNote, actor: Creation) -> Owner:
        lifetime, foreground = actor.owner.lifetime, note.foreground
        # Somebody else's thread or task may run the very body of the test, or of one of its fixtures.
        in_foreground = [foreground]
        if foreground is note.test and lifetime is not foreground.lifetime:
            in_foreground += foreground.lifetime.fixtures.values()
        on_the_stack = {id(info.code) for info, _ in note.stack}
        for owner in () if actor.note.is_nested else in_foreground:
            if id(owner.code) in on_the_stack:
                return owner
        if note.serial > lifetime.settled_before:
            actor.take_owners_rating()
            if actor.rating is None:
                return self.session  # This is a callback of an owner that was found clean.
        return actor.owner

    def _creation_of_loop_work(self, note: LoopWorkNote, actor: Creation | None) -> Creation:
        """What a shared loop runs must not count against whichever test happens to be running."""
        loop = self.decide(note.loop)
        runner = actor or Creation(note, note.foreground, ())
        if note.done_callback is None:
            runner.stands_in = actor is None
            return loop if loop.owner.lifetime.test is None else runner
        # On a wider fixture's loop, a future's callback may be any fixture's, unless the finisher's body defines it.
        body, callback = runner.owner.code, note.done_callback
        is_finishers = body and callback and callback.co_qualname.startswith(f"{body.co_qualname}.")
        is_in_doubt = loop.owner.is_wide_fixture and runner.owner.lifetime.test is not None and not is_finishers
        return loop if is_in_doubt else runner


def _acts_for_the_process(frame: RawFrame) -> bool:
    info = frame[0]
    is_getter = info.code.co_name == "get_event_loop" and info.package in _LOOP_PACKAGES
    return is_getter or info.module in cpython.IMPORT_MODULES


def _shown(stack: RawStack) -> RawStack:
    """Keep the frames out to a few beyond the user's innermost, and then the test's own line."""
    origin = next((position for position, (info, _) in enumerate(stack) if info.user), len(stack))
    end = origin + _FRAMES_FROM_ORIGIN
    return [*stack[:end], *(frame for frame in stack[end:][-1:] if frame[0].user)]


def _inherit(creation: Creation, actor: Creation) -> None:
    if not creation.has_origin:
        creation.stack = [*creation.stack, *actor.stack[-_FRAMES_INHERITED:]]
    if actor.owner is creation.owner:
        creation.test_stack = actor.test_stack or (actor.stack if actor.has_origin else ())
        creation.thread = actor.thread or (actor if actor.note.may_be_held else None)
        creation.parent, creation.rating = actor.serial, actor.rating
        creation.maker = creation.maker or actor.maker
