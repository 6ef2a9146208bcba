"""Print the summary. A run with nothing to say does not import this."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..baseline.matching import can_be_recorded
from ..model.baseline import Entry
from ..model.findings import Finding
from ..model.report import Report
from ..model.severity import Severity
from ..reports import summary
from ..reports.text import PLAIN, RED, YELLOW, Line, by_cause, first_few, headline, printable
from ..settings.settings import Settings
from .stale import Review


def write_summary(reporter: Any, report: Report, notices: Iterable[Line], verbose: bool, has_failed: bool) -> None:
    if lines := list(summary.lines(report, verbose, notices, _printed_in_failures(reporter))):
        is_warning = any(finding.severity is Severity.WARN for finding in report.findings)
        reporter.write_sep("=", "threadguard", **(RED if has_failed else YELLOW if is_warning else PLAIN))
    for text, markup in lines:
        reporter.write_line(text, **markup)


def _printed_in_failures(reporter: Any) -> set[str]:
    """Return the headlines of findings that a test raised, which pytest has printed in full with their tracebacks."""
    if reporter.config.getoption("tbstyle") in ("no", "line") or reporter.config.getoption("no_summary"):
        return set()
    texts = (each.longreprtext for each in reporter.stats.get("failed", ()))
    return {found for text in texts for found in re.findall(r"(?m)^(?:E +(?:[\w.]+: )??)?(error: .*)", text)}


def review_lines(review: Review, verbose: bool) -> Iterator[Line]:
    if review.baseline:
        followed = sorted({_how_followed(old, new) for new, old in review.baseline.followed.items()})
        yield from ((printable(line), PLAIN) for line in first_few(followed, verbose))
        if review.baseline.stale:
            yield "drop the stale entries with --threadguard-write-baseline", PLAIN
        elif followed:
            yield "record the new names with --threadguard-write-baseline", PLAIN
    if verbose:
        yield from ((printable(f"ignore rule matched nothing: {rule}"), PLAIN) for rule in review.unused_rules)


def _how_followed(old: Entry, new: Entry) -> str:
    if old.definition not in (new.definition, new.unqualified.definition):
        return f"renamed: {old.owner_text} is now {new.owner_text}"
    # The old target is not shown, since an earlier release may have recorded a secret in it.
    return f"changed: {new} is covered by the entry with the same {'target' if old.target == new.target else 'origin'}"


def next_step(settings: Settings, findings: Sequence[Finding], settings_file: Path | None) -> Iterator[Line]:
    """Yield the advice that leads from a first run to one that fails only on new findings."""
    path = settings.baseline_path
    if path is None and sum(finding.severity > Severity.INFO for finding in filter(can_be_recorded, findings)) > 1:
        options = "--threadguard-baseline=threadguard-baseline.json --threadguard-write-baseline"
        yield f"to fail only on new findings, first record these with {options}", PLAIN
    elif path is not None and settings.write_baseline and settings.policy.level < Severity.ERROR:
        file = settings_file or Path("pytest.ini").absolute()
        name = (path.relative_to(file.parent) if path.is_relative_to(file.parent) else path).as_posix()
        quote = '"' if file.suffix == ".toml" else ""
        yield printable(f"to fail on new findings, commit it and add this to pytest's settings in {file.name}:"), PLAIN
        yield f"threadguard = {quote}error{quote}", PLAIN
        yield printable(f"threadguard_baseline = {quote}{name}{quote}"), PLAIN


@contextlib.contextmanager
def brief_errors(reporter: Any, errors: Sequence[Finding]) -> Iterator[None]:
    """While pytest prints its errors, ours are a line each, since the summary has each cause in full.

    JUnit XML, editors and other plugins get the whole text.
    """
    brief = (each for group in by_cause(errors) for each in group if each is group[0] or not _says_more(each, group[0]))
    headlines = set(map(headline, brief))
    whole = [(each, each.longrepr) for each in reporter.stats.get("error", ()) if isinstance(each.longrepr, str)]
    for report, text in whole:
        report.longrepr = "\n".join(_without_rows(text, headlines))
    try:
        yield
    finally:
        for report, text in whole:
            report.longrepr = text


def _says_more(finding: Finding, first: Finding) -> bool:
    """Tell whether it has a replay token of its own, or a row that points at other code than `first` does."""
    places = {note.frames[0] for note in first.notes if note.frames}
    return any(note.label == "replay" or (note.frames and note.frames[0] not in places) for note in finding.notes)


def _without_rows(text: str, headlines: set[str]) -> Iterator[str]:
    is_ours = False
    for line in text.split("\n"):
        if not (is_ours and line.startswith("  ")):
            is_ours = line in headlines
            yield line
