"""Ask, once something has outlived its owner, what holds it.

If an older object does, it becomes the session's, with all that it started (older_objects.py). Otherwise its finding
names the object through which it can be stopped (stop_advice.py). Neither file is imported in a clean run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from ..introspection.singletons import cache_on
from ..model.findings import Note
from ..ownership.records import Creation, Description, Record, State
from ..recorder.owners import Owner
from ..runtime.references import holds
from .parts import Parts

if TYPE_CHECKING:
    from ..ownership.older_objects import Holder

_FULL_SEARCHES_A_CAUSE = 3
"""A singleton starts once and a leak repeats, so we give up searching all globals for a cause that repeats."""
_MOST_COMPARED = 20
"""Comparing each of a cache's resources with all the others would take quadratic time."""
_TESTS_THAT_MAKE_A_LEAK = 3
"""Two may be a pool that grew, or a client for each of two servers."""


class Holders:
    def __init__(
        self,
        parts: Parts,
        fixtures_of: Callable[[Owner], Sequence[object]] = lambda owner: (),
        kept_on_config: Callable[[], Sequence[object]] = tuple,
    ) -> None:
        ownership, queue, self._inventory, _, self._stacks = parts
        self._ages, self._session = ownership.recorder.ages, ownership.session
        self._guard = queue.guard("the search for holders")
        self._fixtures_of, self._kept_on_config = fixtures_of, kept_on_config
        self._searches: Counter[object] = Counter()
        self._given: dict[Record, Holder] = {}

    def kept_by_older(self, records: Iterable[Record]) -> dict[Record, "Holder"]:
        """Return those that an older object keeps, each with that holder."""
        of_tests = (each for each in records if each.creation.owner is not self._session)
        return {each: holder for each in of_tests if each.calls_of_first_use() and (holder := self._older_holder(each))}

    def give_to_session(self, kept: dict[Record, "Holder"], others: Collection[Record]) -> None:
        """Make the session the owner of `kept`, and of those among `others` that they started."""
        starters = {record.creation: holder for record, holder in kept.items()}
        started = {each: starters[by] for each in others for by in each.creation.starters() if by in starters}
        self._given.update(kept)
        for record, holder in (started | kept).items():
            record.forget()
            record.creation.owner, record.creation.kept_by = self._session, holder.name
            self._inventory.add(record)

    def find_dropped(self) -> None:
        """At the end, find what was no singleton after all: its holder let go of it, or kept one for each test."""
        by_origin: defaultdict[object, list[Creation]] = defaultdict(list)
        kept = [each for each in self._session.lifetime.resources.copy() if each.creation.kept_by]
        for record in kept:
            creation = record.creation
            goes_with_another = creation.thread or any(each.kept_by for each in creation.starters())
            if goes_with_another or self._inventory.state_of(record) is State.GONE:
                continue
            if not self._is_still_kept(record, kept[:_MOST_COMPARED]):
                creation.why_it_leaks = "it was later dropped without being stopped, so each new one adds a leak"
            elif origin := next((each for each in record.calls_of_first_use() if not each.info.standard), None):
                holder = self._given.get(record, creation.kept_by)
                by_origin[holder, origin.info.dotted, origin.offset, origin.cls].append(creation)
        for creations in by_origin.values():
            if (tests := len({each.during for each in creations})) >= _TESTS_THAT_MAKE_A_LEAK:
                for creation in creations:
                    creation.why_it_leaks = f"{tests} tests each left one more from this line, so it is no singleton"

    def _is_still_kept(self, record: Record, others: Sequence[Record]) -> bool:
        if record in self._given:
            return self._older_holder(record) is not None
        cache = cache_on(record.creation.note.stack)  # Nothing else keeps what we did not give to the session.
        # What it returned need not lead to the resource, so only a cache that has lost an entry is asked.
        counts = cache.cache_info()
        tests = {each.creation.during for each in others if cache_on(each.creation.note.stack) is cache}
        has_lost_one = max(counts.misses, len(tests)) > counts.currsize
        return not has_lost_one or holds(cache, {id(record.subject())})

    def explain(self, record: Record, description: Description) -> Description:
        creation = record.creation
        if creation.kept_by:
            lines = [f"{creation.kept_by} kept it beyond the test that first used it, so it is not that test's"]
            if creation.why_it_leaks:
                lines.append(f"but {creation.why_it_leaks}")
            description = description._replace(notes=(*description.notes, Note("holder", tuple(lines))))
            if not creation.why_it_leaks:
                return description._replace(fix="if it must end, stop it in a session fixture's teardown")
            # A test that stopped it would leave a dead object in the holder for the next test.
            fix = "stop it when its holder drops it, and stop what is still kept in a session fixture's teardown"
            return self._advised(record, description)._replace(fix=fix)
        return self._advised(record, description)

    def _advised(self, record: Record, description: Description) -> Description:
        if not record.may_have_holder:
            return description
        with self._guard:
            from ..ownership.stop_advice import advice_for

            if advice := advice_for(record, self._stacks, self._fixtures_of(record.creation.owner)):
                return description._replace(object=advice.object, fix=advice.fix)
        return description

    def _older_holder(self, record: Record) -> "Holder | None":
        with self._guard:
            from ..ownership.older_objects import older_holder

            cause = tuple((each.info.dotted, each.offset) for each in record.calls_of_first_use())
            is_full = self._searches[cause] < _FULL_SEARCHES_A_CAUSE or bool(record.creation.kept_by)
            holder = older_holder(record, self._ages, is_full, self._kept_on_config() if is_full else ())
            self._searches[cause] += holder is None
            return holder
        return None
