"""The section at the end of the run, as lines with pytest's markup."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from ..model.findings import Finding, Unchecked
from ..model.report import Report
from ..model.severity import Severity
from .offered_rules import offered_setting
from .places import best_places
from .text import PLAIN, RED, YELLOW, Line, by_cause, cause_headline, counted, details, first_few, headline, printable

_MARKUP = {Severity.ERROR: RED, Severity.WARN: YELLOW}
_BOLD = {"bold": True}


def lines(report: Report, verbose: bool, notices: Iterable[Line] = (), printed: Container[str] = ()) -> Iterator[Line]:
    """`notices` are what only the run or the command has to say. `printed` are headlines shown in full above."""
    causes = by_cause(finding for finding in report.findings if verbose or finding.severity > Severity.INFO)
    if causes:
        yield from ((line, _BOLD) for line in opening(causes))
        yield "", PLAIN
    for group in causes:
        yield cause_headline(group), _MARKUP.get(group[0].severity, PLAIN)
        if len(group) == 1 and headline(group[0]) in printed and not verbose:
            yield "  see its failure above", PLAIN
        else:
            yield from ((line, PLAIN) for line in details(group, verbose, names_first_test=True))
        yield "", PLAIN
    sentence, setting = offered_setting(needing_action(causes), report.settings)
    if setting:
        yield from ((line, PLAIN) for line in (printable(sentence), *setting, ""))
    yield from unchecked_lines(report.unchecked, verbose)
    yield from ((printable(line), YELLOW) for line in first_few([f"stale: {each}" for each in report.stale], verbose))
    yield from notices
    if report.findings:
        gravest = max({finding.severity for finding in report.findings})
        hint = " (-v lists them all)" if sum(map(len, causes)) < len(report.findings) else ""
        yield f"threadguard: {tally(report.findings)}{hint}", _MARKUP.get(gravest, PLAIN)


def without_findings(report: Report) -> str:
    if report.checked.why_nothing:
        return "nothing was checked"
    return "no findings" if report.is_clean else "no findings, but not everything was checked"


def needing_action(causes: Sequence[Sequence[Finding]]) -> list[Finding]:
    return [finding for group in causes if group[0].severity > Severity.INFO for finding in group]


def opening(causes: Sequence[Sequence[Finding]]) -> list[str]:
    """Return the counts of what is listed, and where to start."""
    counts = f"{counted(sum(map(len, causes)), 'finding')}, {counted(len(causes), 'cause')}."
    places = best_places(needing_action(causes) or [finding for group in causes for finding in group])
    first = [f"Fixing {place} removes {place.findings}." for place in places[:1]]
    others = [f"Fixing {place} removes {place.findings} more." for place in places[1:]]
    return [printable(line) for line in (" ".join([counts, *first]), *others)]


def unchecked_lines(unchecked: Sequence[Unchecked], verbose: bool) -> Iterator[Line]:
    tests_by_reason: dict[str, list[str]] = {}
    for each in unchecked:
        if each.crash:
            yield printable(f"crash: {each.reason}; its checks are incomplete"), RED
        else:
            tests_by_reason.setdefault(each.reason, []).append(each.test or "the run")
    lines = []
    for reason, tests in tests_by_reason.items():
        if verbose or len(tests) == 1:
            lines += [f"unchecked: {test}: {reason}" for test in tests]
        else:
            lines.append(f"unchecked: {tests[0]} and {len(tests) - 1} more: {reason}")
    yield from ((printable(line), YELLOW) for line in first_few(lines, verbose))


def tally(findings: Sequence[Finding]) -> str:
    levels = Counter(None if finding.baselined else finding.severity for finding in findings)
    errors, warnings, infos, known = (levels[each] for each in (Severity.ERROR, Severity.WARN, Severity.INFO, None))
    counts = {counted(errors, "error"): errors, counted(warnings, "warning"): warnings}
    counts |= {f"{infos} info": infos, f"{known} baselined": known}
    return ", ".join(label for label, count in counts.items() if count)
