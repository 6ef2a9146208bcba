"""The settings in force for one owner."""

from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from .severity import Severity

if TYPE_CHECKING:
    from .requirements import StopRequirement
    from .rules import Allowance


class Policy(NamedTuple):
    level: Severity = Severity.WARN
    kind_levels: Mapping[str, Severity] = MappingProxyType({})
    marker_level: Severity | None = None
    disabled: Container[str] = ()
    """The optional kinds that no setting has named. A marker does not turn them on."""
    grace: float = 1.0
    loop_grace: float = 0.0
    late_log_after: float = 10.0
    timeout: float = 0.0
    """The limit for a phase. Zero is none."""
    allowances: tuple["Allowance", ...] = ()
    must_stop: tuple["StopRequirement", ...] = ()

    def severity(self, kind: str) -> Severity:
        if kind in self.disabled:
            return Severity.OFF
        return self.marker_level or self.kind_levels.get(kind, self.level)

    @property
    def strictest(self) -> Severity:
        return self.marker_level or max([self.level, *self.kind_levels.values()])
