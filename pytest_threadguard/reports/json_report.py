"""The JSON report."""

import json
from collections.abc import Sequence

from ..model.findings import Finding, Unchecked

FORMAT = 1


def render(findings: Sequence[Finding], unchecked: Sequence[Unchecked], stale: Sequence[str], complete: bool) -> str:
    report = {
        "format": FORMAT,
        "complete": complete,
        "findings": [finding.to_json() for finding in findings],
        "unchecked": [each._asdict() for each in unchecked],
        "stale": list(stale),
    }
    return json.dumps(report, indent=1) + "\n"
