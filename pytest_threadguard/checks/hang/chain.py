"""Follow the waits from what is stuck to their root, and tell them as the rows of a finding.

A wait for several is followed to the first few that stand at different lines. A long chain loses its middle.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...model.findings import Frame, Note
from ...recorder.owners import Owner
from ...recorder.threads import ThreadWatcher
from ...reports.text import counted
from ...run import Run
from ...runtime.names import code_of
from ...runtime.thread_clocks import Raw
from .actors import Actor, Actors
from .fork_notes import ForkNotes
from .processes import ProcessActors
from .runtimes import ErrorIfStuck, Runtimes
from .waits import SeenWait, Waits

_BRANCHES_FOLLOWED = 3
_STEPS_AT_EACH_END = 4
_FRAMES_IN_A_ROW = 4
_MOST_STEPS_WITH_CALLERS = 4
_CPU_SECONDS_TO_FOLLOW = 1.5
"""The test is interrupted only after the explanation, so a huge chain must not hold that up."""


class Explanation(NamedTuple):
    root: str
    notes: tuple[Note, ...]
    origin: Frame | None = None
    """The stuck test waits at this line of the user's."""
    target: str = ""
    fix: str = ""
    secrets: Sequence[str] = ()
    task: Actor | None = None
    """This task runs the stuck async test or fixture."""
    end: Callable[[ErrorIfStuck], bool] | None = None


class _Step(NamedTuple):
    actor: Actor
    wait: SeenWait
    is_certain: bool = True


class Chain:
    def __init__(self, run: Run, owner: Owner, stuck: Actor, fork_notes: ForkNotes) -> None:
        self._owner = owner
        self._ownership = run.ownership
        self._stacks = run.stacks
        self._stuck = stuck
        self._actors = Actors(stuck, run)
        self._code = _written_code(owner)
        self._runtimes = Runtimes(self._actors, stuck, self._code)
        self._waits = Waits(self._actors, ProcessActors(run, fork_notes), run.stacks, self._runtimes)
        self._cycle: list[Actor] = []

    def explain(self) -> Explanation:
        own_task = self._own_task()
        first = own_task or self._runtimes.own
        first.label = self._stuck.label
        steps = self._follow(first)
        root, fix = self._root(steps)
        notes = [*self._rows(steps), *self._ended_threads(steps), *self._others(steps)]
        origins = [frame for step in steps for frame in self._frames(step.actor) if frame.user]
        last = next((frames[0] for step in reversed(steps) if (frames := self._own_frames(step.actor))), None)
        target = f"{last.file}:{last.function}" if last else ""
        secrets = [secret for step in steps for secret in step.actor.secrets]
        return Explanation(
            root, tuple(notes), next(iter(origins), None), target, fix, secrets, own_task, self._runtimes.end
        )

    def _own_task(self) -> Actor | None:
        """Each runner has its own way from the loop to an async test, so look for the test's code."""
        code = self._code
        if code is None or not self._waits.runs_idle_loop(self._stuck):
            return None
        tasks = self._actors.tasks.values()
        own = (task for task in tasks if any(place.frame.f_code is code for place in task.places))
        return next((task for task in own if not task.is_leak), None)

    def _follow(self, first: Actor) -> list[_Step]:
        steps: dict[Actor, _Step] = {}
        path: list[Actor] = []
        pending = [(first, 0, True)]
        deadline = Raw.own_cpu() + _CPU_SECONDS_TO_FOLLOW
        while pending:
            actor, depth, is_certain = pending.pop()
            del path[depth:]
            if actor in steps:
                if is_certain and actor in path and not self._cycle:
                    self._cycle = path[path.index(actor) :]
                continue
            if len(steps) > 2 * _STEPS_AT_EACH_END and Raw.own_cpu() > deadline:
                steps[actor] = _Step(
                    actor, SeenWait("was not followed, for lack of time", root="the chain is too long")
                )
                break
            wait = self._waits.of(actor, path)
            steps[actor] = _Step(actor, wait, is_certain)
            path.append(actor)
            if is_certain or not wait.is_unanswered:  # one guess is enough
                pending += [(each, depth + 1, is_certain and not wait.is_unanswered) for each in _branches(wait.on)]
        return list(steps.values())

    def _root(self, steps: list[_Step]) -> tuple[str, str]:
        """Return the root cause and its fix. Steps that we only guessed are left out."""
        certain = [step for step in steps if step.is_certain]
        for actor, _, _ in reversed(certain):
            if actor.is_leak and actor.creation is not None:
                owner = actor.creation.owner
                return f"it waits for {actor}, which {owner} left running", f"stop that {actor.kind} in {owner}"
        if self._cycle:
            names = [str(each) for each in self._cycle]
            who = " and ".join(names) if len(names) == 2 else f"{names[0]} and {len(names) - 1} others"
            root = f"{who} wait for each other" if len(names) > 1 else f"{names[0]} waits for itself"
            if not all(step.wait.is_for_lock for step in steps if step.actor in self._cycle):
                return root, "break the cycle: let one of them act before it waits"
            return root, "break the cycle: take locks in one order, or let one of them act before it waits"
        waits = [step.wait for step in certain if step.wait.root]
        best = max(waits, key=lambda wait: bool(wait.fix or wait.is_unanswered), default=SeenWait("", root="it waits"))
        return best.root, best.fix

    def _rows(self, steps: list[_Step]) -> list[Note]:
        # The standard library's helpers, such as the thread that shuts down an executor, only pass a wait on.
        told = [steps[0], *(step for step in steps[1:] if self._own_frames(step.actor) or len(step.wait.on) != 1)]
        told = steps if len(steps) <= 2 * _STEPS_AT_EACH_END else told
        left_out = max(len(told) - 2 * _STEPS_AT_EACH_END, 0)
        told[_STEPS_AT_EACH_END : _STEPS_AT_EACH_END + left_out] = []
        rows = []
        for actor, wait, _ in told:
            frames = self._frames(actor)
            if len(told) > _MOST_STEPS_WITH_CALLERS:
                frames = self._own_frames(actor)[:1] or frames[:1]
            # A report shows only a few of a row's frames, and the line to fix may be any of the callers.
            users = tuple(frame for frame in frames if frame.user)
            callers = users[_FRAMES_IN_A_ROW:] if len(told) < _MOST_STEPS_WITH_CALLERS else ()
            frames = users[:_FRAMES_IN_A_ROW] if callers else frames
            if actor.label:
                rows.append(Note(actor.label.replace("the fixture", "fixture"), (wait.text,), frames))
            else:
                rows.append(Note(actor.kind, (f"'{actor.name}' {wait.text}", *self._whose(actor)), frames))
            rows += [Note("", (), callers)] if callers else []
        if left_out:
            rows.insert(_STEPS_AT_EACH_END, Note("...", (f"{counted(left_out, 'more step')}",)))
        return rows

    def _whose(self, actor: Actor) -> list[str]:
        creation = actor.creation
        if creation is None or not (actor.is_leak or self._owner.type == "session"):
            return []
        origin = self._stacks.origin(creation.stack)
        started = f", started at {origin.file}:{origin.line}" if origin else ""
        return [f"{'left by' if actor.is_leak else 'of'} {creation.owner}{started}"]

    def _frames(self, actor: Actor) -> tuple[Frame, ...]:
        """Return the actor's frames, out to pytest or to whatever starts the thread or job."""
        stack = []
        for place in actor.places:
            info = self._actors.info(place)
            if info.runs_body and not info.module.startswith(("asyncio.", __name__.partition(".")[0])):
                break
            stack.append((info, place.offset))
        return self._stacks.resolve(stack)

    def _own_frames(self, actor: Actor) -> tuple[Frame, ...]:
        return tuple(frame for frame in self._frames(actor) if frame.user)

    def _ended_threads(self, steps: list[_Step]) -> list[Note]:
        """List the threads that have ended. If nobody is left to end a wait, one of them may have been meant to."""
        if not any(step.wait.is_unanswered for step in steps):
            return []
        lines = []
        for note in self._ownership.recorder.watcher(ThreadWatcher).latest.copy():
            creation = self._ownership.decide(note)
            origin = self._stacks.origin(creation.stack)
            if origin and creation.owner.lifetime is self._owner.lifetime and note.is_over() and not note.is_replaced:
                lines.append(f"thread '{note.name}', started at {origin.file}:{origin.line}")
        return [Note("ended", tuple(lines[-2:]))] if lines else []

    def _others(self, steps: list[_Step]) -> list[Note]:
        told = {self._stuck, *(step.actor for step in steps)}
        groups = {"thread": list(self._actors.threads.values()), "task": list(self._actors.tasks.values())}
        counts = {noun: sum(each not in told for each in group) for noun, group in groups.items()}
        text = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        return [Note("others", (f"{text}, not on this chain",))] if text else []


def _written_code(owner: Owner) -> Any:
    """A plugin may have put a function of its own in the item, but the module or class still has the user's."""
    home = getattr(getattr(owner.body, "parent", None), "obj", None)
    return code_of(inspect.getattr_static(home, getattr(owner.body, "originalname", ""), None)) or owner.code


def _branches(actors: Sequence[Actor]) -> list[Actor]:
    """Choose one actor for each place. The most telling comes last: a leak, or else the one least like the rest."""
    alike = defaultdict(list)
    for actor in sorted(actors, key=lambda each: each.creation.serial if each.creation else 0):
        alike[actor.is_leak, tuple((id(frame.f_code), offset) for frame, offset in actor.places) or actor].append(actor)
    groups = sorted(alike.values(), key=lambda group: (not group[0].is_leak, len(group)))
    return [group[0] for group in reversed(groups[:_BRANCHES_FOLLOWED])]
