"""Give what an owner left behind its grace, then a verdict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from .findings import Finding, Severity
from .owners import Lifetime, Verdict
from .real import Real, pause
from .tracking import State, Tracked

if TYPE_CHECKING:
    from .engine import Engine

_FEWEST_LOOKS = 3
_SECONDS_BETWEEN_SWEEPS = 0.1


class Suspect(NamedTuple):
    """A live resource with the others that its finding would cover."""

    root: Tracked
    parts: list[Tracked]
    states: set[State]

    @property
    def is_excused(self) -> bool:
        return self.states == {State.EXCUSED}

    def pronounce(self, verdict: Verdict) -> None:
        for tracked in (self.root, *self.parts):
            tracked.birth.verdict = verdict
        lifetime = self.root.birth.owner.lifetime
        if lifetime.verdict is None or verdict.severity > lifetime.verdict.severity:
            lifetime.verdict = verdict


def pauses_until(deadline: float) -> Iterator[float]:
    """How long to sleep between looks. A loaded machine gets a few looks however late it is."""
    seconds, looks = 0.0005, 0
    while (left := deadline - Real.monotonic()) > 0 or 0 < looks < _FEWEST_LOOKS:
        yield min(seconds, left) if left > 0 else seconds
        seconds, looks = min(seconds * 2, 0.02), looks + 1


class Case:
    """Resources that share one grace period."""

    def __init__(self, engine: "Engine", candidates: Callable[[], Iterable[Tracked]], grace: float) -> None:
        self.grace = grace
        self.deadline = Real.monotonic() + grace
        self.verdicts: dict[Tracked, Verdict] = {}
        """Provisional, from the first look at each suspect."""
        self.baselined_in_grace: list[Tracked] = []
        self._engine = engine
        self._candidates = candidates
        self._ignored: dict[Tracked, bool] = {}

    def look(self) -> list[Suspect]:
        self._engine.looks += 1
        states: dict[Tracked, State] = {}
        # What ends while we look may first have started a successor, so go on until nothing is new.
        for _ in range(100):
            fresh = [each for each in self._candidates() if each not in states and each.birth.verdict is None]
            states.update((each, self._engine.state_of(each)) for each in fresh)
            if not fresh or all(states[each] is not State.GONE for each in fresh):
                break
        alive = {each.birth.serial: each for each, state in states.items() if state is not State.GONE}
        suspects: dict[Tracked, Suspect] = {}
        for tracked in alive.values():
            root = self._root(tracked, alive)
            if states.get(root) is State.EXCUSED and root is not tracked:
                continue
            suspect = suspects.setdefault(root, Suspect(root, [], set()))
            suspect.states.add(states[tracked])
            if root is not tracked and states[tracked] is not State.EXCUSED:
                suspect.parts.append(tracked)
        return list(suspects.values())

    def _root(self, tracked: Tracked, alive: dict[int, Tracked]) -> Tracked:
        while True:
            whole = tracked.part_of(alive) or self._maker(tracked, alive)
            if whole is None:
                return tracked
            if whole.birth.serial not in alive:
                return whole  # it was stopped, and missed this
            tracked = whole

    def _maker(self, tracked: Tracked, alive: dict[int, Tracked]) -> Tracked | None:
        maker = tracked.birth.maker
        if maker is None or maker.home is None or maker.birth.owner.lifetime is not tracked.birth.owner.lifetime:
            return None
        if maker.birth.serial not in alive and self._engine.state_of(maker) is not State.GONE:
            return None  # still running, and not part of this case
        if tracked not in self._ignored:
            self._ignored[tracked] = tracked.is_harmless() or self._engine.assessor.is_ignored(tracked)
        return None if self._ignored[tracked] else maker

    def finding(self, suspect: Suspect, verdict: Verdict, outlived: str = "") -> Finding:
        waited = State.RUNNING in suspect.states and self.grace and suspect.root.birth.owner.type != "session"
        description = self._engine.description_of(suspect.root, suspect.parts)
        late = f" by over {self.grace:.1f} s" if self.grace == round(self.grace, 1) else f" by over {self.grace:g} s"
        return self._engine.assessor.finding(suspect.root, verdict, description, late if waited else "", outlived)


def need_grace(suspects: Sequence[Suspect], everything: Sequence[Suspect]) -> list[Suspect]:
    """Those of `suspects` that waiting could clear."""
    anything_runs = any(State.RUNNING in suspect.states for suspect in everything)
    helped = {State.RUNNING, State.WAITING} if anything_runs else set()
    return [suspect for suspect in suspects if suspect.states & helped]


class Judge:
    def __init__(self, engine: "Engine") -> None:
        self.deferred: dict[Lifetime, Case] = {}
        self._engine = engine
        self._watched_closely: set[Lifetime] = set()
        self._last_sweep = 0.0

    def open(self, lifetimes: Sequence[Lifetime], waiting: Callable[[], AbstractContextManager[object]]) -> None:
        """Judge owners that have just ended. The run blocks only for a suspect that could fail it."""
        for lifetime in lifetimes:
            self.deferred[lifetime] = Case(self._engine, lifetime.resources.copy, lifetime.policy.grace)
        for lifetime in lifetimes:
            case = self.deferred[lifetime]
            suspects = self._look(case)
            if self._must_block(case, suspects):
                with waiting():
                    for seconds in pauses_until(case.deadline):
                        pause(seconds)
                        if not self._must_block(case, suspects := self._look(case)):
                            break
            elif any(State.RUNNING in suspect.states for suspect in suspects):
                running = [suspect.root for suspect in suspects if State.RUNNING in suspect.states]
                for tracked in running:
                    tracked.before_deferring(running)
            self._conclude(lifetime, case, suspects)

    def look_again(self) -> None:
        """At a test boundary. Cases are swept only now and then, so that many leaks do not slow each test."""
        now = Real.monotonic()
        sweep = now - self._last_sweep > _SECONDS_BETWEEN_SWEEPS
        if sweep:
            self._last_sweep = now
        for lifetime in list(self.deferred if sweep else self._watched_closely):
            case = self.deferred[lifetime]
            # Before the deadline, only the staleness of baseline entries depends on a look.
            if now >= case.deadline or case.baselined_in_grace or lifetime in self._watched_closely:
                self._conclude(lifetime, case, self._look(case))

    def finish(self) -> None:
        """At the end of the session: one last wait, shared by every open case."""
        for lifetime, case in list(self.deferred.items()):
            suspects = self._look(case)
            for seconds in pauses_until(case.deadline):
                if not need_grace(self._worth_waiting_for(suspects), suspects):
                    break
                pause(seconds)
                suspects = self._look(case)
            self._conclude(lifetime, case, suspects, last=True)

    def _look(self, case: Case) -> list[Suspect]:
        """The suspects that matter; the rest get their verdict at once and cost no wait."""
        suspects = []
        for suspect in case.look():
            is_new = suspect.root not in case.verdicts
            if is_new:
                case.verdicts[suspect.root] = self._engine.assessor.verdict(suspect.root)
                if suspect.states == {State.RUNNING} and suspect.root.is_harmless():
                    suspect = suspect._replace(states={State.STUCK})  # a child that exited while it was assessed
            if case.verdicts[suspect.root].severity is Severity.OFF:
                suspect.pronounce(case.verdicts[suspect.root])
                continue
            suspects.append(suspect)
            if is_new:
                self._engine.on_leak()
                for tracked in (suspect.root, *suspect.parts):
                    self._engine.mark_leaked(tracked)
        return suspects

    def _worth_waiting_for(self, suspects: list[Suspect]) -> list[Suspect]:
        # What the session owns is expected to be there, unless it would hang the exit.
        return [each for each in suspects if each.root.birth.owner.type != "session" or each.root.blocks_exit()]

    def _must_block(self, case: Case, suspects: list[Suspect]) -> bool:
        def matters_now(verdict: Verdict) -> bool:
            return verdict.severity is Severity.ERROR or (verdict.baselined and self._engine.assessor.writing_baseline)

        grave = [suspect for suspect in suspects if matters_now(case.verdicts[suspect.root])]
        return bool(need_grace(self._worth_waiting_for(grave), suspects))

    def _pronounce(self, case: Case, suspect: Suspect) -> None:
        # Assessed again, since it may have changed: a child process may have become a zombie.
        verdict = self._engine.assessor.verdict(suspect.root)
        if verdict.severity is not Severity.OFF:
            self._engine.emit(case.finding(suspect, verdict), suspect.root)
            self._engine.assessor.keep_entries_of(suspect.parts)
        suspect.pronounce(verdict)

    def _conclude(self, lifetime: Lifetime, case: Case, suspects: list[Suspect], last: bool = False) -> None:
        in_grace = not last and Real.monotonic() < case.deadline
        waiting = {suspect.root for suspect in need_grace(suspects, suspects)} if in_grace else set()
        excused = {suspect.root for suspect in suspects if suspect.is_excused}
        with self._engine.sites.one_look_at_threads():
            for suspect in suspects:
                if suspect.root not in waiting and suspect.root not in excused:
                    self._pronounce(case, suspect)
        if Real.monotonic() < case.deadline:
            case.baselined_in_grace = [tracked for tracked in waiting if case.verdicts[tracked].baselined]
        else:
            # We did not see these end within grace, so they may still be leaks and their entries are not stale.
            self._engine.assessor.keep_entries_of(case.baselined_in_grace)
        (self._watched_closely.add if excused and not last else self._watched_closely.discard)(lifetime)
        if last or not (waiting or excused):
            del self.deferred[lifetime]
            self._engine.settle(lifetime)
