"""The fixtures and helpers whose fix removes most findings.

A finding counts for its fixture and for each helper of the tests on its creating stack. With neither, it counts for the
function that its test called, or else for the test. Once a place is chosen, its findings count for no other.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..model.findings import Finding, Frame, OwnerName
from ..model.severity import Severity
from ..model.test_ids import MADE_FOR_SETUP_METHODS, without_parameters

_MOST_PLACES = 3
_TEST_CODE = r"(^|/)(conftest\.py$|test(s|ing)?[/_.])|_tests?[/.]"


class Place(NamedTuple):
    name: str
    file: str
    line: int
    findings: int

    def __str__(self) -> str:
        return f"{self.name} ({self.file}:{self.line})" if self.line else self.name


class _Candidate(NamedTuple):
    name: str
    file: str
    test_class: str = ""
    """Tells apart the setUp methods of one file."""


def best_places(findings: Sequence[Finding]) -> list[Place]:
    """Errors count first. A place with a single finding says nothing that the finding does not."""
    alike = Counter((_answerable(each), each.created, each.severity is Severity.ERROR) for each in findings)
    left = [(dict(_candidates(owner, created)), is_error, count) for (owner, created, is_error), count in alike.items()]
    places: list[Place] = []
    while len(places) < _MOST_PLACES:
        errors: dict[_Candidate, int] = defaultdict(int)
        totals: dict[_Candidate, int] = defaultdict(int)
        for lines, is_error, count in left:
            for candidate in lines:
                errors[candidate] += count * is_error
                totals[candidate] += count
        best = max((each for each in totals if totals[each] > 1), key=lambda c: (errors[c], totals[c]), default=None)
        if best is None:
            break
        places.append(
            Place(best.name, best.file, min(lines[best] for lines, _, _ in left if best in lines), totals[best])
        )
        left = [each for each in left if best not in each[0]]
    return places


def _answerable(finding: Finding) -> OwnerName:
    """A fixture owns the work that tests start through it, but no edit of the fixture fixes that work's errors."""
    owner = finding.owner
    is_started_by_a_test = owner.type == "fixture" and all(frame.function != owner.name for frame in finding.created)
    if finding.kind == "lost-error" and is_started_by_a_test and finding.during:
        return OwnerName("test", finding.during)
    return owner


def _candidates(owner: OwnerName, created: Sequence[Frame]) -> Iterator[tuple[_Candidate, int]]:
    """Yield the places that a finding counts for, each with its line. The outermost comes first, and wins a tie."""
    frames = [frame for frame in reversed(created) if frame.user and not frame.function.startswith("<")]
    home, _, names = without_parameters(owner.name).partition("::")
    test_class, _, own_name = names.rpartition("::")
    is_named = False
    if owner.type == "fixture" and not owner.name.startswith(MADE_FOR_SETUP_METHODS):
        home, own_name, is_named = owner.defined_in or "", owner.name, True
        yield _Candidate(f"fixture {owner.name!r}", home), next((each.line for each in frames if each.file == home), 0)
    called = [frame for frame in frames if frame.function != own_name]
    for frame in called:
        if frame.file == home or _is_test_code(frame.file):
            is_named, is_own_method = True, frame is frames[0] and frame.file == home
            yield _Candidate(f"{frame.function}()", frame.file, test_class if is_own_method else ""), frame.line
    if not is_named and called:
        yield _Candidate(f"the use of {called[0].function}()", called[0].file), called[0].line
    elif not is_named and frames:
        yield _Candidate(own_name, frames[0].file, test_class), frames[0].line


@functools.cache
def _is_test_code(file: str) -> bool:
    return re.search(_TEST_CODE, file) is not None
