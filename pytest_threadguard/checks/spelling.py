"""These are all the rules of the checks that go by how the user's source is spelt. Each says why no fact serves.

Add none: such a rule is wrong as soon as somebody chooses another name.
"""

from types import CodeType

_CLOCKS = frozenset({"monotonic", "perf_counter", "time", "monotonic_ns", "perf_counter_ns", "time_ns", "now"})


def names_a_timeout(function: str) -> bool:
    """A loop's timer does not show that its callback will cancel a task, but libraries all name it so."""
    return "timeout" in function.lower()


def may_enter_a_lock(with_line: str) -> bool:
    """The thread is running, so its locals are not safe to read. A wrong yes can hide a race, but never blames.

    A lock is shared, so it is named. Most other context managers are made on the spot.
    """
    return "(" not in with_line or "lock" in with_line.lower()


def names_a_clock(function: object) -> bool:
    """We judge a spin from samples after its frame is gone, so the function that it called cannot be looked up."""
    return function in _CLOCKS


def may_get_from_a_queue(code: CodeType) -> bool:
    """A get keeps no stack, to stay cheap. A function that gets an item may be putting the same one back."""
    return not {"get", "get_nowait"}.isdisjoint(code.co_names)
