"""Run `no_loop_blocking`, which times each callback of an asyncio event loop."""

import gc
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import pytest

from ...detectors.aio.loops import Loops
from ...model.findings import Note
from ...model.parsing import parse_severity
from ...model.severity import Severity
from ...ownership.records import Creation, Description, Event
from ...recorder.code_info import RawStack
from ...recorder.owners import Owner
from ...run import RUN, Run
from ...runtime import cpython
from ...runtime.names import dotted_name
from ...runtime.patching import Function, Patcher
from ...runtime.real import Real, uses_green_threads
from ...runtime.thread_clocks import Raw, ThreadClocks, prepare_cpu_clocks
from ...runtime.ticker import Ticker
from .. import marker_arguments
from ..around_tests import AroundTests
from .calls import KIND, MARKER, BlockingCalls
from .stopwatch import Collections, Spins, Stopwatch

_PARSERS: marker_arguments.Parsers = {"threshold": marker_arguments.time_limit, "severity": parse_severity}
_SAMPLES_PER_THRESHOLD = 20
"""One missed sample then changes a measured wait by about 5% of the threshold."""
_SHORTEST_INTERVAL = 0.001
_LONGEST_INTERVAL = 0.01
_TRIO = "trio._core._run"


@dataclass(frozen=True, kw_only=True)
class BlockingLimits:
    threshold: float = 0.1
    severity: Severity = Severity.ERROR


@dataclass(frozen=True)
class _Block:
    owner: Owner
    callback: str
    stack: RawStack
    computed: float
    waited: float
    trail: Sequence[tuple[float, RawStack]]

    @property
    def seconds(self) -> float:
        return self.computed + self.waited


def pytest_configure(config: pytest.Config) -> None:
    run = config.stash[RUN]
    loops = run.loader.built_in(Loops)

    def make(test: Owner, given: dict[str, Any]) -> LoopBlockingCheck:
        running = [record.ref() for record in loops.records() if record.running_in is not None]
        return LoopBlockingCheck(run, test, BlockingLimits(**given), running)

    config.pluginmanager.register(AroundTests(config, MARKER, _PARSERS, make), "threadguard-blocking-hooks")
    if KIND not in run.policies.base.disabled:
        BlockingCalls(run).start()


class LoopBlockingCheck:
    """Times the callbacks of every loop during one run of one test."""

    def __init__(self, run: Run, test: Owner, limits: BlockingLimits, running_loops: Iterable[object]) -> None:
        self._ownership = run.ownership
        self._queue = run.queue
        self._inventory = run.inventory
        self._stacks = run.stacks
        self._test = test
        self._limits = limits
        self._guard = self._queue.guard("the no_loop_blocking check")
        self._patcher = Patcher()
        self._active = self._has_undecided = False
        self._interval = min(max(limits.threshold / _SAMPLES_PER_THRESHOLD, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self._ticker = Ticker(self._sample, self._interval)
        self._collections = Collections()
        self._running = self._collections.running
        self._of_thread = threading.local()
        self._blocks: list[_Block] = []
        self._unseen: dict[str, None] = {}
        self._loop_classes_at_start = [type(loop) for loop in running_loops]

    def start(self) -> None:
        if uses_green_threads():
            self._unseen["loops among the green threads of gevent or eventlet"] = None
            return
        prepare_cpu_clocks()
        self._active = True
        gc.callbacks.append(self._collections)
        for name, patch in (
            ("asyncio", self._patch_asyncio),
            ("uvloop", self._patch_uvloop),
            (_TRIO, self._patch_trio),
        ):
            self._patcher.when_imported(name, patch)
        for name in ("fork", "forkpty"):
            self._patcher.wrap(os, name, self._watch_fork)

    def body_ended(self) -> None:
        """Teardown is watched like the rest."""

    def stop(self) -> None:
        self._active = False
        self._ticker.stop(for_good=True)
        self._patcher.undo()
        if self._collections in gc.callbacks:
            gc.callbacks.remove(self._collections)

    def _patch_asyncio(self, asyncio: ModuleType) -> None:
        with self._guard:
            self._patcher.wrap(asyncio.Handle, cpython.RUN_HANDLE, self._time_callbacks)
            classes = [cls for cls in asyncio.AbstractEventLoop.__subclasses__() if cls is not asyncio.BaseEventLoop]
            for cls in classes:
                if _package_of(cls) != "uvloop":
                    self._admit_blindness(cls, "run_forever", f"{_package_of(cls)} loops")
            for cls in self._loop_classes_at_start:
                if not issubclass(cls, asyncio.BaseEventLoop):
                    self._unseen[f"{_package_of(cls)} loops"] = None

    def _patch_uvloop(self, uvloop: ModuleType) -> None:
        with self._guard:
            self._admit_blindness(getattr(uvloop, "Loop", None), "run_forever", "uvloop loops")

    def _patch_trio(self, core: ModuleType) -> None:
        # Every run goes through this: trio.run, guest mode, and one that a wider fixture keeps open.
        runner = getattr(core, "Runner", None)
        if hasattr(runner, "reschedule"):
            self._admit_blindness(runner, "reschedule", "trio loops")
        else:
            self._unseen["trio loops"] = None

    def _admit_blindness(self, holder: object, method: str, loops: str) -> None:
        def watch(original: Function) -> Function:
            def noticed(*args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                self._unseen[loops] = None
                return original(*args, **kwargs)

            return noticed

        self._patcher.wrap(holder, method, watch)

    def _watch_fork(self, original: Function) -> Function:
        def fork() -> Any:
            __tracebackhide__ = True
            was_running, parent = self._ticker.is_running, Real.getpid()
            self._ticker.stop(for_good=False)
            try:
                return original()
            finally:
                if Real.getpid() != parent:
                    self._active = False
                    self._ticker.disown()
                elif was_running:
                    with self._guard:
                        self._ticker.start()

        return fork

    def _time_callbacks(self, original: Function) -> Function:
        def timed_callback(handle: Any) -> Any:
            __tracebackhide__ = True
            stopwatch = None
            with self._guard:
                stopwatch = self._begin()
            try:
                return original(handle)
            finally:
                if stopwatch is not None:
                    with self._guard:
                        self._end(stopwatch, handle)
                del handle  # a failed callback's traceback reaches this frame, and would close a cycle

        return timed_callback

    def _begin(self) -> Stopwatch | None:
        ident = Real.get_ident()
        if not self._active or self._guard.broken or ident in self._running:
            return None  # the last: a loop inside a callback, which is timed as a whole
        if not self._ticker.is_running:
            self._ticker.start()
        clocks = getattr(self._of_thread, "clocks", None)
        if clocks is None:
            clocks = self._of_thread.clocks = ThreadClocks()
        stopwatch = self._running[ident] = Stopwatch(clocks)
        return stopwatch

    def _end(self, stopwatch: Stopwatch, handle: object) -> None:
        self._running.pop(stopwatch.clocks.ident, None)
        if self._active and Real.monotonic() - stopwatch.began > self._limits.threshold:
            callback = cpython.handle_callback(handle)
            task = _task_of(callback)
            actor = self._creation_of(task) or stopwatch.acts_for or self._ownership.running()
            self._consider(stopwatch, Raw.own_cpu(), _name_of(callback, task), actor)

    def _creation_of(self, task: object) -> Creation | None:
        if task is None:
            return None
        creations = (each.creation for each in self._inventory.records() if each.subject() is task)
        return next((creation for creation in creations if not creation.stands_in), None)

    def _sample(self) -> None:
        with self._guard:
            for ident, stopwatch in self._running.copy().items():
                if Real.monotonic() - stopwatch.began > self._interval / 2:
                    stopwatch.acts_for = stopwatch.acts_for or self._ownership.acting_in(ident)
                    stopwatch.sample(self._stacks, self._collections, self._interval, self._limits.threshold / 2)

    def _consider(self, stopwatch: Stopwatch, cpu_now: float | None, callback: str, actor: Creation | None) -> None:
        computed = stopwatch.computed(cpu_now)
        if computed + stopwatch.waited <= self._limits.threshold and stopwatch.is_blind:
            self._has_undecided = True
        if computed + stopwatch.waited <= self._limits.threshold and not stopwatch.trail:
            return
        if actor is not None and actor.owner.lifetime.ended_at is not None:
            return  # left running by an earlier test
        foreground = self._ownership.current
        # A wider fixture is set up and torn down in whichever test comes first or last.
        if foreground.lifetime is self._test.lifetime:
            owner = actor.owner if actor is not None and actor.owner.lifetime is foreground.lifetime else foreground
            place, trail = stopwatch.busiest_place(), stopwatch.trail or ()
            self._blocks.append(_Block(owner, callback, place, computed, stopwatch.waited, trail))

    def report(self) -> None:
        ownership = self._ownership
        for ident, stopwatch in self._running.copy().items():  # still held, in another thread
            actor = stopwatch.acts_for or ownership.running_thread(ident)
            self._consider(stopwatch, stopwatch.clocks.cpu(), "a callback", actor)
        by_line: dict[object, list[_Block]] = {}
        spins = Spins()
        for block in self._blocks:
            if block.seconds <= self._limits.threshold:
                block = replace(block, computed=spins.longest(block.trail), waited=0.0)
            if block.seconds > self._limits.threshold:
                by_line.setdefault(self._stacks.origin(block.stack) or block.callback, []).append(block)
        for blocks in by_line.values():
            self._emit(max(blocks, key=lambda block: block.seconds), len(blocks))
        for loops in self._unseen.copy():
            self._queue.cannot_check(f"no_loop_blocking cannot see {loops}; it times only asyncio's own")
        if self._has_undecided:
            self._queue.cannot_check(
                "no_loop_blocking could not tell whether a slow callback was waiting: "
                "this system does not give a thread's CPU time to another thread"
            )

    def _emit(self, block: _Block, count: int) -> None:
        users = [info for info, _ in block.stack if info.user]
        target = users[-1].dotted if users else block.callback
        name = users[-1].code.co_qualname if users else block.callback
        notes = [Note("spent", (f"{block.computed:.3f} s computing, {block.waited:.3f} s asleep or waiting",))]
        frames = self._stacks.resolve(block.stack)
        if users and not frames[0].user:
            notes.insert(0, Note("inside", frames=frames[:1]))
        if not frames:
            notes.append(Note("line", ("not seen: no Python code of the callback's was running when we looked",)))
        elif not users and not cpython.has_gil():
            notes.append(Note("callers", ("not seen: without the GIL, a running thread's callers cannot be read",)))
        if count > 1:
            notes.append(Note("repeated", (f"{count} times; this was the longest",)))
        if block.computed > block.waited:
            fix = "move the work off the loop, to asyncio.to_thread() or a process pool, or await between its parts"
        else:
            fix = "await an asynchronous equivalent, or move the call to a thread with asyncio.to_thread()"
        message = (
            f"'{name}' held the event loop for {block.seconds:.3f} s in {block.owner} "
            f"(threshold is {self._limits.threshold:g} s)"
        )
        creation = self._ownership.creation_for(block.owner)
        creation.stack = block.stack
        event = Event(KIND, name, creation, target, self._limits.severity)
        self._queue.report(event, Description(message=message, notes=notes, fix=fix))


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _task_of(callback: object) -> Any:
    holder = getattr(callback, "__self__", None) if type(callback).__module__ in ("builtins", "_asyncio") else None
    return holder if issubclass(type(holder), sys.modules["asyncio"].Task) else None


def _name_of(callback: object, task: Any) -> str:
    if task is not None:
        return str(getattr(task.get_coro(), "__qualname__", "a task"))
    return "a callback" if callback is None else dotted_name(callback)
