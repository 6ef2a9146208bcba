"""Find one step of a chain: what a thread or task waits for, and who could end that wait."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...introspection.stacks import Stacks
from ...introspection.tracebacks import LiveFrame
from ...recorder.code_info import LOOP_WRAPPER
from ...runtime import cpython, cpython_sync, cpython_waits
from ...runtime.names import dotted_name
from ...runtime.real import Real
from ..sync.signals import DONE, FUTURE, ITEM, ROOM, SEMAPHORE, SIGNALS, Signal
from .actors import Actor, Actors, lock_of
from .processes import ProcessActors, descriptor_of, is_full
from .runtimes import Runtimes
from .source import value_of


class SeenWait(NamedTuple):
    text: str
    on: Sequence[Actor] = ()
    root: str = ""
    """This goes into the headline if the chain ends here."""
    fix: str = ""
    is_unanswered: bool = False
    """Nobody is sure to end the wait, and those in `on` are only guesses."""
    is_for_lock: bool = False


_CHILD_WAITS = (
    "subprocess.Popen.wait",
    "subprocess.Popen.communicate",
    "multiprocessing.process.BaseProcess.join",
    "asyncio.subprocess.Process.wait",
    "asyncio.subprocess.Process.communicate",
)
_ASYNC_LOCK = "asyncio.locks.Lock.acquire"
_KNOWN = {
    *SIGNALS,
    *_CHILD_WAITS,
    *cpython_waits.AWAITED_LOCALS,
    *cpython_waits.LEAVE_TASK_GROUP,
    _ASYNC_LOCK,
}
_READS = ("read", "read1", "readline", "readlines", "readinto")
_UNFOLLOWED = "the chain cannot be followed from here"


class Waits:
    def __init__(self, actors: Actors, processes: ProcessActors, stacks: Stacks, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self._actors = actors
        self._source = actors.source
        self._processes = processes
        self._stacks = stacks

    def of(self, actor: Actor, earlier: Sequence[Actor]) -> SeenWait:
        """`earlier` are those that wait for `actor`."""
        if actor.kind == "process":
            return self._of_process(actor)
        if (awaited := self._runtimes.awaited_by(actor)) is not None:
            if awaited.signal is not None:
                return self._for_signal(actor, awaited.subject, awaited.signal, earlier)
            if awaited.actors:
                return _waits_for(awaited.actors)
            if awaited.what:
                return SeenWait(f"waits for {awaited.what}", root=f"{actor} waits for {awaited.what}")
        if actor.kind == "generator":
            return SeenWait("is paused at its yield", root=f"{actor} holds a lock across its yield")
        wait = self._of_frames(actor, earlier) if actor.places else None
        if wait is None and actor.kind == "task":
            wait = self._of_task(actor, earlier)
        wait = wait or self._unfollowed(actor)
        if actor.kind == "task" and actor.subject.cancelling() and not wait.on:
            fix = "let CancelledError end the task: do not catch it, or raise it again"
            return SeenWait(f"was cancelled, yet it {wait.text}", (), f"{actor} goes on after its cancellation", fix)
        return wait

    def _of_process(self, child: Actor) -> SeenWait:
        if (held := self._processes.holder_at_fork(child)) is None:
            return SeenWait(f"(pid {child.subject}) is still running", root=f"{child} goes on")
        thread, info, line = held
        whose = f" of {thread.creation.owner}" if thread.creation else ""
        taken_at = self._stacks.frame_at(info.code, line)
        return SeenWait(
            f"(pid {child.subject}) was forked while {thread} held the lock that it took at {taken_at.file}:{line}",
            root=f"a child was forked while {thread}{whose} held a lock, which nobody releases in the child",
            fix="stop that thread before the fork, or start the child with spawn or forkserver",
        )

    def runs_idle_loop(self, actor: Actor) -> bool:
        places = self._standard_places(actor)
        is_in_loop = any(self._is_loop(place) for place in places)
        return is_in_loop and self._known_call(actor) is None

    def _is_loop(self, place: LiveFrame) -> bool:
        info = self._actors.info(place)
        return info.dotted in cpython_waits.LOOP_LOCALS or (info.hidden and info.code.co_name == LOOP_WRAPPER)

    def _standard_places(self, actor: Actor) -> list[LiveFrame]:
        """Return the innermost frames, up to the code that called the standard library."""
        others = (number for number, place in enumerate(actor.places) if not self._actors.is_standard(place))
        return list(actor.places[: next(others, None)])

    def _known_call(self, actor: Actor) -> LiveFrame | None:
        """Return the outermost waiting call, since a Queue waits on a Condition and its user knows only the Queue."""
        found = None
        for place in self._standard_places(actor):
            if self._is_loop(place):
                break
            found = place if self._actors.info(place).dotted in _KNOWN else found
        return found

    def _of_frames(self, actor: Actor, earlier: Sequence[Actor]) -> SeenWait | None:
        if actor.kind != "task" and (lock := self._awaited_lock(actor.places[0])) is not None:
            return self._for_lock(actor, lock)
        if (place := self._known_call(actor)) is not None:
            return self._in_known_call(actor, place, earlier)
        if actor.kind == "task":
            return None
        if self.runs_idle_loop(actor):
            return self._in_loop(actor, earlier)
        return self._in_c_call(actor, earlier)

    def _awaited_lock(self, place: LiveFrame) -> object:
        if self._actors.info(place).dotted in cpython_waits.WAITS_ON_OWN_LOCK:
            return None
        receiver, method = self._c_call(place)
        lock = lock_of(receiver if method in ("acquire", "__enter__") else self._source.entering(place))
        if issubclass(type(lock), cpython_sync.RLock):
            return lock if cpython_waits.rlock_owner(lock) is not None else None
        return lock if type(lock) is cpython_sync.Lock and lock.locked() else None

    def _c_call(self, place: LiveFrame) -> tuple[object, str]:
        """Return the receiver and name of the method that the innermost frame is calling."""
        call = self._source.current_call(place)
        if call is None or not isinstance(call.func, ast.Attribute):
            return None, ""
        return value_of(call.func.value, place.frame), call.func.attr

    def _in_known_call(self, actor: Actor, place: LiveFrame, earlier: Sequence[Actor]) -> SeenWait | None:
        name = self._actors.info(place).dotted
        if name in cpython_waits.AWAITED_LOCALS:
            (awaited,) = cpython.frame_values(place.frame, (cpython_waits.AWAITED_LOCALS[name],))
            if awaited is None:  # result() forgets its future as a KeyboardInterrupt passes through
                awaited = self._actors.future_with(cpython.first_argument(actor.places[0].frame))
            several: Any = awaited if type(awaited) in (set, list) else [awaited]
            return self._for_any(actor, list(several), earlier)
        subject = cpython.first_argument(place.frame)
        if name in cpython_waits.LEAVE_TASK_GROUP:
            return self._for_any(actor, cpython_waits.tasks_of_group(subject), earlier)
        if name in _CHILD_WAITS:
            return self._for_child(subject, reads=name.endswith("communicate"))
        if name == _ASYNC_LOCK:
            return self._for_lock(actor, subject)
        if SIGNALS[name] is SEMAPHORE and self._actors.holders(subject):
            return self._for_lock(actor, subject, "Semaphore")
        return self._for_signal(actor, subject, SIGNALS[name], earlier)

    def _in_c_call(self, actor: Actor, earlier: Sequence[Actor]) -> SeenWait | None:
        place = actor.places[0]
        if self._actors.info(place).dotted == cpython_waits.JOIN_THREADS_AT_EXIT:
            threads = [each.subject for each in self._actors.threads.values() if each.subject is not None]
            return self._for_any(actor, [each for each in threads if not cpython.is_daemon(each)], earlier)
        receiver, method = self._c_call(place)
        if issubclass(type(receiver), cpython_sync.SimpleQueue) and method == "get":
            return self._for_signal(actor, receiver, ITEM, earlier)
        call = self._source.current_call(place)
        function = dotted_name(value_of(call.func, place.frame)) if call else ""
        argument = value_of(call.args[0], place.frame) if call and call.args else None
        if function == "time.sleep":
            return SeenWait("sleeps", root=f"{actor} sleeps, and may be polling")
        if function == "posix.waitpid" and type(argument) is int and self._processes.is_running(argument):
            return _waits_for([self._processes.actor(argument)])
        file = argument if function == "posix.read" else receiver if method in _READS else self._source.iterated(place)
        return self._for_pipes([file], "reads a pipe")

    def _in_loop(self, actor: Actor, earlier: Sequence[Actor]) -> SeenWait | None:
        for place in self._standard_places(actor):
            if local := cpython_waits.LOOP_LOCALS.get(self._actors.info(place).dotted):
                return self._for_any(actor, cpython.frame_values(place.frame, (local,)), earlier)
        return SeenWait("runs an event loop", root=f"nothing has stopped the loop of {actor}")

    def _of_task(self, actor: Actor, earlier: Sequence[Actor]) -> SeenWait | None:
        task = actor.subject
        loop, awaited = task.get_loop(), cpython.awaited_future(task)
        thread = self._loop_threads.get(id(loop))
        is_due = not cpython_waits.is_pending(awaited) or (cpython.seconds_until_woken(loop, awaited) or 0) < 0
        if is_due and thread is not None and not self.runs_idle_loop(thread):
            return SeenWait(f"is ready, but {thread} holds up its loop", [thread])
        if is_due and not loop.is_running():
            return SeenWait("is ready, but its loop is not running", root=f"nothing runs the loop of {actor}")
        if actor.places and self._actors.info(actor.places[0]).dotted == "asyncio.tasks.sleep":
            return SeenWait("sleeps", root=f"{actor} sleeps, and may be polling")
        return None if is_due else self._for_any(actor, [awaited], earlier)

    @functools.cached_property
    def _loop_threads(self) -> dict[int, Actor]:
        """Map the id of each running loop to its thread."""
        return {
            id(cpython.first_argument(place.frame)): thread
            for thread in self._actors.threads.values()
            for place in thread.places
            if place.frame.f_code.co_name == LOOP_WRAPPER and self._actors.info(place).hidden
        }

    def _for_any(self, actor: Actor, awaited: list[Any], earlier: Sequence[Actor]) -> SeenWait | None:
        """Describe a wait for threads, tasks or futures of either sort."""
        found: list[Actor] = []
        unstarted, bare = [], []
        for each in awaited:  # it grows, as one future leads to others
            if issubclass(type(each), Real.Thread):
                found += filter(None, [self._actors.of_thread(each)])
            elif not cpython_waits.is_pending(each):
                continue
            elif runner := self._running_jobs.get(id(each)) or self._actors.tasks.get(id(each)):
                found.append(runner)
            elif inner := cpython.gathered_futures(each):
                awaited += inner
            elif (source := cpython_waits.source_of(each)) is not None:
                awaited.append(source)
            elif id(each) in self._queued_jobs:
                unstarted.append(each)
            else:
                bare.append(each)
        if found:
            return _waits_for(found)
        if unstarted:
            workers = self._queued_jobs[id(unstarted[0])]
            if actor in workers:
                fix = "do not wait for a job inside another job of the same pool"
                return SeenWait(
                    "waits for a job that is queued on its own, busy pool", (), "a pool waits for itself", fix
                )
            return SeenWait(f"waits for a job that is queued behind that of {_some(workers)}", workers)
        if bare and actor.kind == "task" and not self._actors.referrers(bare[0]):
            return None  # asyncio's own, for a socket or the like
        if bare and _is_running_elsewhere(bare[0]):
            return SeenWait("waits for a job that no thread of this process runs", root=_UNFOLLOWED)
        return self._for_signal(actor, bare[0], FUTURE, earlier) if bare else None

    @functools.cached_property
    def _running_jobs(self) -> dict[int, Actor]:
        """Map the id of each running job's future to its worker."""
        running = self._actors.frames_in(cpython.RUN_WORK_ITEM)
        return {id(cpython_waits.future_of_job(frame)): worker for worker, frame in running}

    @functools.cached_property
    def _queued_jobs(self) -> dict[int, list[Actor]]:
        """Map the id of each queued job's future to the workers of its pool."""
        pools = defaultdict(list)
        for worker, frame in self._actors.frames_in(cpython_waits.POOL_WORKER):
            pools[cpython_waits.queue_of_worker(frame)].append(worker)
        return {id(each): workers for queue, workers in pools.items() for each in cpython_waits.queued_futures(queue)}

    def _for_lock(self, actor: Actor, lock: object, noun: str = "lock") -> SeenWait:
        holdings = self._actors.holders(lock)
        if issubclass(type(lock), cpython_sync.RLock) and (ident := cpython_waits.rlock_owner(lock)) is not None:
            holdings = [each for each in holdings if each[0].ident in (ident, None)]
            owner = self._actors.threads.get(ident)
            name = None if holdings else self._actors.name_of_ended_thread(ident)
            if owner is None or name:  # a later thread may have been given the ident
                holder = f"thread '{name}'" if name else "a thread"
                text = f"waits for a lock that {holder} still held when it ended{self._bare_acquires(actor)}"
                return SeenWait(text, (), "the holder of a lock has ended", "take the lock in a with block", not name)
            if not holdings and owner is not actor:
                return SeenWait(
                    f"waits for a lock that {owner} owns{self._bare_acquires(actor)}", [owner], is_for_lock=True
                )
        if not holdings:
            text = f"waits for a lock that no live thread or task is seen to hold{self._bare_acquires(actor)}"
            return SeenWait(text, (), "a lock was taken and not released", "take the lock in a with block", True)
        holder_of_lock, place, line = next((each for each in holdings if each[0] is not actor), holdings[0])
        if holder_of_lock is actor:
            text = f"waits for the {noun} that it took itself at {self._at(place, line)}"
            return SeenWait(text, (), f"{actor} waits for itself", "release the lock first, or use an RLock")
        return SeenWait(
            f"waits for the {noun} that {holder_of_lock} took at {self._at(place, line)}",
            [holder_of_lock],
            is_for_lock=True,
        )

    def _bare_acquires(self, actor: Actor) -> str:
        """Name the lines of the waiter's file that may have left the lock taken."""
        place = next((each for each in actor.places if not self._actors.is_standard(each)), actor.places[0])
        lock = lock_of(self._source.entering(place)) or lock_of(self._c_call(place)[0])
        lines = [
            self._at(place, call.line)
            for call in self._source.method_calls_near(place)
            if call.method == "acquire" and call.line != self._source.line(place)
            if lock is not None and lock_of(value_of(call.receiver, place.frame)) is lock
        ]
        return f"; acquire() is called at {', '.join(lines[:3])}" if lines else ""

    def _for_signal(self, actor: Actor, obj: object, signal: Signal, earlier: Sequence[Actor]) -> SeenWait:
        def can_help(other: Actor) -> bool:
            place = self._known_call(other)
            if place is not None and cpython.first_argument(place.frame) is obj:
                return SIGNALS.get(self._actors.info(place).dotted, FUTURE) is not signal  # or it waits as well
            return other is not actor

        callers = [each for each in self._actors.callers(obj, signal.ended_by) if can_help(each[0])]
        if (
            signal is DONE
            and cpython_waits.is_empty_queue(obj)
            and all(self._is_taking(each[0], obj) for each in callers)
        ):
            lines = "".join(f"; {other} skipped {self._at(place, line)}" for other, place, line in callers[:1])
            root = "an item was taken from a queue with no task_done() for it"
            fix = "call task_done() in a finally block, once for each get()"
            lines = lines or f", and no live thread or task is seen to {signal.verb}"
            text = f"waits for the task_done() of an item that has left the queue{lines}"
            return SeenWait(text, (), root, fix, is_unanswered=not callers)
        if callers:
            other, place, line = callers[0]
            text = f"waits for {signal.what}; {other} would {signal.verb} at {self._at(place, line)}"
            return SeenWait(text, [each[0] for each in callers])
        waiting = set(earlier)
        text = f"waits for {signal.what}, and no live thread or task is seen to {signal.verb}"
        takers = self._actors.callers(obj, ROOM.ended_by) if signal is ITEM else ()
        if others := [other for other, _, _ in takers if other.is_leak and other is not actor]:
            text += f"; {_some(others)} takes from it too"
        elif others := [each for each in self._actors.referrers(obj) if each not in waiting and can_help(each)]:
            text += f"; it is also known to {_some(others)}"
        else:
            # A reply may come through a wrapper, such as a library's own future, or the client that made the call.
            own = (place.frame for place in actor.places if not self._actors.is_standard(place))
            for user in (cpython.first_argument(frame) for frame in own if frame.f_code.co_varnames[:1] == ("self",)):
                if others := [each for each in self._actors.referrers(user) if each not in waiting and can_help(each)]:
                    text += f"; {_some(others)} uses the same {type(user).__name__}"
                    break
        return SeenWait(
            text,
            others[:1],
            f"{actor} waits for {signal.what}, and nobody is seen to {signal.verb}",
            is_unanswered=True,
        )

    def _is_taking(self, actor: Actor, queue: object) -> bool:
        place = self._known_call(actor)
        is_in_get = place is not None and SIGNALS.get(self._actors.info(place).dotted) is ITEM
        return is_in_get and place is not None and cpython.first_argument(place.frame) is queue

    def _for_child(self, child: Any, reads: bool) -> SeenWait | None:
        pipes = [child.stdout, child.stderr] if hasattr(child, "stdout") else []
        if not self._processes.is_running(child.pid):
            return self._for_pipes(pipes, "reads the output of a child that has exited, from a pipe")
        process = self._processes.actor(child.pid)
        if not reads and any(is_full(each) for each in map(descriptor_of, pipes) if each is not None):
            text = f"waits for {process}, whose output has filled a pipe"
            return SeenWait(text, [process], "a child's pipe is full", "use communicate(), which reads while it waits")
        return _waits_for([process])

    def _for_pipes(self, files: Iterable[object], doing: str) -> SeenWait | None:
        pids = self._processes.writers(each for each in map(descriptor_of, files) if each is not None)
        if writers := [self._processes.actor(pid) for pid in pids if pid != Real.getpid()]:
            fix = "end that process, or start it with its own stdout and stderr"
            return SeenWait(
                f"{doing} that {_some(writers)} keeps open", writers, f"{writers[0]} keeps a pipe open", fix
            )
        return SeenWait(f"{doing} that only this process keeps open", root="nobody closes a pipe") if pids else None

    def _unfollowed(self, actor: Actor) -> SeenWait:
        frames = self._stacks.resolve((self._actors.info(place), place.offset) for place in actor.places)
        where = f"at {frames[0].file}:{frames[0].line} in {frames[0].function}" if frames else "in C code"
        return SeenWait(f"is {where}; {_UNFOLLOWED}", root=f"{actor} is {where}")

    def _at(self, place: LiveFrame, line: int) -> str:
        frame = self._stacks.frame_at(place.frame.f_code, line)
        return f"{frame.file}:{frame.line}"


def _is_running_elsewhere(future: Any) -> bool:
    futures = sys.modules.get("concurrent.futures")
    return futures is not None and issubclass(type(future), futures.Future) and cpython.future_is_running(future)


def _waits_for(actors: Sequence[Actor]) -> SeenWait:
    return SeenWait(f"waits for {_some(actors)}", actors)


def _some(actors: Sequence[Actor]) -> str:
    return f"{actors[0]} and {len(actors) - 1} more" if len(actors) > 1 else str(actors[0])
