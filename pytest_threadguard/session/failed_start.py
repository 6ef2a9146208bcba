"""Keep an earlier run's report from passing for that of a run which ended before it was configured."""

import contextlib
import os

import pytest

from ..model.parsing import BadValue
from ..model.report import Checked, Report
from ..reports import html_report, json_report
from ..runtime import files


def replace_earlier_reports(config: pytest.Config) -> None:
    options = config.known_args_namespace
    if any(getattr(options, name, False) for name in ("help", "version", "markers")):
        return
    report = Report([], complete=False, checked=Checked(why_nothing="pytest could not start"))
    for given, format, render in (
        (options.threadguard_json, files.JSON_REPORT, json_report.render),
        (options.threadguard_html, files.HTML_REPORT, html_report.render),
    ):
        with contextlib.suppress(BadValue, OSError):  # The run has failed already, and pytest says why.
            path = config.invocation_params.dir / os.path.expanduser((given or "").replace("\\", "/"))
            if path.is_file() and not files.is_stream(path):
                files.check_replaceable(path, format)
                files.write_whole(path, render(report))
