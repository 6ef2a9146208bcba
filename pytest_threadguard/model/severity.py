"""The levels."""

import enum


class Severity(enum.StrEnum):
    """How much a finding matters. Members equal their names in lower case, and order by weight."""

    OFF = "off"
    INFO = "info"
    WARN = "warn"
    ERROR = "error"

    def __lt__(self, other: str) -> bool:
        return _WEIGHT[self] < _WEIGHT[other]

    def __le__(self, other: str) -> bool:
        return _WEIGHT[self] <= _WEIGHT[other]

    def __gt__(self, other: str) -> bool:
        return _WEIGHT[self] > _WEIGHT[other]

    def __ge__(self, other: str) -> bool:
        return _WEIGHT[self] >= _WEIGHT[other]


_WEIGHT: dict[str, int] = {level: weight for weight, level in enumerate(Severity)}
