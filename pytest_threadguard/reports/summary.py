"""The section at the end of the run, as lines with pytest's markup."""

from collections.abc import Iterator, Mapping, Sequence

from ..model.findings import Finding, Severity, Unchecked
from .text import by_cause, counted, details, headline, printable

Line = tuple[str, Mapping[str, bool]]

RED = {"red": True, "bold": True}
YELLOW = {"yellow": True, "bold": True}
PLAIN: Mapping[str, bool] = {}
_MARKUP = {Severity.ERROR: RED, Severity.WARN: YELLOW}
_UNCHECKED_SHOWN = 10


def finding_lines(findings: Sequence[Finding], verbose: bool) -> Iterator[Line]:
    for group in by_cause(finding for finding in findings if verbose or finding.severity > Severity.INFO):
        yield headline(group[0]), _MARKUP.get(group[0].severity, PLAIN)
        yield from ((line, PLAIN) for line in details(group, verbose))
        yield "", PLAIN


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


def first_few(lines: Sequence[str], verbose: bool) -> Sequence[str]:
    if verbose or len(lines) <= _UNCHECKED_SHOWN:
        return lines
    return [*lines[:_UNCHECKED_SHOWN], f"... and {len(lines) - _UNCHECKED_SHOWN} more (-v lists them)"]


def tally(findings: Sequence[Finding], verbose: bool) -> Iterator[Line]:
    levels = [finding.severity for finding in findings if not finding.baselined]
    known = len(findings) - len(levels)
    errors, warnings, infos = (levels.count(level) for level in (Severity.ERROR, Severity.WARN, Severity.INFO))
    counts = {counted(errors, "error"): errors, counted(warnings, "warning"): warnings}
    counts |= {f"{infos} info": infos, f"{known} baselined": known}
    if findings:
        hint = " (-v lists them all)" if (infos or known) and not verbose else ""
        text = ", ".join(label for label, count in counts.items() if count)
        yield f"threadguard: {text}{hint}", RED if errors else YELLOW if warnings else PLAIN
