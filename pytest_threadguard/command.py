"""The `threadguard` command: read the JSON reports of a run or of its shards, with no test run again."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .baseline.definitions import Definitions
from .baseline.updating import update_baseline, update_from_reports
from .model.parsing import BadValue
from .model.report import Report, merged
from .reports import html_report, json_report, summary
from .reports.text import PLAIN, YELLOW, Line, printable
from .runtime import files

_COLOURS = {"bold": "1", "red": "31", "yellow": "33"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    gc.disable()  # it would walk a large report again and again, and find nothing
    try:
        paths = {os.path.realpath(path): path for path in options.reports}
        if options.output and os.path.realpath(options.output) in paths:
            raise BadValue(f"{options.output} is one of the reports. Write to another file.")
        shards = {str(path): json_report.load(path) for path in paths.values()}
        if options.output:
            files.check_writable(options.output, options.format)
        _print(options.run(shards, options))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (BadValue, OSError) as error:
        print(f"threadguard: error: {printable(str(error))}", file=sys.stderr)
        return 2
    finally:
        gc.enable()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="threadguard", description="Read the reports of pytest --threadguard-json.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    show = commands.add_parser("show", help="print one summary of the reports")
    show.add_argument("-v", "--verbose", action="store_true", help="add info, library frames and every affected test")
    show.add_argument("--html", dest="output", type=Path, metavar="PATH", help="also write a page with a timeline")
    baseline = commands.add_parser("baseline", help="write a baseline from the reports of a run's shards")
    baseline.add_argument(
        "--write", dest="output", type=Path, metavar="PATH", required=True, help="the baseline to create or update"
    )
    # A file that is no baseline is refused when it is read.
    for command, run, format in ((show, _show, files.HTML_REPORT), (baseline, _baseline, None)):
        command.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
        command.set_defaults(run=run, format=format)
    return parser


def _show(shards: dict[str, Report], options: argparse.Namespace) -> list[Line]:
    report, notices = merged(shards), _incomplete(shards, "")
    if options.output:
        files.write_whole(options.output, html_report.render(report))
        notices.append((printable(f"page written to {options.output}"), PLAIN))
    lines = list(summary.lines(report, options.verbose, notices))
    return (
        lines
        if report.findings
        else [*lines, (f"threadguard: {summary.without_findings(report)}", PLAIN if report.is_clean else YELLOW)]
    )


def _baseline(shards: dict[str, Report], options: argparse.Namespace) -> list[Line]:
    reports = list(shards.values())
    # Test ids start at pytest's rootdir. Without the tests' files, no test counts as deleted.
    test_file = next((test.partition("::")[0] for each in reports for lane in each.timeline for test in lane.tests), "")
    folders = [Path.cwd(), *options.output.resolve().parents]
    root = next((folder for folder in folders if os.path.isfile(folder / test_file)), None)
    is_gone = Definitions(root).lacks if root else lambda owner, defined_as: False
    written = update_baseline(options.output, lambda before: update_from_reports(before, reports, is_gone))
    return [*_incomplete(shards, ", so no entry is removed"), (printable(written), PLAIN)]


def _incomplete(shards: dict[str, Report], consequence: str) -> list[Line]:
    reasons = {
        name: report.checked.why_nothing or "its run was cut short"
        for name, report in shards.items()
        if report.complete is False
    }
    return [(printable(f"{name} is incomplete: {reason}{consequence}"), YELLOW) for name, reason in reasons.items()]


def _print(lines: Iterable[Line]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for text, markup in lines:
        codes = ";".join(_COLOURS[name] for name in markup) if in_colour else ""
        print(f"\x1b[{codes}m{text}\x1b[0m" if codes else text)
    sys.stdout.flush()
