"""Decide how much a problem matters, and write its finding.

The first rule that applies gives the rating:
1. An ignore rule or `allow_leak` marker matches, or the kind is off: no finding.
2. It is harmless, or it is the session's and neither holds up the exit nor turned out to be no singleton: info.
3. The baseline has it: info, marked as baselined.
4. The level that the check asked for, or else the marker's, the kind's or the run's. The session's is at most warn.
"""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..introspection.stacks import Stacks
from ..model.findings import Finding, Frame, OwnerName
from ..model.masking import masked_finding, masked_line, masked_prose
from ..model.rules import Allowance, Facts, Rule, spellings_of_test
from ..model.severity import Severity
from ..model.test_ids import MADE_FOR_SETUP_METHODS, without_parameters
from ..ownership.records import Creation, Description, Event, Rating, Record
from ..recorder.owners import Owner
from ..runtime.known_code import RUNTIME_PACKAGES
from ..runtime.names import code_of

if TYPE_CHECKING:
    from ..baseline.known_leaks import KnownLeaks
    from ..model.baseline import Leak

_USED_FOR_ANYTHING = sys.stdlib_module_names.union(RUNTIME_PACKAGES)
_UNCHECKED = Rating(Severity.OFF)


class Rater:
    def __init__(
        self, stacks: Stacks, rules: Iterable[Rule] = (), known: "KnownLeaks | None" = None, is_embedded: bool = False
    ) -> None:
        """`is_embedded`: another program called pytest.main(), so its threads and its exit are not ours to judge."""
        self._is_embedded = is_embedded
        self._rules = list(rules)
        self._library_rules: list[Rule] = []
        """These come from plugins, and from what we know of libraries."""
        self.known = known
        self.used_rules: set[Rule] = set()
        self.used_allowances: set[Allowance] = set()
        self._stacks = stacks

    def add_library_rules(self, rules: Iterable[Rule]) -> None:
        self._library_rules += rules

    def rate(self, problem: Record | Event, severity: Severity | None = None) -> Rating:
        """`severity` overrides the settings, but rules and the baseline still apply."""
        owner = problem.creation.owner
        severity = severity or problem.asked_severity or owner.lifetime.policy.severity(problem.kind)
        if severity is Severity.OFF or self.is_ignored(problem):
            return _UNCHECKED
        if isinstance(problem, Record):
            is_sessions = owner.type == "session"
            is_expected = is_sessions and not self.holds_up_exit(problem) and not problem.creation.why_it_leaks
            if is_expected or problem.is_harmless():
                return Rating(Severity.INFO)
            severity = min(severity, Severity.WARN if is_sessions else problem.ceiling())
        if self.known and self.known.covers(self.leak(problem)):
            return Rating(Severity.INFO, baselined=True, severity_if_new=severity)
        return Rating(severity)

    def is_ignored(self, problem: Record | Event) -> bool:
        facts = self._facts(problem)
        allowances = [each for each in problem.creation.owner.lifetime.policy.allowances if each.rule.matches(facts)]
        rules = [rule for rule in (*self._library_rules, *self._rules) if rule.matches(facts)]
        self.used_allowances.update(allowances)
        self.used_rules.update(rules)
        return bool(allowances or rules)

    def holds_up_exit(self, problem: Record) -> bool:
        return not self._is_embedded and problem.blocks_exit()

    def is_by_design(self, problem: Record) -> bool:
        if self._is_embedded and problem.creation.owner.type == "session":
            return True
        facts = self._facts(problem)
        return any(rule.matches(facts) for rule in self._library_rules)

    def leak(self, problem: Record | Event) -> "Leak":
        """Return the problem as the baseline sees it."""
        from ..model.baseline import Entry, Leak  # a run without one does not need it

        creation = problem.creation
        entry = Entry.of(
            problem.kind, self.owner_name(creation.owner), self._created(creation), masked_line(problem.target)
        )
        return Leak(entry, creation.owner.lifetime.test or creation.during)

    def finding(
        self, problem: Record | Event, rating: Rating, description: Description, late: str = "", outlived: str = ""
    ) -> Finding:
        """`late` says by how much a resource outlived its owner; `outlived` names a check in the owner's place."""
        creation = problem.creation
        owner = self.owner_name(creation.owner)
        test = creation.owner.lifetime.test
        if owner.type == "session":
            problem_text = description.problem or "is still there at the end of the session, which owns it"
        elif outlived:
            problem_text = f"{description.problem or 'outlived'} {outlived} in {creation.owner}{late}"
        else:
            problem_text = f"{description.problem or 'outlived'} {creation.owner}{late}"
        created = self._created(creation)
        known = self.known.notes_on_new(self.leak(problem)) if self.known and not rating.baselined else ()
        finding = Finding(
            kind=problem.kind,
            severity=rating.severity,
            baselined=rating.baselined,
            severity_if_new=rating.severity_if_new,
            name=problem.name,
            target=problem.target,
            owner=owner,
            test=test,
            during=creation.during,
            origin=next((frame for frame in created if frame.user), None),
            created=created,
            stack=self._stacks.resolve(description.stack),
            notes=(*description.notes, *known),
            message=description.message or f"{problem.kind} '{problem.name}' {problem_text}",
            fix=description.fix,
            allow=str(self._narrow_rule(problem)),
            object=description.object,
        )
        return masked_finding(finding, description.secrets)

    def _created(self, creation: Creation) -> tuple[Frame, ...]:
        """Behind a blocking wrapper the starting stack ends at a task or thread, so the test's own line is added."""
        stack, body = creation.stack, creation.owner.code
        is_begun_by_body = any(info.code is body for info, _ in creation.test_stack)
        if is_begun_by_body and not any(info.code is body for info, _ in stack):
            stack = [*stack, *(raw for raw in creation.test_stack if raw[0].user and raw not in stack)]
        return self._stacks.resolve(stack)

    def owner_name(self, owner: Owner) -> OwnerName:
        if owner.type != "fixture":
            return OwnerName(owner.type, owner.name, owner.scope)
        return self.fixture_name(owner.name, owner.scope, owner.body, owner.lifetime.node)

    def fixture_name(self, name: str, scope: str | None, function: object, node: str) -> OwnerName:
        if function is None or name.startswith(MADE_FOR_SETUP_METHODS):  # The first is a collector's own set-up.
            return OwnerName("fixture", name, scope, node.partition("::")[0])
        code: Any = code_of(function)
        if code is None:
            return OwnerName("fixture", name, scope, "")
        return OwnerName("fixture", name, scope, self._stacks.display_path(code.co_filename), code.co_qualname)

    def _facts(self, problem: Record | Event) -> Facts:
        owner = problem.creation.owner
        return {
            "kind": [problem.kind],
            "name": [problem.name, *(problem.other_names() if isinstance(problem, Record) else ())],
            # A rule may name a library's trampoline, which is what the note has.
            "target": [problem.target, *filter(None, [problem.creation.note.target])],
            "started_by": self._stacks.starters(problem.creation.stack),
            "test": spellings_of_test(owner.lifetime.test),
            "fixture": [owner.name] if owner.type == "fixture" else [],
        }

    def _narrow_rule(self, problem: Record | Event) -> Rule:
        """Return a rule for this cause that hides little else."""
        target = problem.target
        pairs = [
            ("kind", problem.kind),
            ("target", masked_line(target)) if target else ("name", masked_prose(problem.name)),
        ]
        if not target or problem.kind == "process" or target.partition(".")[0] in _USED_FOR_ANYTHING:
            starters = [info for info, _ in problem.creation.stack if not info.hidden and not info.standard]
            starters = [info for info in starters if info.package not in RUNTIME_PACKAGES] or starters
            # A library's way of running commands starts any program, so there only the user's line tells.
            users = [info for info in starters if info.user and problem.kind == "process"]
            if starters:
                pairs.append(("started_by", (users or starters)[0].dotted))
            elif target and problem.creation.owner.lifetime.test:
                pairs.append(("test", without_parameters(problem.creation.owner.lifetime.test)))
            elif target and problem.creation.owner.type == "fixture":
                pairs.append(("fixture", problem.creation.owner.name))
        return Rule(tuple(pairs))
