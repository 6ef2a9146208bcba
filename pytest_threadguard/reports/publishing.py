"""Make a report fit for a file. Its findings' text is masked already, but tests' ids must stay whole until now."""

import dataclasses
import functools

from ..model.findings import Finding, Unchecked
from ..model.masking import MASK, masked_test_id
from ..model.report import Report


def published(report: Report) -> Report:
    report, mask = _with_why_nothing(report), functools.cache(masked_test_id)

    def finding(found: Finding) -> Finding:
        test, during, name = found.test and mask(found.test), found.during and mask(found.during), found.owner.name
        if (test, during, mask(name)) == (found.test, found.during, name):
            return found
        return dataclasses.replace(found, test=test, during=during, owner=found.owner._replace(name=mask(name)))

    # Two secrets look alike once masked, and a test that was left out must not pass for one that ran.
    left_out = report.checked.left_out and [
        each._replace(tests=[mask(test).replace(MASK, f"{MASK}?") for test in each.tests])
        for each in report.checked.left_out
    ]
    return report._replace(
        findings=list(map(finding, report.findings)),
        unchecked=[each._replace(test=each.test and mask(each.test)) for each in report.unchecked],
        stale=list(map(mask, report.stale)),
        timeline=[lane._replace(tests=list(map(mask, lane.tests))) for lane in report.timeline],
        checked=report.checked._replace(left_out=left_out),
    )


def _with_why_nothing(report: Report) -> Report:
    """A run that checked nothing says so in the fields that readers of its report look at."""
    if not report.checked.why_nothing:
        return report
    if report.findings:  # There may have been a hang during collection.
        return report._replace(checked=report.checked._replace(why_nothing=""))
    unchecked = dict.fromkeys([Unchecked(None, report.checked.why_nothing), *report.unchecked])
    return report._replace(complete=False, unchecked=list(unchecked))
