"""Run a test once more, with one stall or with none, and leave nothing of that run behind."""

import contextlib
import gc
import threading
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ...ownership.records import Record
from ...recorder.code_info import RawStack
from ...recorder.failures.failure import note_error
from ...run import Run
from ...runtime.interrupter import Interruption
from ...runtime.names import describe_error
from ...runtime.patching import Patcher
from ...runtime.real import Real
from ...runtime.ticker import Ticker
from ..repeating import Repeater
from .children import Children
from .leftovers import Leftovers
from .lulls import Lull
from .probes import Probes
from .stalls import Stall, Staller
from .steps import Trace

_TICK = 0.01
_SECONDS_TO_HANG = 10.0
"""A run hangs if it takes this much longer than its stall and three normal runs."""
_LONGEST_SETTLING = 1.0


class Hung(BaseException):
    """It is no Exception, so that the test does not catch it."""


class Outcome(NamedTuple):
    failure: str | None
    failed_at: RawStack
    has_hung: bool
    trace: Trace
    staller: Staller | None

    @property
    def was_stalled(self) -> bool:
        return self.staller is not None and bool(self.staller.held)


@contextlib.contextmanager
def stalling(probes: Probes, trace: Trace, staller: Staller | None, *others: "TimeLimit | Lull") -> Iterator[None]:
    """However the block ends, no thread is still held and no child is still stopped."""

    ticking = [each for each in (staller, *others) if each is not None]

    def tick() -> None:
        for each in ticking:
            each.tick()

    ticker = Ticker(tick, _TICK)
    try:
        probes.watch(trace, staller)
        if ticking:
            ticker.start()
        yield
    finally:
        try:
            trace.ended = Real.monotonic()
            probes.watch(None)
            ticker.stop(for_good=True)
        finally:
            if staller is not None:
                staller.was_cut_off = staller.is_holding()
                staller.release()


class TimeLimit:
    """Interrupts the thread that makes it, and again each second, since the teardown may hang too."""

    def __init__(self, seconds: float) -> None:
        self.has_run_out = False
        self._due = Real.monotonic() + seconds
        self._is_pending = False
        self._interruption = Interruption(self._on_signal, Hung)

    def tick(self) -> None:
        if Real.monotonic() > self._due:
            self._due, self.has_run_out, self._is_pending = Real.monotonic() + 1, True, True
            self._interruption.send()

    def close(self) -> None:
        self._is_pending = False
        self._interruption.close()

    def _on_signal(self) -> None:
        __tracebackhide__ = True
        if self._is_pending:
            self._is_pending = False
            raise Hung


class ExtraRuns:
    def __init__(self, run: Run, repeater: Repeater, probes: Probes, children: Children, normal: Trace) -> None:
        self.count = 0
        self.left: list[Record] = []
        """This has what could not be ended."""
        self.short_sites: Container[int] | None = None
        """If only the waits at these sites can tell the time, a stall may end early."""
        self._run, self._repeater, self._probes, self._children = run, repeater, probes, children
        self._normal = normal
        self._normal_seconds = normal.ended - normal.began
        self._kept: list[Record] = []

    @contextlib.contextmanager
    def unheard(self) -> Iterator[None]:
        """What goes wrong in the background of a run that we have disturbed is not the user's fault."""
        recorder, patcher = self._run.ownership.recorder, Patcher()
        known, first_serial = set(map(id, recorder.failures)), recorder.next_serial()
        patcher.replace(threading, "excepthook", lambda _: None)
        self._probes.is_extra_run = True
        try:
            with self._repeater.unreported():
                try:
                    yield
                finally:
                    gc.collect()  # What was dropped complains now, and not in a later test.
        finally:
            self._probes.is_extra_run = False
            patcher.undo()
            for failure in [each for each in recorder.failures if id(each) not in known]:
                if not self._is_of_normal_run(failure.work, first_serial):
                    recorder.failures.remove(failure)

    def _is_of_normal_run(self, work: Any, first_serial: int) -> bool:
        return work.serial < first_serial and work.test is self._normal.owner and not work.foreground.is_wide_fixture

    def run(self, stall: Stall | None) -> Outcome:
        self.count += 1
        ownership = self._run.ownership
        with self._repeater.afresh():
            owner: Any = ownership.test
            leftovers = Leftovers(self._run, self._probes, self._children, owner, self._kept)
            trace = Trace(ownership.recorder, owner)
            staller = None if stall is None else Staller(stall, trace, self._children)
            patience = min(self._normal_seconds + 0.1, _LONGEST_SETTLING)
            try:
                outcome = self._attempt(trace, staller)
                if staller is not None and staller.was_cut_off:
                    Real.sleep(patience)  # A wider fixture's server must catch up before the next run, or test, begins.
            except KeyboardInterrupt:
                self._repeater.tear_down()  # A fixture expects its threads and children to be there still.
                raise
            finally:
                self.left += leftovers.end(patience)
            if outcome.failure is not None:
                gc.collect()  # The traceback may still hold a port or a file lock that the next run needs.
        return outcome

    def _attempt(self, trace: Trace, staller: Staller | None) -> Outcome:
        limit = TimeLimit(3 * self._normal_seconds + (staller.stall.seconds if staller else 0) + _SECONDS_TO_HANG)
        error: BaseException | None = None
        ticking: list[TimeLimit | Lull] = [limit]
        if staller is not None and self.short_sites is not None:
            ticking.append(Lull(trace, staller, self._probes.inside, self.short_sites))
        with contextlib.suppress(Hung), contextlib.closing(limit), stalling(self._probes, trace, staller, *ticking):
            error = self._repeater.run(before_teardown=trace.begin_teardown)
        if error is None or self._repeater.is_skip(error):
            return Outcome(None, (), False, trace, staller)
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        failure = "it hangs" if limit.has_run_out else describe_error(error).partition("\n")[0]
        stack = note_error(self._run.ownership.recorder.code, error)[0].stack
        return Outcome(failure, stack, limit.has_run_out, trace, staller)
