"""Foresee what reference counting will free, without freeing it."""

import gc
import sys

_MOST_OBJECTS = 10_000


def freed_with(container: object) -> set[int]:
    """The ids of what only `container` keeps alive, leaving out whatever is in a cycle."""
    objects: dict[int, object] = {0: object()}
    own_references = sys.getrefcount(objects[0])
    references: dict[int, int] = {}
    freed = [id(container)]
    objects[freed[0]] = container
    for key in freed:
        inner = _note_referents(objects, key)
        for each in inner:
            references[each] = references.get(each, 0) + 1
        freed += [each for each in set(inner) if sys.getrefcount(objects[each]) - own_references == references[each]]
        if len(freed) > _MOST_OBJECTS:
            break
    return set(freed)


def _note_referents(objects: dict[int, object], key: int) -> list[int]:
    """In a function of its own, so that no variable is left holding one."""
    referents = gc.get_referents(objects[key])
    objects.update(zip(map(id, referents), referents, strict=True))
    return list(map(id, referents))
