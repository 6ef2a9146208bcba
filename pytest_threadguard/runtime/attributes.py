"""Read an object's own attributes without running its code, which would wake a lazy proxy."""

import sys
from collections.abc import Iterator
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from .cpython import IMMUTABLE_TYPE


def instance_dict(obj: object) -> dict[str, Any]:
    """The real `__dict__`, or an empty one if there is none or a proxy computes it."""
    for cls in type(obj).__mro__:
        descriptor = vars(cls).get("__dict__")
        if type(descriptor) is MemberDescriptorType or (
            type(descriptor) is GetSetDescriptorType
            and (not cls.__flags__ & IMMUTABLE_TYPE or cls.__module__ in sys.stdlib_module_names)
        ):
            found = descriptor.__get__(obj)
            return found if issubclass(type(found), dict) else {}
    return {}


def find_attribute(cls: type, name: str) -> Any:
    """Return an attribute as it stands in a class body, without running a descriptor."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in list(vars(base).items())
        if type(member) is MemberDescriptorType
    }


def own_attributes(obj: object) -> Iterator[tuple[str, object]]:
    for name, slot in slots_of(type(obj)).items():
        try:
            yield name, slot.__get__(obj)
        except AttributeError:  # not assigned yet
            continue
    yield from dict.copy(instance_dict(obj)).items()
