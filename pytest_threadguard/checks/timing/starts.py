"""See threads, jobs and children being started, and let them begin late."""

import functools
from collections.abc import Callable
from typing import Any

from ...runtime import cpython, forks
from ...runtime.cpython import get_frame
from ...runtime.names import dotted_name
from ...runtime.patching import Function, Patcher
from ...runtime.real import Real
from .probes import Probes
from .stalls import Held, How, Staller
from .steps import Action, Step

_LATE_JOB = "threadguard_late_until"


class Starts:
    """Its patches are undone with those of `probes`."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._late_until: dict[int, float] = {}
        """By thread, this says when what it is starting may begin."""
        self._forking: dict[int, Step] = {}
        self._fork_listener = forks.ForkListener(self._before_fork, self._after_fork, self._in_forked_child)
        forks.add(self._fork_listener)
        self._probes.patch({"threading": "Thread.start"}, functools.partial(self._start, self._delay_thread))
        self._probes.patch(
            {"concurrent.futures.thread": "ThreadPoolExecutor.submit"}, functools.partial(self._start, None)
        )
        self._probes.patch({"concurrent.futures.thread": f"{cpython.WORK_ITEM}.__init__"}, self._new_job)
        self._probes.patch({"concurrent.futures.thread": f"{cpython.WORK_ITEM}.run"}, self._run_job)
        launches = {"subprocess": "Popen.__init__", "multiprocessing.process": "BaseProcess.start"}
        self._probes.patch(launches, functools.partial(self._start, self._delay_child))
        self._probes.patch({"subprocess": cpython.FORK_EXEC}, self._fork_and_exec)
        self._probes.patch({"multiprocessing.pool": "Pool.apply_async Pool.map_async"}, self._pool_job)

    def remove(self) -> None:
        forks.remove(self._fork_listener)

    def _start(self, delay: Callable[[Any, Step | None, bool], None] | None, real: Function) -> Function:
        """`delay` is called before the call and after it."""

        def start(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            ident, staller, step = Real.get_ident(), self._probes.staller, None
            is_outermost = self._probes.trace is not None and ident not in self._probes.inside
            try:
                if not is_outermost:
                    return real(subject, *args, **kwargs)
                self._probes.inside.add(ident)
                step = self._probes.step(Action.START, get_frame(1))
                if staller is not None and (until := staller.late_until(step)) is not None:
                    self._late_until[ident] = until
                if delay is not None:
                    delay(subject, step, False)
                result = real(subject, *args, **kwargs)
                if delay is not None:
                    delay(subject, step, True)
                return result
            finally:
                del subject, args, kwargs
                if is_outermost:
                    self._late_until.pop(ident, None)
                    self._probes.inside.discard(ident)
                    self._probes.leave(step, get_frame(1))

        return start

    def _delay_thread(self, thread: Any, step: Step | None, has_started: bool) -> None:
        """The delay is in `run`, since `start` waits for all that comes before it."""
        staller, until = self._probes.staller, self._late_until.get(Real.get_ident())
        if has_started or staller is None or (until is None and staller.stall.how is not How.WAKE):
            return
        run, restoring = thread.run, Patcher()

        def run_late() -> None:
            __tracebackhide__ = True
            restoring.undo()
            if until is not None:
                staller.hold(until, Held(f"thread '{cpython.thread_name(thread)}'"))
            self._probes.woke(get_frame())
            run()

        restoring.replace(thread, "run", run_late)

    def _delay_child(self, child: Any, step: Step | None, has_started: bool) -> None:
        staller, until = self._probes.staller, self._late_until.get(Real.get_ident())
        if step is not None:
            step.starts_child = True
        if has_started and staller is not None and until is not None and type(child.pid) is int:
            staller.hold_child(child.pid, until)

    def _fork_and_exec(self, real: Function) -> Function:
        """A quick command would be over by the time that Popen returns."""

        def fork_exec(*args: Any) -> Any:
            __tracebackhide__ = True
            staller, until = self._probes.staller, self._late_until.get(Real.get_ident())
            pid = real(*args)
            if staller is not None and until is not None:
                staller.hold_child(pid, until, is_new=True)
            return pid

        return fork_exec

    def _before_fork(self) -> None:
        ident, staller = Real.get_ident(), self._probes.staller
        if ident not in self._probes.inside and (step := self._probes.step(Action.START, get_frame())) is not None:
            step.starts_child, self._forking[ident] = True, step
            if staller is not None and (until := staller.late_until(step)) is not None:
                self._late_until[ident] = until
                staller.held.append(Held("a forked child"))

    def _after_fork(self) -> None:
        if (step := self._forking.pop(Real.get_ident(), None)) is not None:
            self._late_until.pop(Real.get_ident(), None)
            self._probes.leave(step, get_frame())

    def _pool_job(self, real: Function) -> Function:
        """The workers of a ThreadPool wait where we cannot see them, so the job itself begins late."""

        def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            staller, until = self._probes.staller, self._late_until.get(Real.get_ident())
            has_threads = any(cls.__name__ == "ThreadPool" for cls in type(pool).__mro__)
            if staller is not None and until is not None and has_threads and args:
                args = (functools.partial(_call_late, staller, until, args[0]), *args[1:])
            return real(pool, *args, **kwargs)

        return self._start(None, submit)

    def _in_forked_child(self) -> None:
        """A forked child could finish before its parent stops it, so it also waits by itself."""
        until = self._late_until.get(Real.get_ident())
        self._probes.watch(None)
        self._probes.is_extra_run = False
        if until is not None:
            Real.sleep(max(0, until - Real.monotonic()))

    def _new_job(self, real: Function) -> Function:
        def make_work_item(item: object, /, *args: Any, **kwargs: Any) -> None:
            real(item, *args, **kwargs)
            if (until := self._late_until.get(Real.get_ident())) is not None:
                vars(item)[_LATE_JOB] = until

        return make_work_item

    def _run_job(self, real: Function) -> Function:
        def run_work_item(item: object, /, *args: Any) -> Any:
            __tracebackhide__ = True
            if (staller := self._probes.staller) is not None and (until := vars(item).get(_LATE_JOB)) is not None:
                staller.hold(until, Held(_job_called(cpython.call_of_work_item(item)[0])))
            self._probes.woke(get_frame())
            try:
                return real(item, *args)
            finally:
                del item, args

        return run_work_item


def _call_late(staller: Staller, until: float, function: Function, /, *args: object, **kwargs: object) -> Any:
    staller.hold(until, Held(_job_called(function)))
    return function(*args, **kwargs)


def _job_called(function: object) -> str:
    """`to_thread` submits a partial of `Context.run`, whose first argument is the user's function."""
    while isinstance(function, functools.partial):
        is_context_run = dotted_name(function.func).endswith("Context.run") and function.args
        function = function.args[0] if is_context_run else function.func
    return f"job '{dotted_name(function).rpartition('.')[2]}'"
