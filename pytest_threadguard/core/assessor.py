"""How much a problem matters, and the finding that records it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .baseline import Entry
from .findings import Finding, Frame, Note, OwnerName, Severity
from .names import code_of
from .owners import Birth, Owner, Verdict
from .policy import Allowance
from .rules import Facts, Rule, spellings_of_test
from .stacks import Sites
from .tracking import Description, Tracked

_STANDARD_MODULES = sys.stdlib_module_names
_MADE_FOR_SETUP_METHODS = ("_xunit_", "_unittest_")
"""pytest defines these fixtures itself, for setUpClass, setup_module and their like."""
_UNCHECKED = Verdict(Severity.OFF)
_KNOWN = Verdict(Severity.INFO, baselined=True)


class Event(NamedTuple):
    """A problem that happened, as opposed to a resource that is still there."""

    kind: str
    name: str
    birth: Birth
    target: str = ""
    asked_severity: Severity | None = None


class Assessor:
    def __init__(self, sites: Sites, baseline: frozenset[Entry], writing_baseline: bool) -> None:
        self.rules: list[Rule] = []
        self.library_rules: list[Rule] = []
        """From plugins, the built-in ones included."""
        self.writing_baseline = writing_baseline
        self.used_rules: set[Rule] = set()
        self.used_allowances: set[Allowance] = set()
        self.used_entries: set[Entry] = set()
        self._baseline = baseline
        self._known_causes = {entry.cause: entry for entry in sorted(baseline, reverse=True)}
        self._sites = sites

    def verdict(self, problem: Tracked | Event, severity: Severity | None = None) -> Verdict:
        """`severity` overrides the settings, but rules and the baseline still apply."""
        owner = problem.birth.owner
        severity = severity or problem.asked_severity or owner.lifetime.policy.severity(problem.kind)
        if severity is Severity.OFF or self.is_ignored(problem):
            return _UNCHECKED
        if isinstance(problem, Tracked):
            is_sessions = owner.type == "session"
            if problem.is_harmless() or (is_sessions and not problem.blocks_exit()):
                return Verdict(Severity.INFO)
            if is_sessions:
                severity = min(severity, Severity.WARN)
        if self.writing_baseline or (self._baseline and self.entry(problem) in self._baseline):
            return _KNOWN
        return Verdict(severity)

    def is_ignored(self, problem: Tracked | Event) -> bool:
        facts = self._facts(problem)
        allowances = [each for each in problem.birth.owner.lifetime.policy.allowances if each.rule.matches(facts)]
        rules = [rule for rule in (*self.library_rules, *self.rules) if rule.matches(facts)]
        self.used_allowances.update(allowances)
        self.used_rules.update(rules)
        return bool(allowances or rules)

    def is_by_design(self, problem: Tracked) -> bool:
        facts = self._facts(problem)
        return any(rule.matches(facts) for rule in self.library_rules)

    def entry(self, problem: Tracked | Event) -> Entry:
        birth = problem.birth
        return Entry.of(problem.kind, self.owner_name(birth.owner), self._sites.resolve(birth.stack), problem.target)

    def keep_entries_of(self, still_there: Iterable[Tracked]) -> None:
        """They have no finding of their own in this run, but their baseline entries are not stale."""
        if self._baseline:
            self.used_entries.update(map(self.entry, still_there))

    def finding(
        self,
        problem: Tracked | Event,
        verdict: Verdict,
        description: Description,
        late: str = "",
        outlived: str = "",
    ) -> Finding:
        """`late` says by how much a resource outlived its owner; `outlived` names a check in the owner's place."""
        birth = problem.birth
        owner = self.owner_name(birth.owner)
        test = birth.owner.lifetime.test
        if owner.type == "session":
            problem_text = description.problem or "is still there at the end of the session, which owns it"
        elif outlived:
            problem_text = f"{description.problem or 'outlived'} {outlived} in {self.whose(birth.owner)}{late}"
        else:
            problem_text = f"{description.problem or 'outlived'} {self.whose(birth.owner)}{late}"
        created = tuple(_masked(frame, description.secrets) for frame in self._sites.resolve(birth.stack))
        return Finding(
            kind=problem.kind,
            severity=verdict.severity,
            baselined=verdict.baselined,
            name=problem.name,
            target=problem.target,
            owner=owner,
            test=test,
            during=birth.during,
            origin=next((frame for frame in created if frame.user), None),
            created=created,
            stack=self._sites.resolve(description.stack),
            notes=(*description.notes, *self._known_elsewhere(problem, verdict)),
            message=description.message or f"{problem.kind} '{problem.name}' {problem_text}",
            fix=description.fix,
            allow=str(self._narrow_rule(problem)),
        )

    def whose(self, owner: Owner) -> str:
        test = owner.lifetime.test
        return f"fixture {owner.name!r} of {test}" if owner.type == "fixture" and test else str(self.owner_name(owner))

    def owner_name(self, owner: Owner) -> OwnerName:
        is_fixture = owner.type == "fixture"
        defined_in = self.file_of_fixture(owner.name, owner.body, owner.lifetime.node) if is_fixture else None
        return OwnerName(owner.type, owner.name, owner.scope, defined_in)

    def file_of_fixture(self, name: str, function: object, node: str) -> str:
        if name.startswith(_MADE_FOR_SETUP_METHODS):
            return node.partition("::")[0]
        code: Any = code_of(function)
        return "" if code is None else self._sites.display_path(code.co_filename)

    def _facts(self, problem: Tracked | Event) -> Facts:
        owner = problem.birth.owner
        return {
            "kind": [problem.kind],
            "name": [problem.name],
            "target": [problem.target],
            "started_by": self._sites.starters(problem.birth.stack),
            "test": spellings_of_test(owner.lifetime.test),
            "fixture": [owner.name] if owner.type == "fixture" else [],
        }

    def _narrow_rule(self, problem: Tracked | Event) -> Rule:
        """A rule for this cause that hides little else."""
        pairs = [
            ("kind", problem.kind),
            ("target", problem.target) if problem.target else ("name", problem.name),
        ]
        starters = [site for site, _ in problem.birth.stack if not site.hidden]
        is_generic = problem.target.partition(".")[0] in _STANDARD_MODULES or problem.kind == "process"
        if is_generic and starters:
            starter = next((site for site in starters if site.module.partition(".")[0] not in _STANDARD_MODULES), None)
            pairs += [("started_by", starter.dotted)] if starter else []
        return Rule(tuple(pairs))

    def _known_elsewhere(self, problem: Tracked | Event, verdict: Verdict) -> Sequence[Note]:
        known = None if verdict.baselined or not self._baseline else self._known_causes.get(self.entry(problem).cause)
        if known is None:
            return ()
        lines = (
            f"the baseline knows this cause under another owner, {known.owner}",
            "if it is a once-per-process singleton, it follows the test order: use the ignore rule below",
        )
        return (Note("known", lines),)


def _masked(frame: Frame, secrets: Sequence[str]) -> Frame:
    for secret in secrets:
        frame = frame._replace(source=frame.source.replace(secret, "***"))
    return frame
