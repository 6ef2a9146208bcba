"""When a thread or a `threading.Timer` counts as leaked, and what we say of it."""

from collections.abc import Mapping, Sequence
from types import MethodType

from ..introspection.stacks import Stacks
from ..judging.monitor import BuiltInDetector
from ..model.detector import Monitor
from ..model.findings import Note
from ..ownership.records import Creation, Description, NotedRecord, Record, State
from ..recorder.code_info import RawStack
from ..recorder.instrumentation import unwrapped
from ..recorder.notes import StartNote
from ..recorder.threads import RawThreadNote, ThreadNote
from ..runtime import cpython
from ..runtime.known_code import REUSED_WORKERS
from ..runtime.real import Real

_JOINED_WHEN_IDLE = ("concurrent.futures.thread._worker", "concurrent.futures.process.")
_SERVING_OTHERS = (*_JOINED_WHEN_IDLE, *REUSED_WORKERS, cpython.QUEUE_FEEDER)
"""These are known by their own functions, whatever they are given to run."""


class ThreadRecord(NotedRecord[ThreadNote]):
    may_have_holder = True
    _annotated = False

    def __init__(self, note: ThreadNote, creation: Creation, stacks: Stacks) -> None:
        super().__init__(note, creation)
        thread = note.ref()
        self.name = note.name if thread is None else cpython.thread_name(thread)  # It may have named itself.
        self._is_timer = issubclass(type(thread), Real.Timer)
        self._stacks = stacks
        if thread is not None and note.pool is None and not note.target.startswith(_SERVING_OTHERS):
            function, arguments = cpython.target_and_arguments(thread)
            given = arguments if isinstance(arguments, tuple | list) else ()
            self.name_after(unwrapped(function, creation.stack), given, stacks)

    def runs_method_of(self) -> object:
        thread = self.note.ref()
        function = None if thread is None else unwrapped(cpython.target_and_arguments(thread)[0], self.creation.stack)
        return function.__self__ if type(function) is MethodType else None

    def state(self) -> State:
        return State.GONE if self.note.is_over() or self._is_idle_worker() else State.RUNNING

    def stack(self) -> RawStack:
        thread = self.note.ref()
        return (
            () if thread is None or self.note.is_over() else self._stacks.stack_of_thread(cpython.thread_ident(thread))
        )

    def _is_idle_worker(self) -> bool:
        if self.target not in REUSED_WORKERS:
            return False
        module, call = REUSED_WORKERS[self.target]
        frames = self._stacks.resolve(raw for raw in self.stack() if raw[0].module == module)
        return not any(call in frame.source for frame in frames)

    def part_of(self, alive: Mapping[int, Record]) -> Record | None:
        """A timer that rearms itself is one leak, although an earlier link of the chain may linger."""
        earlier: StartNote | None = self.note.parent
        while self._is_timer and earlier is not None and earlier.target == self.note.target:
            if earlier.serial in alive:
                return alive[earlier.serial]
            earlier = earlier.parent
        return None

    def fired_at(self) -> float | None:
        due_at = self.note.due_at
        return due_at if due_at is not None and due_at <= Real.monotonic() else None

    def blocks_exit(self) -> bool:
        thread = self.note.ref()
        if self.target == cpython.QUEUE_FEEDER:
            # A daemon, but multiprocessing joins it at exit, and it cannot end while its pipe is full.
            return any(info.module == "multiprocessing.connection" for info, _ in self.stack())
        if thread is None or cpython.is_daemon(thread) or self.target.startswith(_JOINED_WHEN_IDLE):
            return False
        return cpython.is_running(thread)

    def leaked(self, note: str) -> None:
        thread = self.note.ref()
        if thread is not None and not self._annotated:
            self._annotated = True
            cpython.note_uncaught_exception(thread, note)

    def describe(self, parts: Sequence[Record]) -> Description:
        if self._is_timer:
            fix = "cancel the timer, in the test or in a fixture's teardown"
        else:
            fix = "signal it to stop and join it, in the test or in a fixture's teardown"
        # Its name and stack do not show that it is a timer, and the advice may be replaced by its holder's.
        is_armed = self.note.due_at is not None and self.fired_at() is None
        notes = [Note("state", ("a threading.Timer that nobody cancelled",))] if is_armed else []
        return Description(stack=self.stack(), notes=notes, fix=fix)


class RawThreadRecord(NotedRecord[RawThreadNote]):
    may_have_holder = True

    def __init__(self, note: RawThreadNote, creation: Creation, stacks: Stacks) -> None:
        super().__init__(note, creation)
        self._stacks = stacks

    def subject(self) -> object:
        return None

    def describe(self, parts: Sequence[Record]) -> Description:
        return Description(
            stack=self._stacks.stack_of_thread(self.note.ident),
            fix="signal it to stop, in the test or in a fixture's teardown; a threading.Thread could also be joined",
        )


class Threads(BuiltInDetector):
    kind = "thread"

    def start_monitoring(self, monitor: Monitor) -> None:
        self.inventory.reads(ThreadNote, lambda note, creation: ThreadRecord(note, creation, self.stacks))
        self.inventory.reads(RawThreadNote, lambda note, creation: RawThreadRecord(note, creation, self.stacks))
        self.listen("snapshot", self._snapshot)

    def _snapshot(self, alive: dict[str, object]) -> None:
        alive[self.kind] = tuple(cpython.running_threads().copy().values())
