"""Put a finder of ours on sys.meta_path, behind those that tests have put there.

pyfakefs and many tests take theirs off with `pop(0)`, which would take ours instead and leave theirs for good.
"""

import sys
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_before_the_tests: list[object] = []


def note_present() -> None:
    _before_the_tests[:] = sys.meta_path


def add(finder: Any) -> None:
    known = set(map(id, _before_the_tests))
    places = (n for n, each in enumerate(sys.meta_path) if id(each) in known or _is_ours(each))
    sys.meta_path.insert(next(places, 0), finder)


def _is_ours(finder: object) -> bool:
    return str(type(finder).__module__).startswith(_PACKAGE)
