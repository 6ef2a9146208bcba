"""Which lines touch data that another thread or job touches too, one of them to change it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..control.plans import Step, Visit
from ..control.switch_points import PointType, SwitchPoint


class Conflicts:
    def __init__(self) -> None:
        self._seen: set[tuple[int, SwitchPoint, bool]] = set()
        self._users: defaultdict[str, set[int]] = defaultdict(set)
        self._writers: defaultdict[str, set[int]] = defaultdict(set)
        self._unlocked: set[str] = set()
        self._contested: set[str] = set()

    def learn(self, visits: Iterable[Visit]) -> bool:
        """Whether a new conflict came to light. There is none on data that is only ever touched under a lock."""
        fresh = {(actor, point, locks > 0) for actor, _, point, _, locks in visits} - self._seen
        self._seen |= fresh
        names: set[str] = set()
        for actor, point, is_locked in fresh:
            for found, actors in ((point.data.uses, self._users), (point.data.writes, self._writers)):
                names |= found
                self._unlocked.update(() if is_locked else found)
                for name in found:
                    actors[name].add(actor)
        contested = {name for name in (names & self._unlocked) - self._contested if self._is_contested(name)}
        self._contested |= contested
        return bool(contested)

    def _is_contested(self, name: str) -> bool:
        users, writers = self._users[name], self._writers[name]
        return bool(users and writers) and len(users | writers) > 1

    def involve(self, point: SwitchPoint) -> bool:
        return not self._contested.isdisjoint(point.data.names)

    def after_changes(self, visits: Iterable[Visit]) -> set[Step]:
        """The steps that come straight after a change to contested data, which others can then see."""
        steps = set()
        has_changed: dict[int, bool] = {}
        for actor, step, point, _, _ in visits:
            if point.kind is PointType.LINE:
                if has_changed.get(actor):
                    steps.add(step)
                has_changed[actor] = not self._contested.isdisjoint(point.data.writes)
        return steps

    def with_held(self, visits: Sequence[Visit], hold: int) -> set[Step]:
        """The steps that others took while a thread was held, on data that it touched once it went on."""
        held = visits[hold][1][0]
        later = {point for _, step, point, _, _ in visits[hold:] if step[0] == held}
        writes = {name for point in later for name in point.data.writes} & self._contested
        uses = {name for point in later for name in point.data.uses} & self._contested
        steps = set()
        for _, step, point, _, _ in visits[hold + 1 :]:
            if step[0] == held:
                break
            if point.data.uses & writes or point.data.writes & uses:
                steps.add(step)
        return steps


def overtaken_steps(visits: Sequence[Visit]) -> set[Step]:
    """The steps whose data another thread or job touched later in this run. A hold there changes who is first."""
    steps = set()
    later: dict[str, int | None] = {}  # by name: the one actor that touches it later, or None for several
    for actor, step, point, _, _ in reversed(visits):
        for name in point.data.names:
            if later.setdefault(name, actor) != actor:
                later[name] = None
                steps.add(step)
    return steps
