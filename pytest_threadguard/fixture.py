"""The object behind the `threadguard` fixture."""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TypeVar

import pytest

from .detectors.aio.loops import Loops
from .judging.snapshots import LeakError, Leaks, LeaksSince, Snapshot, moment_of, take_snapshot
from .model.findings import Finding, Frame
from .model.parsing import BadValue, parse_duration, parse_severity
from .model.severity import Severity
from .ownership.records import Rating
from .reports.text import frame_lines, printable, render
from .run import RUN, Run
from .runtime import cpython
from .session.async_wait import wait_out

T = TypeVar("T")


def checked(argument: str, value: object, parse: Callable[[object], T]) -> T:
    __tracebackhide__ = True
    try:
        return parse(value)
    except BadValue as error:
        raise ValueError(f"threadguard: {argument}: {error}") from None


def _grace(value: float | str | None) -> float | None:
    __tracebackhide__ = True
    return None if value is None else checked("grace", value, parse_duration)


def _checked_factory(factory: Callable[[], object]) -> Callable[[], object]:
    __tracebackhide__ = True
    if not callable(factory):
        raise TypeError(f"threadguard: give a class or a function that makes a new {type(factory).__name__}, not one.")
    return factory


class ThreadGuard:
    """Checks that a test or fixture asks for. Get it from the `threadguard` fixture."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._run = config.stash[RUN]

    def snapshot(self) -> Snapshot:
        """Return what is alive now."""
        return take_snapshot(self._run.inventory, self._run.checker.now())

    def leaks_since(self, before: Snapshot, *, grace: float | str | None = None) -> list[Finding]:
        """Return what the caller started since `before` and is still there after grace. This fails nothing."""
        __tracebackhide__ = True
        if not isinstance(before, Snapshot):
            raise TypeError(f"threadguard: leaks_since takes the result of snapshot(), not {type(before).__name__}.")
        return [finding for _, finding in self._run.checker.since(moment_of(before), _grace(grace)).wait()]

    def no_leaks(self, *, grace: float | str | None = None, severity: Severity | str = "error") -> "NoLeaks":
        """For `with` or `async with`: raise LeakError if the block leaves anything behind."""
        __tracebackhide__ = True
        return NoLeaks(self._run, _grace(grace), checked("severity", severity, parse_severity))

    def register(
        self,
        obj: T,
        *,
        stop: str | Sequence[str] | None = None,
        stopped: Callable[[T], object] | None = None,
        severity: Severity | str = "error",
    ) -> T:
        """Require that `obj` is stopped by the time the caller ends. Returns `obj`.

        It is stopped once its `stop` method has been called, or once `stopped(obj)` is true.
        """
        __tracebackhide__ = True
        from .checks.lifecycles import arguments
        from .checks.lifecycles.resources import Resources

        level = checked("severity", severity, parse_severity)
        methods = None if stop is None else checked("stop", stop, arguments.method_names)
        if stopped is None:
            methods, stopped = checked("register", obj, lambda obj: arguments.how_to_see_stop(obj, methods))
        elif not callable(stopped):
            raise TypeError("threadguard: stopped= takes a function of the object, such as lambda obj: obj.closed.")
        self._run.loader.load("lifecycles")
        with self._run.queue.guard("resource"):
            self._run.loader.built_in(Resources).register(obj, cpython.get_frame(1), methods or (), stopped, level)
        return obj

    def check_lifecycle(
        self,
        factory: Callable[[], object],
        *,
        start: str | None = None,
        stop: str | None = None,
        timeout: float | str = 5,
        grace: float | str | None = None,
    ) -> None:
        """Raise LeakError unless the stop method of what `factory` makes keeps the contract.

        It returns within `timeout`, leaves nothing running, and is safe to call twice and from two threads at once.
        """
        __tracebackhide__ = True
        from .checks.lifecycles.contract import ThreadedContract

        contract = ThreadedContract(self._run, start, stop, checked("timeout", timeout, parse_duration), _grace(grace))
        contract.check(_checked_factory(factory))
        raise_or_record(self._run, contract.leaks, contract.broken)

    async def acheck_lifecycle(
        self,
        factory: Callable[[], object],
        *,
        start: str | None = None,
        stop: str | None = None,
        timeout: float | str = 5,
        grace: float | str | None = None,
    ) -> None:
        """check_lifecycle under asyncio, where the factory, start and stop may each be async."""
        __tracebackhide__ = True
        from .checks.lifecycles.contract import AsyncContract

        contract = AsyncContract(self._run, start, stop, checked("timeout", timeout, parse_duration), _grace(grace))
        await contract.check(_checked_factory(factory))
        raise_or_record(self._run, contract.leaks, contract.broken)

    def watch(self, obj: T, *, severity: Severity | str = "error") -> T:
        """Report data races on `obj` until the caller ends. Use the object that this returns."""
        __tracebackhide__ = True
        from .checks.races.plugin import watch

        watched: T = watch(self._config, obj, checked("severity", severity, parse_severity))
        return watched


class NoLeaks:
    def __init__(self, run: Run, grace: float | None, severity: Severity) -> None:
        self._run = run
        self._grace = grace
        self._severity = severity

    def __enter__(self) -> None:
        self._moment = self._run.checker.now()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        __tracebackhide__ = True
        if error is None:  # otherwise the block had no chance to clean up, and its own error matters more
            raise_or_record(self._run, self._leaks().wait())

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        __tracebackhide__ = True
        if error is None:
            raise_or_record(self._run, await wait_out(self._leaks(), self._run.loader.built_in(Loops)))

    def _leaks(self) -> LeaksSince:
        return self._run.checker.since(self._moment, self._grace, self._severity)


def raise_or_record(run: Run, leaks: Leaks, broken: Sequence[tuple[str, Sequence[Frame]]] = ()) -> None:
    """`broken` holds the clauses of a lifecycle contract that were not kept."""
    __tracebackhide__ = True
    errors = [finding for _, finding in leaks if finding.severity is Severity.ERROR]
    for group, finding in leaks:
        if finding.severity is not Severity.ERROR:
            group.mark_rated(Rating(finding.severity, finding.baselined))
            run.queue.add(finding, group.root)
    if errors or broken:
        lines = [line for message, frames in broken for line in (message, *(f"  {row}" for row in frame_lines(frames)))]
        error = LeakError("\n".join([*map(printable, lines), render(errors)]).strip(), findings=errors)
        run.outcomes.expect(error.findings, leaks)
        raise error
