"""The note that we take when something is started. It applies no rule, and keeps no frame or object of the user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from .code_info import RawStack
from .owners import Owner

Receiver = tuple[type, int, Callable[[], Any] | None, Sequence[Callable[[], Any]]]
"""This describes the `self` of a frame: its class, its id, a weak reference, and what a library's handle holds."""

FIRST_PRUNING = 64
"""A collection of notes drops the dead ones once it is this large, and then whenever it has doubled."""


class StartNote:
    """Most notes die unread. The judge reads one if its resource survives, or if a survivor descends from it."""

    # Defaults stand in the class, since a test may take very many notes.
    kind = name = target = ""
    serial = 0
    foreground: Owner
    test: Owner | None = None
    parent: StartNote | None = None
    """This is the note of the thread, task, job or callback that was running."""
    generation = 0
    stack: RawStack = ()
    receivers: Mapping[int, Receiver] = {}
    variables: Mapping[int, Mapping[str, int]] = {}
    """For a function that a fixture returned, it has the ids of the variables. Both go by position in the stack."""
    passed_through: Sequence[int] = ()
    """The frames at these positions were given the task's coroutine, only to run it."""
    in_collection = False
    may_be_held = False
    """An older object may keep a thread, process, pool or handle, but never a job or task."""
    may_stand_in = False
    """It may run the code of whoever is in the foreground, as a test runner's task does."""
    is_nested = False
    """It runs inside the call of whichever test lets it, so that test's frame on the stack says nothing."""
    pool: StartNote | None = None
    """It is set for a pool's own workers and helpers."""
    serves: StartNote | None = None
    """It is the helper of that queue or loop, whoever made it start."""
    runs_for_others = False
    """A loop that has outlived its owner serves the session."""
    maker: Any = None
    """This is the record of the `must_stop` instance in whose method it was started."""
    creation: Any = None
    record: Any = None
    """The judge keeps its answers in these two."""

    def ref(self) -> Any:
        """Return the resource while it exists. A weak reference takes the place of this method."""
        return None

    def is_over(self) -> bool:
        """Tell whether the resource has ended for good, so that there is nothing to judge."""
        return False


class LoopWorkNote(StartNote):
    """A loop runs a callback whose registration we did not see."""

    may_stand_in = True

    def __init__(self, loop: StartNote, done_callback: Any = None) -> None:
        self.loop = loop
        self.done_callback = done_callback
        """For that of a plain future, this is its code, or False if it has none."""


N = TypeVar("N", bound=StartNote)


class NotesByObject(Generic[N]):
    """This never hashes or compares the user's objects, and runs no code when one of them is collected."""

    def __init__(self) -> None:
        self.by_id: dict[int, N] = {}
        """A dead object's note stays for a while, so that its finalizer can still find it."""
        self._next_pruning = FIRST_PRUNING

    def get(self, obj: object) -> N | None:
        note = self.by_id.get(id(obj))
        return note if note is not None and note.ref() is obj else None

    def add(self, obj: object, note: N) -> None:
        notes = self.by_id
        if len(notes) > self._next_pruning:
            for key, each in notes.copy().items():
                if each.ref() is None and notes.get(key) is each:
                    notes.pop(key, None)
            self._next_pruning = 2 * len(notes) + FIRST_PRUNING
        notes[id(obj)] = note
